"""Run a module over rows, holding only those in flight."""

import contextlib
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from .._checks import one_of, whole_number
from .._errors import (
    BudgetExceeded,
    Error,
    InputError,
)
from .._modules.description import describe
from .._modules.module import Module, ModuleLike, as_module
from .._result import Result
from .._runtime.bridge import call_in_progress
from .._runtime.loops import Group, Items, task_group
from .._runtime.rank import Backlog, Rank
from .._runtime.row import Row
from .._runtime.scope import current, enter, finish
from .._text import error_text
from .inputs import required_inputs
from .program import all_models
from .progress import Progress
from .row_call import call_row, fails_every_row, is_unreachable
from .source import Source

# A fault that may be one row's own is taken to be every row's once this many show it.
_ENOUGH_ROWS = 20
_NOTES_SHOWN = 3
ROWS_AT_ONCE, BATCH_API_ROWS = 64, 50_000


@dataclass
class Job:
    module: ModuleLike
    rows: Any
    concurrency: int | None
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool | None = None
    max_errors: int | None = None
    # For callers that know more than the rows do, or have more to do for each row.
    total: int | None = None
    then: Callable[[Result], Awaitable[Result]] | None = None
    # In place of `call_row`, for rows that run somewhere else.
    call: Callable[[int, Row], Awaitable[Result]] | None = None
    # Whether a row has succeeded in another part of the same job.
    proven: Callable[[], bool] = lambda: False
    # Closing it starts no more rows.
    backlog: Backlog = field(default_factory=Backlog)


class _Runner:
    def __init__(self, job: Job) -> None:
        self._job, self._module = job, as_module(job.module)
        self._call = job.call or partial(call_row, self._module, describe(self._module).inputs)
        self._slots = anyio.Semaphore(rows_at_once(job.concurrency, self._module))
        if job.max_errors is not None:
            whole_number("max_errors", job.max_errors, least=0)
        one_of("progress", job.progress, (None, True, False))
        self._source = Source(job.rows, required_inputs(self._module))
        self._send, self._receive = anyio.create_memory_object_stream[Result](math.inf)
        self._backlog, self._rank = job.backlog, Rank(current().rank, on_unpark=lambda: None)
        self._rank.promote()
        total = self._source.total if job.total is None else job.total
        self._progress = Progress(total, waiting=self._waiting)
        self._checkpoint: Any = None
        self._stopped_by: Exception | None = None
        self._errors = self._unreachable = self._misfits = self._successes = 0

    async def _next(self) -> Result:
        """Results as they finish, and then the error that stopped the run, if one did."""
        try:
            result = await self._receive.receive()
        except anyio.EndOfStream:
            if self._stopped_by is None:
                raise StopAsyncIteration from None
            raise self._stopped_by from self._stopped_by.__cause__
        self._slots.release()  # only now, so that a slow reader holds the run back
        return result

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Items[Result]]:
        job = self._job
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(call_in_progress())
            stack.enter_context(self._receive)
            stack.enter_context(self._send)
            stack.push_async_callback(self._source.aclose)
            await self._source.check_columns()
            if job.checkpoint is not None:
                from .checkpoint import open_checkpoint

                opened = open_checkpoint(job.checkpoint, self._module)
                self._checkpoint = await stack.enter_async_context(opened)
            await stack.enter_async_context(self._progress.shown(job.progress))
            async with task_group() as group:
                group.start_soon(self._feed)
                yield Items(self._next)
                group.cancel_scope.cancel()

    def _waiting(self) -> list[str]:
        notes = list(self._backlog.notes.values())
        if len(notes) > _NOTES_SHOWN:
            notes[_NOTES_SHOWN:] = [f"and {len(notes) - _NOTES_SHOWN:,} more"]
        return notes or ([f"{self._rank.parked:,} waiting for quota"] if self._rank.parked else [])

    async def _feed(self) -> None:
        own: list[Callable[[], None]] = []
        on_finish = own if current().on_finish is None else current().on_finish
        with self._send, enter(rank=self._rank, backlog=self._backlog, on_finish=on_finish):
            async with task_group() as group:
                try:
                    await self._start_rows(group)
                except Exception as error:  # the source broke; rows in flight still finish
                    self._stopped_by = self._stopped_by or error
                self._backlog.close()
            if self._stopped_by is None:
                finish(own)

    async def _start_rows(self, group: Group) -> None:
        index = 0
        while (row := await self._source.next()) is not None:
            await self._slots.acquire()
            if not self._backlog.waiting:
                return
            group.start_soon(self._serve, group, index, row)
            index += 1

    async def _serve(self, group: Group, index: int, row: Row | InputError) -> None:
        try:
            result = await self._result_for(index, row)
            try:
                if self._job.then:
                    result = await self._job.then(result)
            finally:  # it is paid for, even if the run stops now
                self._progress.add(result)
                self._send.send_nowait(result)
            self._count(result)
        except Exception as error:
            self._stopped_by = self._stopped_by or error
            group.cancel_scope.cancel()

    async def _result_for(self, index: int, row: Row | InputError) -> Result:
        checkpoint = self._checkpoint
        recorded = checkpoint and checkpoint.record(row if isinstance(row, Row) else Row())
        if isinstance(row, InputError):
            result = Result(index=index, inputs={}, error=row)
        else:
            restored = checkpoint and checkpoint.restore(index, row, recorded)
            result = restored or await self._call(index, row)
        if result.error and fails_every_row(result.error):
            raise result.error
        if checkpoint and not result.restored:
            await checkpoint.save(result, recorded)
        return result

    def _count(self, result: Result) -> None:
        error, most = result.error, self._job.max_errors
        if error is None:
            self._successes += not result.restored
            return
        self._errors += 1
        self._unreachable += is_unreachable(error)
        if result.index < _ENOUGH_ROWS:
            in_metric = result.prediction is not None and not isinstance(error, BudgetExceeded)
            self._misfits += in_metric or (isinstance(error, InputError) and error.permanent)
        alike = max(self._misfits, 0 if self._successes else self._unreachable)
        if alike >= _ENOUGH_ROWS and not self._job.proven():
            error.add_note(f"The run was stopped, since its first {_ENOUGH_ROWS} rows all failed.")
            raise error
        if most is not None and self._errors >= most:
            raise Error(
                f"Stopped at max_errors={most}. Row {result.index} failed with {error_text(error)}"
            ) from error


def rows_at_once(given: int | None, module: Module) -> int:
    """A Batch API takes hours for a job of any size, so by default it gets as large ones as fit."""
    if given is not None:
        return whole_number("concurrency", given)
    batched = any(lm.description.batched for lm in all_models(module))
    return BATCH_API_ROWS if batched else ROWS_AT_ONCE


def run(job: Job) -> contextlib.AbstractAsyncContextManager[Items[Result]]:
    return _Runner(job).running()
