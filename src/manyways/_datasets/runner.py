"""batch and as_completed: run a module over rows, holding only those in flight."""

import contextlib
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel
import anyio.to_thread

from .._agent.records import RowRuns
from .._agent.state import Decisions, check_decisions
from .._checks import number, one_of, whole_number
from .._details import Call
from .._errors import (
    BudgetExceeded,
    ConfigurationError,
    Error,
    InputError,
    LMTimeoutError,
    Paused,
    source_of_error,
)
from .._modules.description import describe
from .._modules.module import Module, ModuleLike, as_module
from .._result import Result
from .._runtime.bridge import call_in_progress
from .._runtime.budget import spent
from .._runtime.loops import Group, Items, Signal, task_group
from .._runtime.rank import Backlog, Rank
from .._runtime.records import Work
from .._runtime.row import Row
from .._runtime.scope import current, enter, threads_for
from .._text import error_text
from .checkpoint import Checkpoint, Entry, opened
from .fingerprint import OnChange, check_on_change
from .outage import PATIENCE, Outages
from .program import all_models
from .progress import Progress
from .row_call import (
    call_row,
    fails_every_row,
    gave_no_verdict,
    is_forbidden,
    is_unreachable,
    was_cut_short,
)
from .rows import Source, required_inputs
from .summary import first_few

# A fault that may be one row's own is taken to be every row's once this many show it.
_ENOUGH_ROWS = 20
_NOTES_SHOWN = 3
GRACE_SECONDS = 5.0
_GRACE_TICK = 0.05
_ROWS_WITHOUT_A_PAUSE = 256
ROWS_AT_ONCE = 64
BATCH_API_ROWS = 50_000


@dataclass
class RowsJob:
    module: ModuleLike
    rows: Any
    concurrency: int | None
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool | None = None
    max_errors: int | None = None
    patience: float = PATIENCE
    on_change: OnChange = "error"
    decisions: Decisions | None = None
    # For callers that know more than the rows do, or have more to do for each row.
    unit: str = "rows"
    # Whether these are all the rows that there are, so that saved ones beyond them are outdated.
    is_whole: bool = False
    # Whether the rows are a selection that may differ between runs, so that a new one is no edit.
    is_selection: bool = False
    then: Callable[[Result], Awaitable[Result]] | None = None
    # In place of `call_row`, for rows that run somewhere else.
    call: Callable[[int, Row, RowRuns | None], Awaitable[Result]] | None = None
    # Called in place of running a row, with its index, the row, and a function that runs it.
    around: Callable[[int, Row, Callable[[], Awaitable[Result]]], Awaitable[Result]] | None = None
    # Whether a row has succeeded in another part of the same job.
    proven: Callable[[], bool] = lambda: False
    # Closing it starts no more rows. Stopping it ends the run after a short grace.
    backlog: Backlog = field(default_factory=Backlog)
    # Whether a spent budget starts no more rows. Otherwise each of the rest fails.
    ends_with_budget: bool = False


Supervisor: TypeAlias = Callable[[RowsJob], AbstractAsyncContextManager[None]]
# A command's block around each job that it starts through the public API. It may amend the job.
supervisor: ContextVar[Supervisor | None] = ContextVar("manyways.supervisor", default=None)


class _Outbox:
    """Results on their way to the reader. A row keeps its slot until its result has been taken.

    So a slow reader holds the run back. A semaphore and a stream would double a resume's time.
    """

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._results = deque[Result]()
        self._ending: BaseException | None = None
        self._change: anyio.Event | None = None

    async def reserve(self) -> None:
        while not self._free:
            await self._changed()
        self._free -= 1

    def put(self, result: Result) -> None:
        self._results.append(result)
        self._notify()

    async def take(self) -> Result:
        """Results as they finish, and then the error that stopped the run, if one did."""
        while not self._results:
            if self._ending:
                raise self._ending
            await self._changed()
        self._free += 1
        self._notify()
        return self._results.popleft()

    def end(self, error: Exception | None) -> None:
        self._ending = error or StopAsyncIteration()
        self._notify()

    def close(self) -> None:
        self._results.clear()
        self.end(Error("Read the results of as_completed inside its `with` block."))

    async def _changed(self) -> None:
        self._change = self._change or anyio.Event()
        await self._change.wait()

    def _notify(self) -> None:
        if self._change:
            self._change.set()
            self._change = None


