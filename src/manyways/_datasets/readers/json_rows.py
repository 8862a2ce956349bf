"""JSONL and JSON, whichever of the two a file really is."""

import contextlib
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..._errors import InputError
from ..._runtime.row import Row, find_column
from .options import Options
from .text import lines

_NOT_SPACE = re.compile(r"\S")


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
