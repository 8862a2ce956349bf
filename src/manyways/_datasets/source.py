"""Rows from any source: a file, a data frame, or any iterable, plain or async."""

import math
import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from functools import partial
from typing import Any, cast

from .._checks import suggestion
from .._errors import InputError
from .._prediction import Prediction
from .._runtime.row import Row, find_column
from .readers import FileRows, with_errors

# A column is taken to be misspelt if none of this many rows at the start has it.
_LOOKAHEAD = 20
_PANDAS_BLANKS = ("NAType", "NaTType")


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
        rows = self._rows
        row = next(rows, ...) if isinstance(rows, Iterator) else await anext(rows, ...)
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
    return (isinstance(cell, float) and math.isnan(cell)) or type(cell).__name__ in _PANDAS_BLANKS
