"""A run's use of its journal: which rows are done, and saving the others."""

import os
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import anyio.to_thread

from .._errors import ConfigurationError
from .._modules.description import describe
from .._modules.module import Module
from .._protocols import Json
from .._result import Result
from .._runtime.row import Row
from .cells import changed_columns, record
from .fingerprint import fingerprint
from .fingerprint_v1 import fingerprint_v1, is_v1
from .journal import Journal
from .lines import from_line, is_kept, to_line
from .values import Rebuilder


class Checkpoint:
    def __init__(self, journal: Journal, module: Module) -> None:
        self._journal = journal
        outputs = describe(module).outputs
        self._program, self._rebuilder = fingerprint(module), Rebuilder(outputs)
        self._inputs = describe(module).inputs
        self._warned_of: set[str] = set()
        self._warned_of_a_change = False
        same = {self._program}
        if any(map(is_v1, journal.programs)):
            same.add(fingerprint_v1(module))
        if others := sorted(journal.programs.keys() - same):
            for other in others:
                if lacking := outputs.keys() - journal.programs[other] - {"reasoning"}:
                    raise ConfigurationError(
                        f"{journal.path} holds rows from {other}, which have no output "
                        f"{min(lacking)!r}. Name another file, or start over: delete it, or pass "
                        "--restart to the command."
                    )
            warnings.warn(
                f"{journal.path} holds rows from {' and '.join(others)}, and the program is now "
                f"{self._program}. Those rows are kept; start over to redo them.",
                stacklevel=2,
            )

    def record(self, row: Row) -> Json:
        recorded = record(row)
        for name, digest in recorded.get("digests", {}).items():
            if digest is None and name not in self._warned_of:
                self._warned_of.add(name)
                warnings.warn(
                    f"The column {name!r} holds something that a checkpoint cannot compare, such "
                    "as an iterator or a lambda, so a second run will pay for those rows again. "
                    "Give it plain data, or drop it.",
                    stacklevel=2,
                )
        return recorded

    def restore(self, index: int, row: Row, recorded: Json) -> Result | None:
        line = self._journal.get(index)
        if not (line and is_kept(line)):
            return None
        if not (changed := changed_columns(line, recorded, self._inputs)):
            return from_line(line, row, self._rebuilder)
        if not (self._warned_of_a_change or self._warned_of):
            self._warned_of_a_change = True
            warnings.warn(
                f"Row {index} no longer matches its line in {self._journal.path}: it differs in "
                f"{', '.join(map(repr, changed))}. Every such row will be paid for again.",
                stacklevel=2,
            )
        return None

    async def save(self, result: Result, recorded: Json) -> None:
        # The write does not wait, so no cancellation can lose a finished row.
        self._journal.append(result.index, to_line(result, recorded, self._program))
        await self._journal.commit()


@asynccontextmanager
async def open_checkpoint(
    path: str | os.PathLike[str] | None, module: Module
) -> AsyncIterator[Checkpoint | None]:
    if path is None:
        yield None
        return
    journal = await anyio.to_thread.run_sync(Journal, path)
    try:
        await anyio.to_thread.run_sync(journal.__enter__)
        try:
            yield await anyio.to_thread.run_sync(Checkpoint, journal, module)
        finally:
            with anyio.CancelScope(shield=True):
                report_set_aside(journal, await anyio.to_thread.run_sync(journal.compact))
    finally:
        journal.__exit__()  # not in a thread: even a second cancellation must release the lock


def report_set_aside(journal: Journal, count: int) -> None:
    if count:
        warnings.warn(
            f"{count} earlier lines of {journal.path} no longer match the input, and were moved "
            f"to {journal.replaced_path.name}.",
            stacklevel=2,
        )