class _Runner:
    def __init__(self, job: RowsJob) -> None:
        self._job = job
        self._module = as_module(job.module)
        self._call_here = partial(call_row, self._module, describe(self._module).inputs)
        self._width = rows_at_once(job.concurrency, self._module)
        self._batched = _uses_batch_api(self._module)
        # The requests of each row in flight.
        self._calls: dict[int, list[Call]] = {}
        self._patience = number("patience", job.patience, least=0)
        if job.max_errors is not None:
            whole_number("max_errors", job.max_errors, least=0)
        one_of("progress", job.progress, (None, True, False))
        check_on_change(job.on_change)
        self._decisions = {} if job.decisions is None else job.decisions
        check_decisions(self._decisions)
        if self._decisions and job.checkpoint is None:
            raise ConfigurationError("decisions needs the checkpoint that holds the paused rows.")
        self._source = Source(job.rows, required_inputs(self._module))
        self._outbox = _Outbox(self._width)
        self._backlog = job.backlog
        self._rank = Rank(current().rank, on_unpark=lambda: None)
        self._rank.promote()
        self._progress = Progress(self._source.total, self._waiting, job.unit)
        self._checkpoint: Checkpoint | None = None
        self._has_read_all = False
        self._stopped_by: Exception | None = None
        self._successes = 0
        self._errors = 0
        self._unreachable = 0
        # The first rows that failed because they do not fit the program or its metric.
        self._misfits = 0
        # The rows that have timed out since the last success.
        self._timeouts = 0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Items[Result]]:
        job = self._job
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(call_in_progress())
            stack.callback(self._outbox.close)
            stack.push_async_callback(self._source.aclose)
            await self._source.check_columns()
            if supervise := supervisor.get():
                await stack.enter_async_context(supervise(job))
            if job.checkpoint is not None:
                build = partial(
                    Checkpoint, job.checkpoint, self._module, job.on_change, self._source.again
                )
                self._checkpoint = await stack.enter_async_context(opened(build))
                self._checkpoint.warns_of_edits = not job.is_selection
                stack.push_async_callback(self._tidy, self._checkpoint)
            await stack.enter_async_context(self._progress.shown(job.progress))
            async with task_group() as group:
                group.start_soon(self._feed)
                yield Items(self._outbox.take)
                group.cancel_scope.cancel()

    async def _tidy(self, checkpoint: Checkpoint) -> None:
        tidy = partial(checkpoint.tidy, rest_is_gone=self._job.is_whole and self._has_read_all)
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(tidy)

    def _waiting(self) -> list[str]:
        notes = first_few(list(self._backlog.notes.values()), _NOTES_SHOWN)
        if not notes and self._rank.parked:
            notes.append(f"{self._rank.parked:,} waiting for quota")
        return notes

    async def _feed(self) -> None:
        supervisor.set(None)  # A batch that a row starts is the program's own.
        threads = threads_for(self._width > 1)
        scope = enter(rank=self._rank, backlog=self._backlog, judged=self._module, threads=threads)
        outages = Outages(
            self._backlog, self._patience, (*current().ledgers, self._progress.probes)
        )
        with scope, outages.waited_out(), Work() as work:
            async with task_group() as watching:
                async with task_group() as rows:
                    watching.start_soon(self._cancel_after_grace, rows)
                    try:
                        await self._start_rows(rows)
                    except Exception as error:  # the source broke; rows in flight still finish
                        self._stopped_by = self._stopped_by or error
                    self._backlog.close()
                watching.cancel_scope.cancel()
            if self._stopped_by is None and not self._backlog.stopping:
                work.finish()
        self._outbox.end(self._stopped_by)

    async def _cancel_after_grace(self, rows: Group) -> None:
        """Once the run is stopping, replies that are on their way get a short time to arrive."""
        changed = Signal()
        self._backlog.listeners.add(changed.set)
        while not self._backlog.stopping:
            await changed.wait()
            changed.clear()
        with anyio.move_on_after(0 if self._batched else GRACE_SECONDS):
            # A row that has its reply may still have to be scored and saved. Rows on Ray show
            # no requests here, so they always get the whole time.
            while self._job.call or any(self._calls.values()):  # noqa: ASYNC110
                await anyio.sleep(_GRACE_TICK)
        rows.cancel_scope.cancel()

    async def _start_rows(self, group: Group) -> None:
        index = 0
        while (row := await self._source.next()) is not None:
            await self._outbox.reserve()
            if not self._backlog.waiting:
                return
            self._start_row(group, index, row)
            index += 1
            if index % _ROWS_WITHOUT_A_PAUSE == 0:
                await anyio.lowlevel.checkpoint()
        self._has_read_all = True

    def _start_row(self, group: Group, index: int, row: Row | InputError) -> None:
        # A task for each saved row would make a resume slow.
        checkpoint = None if self._job.then else self._checkpoint
        if (
            checkpoint
            and isinstance(row, Row)
            and (done := checkpoint.restore_in_place(index, row))
        ):
            result, passed = done
            self._progress.add_earlier(passed)
            self._outbox.put(result)
            return
        entry, restored = self._look_up(index, row)
        if checkpoint and restored and not restored.error:
            self._deliver(restored)
        else:
            group.start_soon(self._serve, index, row, entry, restored)

    def _look_up(self, index: int, row: Row | InputError) -> tuple[Entry | None, Result | None]:
        if self._checkpoint is None:
            return None, None
        if isinstance(row, InputError):
            return self._checkpoint.claim(index, None), None
        entry = self._checkpoint.claim(index, row)
        return entry, self._checkpoint.restore(entry, row)

    async def _serve(
        self, index: int, row: Row | InputError, entry: Entry | None, result: Result | None
    ) -> None:
        calls = self._calls[index] = []
        try:
            with enter(ledgers=(*current().ledgers, calls)):
                if result is None or await self._can_go_on(result, entry):
                    result = await self._run_row(index, row, entry)
                try:
                    if self._job.then:
                        result = await self._job.then(result)
                finally:  # it is paid for, even if the run stops now
                    calls.clear()
                    self._deliver(result)
            self._count(result)
            if self._job.ends_with_budget and was_cut_short(result) and spent(current().accounts):
                self._backlog.close()
        except Exception as error:
            if not self._backlog.stopping:
                self._stopped_by = self._stopped_by or error
                self._backlog.stop()
        finally:
            # A row that did not finish has no result, but its requests were still made.
            self._progress.spent(call.usage for call in self._calls.pop(index))

    async def _can_go_on(self, restored: Result, entry: Entry | None) -> bool:
        """Whether it is a paused row that has a decision, or that someone has resumed."""
        if not (isinstance(restored.error, Paused) and self._checkpoint and entry):
            return False
        if any(self._decisions.get(call.id) is not None for call in restored.error.calls):
            return True
        return await self._checkpoint.was_continued(entry)

    async def _run_row(self, index: int, row: Row | InputError, entry: Entry | None) -> Result:
        checkpoint = self._checkpoint
        runs = checkpoint.runs_of(entry, self._decisions) if checkpoint and entry else None
        if isinstance(row, InputError):
            result = Result(index=index, inputs={}, error=row)
        else:
            call = partial(self._job.call or self._call_here, index, row, runs)
            result = await (self._job.around(index, row, call) if self._job.around else call())
        if result.error and fails_every_row(result.error):
            raise result.error
        if checkpoint and entry:
            return await checkpoint.save(entry, result, runs)
        return result

    def _deliver(self, result: Result) -> None:
        self._progress.add(result)
        self._outbox.put(result)

    def _count(self, result: Result) -> None:
        error = result.error
        most = self._job.max_errors
        if error is None or isinstance(error, Paused):
            if not result.restored:
                self._successes += 1
                self._timeouts = 0
            return
        self._errors += 1
        if is_unreachable(error) or is_forbidden(error):
            self._unreachable += 1
        if isinstance(error, LMTimeoutError):
            self._timeouts += 1
        if self._timeouts >= _ENOUGH_ROWS:  # each may be billed, so we do not go through the file
            error.add_note(f"The run was stopped, since {_ENOUGH_ROWS} rows in a row timed out.")
            raise error
        if result.index < _ENOUGH_ROWS:
            in_metric = result.prediction is not None and not isinstance(error, BudgetExceeded)
            in_users_code = bool(source_of_error(error)) and not gave_no_verdict(error)
            is_misfit = isinstance(error, InputError) and error.permanent
            if in_metric or in_users_code or is_misfit:
                self._misfits += 1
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
    return BATCH_API_ROWS if _uses_batch_api(module) else ROWS_AT_ONCE


