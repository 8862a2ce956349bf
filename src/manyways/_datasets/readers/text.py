"""What every reader is given, and the readers of text: its lines, JSONL and JSON."""

import contextlib
import json
import logging
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ..._errors import InputError
from ..._runtime.row import Row, find_column
from ..._text import MOST_BYTES_EXAMINED, encoding_of

MAX_ROW_CHARACTERS = 32_000_000

_log = logging.getLogger("manyways")
_FENCE = re.compile(r"```\w*\s*")
_STRAY = re.compile("[\udc80-\udcff]")
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Options:
    path: Path
    separator: str | None
    encoding: str | None
    header_line: int | None
    sheet: str | None
    wanted: Sequence[str] = ()
    # A reader fills this in: by each column's name, how the file spells it.
    headers: dict[str, str] = field(default_factory=dict, compare=False)

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")


def lines(options: Options) -> Generator[str, None, None]:
    encoding = options.encoding
    number = 0
    fenced = False
    try:
        # Bad bytes are let through as marks, so that the error can name their line.
        with options.path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
            read_line = partial(file.readline, MAX_ROW_CHARACTERS + 1)
            for number, line in enumerate(iter(read_line, ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise options.error(
                        number, f"it is over {MAX_ROW_CHARACTERS:,} characters long."
                    )
                if not line.isascii() and _STRAY.search(line):
                    raise options.error(number, f"it is not {encoding} text. Name its encoding.")
                if number == 1:  # text copied from a chat comes in a code fence
                    line = line.lstrip("\ufeff")
                    fenced = bool(_FENCE.fullmatch(line))
                is_fence = fenced and (number == 1 or line.strip() == "```")
                yield "\n" if is_fence else line
    except LookupError:
        raise InputError(f"{encoding!r} is not a known encoding.") from None
    except UnicodeError:
        raise options.error(number + 1, f"from here on it is not {encoding} text.") from None


def detect_encoding(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(MOST_BYTES_EXAMINED)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise InputError(f"{path} is not text; it may be a workbook or an archive.")
    encoding = encoding_of(head)
    if not encoding.lower().startswith("utf"):  # a few words may fit several code pages
        _log.warning("%s is read as %s. If that is wrong, name its encoding.", path, encoding)
    return encoding


def read_json_rows(options: Options) -> Iterator[Row | InputError]:
    with contextlib.closing(lines(options)) as text:
        start = list(islice(filter(str.strip, text), 2))
    whole_objects = [isinstance(_line(options, 0, line), Row) for line in start]
    one_line = len(start) == 1 and options.path.suffix.lower() == ".json"
    if any(whole_objects) and not one_line and not start[0].lstrip().startswith("["):
        for number, line in enumerate(lines(options), 1):
            if line.strip():
                yield _line(options, number, line)
    else:
        for number, value in enumerate(_document(options), 1):
            problem = f"{options.path}: item {number} is not an object of columns."
            yield Row(value) if isinstance(value, dict) else InputError(problem)


def _line(options: Options, number: int, line: str) -> Row | InputError:
    try:
        value = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        return options.error(number, f"it is not JSON ({getattr(error, 'msg', error)}).")
    return Row(value) if isinstance(value, dict) else options.error(number, "it is not an object.")


def _document(options: Options) -> list[Any]:
    """An array of rows, an object around one, or objects one after another."""
    text = "".join(lines(options))
    decoder = json.JSONDecoder()
    values = []
    start = _NOT_SPACE.search(text)
    try:
        while start:
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
            start = _NOT_SPACE.search(text, end)
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        reason = getattr(error, "msg", error)
        raise options.error(line, f"it is not JSON ({reason}).") from None
    if len(values) != 1:
        return values
    (value,) = values
    rows = _from_columns(value, options) if isinstance(value, dict) else None
    if rows is not None:
        return rows
    if isinstance(value, dict) and not _has_wanted(value, options):
        tables = [
            k for k, v in value.items() if v and isinstance(v, list) and isinstance(v[0], dict)
        ]
        if len(tables) > 1:
            raise options.error(1, f"{' and '.join(tables)} could each be the rows. Keep one.")
        if tables:
            return list(value[tables[0]])
    return value if isinstance(value, list) else [value]


def _from_columns(value: dict[str, Any], options: Options) -> list[Any] | None:
    """The rows of a table that is stored in one of the other ways that pandas has."""
    parts = list(value.values())
    lists = bool(parts) and all(isinstance(part, list) for part in parts)
    if lists and value.keys() - {"index"} == {"columns", "data"}:
        names = list(map(str, value["columns"]))
        return [
            dict(zip(names, cells, strict=True))
            if isinstance(cells, list) and len(cells) == len(names)
            else None
            for cells in value["data"]
        ]
    if lists and len(set(map(len, parts))) == 1:
        wrapped = all(part and isinstance(part[0], dict) for part in parts)
        rows = [dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True)]
        return None if wrapped else rows
    if not parts or not all(isinstance(part, dict) for part in parts):
        return None
    labels = dict.fromkeys(label for part in parts for label in part)
    if all(map(str.isdigit, value)) or _has_wanted(labels, options):
        return parts
    if all(map(str.isdigit, labels)):
        return [{name: part.get(label) for name, part in value.items()} for label in labels]
    raise options.error(
        1, "its keys could be rows or columns. Save a list of rows; in pandas, orient='records'."
    )


def _has_wanted(value: dict[str, Any], options: Options) -> bool:
    return bool(options.wanted) and all(find_column(name, value) for name in options.wanted)
