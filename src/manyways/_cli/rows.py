"""The rows that a command line names, and how they are run."""

import asyncio
import contextlib
import functools
import gc
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

from .._datasets.journal import Journal
from .._datasets.readers import FileRows, read_rows, with_errors
from .._datasets.rows import Source, required_inputs
from .._datasets.runner import BATCH_API_ROWS, ROWS_AT_ONCE, RowsJob, supervisor
from .._errors import ConfigurationError, InputError
from .._modules.description import describe
from .._modules.module import Module
from .._runtime.budget import Budget
from .._runtime.row import Row, find_column
from .._runtime.scope import context
from .._text import fold_name
from .console import interrupt_on_signals, say, stop_gently
from .options import budget_from, pairs, pick

T = TypeVar("T")

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@dataclass(kw_only=True)
class InputFile:
    """The file's rows, for these modules."""

    modules: Sequence[Module]
    source: Path
    limit: int | None
    maps: Sequence[str]
    match: str | None = None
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
        self._wanted = [*unmapped, *self._columns.values()]
        if self.match:
            self._wanted.append(self.match)

    def __iter__(self) -> Iterator[Row | InputError]:
        return self.rows()

    def __len__(self) -> int:
        return self._count

    @functools.cached_property
    def _count(self) -> int:
        return sum(1 for _ in self._as_written())

    def check(self) -> None:
        """Counting reads the file through once, so that a broken one costs nothing."""
        if not len(self):
            raise InputError(f"{self.source} has no rows.")
        self.check_columns()

    def check_columns(self) -> None:
        with contextlib.closing(self._as_written()) as rows:
            try:
                asyncio.run(Source(rows, self._wanted).check_columns())
            except InputError as error:
                if not error.permanent:  # It is the file's fault, and no column is missing.
                    raise
                raise InputError(f"{error} To rename one, use --map INPUT=COLUMN.") from None

    def rows(self) -> Generator[Row | InputError, None, None]:
        return self._mapped() if self._columns else self._as_written()

    def _mapped(self) -> Generator[Row | InputError, None, None]:
        with contextlib.closing(self._as_written()) as rows:
            for row in rows:
                yield _renamed(row, self._columns) if isinstance(row, Row) else row

    def _as_written(self) -> Generator[Row | InputError, None, None]:
        with contextlib.closing(with_errors(self._file, self._wanted)) as rows:
            yield from islice(rows, self.limit)

    @functools.cached_property
    def _file(self) -> FileRows:
        file = read_rows(
            self.source,
            separator=self.separator,
            encoding=self.encoding,
            header_line=self.header_line,
            sheet=self.sheet,
        )
        self.headers = file.options.headers
        return file


def _renamed(row: Row, columns: Mapping[str, str]) -> Row:
    """The row with a column for each input in `columns`, copied from the one that it names."""
    taken = {fold_name(name) for name in columns}
    kept = {name: cell for name, cell in row.items() if fold_name(name) not in taken}
    mapped = {name: row[c] for name, c in columns.items() if find_column(c, row) is not None}
    return Row(kept | mapped)


@dataclass(kw_only=True)
class RunOptions:
    """How rows are run: how many at a time, where, and until when."""

    concurrency: int | None
    max_errors: int | None
    patience: float
    quiet: bool
    ray: bool
    actors: int | None
    budget: Budget
    batch_api: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        return pick(cls, options, budget=budget_from(options))

    def __post_init__(self) -> None:
        if self.actors and not self.ray:
            raise ConfigurationError("--actors goes with --ray.")
        if self.ray and self.budget != Budget():
            raise ConfigurationError(
                "A budget is counted in one process, so it cannot go with --ray. Bound the job "
                "with --limit and --param max_tokens=N, and see its highest cost with --dry-run."
            )

    @property
    def width(self) -> int:
        """How many rows may ask a live model at once."""
        return self.concurrency or ROWS_AT_ONCE

    def arguments(self) -> dict[str, Any]:
        """For `batch`, and the other functions that take its options."""
        # The runner cannot tell that a model which is built inside a function will be batched.
        default = BATCH_API_ROWS if self.batch_api else None
        return {
            "concurrency": self.concurrency or default,
            "progress": not self.quiet,
            "max_errors": self.max_errors,
            "patience": self.patience,
        }

    def connect(self) -> None:
        """`run` does this too. Call it first if something would be lost by a failure to join."""
        if self.ray:
            from ..ray import connect

            connect()
            interrupt_on_signals()  # Ray has put in its own.

    def run(
        self, main: Callable[[], Awaitable[T]], home: str | None, *, is_whole: bool = False
    ) -> T:
        """Run `main` under the budget. Its batches go on Ray if asked, and stop gently on a signal.

        Args:
            main: It calls `batch`, or another function that runs rows.
            home: The name of the Python module that holds the program.
            is_whole: Whether each batch has all the rows, so that saved ones beyond them are stale.
        """

        @contextlib.asynccontextmanager
        async def supervise(job: RowsJob) -> AsyncIterator[None]:
            job.is_whole = job.is_whole or is_whole
            job.ends_with_budget = True
            with stop_gently(job.backlog.stop):
                async with self._placed(job, home):
                    yield

        async def supervised() -> T:
            supervisor.set(supervise)
            with context(budget=self.budget):
                return await main()

        self.connect()
        # By default the collector keeps going over the index of the saved rows, and finds nothing.
        usual = gc.get_threshold()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            return asyncio.run(supervised())
        finally:
            gc.set_threshold(*usual)

    def _placed(self, job: RowsJob, home: str | None) -> AbstractAsyncContextManager[None]:
        if not self.ray or job.call:
            return contextlib.nullcontext()
        from ..ray._pool import on_actors

        return on_actors(job, home, self.actors)


def start_over(journal: Journal) -> None:
    with journal:
        if journal.start_over():
            say(f"The earlier results were moved to {journal.replaced_path.name}.")
