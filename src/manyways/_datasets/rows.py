"""Rows from any source, and the inputs that a module takes from each."""

import ast
import contextlib
import datetime
import json
import math
import os
import re
import unicodedata
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Sized,
)
from decimal import Decimal
from functools import partial
from typing import Any, cast

from .._checks import suggestion
from .._errors import InputError
from .._jsonable import jsonable
from .._modules.description import describe
from .._modules.module import Module
from .._prediction import Prediction
from .._runtime.row import Row, copied, find_column
from .._signature.fields import Field
from .._text import read_number
from .readers import FileRows, with_errors

# A column is taken to be misspelt if none of this many rows at the start has it.
_LOOKAHEAD = 20
_PANDAS_BLANKS = ("NAType", "NaTType")
_FULL_WIDTH = re.compile("[\uff10-\uff19]")
_EXAMPLES = {
    int: "a whole number like 1234",
    float: "a number like 1234.5",
    Decimal: "a number like 1234.5",
    bool: "true or false",
    datetime.date: "a date like 2026-01-31",
    datetime.datetime: "a time like 2026-01-31 09:30",
}


class Source:
    """Rows, read one at a time. One that is unreadable comes as an InputError."""

    def __init__(self, rows: Any, required: list[str]) -> None:
        if isinstance(rows, str | os.PathLike):
            raise InputError(f"To read a file, pass mw.read_rows({os.fspath(rows)!r}).")
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable | AsyncIterable):
            raise InputError(
                f"rows must be an iterable of dicts, or a data frame; got a {type(rows).__name__}. "
                "From a dataset with splits, pick one; from a lazy frame, collect it."
            )
        self.total = len(rows) if isinstance(rows, Sized) else None
        self._required = required
        self._rows: Iterator[Any] | AsyncIterator[Any] = (
            aiter(rows) if isinstance(rows, AsyncIterable) else _iterate(rows, required)
        )
        self._is_async = isinstance(rows, AsyncIterable)
        self._opened_here = not isinstance(rows, Iterator)
        # Gives all the rows once more, where reading them does not use them up.
        self.again: Callable[[], Iterator[Row]] | None = None
        if isinstance(rows, Sized | FileRows) and not isinstance(rows, AsyncIterable | Iterator):
            self.again = partial(_again, rows, required)
        self._ahead: list[Row | InputError] = []

    async def check_columns(self) -> None:
        missing = list(self._required)
        columns = dict[str, None]()
        while missing and len(self._ahead) < _LOOKAHEAD:
            row = await self._read()
            if row is None:
                break
            self._ahead.append(row)
            if isinstance(row, Row):
                missing = [name for name in missing if find_column(name, row) is None]
                columns |= dict.fromkeys(map(str, row))
        if missing and self._ahead:
            if not columns and isinstance(self._ahead[0], InputError):
                raise self._ahead[0]
            raise missing_column(missing[0], list(columns))

    async def next(self) -> Row | InputError | None:
        return self._ahead.pop(0) if self._ahead else await self._read()

    async def _read(self) -> Row | InputError | None:
        rows: Any = self._rows
        row = await anext(rows, ...) if self._is_async else next(rows, ...)
        return None if row is ... else _as_row(row)

    async def aclose(self) -> None:
        if self._opened_here and isinstance(self._rows, Generator):  # a user's is theirs to close
            self._rows.close()


def missing_column(name: str, columns: list[str]) -> InputError:
    return InputError(
        f"The rows have no column {name!r}.{suggestion(name, columns)} "
        f"They have: {', '.join(columns)}.",
        permanent=True,
    )


def _as_row(row: Any) -> Row | InputError:
    if isinstance(row, dict) and not any(map(_is_blank, row.values())):
        return Row(row)
    if isinstance(row, Prediction) or (hasattr(row, "keys") and hasattr(row, "__getitem__")):
        cells = row if isinstance(row, Prediction) else dict(row).items()
        return Row({name: None if _is_blank(cell) else cell for name, cell in cells})
    if isinstance(row, InputError):
        return row
    return InputError(f"A row must be a dict of columns, not a {type(row).__name__}.")


def _again(rows: Any, required: list[str]) -> Iterator[Row]:
    for row in map(_as_row, _iterate(rows, required)):
        yield row if isinstance(row, Row) else Row()


def _iterate(rows: Any, required: list[str]) -> Iterator[Any]:
    if isinstance(rows, FileRows):
        return with_errors(rows, required)
    if hasattr(rows, "iter_rows"):  # polars
        return iter(cast(Iterable[Any], rows.iter_rows(named=True)))
    if hasattr(rows, "itertuples"):  # pandas
        slices = (rows.iloc[start : start + 1000] for start in range(0, len(rows), 1000))
        return (row for part in slices for row in part.to_dict("records"))
    return iter(cast(Iterable[Any], rows))


def _is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return False
    return math.isnan(cell) if isinstance(cell, float) else type(cell).__name__ in _PANDAS_BLANKS


