"""The rows that a command line names."""

import asyncio
import contextlib
import functools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .._datasets.inputs import required_inputs
from .._datasets.readers import read_rows, with_errors
from .._datasets.source import Source
from .._errors import ConfigurationError, InputError
from .._modules.description import describe
from .._modules.module import Module
from .._runtime.row import Row, find_column
from .._text import fold_name
from .options import pairs


@dataclass(kw_only=True)
class InputFile:
    """The file's rows, for these modules."""

    modules: Sequence[Module]
    source: Path
    limit: int | None
    maps: Sequence[str]
    match: str | None
    separator: str | None
    encoding: str | None
    header_line: int | None
    sheet: str | None

    def __post_init__(self) -> None:
        self._columns = pairs("--map", self.maps)
        fields = [describe(module).inputs for module in self.modules]
        for name in self._columns:
            if all(each and name not in each for each in fields):
                raise ConfigurationError(f"--map: the program has no input {name!r}.")
        unmapped = [name for name in required_inputs(*self.modules) if name not in self._columns]
        self._wanted = [*unmapped, *self._columns.values(), *([self.match] if self.match else [])]

    def __iter__(self) -> Iterator[Row | InputError]:
        return self.rows()

    def __len__(self) -> int:
        return self._count

    @functools.cached_property
    def _count(self) -> int:
        return sum(1 for _ in self.rows())

    def check_columns(self) -> None:
        with contextlib.closing(self._as_written()) as rows:
            try:
                asyncio.run(Source(rows, self._wanted).check_columns())
            except InputError as error:
                raise InputError(f"{error} To rename one, use --map INPUT=COLUMN.") from None

    def rows(self) -> Generator[Row | InputError, None, None]:
        with contextlib.closing(self._as_written()) as rows:
            for row in rows:
                yield _renamed(row, self._columns) if isinstance(row, Row) else row

    def _as_written(self) -> Generator[Row | InputError, None, None]:
        file = read_rows(
            self.source,
            separator=self.separator,
            encoding=self.encoding,
            header_line=self.header_line,
            sheet=self.sheet,
        )
        self.headers = file.options.headers
        with contextlib.closing(with_errors(file, self._wanted)) as rows:
            yield from islice(rows, self.limit)


def _renamed(row: Row, columns: Mapping[str, str]) -> Row:
    """The row with a column for each input in `columns`, copied from the one that it names."""
    taken = {fold_name(name) for name in columns}
    kept = {name: cell for name, cell in row.items() if fold_name(name) not in taken}
    mapped = {name: row[c] for name, c in columns.items() if find_column(c, row) is not None}
    return Row(kept | mapped)
