import csv
import datetime
import enum
import os
from pathlib import Path
from typing import Literal

import openpyxl
import pydantic
import pytest

import manyways as mw
import manyways.blocking
from manyways.testing import Confident, FakeLM

SIGNATURE = "text -> size: Literal['small', 'big']"
BOTH = pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
AWKWARD = ["=1+1", "-2+3", "@SUM(A1)", "007", 'two\nlines, "quoted"', "bell\x07 _x0041_", "é ☃"]


def truth(text):
    return "big" if int(text.split()[-1]) % 2 else "small"


def propose(request):
    """It is less sure of each row than of the last, and wrong from the 25th on."""
    number = int(request.prompt.split()[-1]) % 40
    return Confident({"size": truth(str(number + (number >= 25)))}, 1 - number / 100)


class Review:
    def __init__(self, path, signature=SIGNATURE, replies=propose, texts=None):
        self.path = path
        self.lm = FakeLM(replies, logprobs=True)
        self.cheap = mw.Predict(signature, lm=self.lm)
        self.texts = texts or [f"café {number}" for number in range(40)]

    def label(self, **options):
        rows = [{"text": text, "private": "x"} for text in self.texts]
        return mw.blocking.label(self.cheap, rows, expert=self.path, target=0.8, **options)

    def read(self, separator=",", encoding="utf-8-sig"):
        if self.path.suffix == ".xlsx":
            page = openpyxl.load_workbook(self.path).worksheets[0]
            return [["" if cell is None else cell for cell in line] for line in page.values]
        with self.path.open(encoding=encoding, newline="") as file:
            return list(csv.reader(file, delimiter=separator))

    def write(self, lines, separator=",", encoding="utf-8"):
        if self.path.suffix == ".xlsx":
            book = openpyxl.Workbook()
            for line in lines:
                book.active.append(line)
            book.save(self.path)
            return
        with self.path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=separator).writerows(lines)

    def check(self, most=None):
        """Do as a person would, and return the sheet's lines."""
        lines = self.read()
        for line in [line for line in lines if not line[2]][:most]:
            line[1:3] = truth(line[0]), "x"
        self.write(lines)
        return lines


def texts(labels, source):
    return {each.inputs["text"] for each in labels if each.source == source}


def said(labels):
    return " ".join(str(labels).split())


@BOTH
def test_a_person_checks_the_audit_and_then_the_rows_below_the_cut(tmp_path, suffix):
    review = Review(tmp_path / f"review{suffix}")
    labels = review.label()
    header, *audit = review.read()
    assert header == ["text", "size", "checked", "row_key"]
    assert {line[0] for line in audit} == texts(labels, "waiting")
    assert (labels.waiting, labels.threshold) == (sum(each.audited for each in labels), None)

    lines = review.check(len(audit) - 1)
    labels = review.label()
    assert (review.read(), labels.waiting, labels.threshold) == (lines, 1, None)
    assert f"look at row {len(lines)}." in said(labels)

    lines = review.check()
    labels = review.label()
    below = [int(line[0].split()[-1]) for line in review.read()[len(lines) :]]
    assert review.read()[: len(lines)] == lines
    assert (below, len(below)) == (sorted(below, reverse=True), labels.waiting)
    assert (labels.waiting > 0, "certainty" in said(labels)) == (True, False)

    lines = review.check()
    labels = review.label()
    assert (review.read(), labels.waiting, labels.module) == (lines, 0, None)
    assert {line[0] for line in lines[1:]} == texts(labels, "expert")
    assert sum(each.prediction.size == truth(each.inputs["text"]) for each in labels) >= 32
    assert f"the answer that the reviewer of review{suffix} would give" in said(labels)
    assert len(review.lm.requests) == 40

    review.texts += [f"new {number}" for number in range(40, 80)]
    topped_up = review.label()
    assert review.read()[: len(lines)] == lines
    assert (texts(topped_up, "expert"), topped_up.waiting > 0) == (texts(labels, "expert"), True)
    with pytest.raises(mw.ConfigurationError, match="drawn with seed=0"):
        review.label(seed=1)