def required_inputs(*modules: Module) -> list[str]:
    """The names of the columns that rows must have for all of these modules."""
    fields = [pair for module in modules for pair in (describe(module).inputs or {}).items()]
    return list(dict.fromkeys(name for name, field in fields if field.required))


def inputs_from(row: Row, fields: Mapping[str, Field] | None) -> dict[str, Any]:
    """The columns that the module names, as its types. With no names known, all of them."""
    if fields is None:
        return {name: copied(cell) for name, cell in row.items()}
    inputs: dict[str, Any] = {}
    for name, field in fields.items():
        # A copy, or a module that changes its input would make this another row.
        cell = copied(row.get(name))
        takes_text = field.annotation in (..., str)
        is_empty = cell is None or (isinstance(cell, str) and not cell.strip() and not takes_text)
        if not is_empty:
            inputs[name] = _as_input(name, cell, field)
        elif field.required:
            if not _takes_none(field):
                raise InputError(f"Missing input {name!r}: its cell is empty.")
            inputs[name] = None
    return inputs


def _as_input(name: str, cell: Any, field: Field) -> Any:
    if field.annotation is not ...:
        value = converted(cell, field)
    else:  # text in a signature, and anything at all for a user's own `forward`
        value = _as_written(cell) if field.is_input else cell
    # A signature checks its inputs itself, but a function would be handed the text.
    if (
        isinstance(value, str)
        and isinstance(field.annotation, type)
        and field.annotation in _EXAMPLES
    ):
        example = _EXAMPLES[field.annotation]
        raise InputError(f"Invalid input {name}: write {cell!r:.100} as {example}.")
    # pydantic would read a spreadsheet's day number, or 20260102, as seconds since 1970.
    if isinstance(value, datetime.date) and re.fullmatch(r"\d{1,8}(\.\d*)?", str(cell)):
        raise InputError(f"Invalid input {name}: write {cell!r} as a date like 2026-01-31.")
    return value


def _takes_none(field: Field) -> bool:
    with contextlib.suppress(Exception):
        field.adapter.validate_python(None)
        return True
    return False


def converted(cell: Any, field: Field) -> Any:
    """A cell that does not fit is left as it is, for the module to name in its error."""
    if isinstance(cell, Iterator):
        return cell
    if hasattr(cell, "tolist") and not hasattr(cell, "iloc"):
        cell = cell.tolist()
    with contextlib.suppress(Exception):
        return field.adapter.validate_python(cell)
    with contextlib.suppress(Exception):
        return field.adapter.validate_python(cell.strip())
    with contextlib.suppress(Exception):
        if isinstance(cell, str):  # a list or a model, written in one cell
            return field.adapter.validate_json(cell)
        plain = jsonable(_as_written(cell))
        if not isinstance(plain, list | dict):
            text = plain if isinstance(plain, str) else json.dumps(plain)
            return field.adapter.validate_python(text)
    with contextlib.suppress(Exception):  # as pandas writes a list, or a person a number
        plain = _read_amount(cell)
        return field.adapter.validate_python(ast.literal_eval(cell) if plain is None else plain)
    return cell


def _read_amount(text: str) -> Decimal | None:
    """A number as a sheet shows it, such as 3.5%, $1,200.00, or (40.00) or 40.00- if negative."""
    usual = unicodedata.normalize("NFKC", text) if _FULL_WIDTH.search(text) else text
    bare = "".join(each for each in usual if unicodedata.category(each) != "Sc").strip()
    if bare.endswith("-"):
        bare = f"-{bare[:-1]}"
    if bare.startswith("(") and bare.endswith(")"):
        bare = f"-{bare[1:-1].strip()}"
    number = read_number(bare.removesuffix("%"))
    return number / 100 if number and bare.endswith("%") else number


def _as_written(cell: Any) -> Any:
    """pandas holds whole numbers as floats once a cell is empty, and days as midnights."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    if isinstance(cell, datetime.datetime) and cell.timetz() == datetime.time():
        return cell.date()
    return cell


async def usable_rows(rows: Any, modules: Sequence[Module]) -> tuple[dict[int, Row], list[str]]:
    """The rows that every module can take, by their index, and a note about any others."""
    fields = [describe(module).inputs for module in modules]
    usable: dict[int, Row] = {}
    skipped: list[InputError] = []
    async with contextlib.aclosing(Source(rows, required_inputs(*modules))) as source:
        await source.check_columns()
        while (row := await source.next()) is not None:
            try:
                if isinstance(row, InputError):
                    raise row
                for each in fields:
                    inputs_from(row, each)
                usable[len(usable) + len(skipped)] = row
            except InputError as error:
                skipped.append(error)
    if not usable:
        raise skipped[0] if skipped else InputError("There are no rows to run.")
    if not skipped:
        return usable, []
    return usable, [f"Rows left out as unusable: {len(skipped):,}. First: {skipped[0]}"]
