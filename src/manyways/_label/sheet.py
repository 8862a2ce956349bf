"""The review sheet: a CSV or XLSX file in which a person checks labels.

It is the one file that cannot be made again. We only ever add rows to it, in the layout in which
the person last saved it. A line is known by its `row_key`, so it may stand anywhere, and we leave
alone every line and column that is not ours.
"""

import contextlib
import csv
import io
import itertools
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._checks import import_extra
from .._datasets.export import as_csv_cell
from .._datasets.readers.text import MAX_ROW_CHARACTERS
from .._datasets.readers.workbook import cell_text
from .._errors import ConfigurationError, Error, InputError
from .._signature.fields import Field
from .._text import encoding_of, fold_name
from .cells import choices, from_cell, is_same, to_cell

SUFFIXES = (".csv", ".xlsx")
CHECKED = "checked"
KEY = "row_key"

_KEY = re.compile(r"r[0-9a-f]{16}(-\d+)?")
_SEPARATORS = ",;\t|"
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "mac-roman", "cp932", "gb18030")
# The header may have a title and notes above it.
_HEADER_WITHIN = 60
_MISTAKES_SHOWN = 10
_GUARDED = re.compile(r"'(?= *[-=+@\t\r])")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]|_(?=x[0-9A-Fa-f]{4}_)")
_WORD = re.compile(r"[a-zA-Z\x80-\U0010ffff]+")
_LONGEST_DROP_DOWN = 255
# These marks may mean "not looked at", "not sure" or "wrong", but hardly "right".
_DOUBTFUL = {"no", "n", "0", "?", "wrong", "incorrect", "unsure", "skip", "todo", "✗", "✘", "❌"}
# An empty tick box, as Excel saves it in its commonest languages.
_UNTICKED = {"", "false", "falsch", "faux", "falso", "onwaar", "ложь"}


class Item(NamedTuple):
    """A row that may be reviewed. `proposed` is empty if the model failed on it."""

    key: str
    inputs: Mapping[str, str]
    proposed: Mapping[str, Any]


@dataclass
class Review:
    """What a sheet holds, by the rows' keys."""

    # The outputs of the rows that are checked.
    answers: dict[str, dict[str, Any]]
    # The number that a spreadsheet program shows beside each row.
    numbers: dict[str, int]
    # The outputs' cells of the rows that are no longer among those to be labelled.
    removed: dict[str, dict[str, str]]


class _Table(NamedTuple):
    """A CSV file, or one worksheet."""

    place: str
    # A cell is None if it holds a formula that has not been worked out.
    grid: Sequence[Sequence[str | None]]
    header: int
    title: str = "Review"

    def column(self, name: str) -> int | None:
        header = self.grid[self.header]
        found = [index for index, cell in enumerate(header) if fold_name(cell) == fold_name(name)]
        if len(found) > 1:
            raise InputError(f"{self.place} has two columns named {name!r}. Rename one.")
        return found[0] if found else None

    def needed_column(self, name: str) -> int:
        column = self.column(name)
        if column is None:
            raise InputError(f"{self.place} has no column {name!r}. Add it, or put its name back.")
        return column

    def keyed_lines(self) -> Iterator[tuple[int, str, Sequence[str | None]]]:
        """Each line that has a key, with its number and that key."""
        column = self.needed_column(KEY)
        width = len(self.grid[self.header])
        for number, cells in enumerate(self.grid[self.header + 1 :], self.header + 2):
            cells = [*cells, *[""] * (width - len(cells))]
            key = (cells[column] or "").strip().lower()
            if _KEY.fullmatch(key):
                yield number, key, cells
            elif any(_KEY.fullmatch(cell or "") for cell in cells):
                raise InputError(
                    f"{self.place}, row {number}: its {KEY} is in the wrong column, so its cells "
                    "have shifted. Move them back, or quote a cell that holds the separator."
                )


