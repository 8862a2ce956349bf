import csv
import datetime
import io
import json

import openpyxl
import pandas
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import manyways as mw
import manyways.blocking as blocking

ROWS = [
    {"id": "007", "question": 'Café, "crème";\nor not?', "answer": "1,5"},
    {"id": "008", "question": "Why?", "answer": ""},
    {"id": "009", "question": "=1+1", "answer": "2"},
]
HEADER, CELLS = list(ROWS[0]), [list(row.values()) for row in ROWS]


def table(grid=(HEADER, *CELLS), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(grid)
    return text.getvalue()


def read(tmp_path, content, name="rows.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(mw.read_rows(tmp_path / name, **options))


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in ROWS)
SAVED = {
    "plain.csv": table(),
    "semicolon.csv": table(delimiter=";"),
    "pipe.csv": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "excel-unicode.txt": table(delimiter="\t").encode("utf-16"),
    "no-mark.csv": table().encode("utf-16-be"),
    "mark.CSV": table().encode("utf-8-sig"),
    "windows.csv": table().encode("cp1252"),
    "declared.csv": ("sep=;\r\n" + table(delimiter=";")).encode("utf-8-sig"),
    "title.csv": "Questions, second round\n\n" + table(),
    "padded-title.csv": "Questions;;\nExported:;2026-01-02;\n;;\n" + table(delimiter=";"),
    "note.csv": "Exported by,Anna\n" + table(),
    "double-spaced.csv": table(lineterminator="\r\r\n"),
    "empty-rows.csv": table([[], HEADER, ["", "", ""], CELLS[0], [], *CELLS[1:], [" "]]),
    "headers.csv": table([[" ID", "Question ", "ANSWER"], *CELLS]),
    "margins.csv": table([["", *cells, ""] for cells in (HEADER, *CELLS)]),
    "fenced.csv": f"```csv\n{table()}```\n",
    "fenced.jsonl": f"```json\n{LINES}```",
    "rows.jsonl": LINES,
    "mark.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "array.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps(pandas.DataFrame(ROWS).to_dict("list")),
    **{
        f"pandas-{orient}.json": pandas.DataFrame(ROWS).to_json(orient=orient)
        for orient in ("columns", "index", "split")
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows_however_they_were_saved(name, tmp_path):
    assert read(tmp_path, SAVED[name], name) == ROWS


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("question\nHello, you\nWell, no\nOh, yes\n", ["Hello, you", "Well, no", "Oh, yes"]),
        ('Question\n"a, b"\nc; d\n', ["a, b", "c; d"]),
        ("My list of things\n\nquestion\nWhy?\n", ["Why?"]),
        ('question\tn\n"Hi," he said\t1\n5" nails\t2\n', ['"Hi," he said', '5" nails']),
        ('n, question\n1, "a, b"\n', ["a, b"]),
        ("question,n\n" + "x" * 3_000_000 + ",1\n", ["x" * 3_000_000]),
        ('n, note, question\n1,"a, b", c\n', ["c"]),
        ("question,n\n", []),
        ("", []),
    ],
    ids=lambda value: ascii(value)[:25],
)
def test_odd_tables(text, cells, tmp_path):
    assert [row["Question"] for row in read(tmp_path, text)] == cells


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "a,b\n1,2\n3,4,5\n6,7\n", "line 3: it has 3 cells"),
        ("a.csv", 'a,b\n1,2\n"3,4\n5,6\n', "line 3: a quote"),
        ("a.csv", "word,meaning\ncat,gato,animal\nred,rojo,colour\n", "line 2: it has 3 cells"),
        ("a.csv", "tier,farbe\nkuh,braun,x\nhai,grau,y\n", "line 2: it has 3 cells"),
        ("a.csv", "Bericht,2024\nOrt,Land\nOslo,Norwegen\n", "line 1: this line or line 2"),
        ("a.txt", 'text\n"Hello" he said\n', r"line 2: a quote[ -~]*$"),
        ("a.json", '{"a": {"x": 1}, "b": {"x": 2}}', "rows or columns"),
        ("a.csv", "a,a\n1,2\n", "line 1: the header has 'a' twice"),
        ("a.csv", "a;b,c\n1;2,3\n", "line 1: ',' and ';' both fit"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.csv", "a\n" + "x" * 32_000_001, "line 2: .*32,000,000"),
        ("a.jsonl", '{"a": 1}\n{"a": \n', "line 2: it is not JSON"),
        ("a.json", '[{"a": 1},\n{a}]', "line 2: it is not JSON"),
        ("a.xlsx", "text", "as a workbook"),
        ("a.parquet", "text", "as Parquet"),
        ("a.pdf", "", "must end in"),
    ],
    ids=lambda value: ascii(value)[:25],
)
def test_what_is_broken_or_ambiguous_is_named(name, content, cause, tmp_path):
    with pytest.raises(mw.InputError, match=cause):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("text", "first", "count"),
    [
        ("tier,farbe,\nkuh,braun,x\nhai,grau,y\n", "tier=kuh farbe=braun column_3=x", 2),
        ("text,\ncat,x\ndog,y\n", "text=cat column_2=x", 2),
        ("Question?,Answer\n\nfoo,bar\nbaz,qux\n", "question?=foo answer=bar", 2),
        ("Wie alt?,Ort\n\nzehn,Oslo\nelf,Rom\n", "wie alt?=zehn ort=Oslo", 2),
        ("Full name,City\r\r\nAnna,Oslo\r\r\nBob,Rome\r\r\n", "full name=Anna city=Oslo", 2),
        ("Exported by,Anna\nname,city\nAnna,Oslo\n", "name=Anna city=Oslo", 1),
        ("Exported by,Anna\nExported on,2026-01-02\nname,city\nBo,Oslo\n", "name=Bo city=Oslo", 1),
        ("Created by,City\nAnna,Oslo\nBob,Rome\n", "created by=Anna city=Oslo", 2),
        ("Report,2024\nname,city\nAnna,Oslo\n", "name=Anna city=Oslo", 1),
        ("Fragen, Teil zwei\n\nNr,Frage\n1,Warum?\n", "nr=1 frage=Warum?", 1),
        ("Umsatz\nOrt,Land\nOslo,Norwegen\n", "ort=Oslo land=Norwegen", 1),
        ("ort,2023,2024\nOslo,1,2\n", "ort=Oslo 2023=1 2024=2", 1),
        ("Customer review\nGood,fast\nBad,slow\n", "customer review=Good,fast", 2),
        ("Meinung\nGut,schnell\nSchlecht,langsam\n", "meinung=Gut,schnell", 2),
    ],
)
def test_the_header_is_found_and_no_row_is_lost(text, first, count, tmp_path):
    rows = read(tmp_path, text)
    assert (" ".join(f"{k}={v}" for k, v in rows[0].items()), len(rows)) == (first, count)


