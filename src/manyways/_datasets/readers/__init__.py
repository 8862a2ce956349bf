"""read_rows: a file's rows, as people really save them."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..._checks import import_extra, whole_number
from ..._errors import InputError
from ..._runtime.row import Row
from .tables import read_delimited
from .text import Options, detect_encoding, read_json_rows
from .workbook import read_workbook


def read_parquet(options: Options) -> Iterator[Row | InputError]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(options.path) as file:
            for part in file.iter_batches(batch_size=256):
                yield from map(Row, part.to_pylist())
    except ValueError as error:
        raise InputError(f"Cannot read {options.path} as Parquet: {error}") from None


_READERS: dict[str, Callable[[Options], Iterator[Row | InputError]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json_rows),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
    ".parquet": read_parquet,
}


@dataclass(frozen=True)
class FileRows:
    """Each iteration reads the file anew, a row at a time."""

    options: Options = field(repr=False)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row in with_errors(self):
            if isinstance(row, InputError):
                raise row
            yield row


def with_errors(
    rows: FileRows, wanted: Sequence[str] = ()
) -> Generator[Row | InputError, None, None]:
    """A row that cannot be read comes as its error. `wanted` columns mark the header."""
    options = replace(rows.options, wanted=wanted)
    try:
        yield from _READERS[options.path.suffix.lower()](options)
    except OSError as error:
        raise InputError(f"Cannot read {options.path}: {error.strerror or error}.") from None


def read_rows(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    encoding: str | None = None,
    header_line: int | None = None,
    sheet: str | None = None,
) -> FileRows:
    """The rows of a JSONL, JSON, CSV, TSV, XLSX or Parquet file, as dicts, read lazily.

    The options are needed only for a file that is ambiguous, and its error says which to give.

    A line above the header is skipped only if it clearly is a title. Headers are trimmed and
    lower-cased, but `row["ID"]` still works, and a column with no name is called like `column_3`.
    A JSON file may hold a list of rows, an object around one, or any layout that pandas writes; it
    is loaded whole. A line or a cell can have up to 32,000,000 characters.

    Args:
        path: The file. Its suffix says which format it has.
        separator: The character between the cells of a CSV or TSV file, or "tab".
        encoding: The encoding of a text file, such as "cp1252".
        header_line: The number of the line that holds the column names, counting from 1.
        sheet: The name of the sheet to read from a workbook.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file at {file}.")
    if file.suffix.lower() not in _READERS:
        raise InputError(f"Cannot read {file}: its name must end in one of {', '.join(_READERS)}.")
    separator = "\t" if separator in ("tab", "\\t") else separator
    if separator is not None and len(separator) != 1:
        raise InputError(f"separator must be one character, or 'tab'; got {separator!r}.")
    if header_line is not None:
        whole_number("header_line", header_line)
    if not encoding and _READERS[file.suffix.lower()] in (read_json_rows, read_delimited):
        encoding = detect_encoding(file)  # once, since a reader makes several passes
    return FileRows(Options(file, separator, encoding, header_line, sheet))