class Sheet:
    """Its methods read and write files, so call them in a thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = _Workbook(path) if path.suffix.lower() == ".xlsx" else _Csv(path)
        self._words: Set[str] = set()

    def check(self) -> None:
        """Raise now if the file could not be read later."""
        if isinstance(self._file, _Workbook):
            _openpyxl()
        self._tables()

    def read(self, items: Sequence[Item], outputs: Mapping[str, Field]) -> Review:
        """Raises InputError, with the first few mistakes, if a checked row cannot be understood."""
        by_key = {item.key: item for item in items}
        cells_written = [cell for field in outputs.values() for cell in choices(field.annotation)]
        for item in items:
            cells_written += [*item.inputs.values(), *map(to_cell, item.proposed.values())]
        self._words = _accented_words(cells_written)
        review = Review({}, {}, {})
        mistakes = []
        for table in self._tables():
            _check_order(table, by_key, outputs)
            columns = {name: table.needed_column(name) for name in (*outputs, CHECKED)}
            for number, key, cells in table.keyed_lines():
                place = f"{table.place}, row {number}"
                written = _saved_values(cells, columns, place)
                mark = written.pop(CHECKED).strip().lower()
                if key not in by_key:
                    review.removed[key] = written
                    continue
                try:
                    if mark not in _UNTICKED:
                        answer = _answer(written, mark, by_key[key], outputs)
                        if review.answers.setdefault(key, answer) != answer:
                            raise ValueError(
                                f"it is a copy of row {review.numbers[key]} with another answer. "
                                "Delete one of them."
                            )
                except ValueError as error:
                    mistakes.append(f"{place}: {error}")
                review.numbers.setdefault(key, number)
        if len(mistakes) > _MISTAKES_SHOWN:
            mistakes[_MISTAKES_SHOWN:] = [f"And {len(mistakes) - _MISTAKES_SHOWN:,} more."]
        if mistakes:
            raise InputError("\n".join(mistakes))
        return review

    def add(self, items: Sequence[Item], outputs: Mapping[str, Field]) -> int:
        """Add these rows at the end, after a `read`, and return the number of the first."""
        records = []
        for item in items:
            record = {_input_column(name, outputs): cell for name, cell in item.inputs.items()}
            record |= {name: to_cell(item.proposed.get(name)) for name in outputs}
            records.append(record | {CHECKED: "", KEY: item.key})
        inputs = dict.fromkeys(_input_column(name, outputs) for i in items for name in i.inputs)
        names = [*inputs, *outputs, CHECKED, KEY]
        path = self.path.resolve()
        try:
            self._refuse_if_open()
            before = self._content()
            tables = self._tables()
            table = tables[0] if tables else self._file.start(names, len(inputs))
            columns = {name: table.needed_column(name) for name in names}
            placed = [{columns[name]: cell for name, cell in each.items()} for each in records]
            first, content = self._file.extend(table, placed, outputs)
            if before:
                # This fails if the file is read-only, or if Windows holds it for another program.
                path.open("r+b").close()
                _back_up(path)
            write_whole(path, content, before)
        except OSError as error:
            raise Error(
                f"Cannot add rows to {self.path}: {error.strerror or error}. If it is open in a "
                "spreadsheet program, save it and close it. Then run again; nothing is lost."
            ) from None
        return first

    def _content(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _tables(self) -> list[_Table]:
        try:
            if not self._content():
                return []
            tables = self._file.tables(self._words)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror or error}.") from None
        if not tables:
            raise InputError(
                f"{self.path} has no header with the columns {CHECKED!r} and {KEY!r}. If it is "
                "your review sheet, put them back. Otherwise name a file that does not exist yet."
            )
        return tables

    def _refuse_if_open(self) -> None:
        """The program would not show the new rows, and its next save would drop them."""
        name = self.path.name
        # Excel's lock file, with and without the name's first letters, and LibreOffice's.
        for lock in f"~${name}", f"~${name[2:]}", f".~lock.{name}#":
            if self.path.with_name(lock).exists():
                raise Error(
                    f"{self.path} is open in a spreadsheet program, and rows must be added to it. "
                    f"Save it, close it, and run again. If it is not open, delete {lock}."
                )


def _back_up(path: Path) -> None:
    """An earlier backup is kept too, since it may be all that is left of a damaged sheet."""
    backup = Path(f"{path}.bak")
    if backup.exists():
        older = (Path(f"{path}.{number}.bak") for number in itertools.count(1))
        backup.rename(next(name for name in older if not name.exists()))
    shutil.copy(path, backup)


def write_whole(path: Path, content: bytes, before: bytes | None = None) -> None:
    """Replace the file in one step. If `before` is given, the file must still hold that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = Path(f"{path}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if before is not None and path.exists() and path.read_bytes() != before:
            raise Error(f"{path} was saved while rows were being added. Run again.")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_outputs(outputs: Mapping[str, Field]) -> None:
    for name in outputs:
        if fold_name(name) in (CHECKED, KEY):
            raise ConfigurationError(f"The sheet has its own column {name!r}. Rename that output.")


def _input_column(name: str, outputs: Mapping[str, Field]) -> str:
    is_taken = fold_name(name) in map(fold_name, (*outputs, CHECKED, KEY))
    return f"input_{name}" if is_taken else name


def _accented_words(texts: Iterable[str]) -> set[str]:
    words = (word for text in texts if not text.isascii() for word in _WORD.findall(text))
    return {word for word in words if not word.isascii()}


def _saved_values(
    cells: Sequence[str | None], columns: Mapping[str, int], place: str
) -> dict[str, str]:
    for name, column in columns.items():
        if cells[column] is None:
            raise InputError(
                f"{place}: the formula for {name} has no saved value. Open the workbook in a "
                "spreadsheet program, and save it."
            )
    return {name: cells[column] or "" for name, column in columns.items()}


def _answer(
    cells: Mapping[str, str], mark: str, item: Item, outputs: Mapping[str, Field]
) -> dict[str, Any]:
    answer = {}
    for name, field in outputs.items():
        try:
            answer[name] = from_cell(cells[name], field, item.proposed.get(name, ...))
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
    if mark in _DOUBTFUL and answer == item.proposed:
        raise ValueError(
            f"{CHECKED} is {mark!r}, but nothing was corrected. Correct the row, or put an x there "
            "if it is right, or empty that cell to come back to it."
        )
    return answer


def _check_order(table: _Table, items: Mapping[str, Item], outputs: Mapping[str, Field]) -> None:
    """Sorting only some columns would give each row the label of another."""
    names = dict.fromkeys(name for item in items.values() for name in item.inputs)
    for name in names:
        column = table.column(_input_column(name, outputs))
        if column is None:
            continue
        known = {item.inputs.get(name, "").strip() for item in items.values()} - {""}
        for number, key, cells in table.keyed_lines():
            text = (cells[column] or "").strip()
            if key not in items or text not in known:
                continue
            if not is_same(text, items[key].inputs.get(name, "").strip()):
                raise InputError(
                    f"{table.place}, row {number}: its {name} belongs to a row with another {KEY}. "
                    "If it was edited, or the sheet was sorted without all its columns, undo that."
                )


def _table_in(place: str, grid: Sequence[Sequence[str | None]], title: str = "") -> _Table | None:
    for index, cells in enumerate(grid[:_HEADER_WITHIN]):
        if {CHECKED, KEY} <= set(map(fold_name, cells)):
            return _Table(place, grid, index, title)
    return None


class _Csv:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = ""
        self._encoding = "utf-8"
        self._is_encoding_known = True
        self._separator = ","

    def tables(self, words: Set[str]) -> list[_Table]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        self._decode(self._path.read_bytes(), words)
        text = list(io.StringIO(self._text, newline=""))
        for separator in _SEPARATORS:
            top = csv.reader(text[:_HEADER_WITHIN], delimiter=separator, skipinitialspace=True)
            if _table_in("", list(top)):
                self._separator = separator
                table = _table_in(str(self._path), self._grid(text))
                return [table] if table else []
        return []

    def _decode(self, content: bytes, words: Set[str]) -> None:
        """A few accents fit many code pages. The right one gives back the words that we wrote."""
        guess = encoding_of(content)
        is_unicode = guess.lower().startswith("utf")
        texts = {}
        for encoding in [guess] if is_unicode else [guess, *_CODE_PAGES]:
            with contextlib.suppress(UnicodeError):
                texts[encoding] = content.decode(encoding).lstrip("\ufeff")
        if not texts:
            raise InputError(f"{self._path} is not text. Save it as CSV in UTF-8.")
        found = {encoding: len(words & _accented_words([text])) for encoding, text in texts.items()}
        self._encoding = max(found, key=found.__getitem__)
        self._is_encoding_known = is_unicode or found[self._encoding] > 0
        self._text = texts[self._encoding]

    def _grid(self, text: list[str]) -> list[list[str]]:
        grid = []
        reader = csv.reader(text, delimiter=self._separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                grid.append([cell[1:] if _GUARDED.match(cell) else cell for cell in cells])
        except csv.Error:
            raise InputError(
                f"{self._path}, row {len(grid) + 1}: a quote is out of place or never closed."
            ) from None
        return grid

    def start(self, names: list[str], inputs: int) -> _Table:
        self._text = self._written([names])
        return _Table(str(self._path), [names], 0)

    def extend(
        self, table: _Table, records: list[dict[int, str]], outputs: Mapping[str, Field]
    ) -> tuple[int, bytes]:
        """The number of the first new row, and the file's new content."""
        first = len(table.grid) + 1
        width = len(table.grid[table.header])
        rows = [[record.get(column, "") for column in range(width)] for record in records]
        text = self._text
        if not text.endswith(("\r", "\n")):
            text += "\r\n"
        added = self._written(rows)
        text += added
        if not (self._is_encoding_known or added.isascii()):
            raise InputError(
                f"The encoding of {self._path} is not clear. Save it as CSV in UTF-8, so that rows "
                "can be added to it."
            )
        if not self._encoding.lower().startswith("utf-8"):
            with contextlib.suppress(UnicodeError):
                return first, text.encode(self._encoding)
        # Without the mark at its start, Excel would not read it as UTF-8.
        return first, text.encode("utf-8-sig")

    def _written(self, rows: list[list[str]]) -> str:
        text = io.StringIO(newline="")
        writer = csv.writer(text, delimiter=self._separator)
        writer.writerows(map(as_csv_cell, row) for row in rows)
        return text.getvalue()


def _openpyxl() -> Any:
    return import_extra("openpyxl", "xlsx")


class _Workbook:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._book: Any = None

    def _load(self, **options: bool) -> Any:
        openpyxl = _openpyxl()
        content = io.BytesIO(self._path.read_bytes())
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles.
                return openpyxl.load_workbook(content, **options)
        except Exception as error:  # Zip and XML errors have no common base.
            raise InputError(f"Cannot read {self._path} as a workbook: {error}") from None

    def tables(self, words: Set[str]) -> list[_Table]:
        values = self._load(data_only=True)
        self._book = self._load(rich_text=True)
        tables = []
        for page in values.worksheets:
            formulas = self._book[page.title]
            grid = [[_text(cell, formulas) for cell in row] for row in page.iter_rows()]
            place = str(self._path)
            if len(values.worksheets) > 1:
                place += f", sheet {page.title!r}"
            if table := _table_in(place, grid, page.title):
                tables.append(table)
        return tables

    def start(self, names: list[str], inputs: int) -> _Table:
        openpyxl = _openpyxl()
        self._book = openpyxl.Workbook()
        table = _Table(str(self._path), [names], 0)
        page = self._book.active
        page.title = table.title
        page.freeze_panes = "A2"
        for column, name in enumerate(names):
            cell = _put(page, 1, column, name)
            cell.font = openpyxl.styles.Font(bold=True)
            page.column_dimensions[cell.column_letter].width = 60 if column < inputs else 22
        return table

    def extend(
        self, table: _Table, records: list[dict[int, str]], outputs: Mapping[str, Field]
    ) -> tuple[int, bytes]:
        page = self._book[table.title]
        # Programs save empty rows below the last one, which would hide ours far down.
        first = 1 + max(n for n, cells in enumerate(table.grid, 1) if set(cells) != {""})
        last = first + len(records) - 1
        for row, record in enumerate(records, first):
            page.row_dimensions[row].hidden = False
            for column, text in record.items():
                _put(page, row, column, text)
        for name, field in outputs.items():
            letter = page.cell(first, table.needed_column(name) + 1).column_letter
            _add_drop_down(page, f"{letter}{first}:{letter}{last}", list(choices(field.annotation)))
        if page.auto_filter.ref:
            page.auto_filter.ref = re.sub(r"\d+$", str(last), page.auto_filter.ref)
        content = io.BytesIO()
        self._book.save(content)
        return first, content.getvalue()


def _text(cell: Any, formulas: Any) -> str | None:
    written = formulas.cell(cell.row, cell.column)
    if cell.value is None and cell.data_type == "n" and written.data_type == "f":
        # Our own save drops the formulas' values, and LibreOffice writes every boolean as one.
        return {"=TRUE()": "TRUE", "=FALSE()": "FALSE"}.get(written.value)
    return cell_text(cell)


def _put(page: Any, row: int, column: int, text: str) -> Any:
    cell = page.cell(row, column + 1)
    if text:
        cell.value = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
        cell.data_type = "s"  # Or text that begins with "=" would be a formula.
    cell.number_format = "@"  # What the person types stays text too.
    cell.alignment = _openpyxl().styles.Alignment(wrap_text=True, vertical="top")
    return cell


def _add_drop_down(page: Any, cells: str, allowed: list[str]) -> None:
    listed = ",".join(allowed)
    can_be_listed = not any(set(each) & set(',"') for each in allowed)
    if allowed and can_be_listed and len(listed) <= _LONGEST_DROP_DOWN:
        rule = _openpyxl().worksheet.datavalidation.DataValidation
        page.add_data_validation(rule("list", f'"{listed}"', allow_blank=True, sqref=cells))
