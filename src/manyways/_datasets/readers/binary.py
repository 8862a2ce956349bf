"""XLSX and Parquet, whose libraries are extras."""

import contextlib
import datetime
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from ..._checks import import_extra
from ..._errors import InputError
from ..._runtime.row import Row
from .options import Options
from .table import SAMPLE, Record, find_header, to_rows

# How a workbook writes a control character, such as a carriage return.
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff])_")


def read_parquet(options: Options) -> Iterator[Row | InputError]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(options.path) as file:
            for part in file.iter_batches(batch_size=256):
                yield from map(Row, part.to_pylist())
    except ValueError as error:
        raise InputError(f"Cannot read {options.path} as Parquet: {error}") from None


def read_workbook(options: Options) -> Iterator[Row | InputError]:
    with contextlib.ExitStack() as stack:
        book = _open(options, stack, values=True)
        formulas = cache(partial(_open, options, stack, values=False))
        tables = []
        for sheet in book.worksheets:
            if sheet.title == options.sheet or (
                not options.sheet and sheet.sheet_state == "visible"
            ):
                records = _records(sheet, formulas)
                sample = list(islice(records, SAMPLE))
                header = find_header(sample, options)
                if header:
                    tables.append((sheet.title, header, chain(sample, records), len(sample)))
        # A cover sheet, or one of notes, does not count beside one with the columns or a table.
        tables = [t for t in tables if t[1].has(options.wanted)] or tables
        tables = [t for t in tables if t[1].width > 1 and t[3] > 1] or tables
        if len(tables) > 1 or (options.sheet and options.sheet not in book.sheetnames):
            raise InputError(f"{options.path} has the sheets {book.sheetnames}. Name the sheet.")
        for _, header, table, _ in tables:
            yield from to_rows(table, header, options, ragged=True)


def _open(options: Options, stack: contextlib.ExitStack, *, values: bool) -> Any:
    openpyxl = import_extra("openpyxl", "xlsx")
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles that we do not read
            book = openpyxl.load_workbook(options.path, read_only=True, data_only=values)
    except Exception as error:  # zip and XML errors have no common base
        raise InputError(f"Cannot read {options.path} as a workbook: {error}") from None
    stack.callback(book.close)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record them wrongly, which would hide rows
    return book


def _records(sheet: Any, formulas: Callable[[], Any]) -> Iterator[Record]:
    written = None
    for line, cells in enumerate(sheet.iter_rows(), 1):
        problem = None
        # Only a second reading tells a formula that was never worked out from a styled blank.
        blanks = [c for c in cells if c.value is None and c.data_type == "n" and hasattr(c, "row")]
        if blanks:
            written = written or enumerate(formulas()[sheet.title].iter_rows(), 1)
            twins = next(row for number, row in written if number == line)
            unsaved = [c.coordinate for c in blanks if twins[c.column - 1].data_type == "f"]
            if unsaved:
                problem = (
                    f"the formula in {unsaved[0]} has no saved value. Open the workbook in a "
                    "spreadsheet program, and save it."
                )
        yield Record(line, [_text(cell) for cell in cells], problem)


def _text(cell: Any) -> str:
    """What the same cell would hold in a CSV file."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value % 1 == 0 and abs(value) < 1e16:
        padded = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else _ESCAPE.sub(lambda m: chr(int(m[1], 16)), str(value))