def _uses_batch_api(module: Module) -> bool:
    return any(lm.description.batched for lm in all_models(module))


def run(job: RowsJob) -> AbstractAsyncContextManager[Items[Result]]:
    return _Runner(job).running()


def as_completed(
    module: ModuleLike,
    rows: Any,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: OnChange = "error",
    decisions: Mapping[str, bool | str | None] | None = None,
) -> AbstractAsyncContextManager[Items[Result]]:
    """Like `batch`, but yields each result as it finishes, and holds only the rows in flight.

    ```python
    async with mw.as_completed(module, rows) as results:
        async for result in results:
            print(result.index)
    ```

    Args:
        module: What to run on each row.
        rows: The rows, as for `batch`.
        concurrency: The most rows that run at the same time, as for `batch`.
        checkpoint: A file that keeps finished rows, so that a second run does not pay for them
            again.
        progress: Whether to show progress, as for `batch`.
        max_errors: Stop once this many rows have failed.
        patience: The seconds to wait for a provider's outage to end before stopping.
        on_change: What to do with saved rows if the program has changed since: "error" raises
            `ConfigurationError`, "redo" runs them again, and "keep" keeps them.
        decisions: Continues the checkpoint's paused rows. It is as for `ReAct.resume`, except that
            it approves each call only once, however often the batch is run.
    """
    return run(RowsJob(**locals()))


