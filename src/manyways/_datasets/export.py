"""A results file as a table in input order: CSV or Parquet."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from .._checks import import_extra
from .._errors import ConfigurationError, Error, InputError
from .._files import refuse_to_overwrite
from .._protocols import Json
from .._result import Result
from .._runtime.row import Row
from .._text import fold_name, read_number, to_json
from .checkpoint import Checkpoint
from .lines import as_record

SUFFIXES = (".csv", ".parquet")

_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_Column = tuple[str, str]  # the part of a line, and the name in it
_Cells = dict[_Column, Any]
_PARTS = ("inputs", "outputs", "result")
_WHERE_THEY_APPLY = ("votes", "stage", "failed_attempts", "fallback_replies", "program")


def check_export(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ConfigurationError(f"Cannot export to {path}: name a .csv or .parquet file.")
    if path.suffix.lower() == ".parquet":
        import_extra("pyarrow", "parquet")
    refuse_to_overwrite(path)


def export(lines: Callable[[], Iterable[Json]], path: Path, headers: Mapping[str, str]) -> None:
    """`headers` gives the input's own spelling of its columns."""
    kinds: dict[_Column, set[type]] = {}
    for cells in _cells(lines()):
        for column, value in cells.items():
            found = kinds.setdefault(column, set())
            if type(value) is int and abs(value) > 2**53:  # A float column would round it.
                found.add(str)
            elif value is not None:
                found.add(type(value))
    names = column_names(kinds)
    names |= {c: headers.get(n, n) for c, n in names.items() if c[0] == "inputs"}
    partial = path.with_name(f"{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() == ".csv":
            _write_csv(_cells(lines()), names, partial)
        else:
            _write_parquet(_cells(lines()), names, kinds, partial)
        partial.replace(path)
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror or error}. Run again to retry."
        ) from None


def column_names(columns: Iterable[_Column]) -> dict[_Column, str]:
    """In the table's order. A name that is taken gets its part in front, as in `output_text`."""
    names: dict[_Column, str] = {}
    for column in sorted(columns, key=lambda column: _PARTS.index(column[0])):
        name = column[1]
        while fold_name(name) in map(fold_name, names.values()):
            name = f"{column[0].removesuffix('s')}_{name}"
        names[column] = name
    return names


def lines_for(rows: Iterable[Row | InputError], checkpoint: Checkpoint) -> Iterator[Json]:
    """One for each of the input's rows, whether or not it has been run."""
    for index, row in enumerate(rows):
        if isinstance(row, InputError):
            entry = checkpoint.claim(index, None)
            line = as_record(Result(index=index, inputs={}, error=row), entry.recorded)
        else:
            entry = checkpoint.claim(index, row)
            line = entry.line or as_record(Result(index=index, inputs=row), entry.recorded)
            if entry.line is None:
                line["error"] = "Not run yet."
        if not checkpoint.has_other_programs:
            line.pop("program", None)
        yield line


def _cells(lines: Iterable[Json]) -> Iterator[_Cells]:
    for line in lines:
        line["result"] = line.get("result") or _result_columns(line)
        yield {(part, name): value for part in _PARTS for name, value in (line[part] or {}).items()}


def _result_columns(line: Json) -> Json:
    columns = {name: line[name] for name in ("index", "reward", "stop_reason", "error")}
    cost = line["usage"]["cost"]
    columns["cost"] = None if cost is None or line["usage"].get("unpriced") else round(cost, 12)
    if "confidence" in line:
        columns["confidence"] = _rounded(line["confidence"])
    for name, confidence in line.get("field_confidence", {}).items():
        columns[f"{name}_confidence"] = _rounded(confidence)
    return columns | {name: line[name] for name in _WHERE_THEY_APPLY if name in line}


def _rounded(confidence: float) -> float:
    """Probabilities crowd just below 1, and need more digits there to keep their order."""
    return round(confidence, 3 if confidence < 0.99 else 9)


def as_csv_cell(value: Any) -> Any:
    text = to_json(value) if isinstance(value, list | dict) else value
    # The apostrophe keeps a spreadsheet from running text as a formula.
    is_risky = isinstance(text, str) and text.lstrip(" ").startswith(_FORMULA)
    return f"'{text}" if is_risky and read_number(text) is None else text


def _write_csv(rows: Iterator[_Cells], names: dict[_Column, str], path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_csv_cell, names.values()))
        writer.writerows([as_csv_cell(cells.get(column)) for column in names] for cells in rows)


def _write_parquet(
    rows: Iterator[_Cells], names: dict[_Column, str], kinds: dict[_Column, set[type]], path: Path
) -> None:
    arrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")
    plain = ({bool}, arrow.bool_()), ({int}, arrow.int64()), ({int, float}, arrow.float64())
    types = {
        column: next((t for fits, t in plain if found and found <= fits), arrow.string())
        for column, found in kinds.items()
    }

    def cell(column: _Column, value: Any) -> Any:
        as_is = value is None or isinstance(value, str) or types[column] != arrow.string()
        return value if as_is else to_json(value)

    schema = arrow.schema([(names[c], types[c]) for c in names])
    with parquet.ParquetWriter(path, schema) as writer:
        while part := list(islice(rows, 2000)):
            columns = {names[c]: [cell(c, cells.get(c)) for cells in part] for c in names}
            writer.write_table(arrow.Table.from_pydict(columns, schema))