@pytest.mark.parametrize(
    ("separator", "encoding"), [(";", "cp1252"), ("\t", "utf-16"), (",", "utf-8-sig")]
)
def test_a_sheet_that_was_sorted_widened_and_saved_elsewhere_keeps_every_byte(
    tmp_path, separator, encoding
):
    review = Review(tmp_path / "review.csv")
    review.label()
    _, *audit = review.check()
    clean = review.label()
    lines = [
        ["Review, week 2"],
        ["Row Key", "Notes", "Checked ", "Size", "Text"],
        *([key, "déjà vu; fine", "✓"[: encoding != "cp1252"] or "ok", f" {size.upper()}", text]
          for text, size, _, key in sorted(audit)),
        [],
        ["", "Ask about these"],
    ]  # fmt: skip
    review.write(lines, separator, encoding)
    before = review.path.read_bytes()
    labels = review.label()
    assert [each.prediction for each in labels] == [each.prediction for each in clean]
    assert review.path.read_bytes().startswith(before)
    assert (tmp_path / "review.csv.bak").read_bytes() == before
    added = review.read(separator, encoding)[len(lines) :]
    assert {line[4] for line in added} == texts(clean, "waiting")


def test_a_workbook_keeps_its_other_sheets_formulas_and_comments(tmp_path):
    review = Review(tmp_path / "review.xlsx")
    review.label()
    lines = review.check()
    book = openpyxl.load_workbook(review.path)
    book.active["F2"] = "=1+1"
    book.active["A2"].comment = openpyxl.comments.Comment("Odd", "me")
    book.active["A500"].number_format = "@"
    book.create_sheet("Notes", 0)["A1"] = "Mine"
    book.save(review.path)
    assert review.label().waiting
    notes, page = openpyxl.load_workbook(review.path).worksheets
    assert (notes["A1"].value, page["F2"].value, page["A2"].comment.text) == ("Mine", "=1+1", "Odd")
    assert page.cell(len(lines) + 1, 1).value.startswith("café")
    assert page.data_validations.dataValidation[0].formula1 == '"small,big"'
    page["B2"] = '=LOWER("BIG")'
    page.parent.save(review.path)
    with pytest.raises(mw.InputError, match="row 2: the formula for size has no saved value"):
        review.label()


@BOTH
def test_text_stays_text(tmp_path, suffix):
    def echo(request):
        return {"copy": request.prompt.split("text", 1)[1][2:].removesuffix("\n</text>")}

    review = Review(tmp_path / f"review{suffix}", "text -> copy", echo, AWKWARD)
    review.label()
    if suffix == ".csv":
        lines = review.read()
        assert not any(cell.startswith(tuple("=-@")) for line in lines for cell in line)
        review.write([[*line[:2], line[2] or "x", line[3]] for line in lines])
    else:
        book = openpyxl.load_workbook(review.path)
        for text, copy, checked, _ in book.active.iter_rows(min_row=2):
            assert text.data_type == copy.data_type == "s"
            checked.value = "x"
        book.save(review.path)
    labels = review.label()
    assert [(each.source, each.prediction.copy) for each in labels] == [
        ("expert", text) for text in AWKWARD
    ]
    assert labels.as_dict()["disagreements"] == 0


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Place(pydantic.BaseModel):
    city: str


def typed_in(folder, kind, proposed, cell):
    namespace = {
        "__annotations__": {"text": str, "value": kind},
        "text": mw.InputField(),
        "value": mw.OutputField(),
    }
    signature = type("Task", (mw.Signature,), namespace)
    review = Review(folder / "review.csv", signature, {"value": proposed}, ["one"])
    review.label()
    header, line = review.read()
    review.write([header, [line[0], cell, "x", line[3]]], ";")
    return review.label()[0].prediction.value