async def batch(
    module: ModuleLike,
    rows: Any,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: OnChange = "error",
    decisions: Mapping[str, bool | str | None] | None = None,
) -> list[Result]:
    """Run a module on each row, and return one result for each, in input order.

    A row's error is in its result. An error that would fail every row, such as a bad key, is
    raised, with the finished results as its `results`. So is one that the first 20 rows all get
    from their inputs or a reward. The run also stops if 20 rows cannot reach the server before any
    succeeds, or if 20 in a row time out.

    Args:
        module: What to run on each row.
        rows: An iterable or async iterable of dicts, a data frame, or what `read_rows` returns.
            Columns are matched to the module's inputs by name.
        concurrency: The most rows that run at the same time. The default is 64, or 50,000 with a
            Batch API.
        checkpoint: A file that keeps finished rows, so that a second run does not pay for them
            again.
        progress: By default a progress bar shows in a terminal or a notebook. True also reports
            progress in a log, and False shows nothing.
        max_errors: Stop once this many rows have failed.
        patience: The seconds to wait for a provider's outage to end before stopping.
        on_change: What to do with saved rows if the program has changed since: "error" raises
            `ConfigurationError`, "redo" runs them again, and "keep" keeps them.
        decisions: Continues the checkpoint's paused rows. It is as for `ReAct.resume`, except that
            it approves each call only once, however often the batch is run.
    """
    return await collect(RowsJob(**locals()))


async def collect(job: RowsJob) -> list[Result]:
    finished: list[Result] = []
    try:
        async with run(job) as results:
            async for result in results:
                finished.append(result)
    except Exception as error:
        vars(error)["results"] = finished
        raise
    finally:
        finished.sort(key=lambda result: result.index)
    return finished