def test_one_column_from_pandas(tmp_path):
    text = pandas.DataFrame({"question": ["a", "b"]}).to_json()
    assert read(tmp_path, text, "rows.json") == [{"question": "a"}, {"question": "b"}]


def outcomes(path):
    results = blocking.batch(lambda **row: mw.Prediction(**row), mw.read_rows(path))
    return [str(r.error).split(", ")[1][:6] if r.error else r.prediction.text for r in results]


def test_a_stray_quote_fails_only_its_own_row(tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        'id,text\n1,a\n2,"5" nails"\n3,"b\nc"\n4,"x" y\nz"\n5,"open\n6,d\n7,"e"\n'
    )
    assert outcomes(path) == ["a", "line 3", "b\nc", "line 6", "line 7", "line 8", "d", "e"]


def test_a_workbooks_formulas_escapes_and_unnamed_columns(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    for cells in (
        ["Nr", "Text"],
        ["a", "x_x000D_\ny", "check"],
        ["b"],
        ["c", "=1+1"],
        ["d", "z", "ok"],
    ):
        book.active.append(cells)
    book.active["B3"].number_format = "0.0"
    book.save(path)
    assert outcomes(path) == ["x\r\ny", "", "line 4", "z"]
    with pytest.raises(mw.InputError, match="formula in B4 has no saved value"):
        list(mw.read_rows(path))


def test_options_settle_it(tmp_path):
    content = "x,y\na;b,c\n1;Привет,3\n".encode("cp1251")
    rows = read(tmp_path, content, separator=";", encoding="cp1251", header_line=2)
    assert rows == [{"a": "1", "b,c": "Привет,3"}]


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    book.active.append(["Read the next sheet"])
    sheet = book.create_sheet("data")
    for cells in (
        ["Orders"],
        [],
        ["ID", "Day", "Price", "Paid"],
        [7, datetime.date(2026, 1, 2), 0.1 + 0.2, True],
    ):
        sheet.append(cells)
    sheet["A4"].number_format = "000"
    book.save(path)
    expected = [{"id": "007", "day": "2026-01-02", "price": "0.3", "paid": "TRUE"}]
    assert list(mw.read_rows(path)) == expected
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(mw.InputError, match="Name the sheet"):
        list(mw.read_rows(path))
    assert list(mw.read_rows(path, sheet="data")) == expected


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert list(mw.read_rows(tmp_path / "rows.parquet")) == ROWS


CELL = st.text('ab1 ,;|\t"\né', max_size=6)


@given(st.lists(st.tuples(CELL, CELL, CELL), max_size=6), st.sampled_from(",;\t|"))
def test_any_table_survives_the_round_trip(tmp_path, grid, separator):
    grid = [(f"k{a}", b, f"z{c}") for a, b, c in grid]
    rows = read(tmp_path, table([HEADER, *grid], delimiter=separator))
    assert rows == [dict(zip(HEADER, cells, strict=True)) for cells in grid]


@pytest.mark.parametrize(
    ("text", "encoding"), [("Привет", "cp1251"), ("café au lait", "mac_roman")]
)
def test_a_code_page_is_found_and_named(text, encoding, tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes(f"a,b\n1,{text}\n".encode(encoding))
    assert list(mw.read_rows(tmp_path / "a.csv")) == [{"a": "1", "b": text}]
    assert caplog.text.count("name its encoding") == 1


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("big5", "這個產品很好用，送貨也很快。"),  # noqa: RUF001
        ("koi8-r", "Товар пришёл вовремя, спасибо."),
        ("koi8-u", "Відмінна якість і ціна, дякую."),  # noqa: RUF001
        ("cp1255", "המוצר הגיע בזמן, תודה רבה."),
        ("cp1256", "وصل المنتج في الوقت المحدد."),
        ("cp1257", "Prekė atkeliavo laiku, ačiū. Puiki kokybė ir žema kaina."),
        ("cp874", "สินค้ามาถึงตรงเวลา ขอบคุณ"),
        ("euc_jp", "商品は予定どおり届きました。"),
        ("iso2022_jp", "商品は予定どおり届きました。"),
        ("iso8859-2", "Przestał działać po dwóch dniach. Świetna jakość i cena."),
        ("cp1252", "I paid £120 at the café – never again."),  # noqa: RUF001
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_the_code_pages_that_people_use(encoding, text, tmp_path):
    content = table([["id", "text"], *([n, text] for n in range(180))]).encode(encoding)
    assert {row["text"] for row in read(tmp_path, content)} == {text}


ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
SHOWN = [
    (0.035, "0.0%", "3.5%"),
    (0.5, "0%", "50%"),
    (-0.07, "0.00%", "-7.00%"),
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (19.9, r"#,##0.00\ [$€-407]", "19.90 €"),
    (-40, ACCOUNTING, "$(40.00)"),
    (0, ACCOUNTING, "$0.00"),
    (-3, "0;[Red]0", "-3"),
    (1234567, "#,##0", "1,234,567"),
    (2500000, '0.0,,"M"', "2.5M"),
    (2.675, "0.00", "2.68"),
    (1.1, "0.00", "1.10"),
    (1.5, "0.0##", "1.5"),
    (12, '0" kg"', "12 kg"),
    (12.5, 'General" m"', "12.5 m"),
    (1234, "00000", "01234"),
    (12345678, r"000\-00\-0000", "012-34-5678"),
    (2025550143, r"[<=9999999]###\-####;\(###\)\ ###\-####", "(202) 555-0143"),
    (0.000012, "0.00E+00", "1.20E-05"),
    (3.75, "# ?/?", "3 3/4"),
    (0.5, "# ?/8", "4/8"),
    (1, '"Yes";;"No"', "Yes"),
    (0, '"Yes";;"No"', "No"),
    (7, ";;;", "7"),
    (datetime.time(9, 30), "hh:mm", "09:30"),
    (datetime.timedelta(hours=26), "[h]:mm", "26:00"),
    (datetime.date(2026, 2, 1), "dd/mm/yyyy", "2026-02-01"),
]


def workbook_of(path, cells):
    book = openpyxl.Workbook()
    book.active.append(["value"])
    for row, (value, pattern) in enumerate(cells, 2):
        book.active.cell(row, 1, value).number_format = pattern
    book.save(path)
    return mw.read_rows(path)


def test_a_cell_is_read_as_the_sheet_shows_it(tmp_path):
    rows = workbook_of(tmp_path / "rows.xlsx", [each[:2] for each in SHOWN])
    assert [row["value"] for row in rows] == [each[2] for each in SHOWN]


def test_a_number_input_gets_the_number_behind_a_percentage_or_an_amount(tmp_path):
    async def echo(value: float):
        return mw.Prediction(value=value)

    cells = [each[:2] for each in SHOWN[:10]]
    results = blocking.batch(echo, workbook_of(tmp_path / "rows.xlsx", cells))
    assert [result.prediction.value for result in results] == [value for value, _ in cells]


@settings(max_examples=40)
@given(st.floats(-1e20, 1e20), st.text('0#?,./%E+-;"\\_*[]$ <=9', min_size=1, max_size=10))
def test_no_number_format_stops_a_workbook_from_being_read(tmp_path, value, pattern):
    (row,) = workbook_of(tmp_path / "rows.xlsx", [(value, pattern)])
    assert row["value"]


@pytest.mark.parametrize(
    ("amount", "day", "seen"),
    [
        ("40.25-", " 2026-01-31 ", "-40.25 2026-01-31"),
        ("\uff11\uff12\uff0e\uff15", "2026-01-31", "12.5 2026-01-31"),
        ("1234,5", "2026-01-31", "write '1234,5' as a number like 1234.5"),
        ("n/a", "2026-01-31", "write 'n/a' as a number"),
        ("1", "01/02/2026", "write '01/02/2026' as a date like 2026-01-31"),
    ],
    ids=["padded", "full-width", "decimal comma", "words", "day or month first"],
)
def test_a_function_gets_its_types_or_the_row_fails(amount, day, seen):
    async def show(amount: float, day: datetime.date):
        return mw.Prediction(seen=f"{amount + 0} {day.isoformat()}")

    (result,) = blocking.batch(show, [{"amount": amount, "day": day}])
    assert seen in str(result.error or result.prediction.seen)


def test_spaces_after_separators_are_dropped_though_some_cells_are_quoted(tmp_path):
    text = (
        'n, text\n1, a\n2, b\n3, c\n4, d\n5,"say ""e"""\n6, "cost 1,200"\n7, f\n8, g\n9, h\n10, i\n'
    )
    assert [row["text"] for row in read(tmp_path, text)][3:7] == ["d", 'say "e"', "cost 1,200", "f"]