@pytest.mark.parametrize(
    ("kind", "proposed", "cell", "value"),
    [
        (bool, True, "FALSE", False),
        (bool, False, "Yes", True),
        (Colour, "red", "Blue ", Colour.BLUE),
        (Literal["01", "02"], "01", "2", "02"),
        (Literal[1, 2], 1, "2", 2),
        (Literal["a", "b"] | None, "a", "", None),
        (Literal["bon", "mitigé"], "bon", "mitige\u0301", "mitigé"),
        (str, "snow ☃", "snow ?", "snow ☃"),
        (str, "2026-01-02", "2026/1/2", "2026-01-02"),
        (int, 5, "1,200", 1200),
        (float, 0.5, "0,75", 0.75),
        (float, 1.125, "1,125", 1.125),
        (str, "007", "7", "007"),
        (str, "007", "8", "8"),
        (str, "4111111111111111", "4.11111E+15", "4111111111111111"),
        (str, "2026-01-31", "1/31/2026", "2026-01-31"),
        (datetime.date, "2026-01-02", "03.01.2026", datetime.date(2026, 1, 3)),
        (list[str], ["a"], '["a", "b"]', ["a", "b"]),
        (Place, {"city": "Oslo"}, '{"city": "Bern"}', Place(city="Bern")),
    ],
)
def test_a_cell_is_read_as_its_type(tmp_path, kind, proposed, cell, value):
    found = typed_in(tmp_path, kind, proposed, cell)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("kind", "proposed", "cell", "words"),
    [
        (Colour, "red", "bleu", "row 2: value is 'bleu'. It must be one of: red, blue."),
        (bool, True, "", "row 2: value is empty. It must be one of: true, false."),
        (int, 5, "five", "value is 'five'. Input should be a valid integer"),
        (int, 5, "8.000", "with digits alone"),
        (float, 0.5, "NaN", "not a number"),
        (Literal["是", "否"], "是", "?", "If letters were lost"),
        (float, 0.5, "1,500", "may be 1500 or 1.500"),
        (datetime.date, "2026-01-02", "1/2/2026", "the day or the month may come first"),
        (list[str], ["a"], "a, b", "Write it as JSON, like"),
    ],
)
def test_a_mistyped_cell_names_its_row_and_what_is_allowed(tmp_path, kind, proposed, cell, words):
    with pytest.raises(mw.InputError, match=words):
        typed_in(tmp_path, kind, proposed, cell)


def sort_one_column(lines):
    for line, text in zip(lines[1:], sorted(line[0] for line in lines[1:]), strict=True):
        line[0] = text


def copy_with_another_answer(lines):
    text, size, _, key = lines[1]
    lines.append([text, {"big": "small", "small": "big"}[size], "x", key])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (sort_one_column, "sorted without all its columns"),
        (copy_with_another_answer, "a copy of row 2 with another answer"),
        (lambda lines: lines[2].insert(0, "extra"), "row 3: its row_key is in the wrong column"),
        (lambda lines: [line.pop() for line in lines], "no header with the columns"),
        (lambda lines: [line.pop(1) for line in lines], "no column 'size'"),
        (lambda lines: lines[0].append("Size"), "two columns named 'size'"),
    ],
)
def test_a_damaged_sheet_is_named_and_left_alone(tmp_path, damage, words):
    review = Review(tmp_path / "review.csv", texts=[f"row {number}" for number in range(6)])
    review.label()
    lines = review.check()
    damage(lines)
    review.write(lines)
    with pytest.raises(mw.InputError, match=words):
        review.label()
    assert review.read() == lines


def test_a_deleted_row_comes_back_and_an_unticked_box_is_not_a_check(tmp_path):
    review = Review(tmp_path / "review.csv", texts=["row 1", "row 2", "row 3"])
    review.label()
    header, first, second, third = review.check()
    second[2] = "FALSE"
    review.write([header, second, third])
    assert texts(review.label(), "waiting") == {first[0], second[0]}
    assert review.read()[1:] == [second, third, [*first[:2], "", first[3]]]


@pytest.mark.parametrize(
    ("is_read", "is_in_sheet"), [(True, True), (False, True), (True, False), (False, False)]
)
def test_taking_out_the_rows_that_were_corrected_does_not_lower_the_cut(
    tmp_path, is_read, is_in_sheet
):
    review = Review(tmp_path / "review.csv", texts=[f"row {number}" for number in range(80)])
    review.label()
    corrected = {line[0] for line in review.read()[1:] if line[1] != truth(line[0])}
    review.check()
    if is_read:
        review.label()
    if not is_in_sheet:
        review.write([line for line in review.read() if line[0] not in corrected])
    review.texts = [text for text in review.texts if text not in corrected]
    while (labels := review.label()).threshold is None:
        review.check()
    assert f"The cut also counts {len(corrected)} rows" in said(labels)
    assert (f"changed {len(corrected)} rows of the sheet" in said(labels)) == is_in_sheet
    assert labels.threshold > 0.65


def test_rows_that_leave_unseen_do_not_count_against_the_model(tmp_path):
    review = Review(tmp_path / "review.csv")
    for is_sheet_deleted in False, True:
        review.label()
        review.texts.remove(review.read()[-1][0])
        if is_sheet_deleted:
            review.path.unlink()
        assert "also counts" not in said(review.label())


def test_a_sheet_with_a_new_name_keeps_its_audit(tmp_path):
    review = Review(tmp_path / "review.csv")
    options = {"checkpoint": tmp_path / "labels.jsonl", "on_change": "redo"}
    first = review.label(**options)
    review.cheap = mw.Predict(SIGNATURE, lm=review.lm, instructions="Mended.")
    redrawn = review.label(**options)
    review.path = review.path.rename(tmp_path / "review (checked).csv")
    renamed = review.label(**options)
    assert texts(renamed, "waiting") == texts(redrawn, "waiting") != texts(first, "waiting")
    with pytest.raises(mw.ConfigurationError, match="drawn with seed=0"):
        review.label(seed=1, **options)


def test_a_mark_that_says_no_is_not_taken_for_agreement(tmp_path):
    review = Review(tmp_path / "review.csv", texts=["row 1", "row 3"])
    review.label()
    header, first, second = review.check()
    first[2] = "No"
    second[2] = "FALSCH"
    review.write([header, first, second])
    with pytest.raises(mw.InputError, match="row 2: checked is 'no', but nothing was corrected"):
        review.label()
    first[1] = "small"
    review.write([header, first, second])
    labels = review.label()
    assert (texts(labels, "expert"), texts(labels, "waiting")) == ({first[0]}, {second[0]})


def test_the_backup_of_a_damaged_sheet_does_not_replace_a_good_one(tmp_path):
    review = Review(tmp_path / "review.csv")
    review.label()
    lines = review.check()
    work = review.path.read_bytes()
    review.label()
    review.write(lines[:1])
    review.label()
    assert (tmp_path / "review.csv.1.bak").read_bytes() == work


def test_a_boolean_formula_is_read_though_adding_rows_drops_its_value(tmp_path):
    """LibreOffice saves every boolean as such a formula."""
    review = Review(tmp_path / "review.xlsx")
    review.label()
    header, *lines = review.check()
    review.write([header, *([text, size, "=TRUE()", key] for text, size, _, key in lines)])
    for _ in range(2):
        assert texts(review.label(), "expert") == {line[0] for line in lines}


def test_somebody_elses_file_is_refused_before_anything_is_sent(tmp_path):
    review = Review(tmp_path / "budget.csv")
    review.write([["item", "cost"], ["tea", "2"]])
    with pytest.raises(mw.InputError, match="name a file that does not exist yet"):
        review.label()
    assert (review.lm.requests, review.read()[1]) == ([], ["tea", "2"])


@pytest.mark.parametrize("trouble", ["~$review.csv", ".~lock.review.csv#", "held", "saved"])
def test_a_sheet_that_is_open_is_left_alone_until_it_is_closed(tmp_path, monkeypatch, trouble):
    review = Review(tmp_path / "review.csv")
    review.label()
    lines = review.check()
    replace = Path.replace
    fsync = os.fsync

    def held(path, target):
        if target == review.path:
            raise PermissionError(13, "Permission denied")
        return replace(path, target)

    def saved_meanwhile(descriptor):
        if list(tmp_path.glob("review.csv.[0-9]*.tmp")):
            lines.append(["A late note"])
            review.write(lines)
        fsync(descriptor)

    with monkeypatch.context() as patch:
        if trouble == "held":
            patch.setattr(Path, "replace", held)
        elif trouble == "saved":
            patch.setattr(os, "fsync", saved_meanwhile)
        else:
            (tmp_path / trouble).touch()
        with pytest.raises(mw.Error, match=r"(?i)run again"):
            review.label()
    assert (review.read(), list(tmp_path.glob("*.tmp"))) == (lines, [])
    (tmp_path / trouble).unlink(missing_ok=True)
    assert review.label().waiting == len(review.read()) - len(lines) > 0


def test_a_function_or_a_chat_can_be_reviewed(tmp_path):
    count = mw.Predict("text -> count: int", lm=FakeLM({"count": 1}, logprobs=True))

    async def takes_every_column(**row):
        return await count(row["text"])

    chat = mw.Chat(lm=FakeLM("1", logprobs=True))
    for cheap, row, header, value in (
        (takes_every_column, {"text": "a", "count": 0}, ["text", "input_count", "count"], 2),
        (chat, {"messages": "a"}, ["messages", "answer"], "2"),
    ):
        review = Review(tmp_path / f"{header[0]}.csv")
        mw.blocking.label(cheap, [row], expert=review.path)
        names, line = review.read()
        assert names[:-2] == header
        review.write([names, [*line[:-3], "2", "x", line[-1]]])
        (label,) = mw.blocking.label(cheap, [row], expert=review.path)
        assert mw.as_dict(label.prediction) == {header[-1]: value}
