"""Waiting requests become jobs, and each job is followed until its results are in."""

import logging
import math
import uuid
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import anyio
import anyio.to_thread

from ..._errors import Error, LMError, is_permanent
from ..._runtime.loops import start_in_background
from ..._runtime.rank import Backlog
from ..._text import error_text
from ..faults import Fault
from .files import JobFiles, JobRecord
from .services import Outcome, Service, State

T = TypeVar("T")

_log = logging.getLogger("manyways")

# A job is sent once this many ticks in a row have brought no request. Ticks, unlike a deadline,
# also stretch when the loop is busy starting rows.
_TICK_SECONDS, _QUIET_TICKS, _MOST_TICKS = 0.25, 4, 240
_FIRST_POLL, _LONGEST_POLL = 1.0, 60.0
# What an entry adds to a job around its body.
_ENVELOPE_BYTES = 200
_TRIES = 5


@dataclass(eq=False)
class Entry:
    key: str
    body: bytes
    backlog: Backlog | None
    id: str = ""
    picked_up: bool = False
    job: "BatchJob | None" = None
    outcome: Outcome | Exception | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)

    def end(self, outcome: Outcome | Exception) -> None:
        self.outcome = outcome
        self.ended.set()


@dataclass(eq=False)
class BatchJob:
    record: JobRecord
    waiting: set[Entry] = field(default_factory=set)
    # Once it has ended: the outcomes that nobody has taken yet.
    outcomes: dict[str, Outcome] | None = None
    otherwise: Outcome = field(default_factory=lambda: Outcome("expired"))
    following: anyio.CancelScope | None = None
    # The entries whose calls have finished. A restart asks again for every round of any other
    # call, so the record stays until all are here.
    finished: set[str] = field(default_factory=set)


class Jobs:
    """One model's jobs in one wire format, on one event loop."""

    def __init__(self, service: Service, files: JobFiles, path: str, stored: list[JobRecord]):
        self._service, self._files, self._path = service, files, path
        self._pending: dict[Entry, None] = {}
        self._gathering = False
        self._most_entries = service.most_entries
        self._jobs = [BatchJob(record) for record in stored if record.path == path]
        # Entries that were sent and that no request is waiting for, by the hash of their request.
        self._unclaimed = defaultdict[str, deque[tuple[BatchJob, str]]](deque)
        for job in self._jobs:
            for entry_id in job.record.entries:
                self._unclaimed[entry_id.partition("-")[0]].append((job, entry_id))

    async def run(self, entry: Entry) -> Outcome:
        """The outcome of an entry like this one that was sent earlier, or else of a new one."""
        earlier = self._unclaimed.get(entry.key)
        if earlier:
            entry.picked_up = True
            self._join(entry, *earlier.popleft())
        else:
            self._queue(entry)
        try:
            await entry.ended.wait()
        except BaseException:
            self._leave(entry)
            raise
        assert entry.outcome is not None
        if isinstance(entry.outcome, Exception):
            raise entry.outcome
        return entry.outcome

    def finished_with(self, job: BatchJob, entry_id: str) -> None:
        job.finished.add(entry_id)
        if len(job.finished) == len(job.record.entries):
            self._forget(job)

    def _forget(self, job: BatchJob) -> None:
        self._files.delete(job.record)
        self._jobs = [other for other in self._jobs if other is not job]
        for key in {entry_id.partition("-")[0] for entry_id in job.record.entries}:
            left = [each for each in self._unclaimed.pop(key, ()) if each[0] is not job]
            if left:
                self._unclaimed[key] = deque(left)

    def _queue(self, entry: Entry) -> None:
        entry.job = None
        self._pending[entry] = None
        if not self._gathering:
            self._gathering = True
            start_in_background(self._gather)

    def _join(self, entry: Entry, job: BatchJob, entry_id: str) -> None:
        entry.job, entry.id = job, entry_id
        if job.outcomes is not None:
            self._deliver(job, entry)
            return
        job.waiting.add(entry)
        if job.following is None:
            job.following = anyio.CancelScope()
            start_in_background(partial(self._follow, job, job.following, None))

    def _leave(self, entry: Entry) -> None:
        self._pending.pop(entry, None)
        job = entry.job
        if job is None or entry not in job.waiting:
            return
        job.waiting.remove(entry)
        self._unclaimed[entry.key].append((job, entry.id))
        if not job.waiting and job.following:
            if job.record.id:  # one that is being created carries on until its id is on disk
                job.following.cancel()
                job.following = None
            _log.warning(
                "The batch job %s is still running at the provider, and will be billed. Run the "
                "same program again to pick up its results.",
                job.record.id or "that was being sent",
            )

    async def _gather(self) -> None:
        try:
            while self._pending:
                await self._until_quiet()
                # Once the provider has refused a job as too large, they go one at a time.
                crowded = self._most_entries < self._service.most_entries
                while self._pending and not (crowded and any(job.waiting for job in self._jobs)):
                    self._send_one()
        finally:
            self._gathering = False

    async def _until_quiet(self) -> None:
        quiet, count = 0, len(self._pending)
        for _ in range(_MOST_TICKS):
            await anyio.sleep(_TICK_SECONDS)
            quiet, count = quiet + 1 if len(self._pending) == count else 0, len(self._pending)
            if quiet == _QUIET_TICKS:
                return

    def _send_one(self) -> None:
        job, size = BatchJob(JobRecord(path=self._path, entries=[])), 0
        bodies: dict[str, bytes] = {}
        for entry in list(self._pending)[: self._most_entries]:
            size += len(entry.body) + _ENVELOPE_BYTES
            if bodies and size > self._service.most_bytes:
                break
            del self._pending[entry]
            entry.job, entry.id = job, f"{entry.key}-{uuid.uuid4().hex[:12]}"
            job.waiting.add(entry)
            bodies[entry.id] = entry.body
        job.record.entries, job.following = list(bodies), anyio.CancelScope()
        self._jobs.append(job)
        start_in_background(partial(self._follow, job, job.following, bodies))

    async def _follow(
        self, job: BatchJob, scope: anyio.CancelScope, bodies: dict[str, bytes] | None
    ) -> None:
        backlogs = {entry.backlog for entry in job.waiting if entry.backlog}

        def show(state: str) -> None:
            for backlog in backlogs:
                backlog.notes[job] = f"a job of {len(job.record.entries):,} requests is {state}"

        try:
            with scope:
                if bodies:
                    show("being sent")
                    await self._create(job.record, bodies)
                    bodies.clear()
                elif job.record.id is None:
                    await _persisting(partial(self._recover, job.record))
                state = await self._wait(job, show)
                if state is not None:
                    routes = state.results or []
                    job.outcomes = await _persisting(partial(self._service.results, routes))
                    job.otherwise = state.otherwise
                    self._end(job)
        except Exception as error:
            for entry in job.waiting:
                self._unclaimed[entry.key].append((job, entry.id))
                entry.end(_for_each_waiter(error))
            job.waiting.clear()
            if job.record.id is None and isinstance(error, LMError) and error.status:
                self._forget(job)  # the provider said no, so there is no job
        finally:
            if job.following is scope:
                job.following = None
            for backlog in backlogs:
                backlog.notes.pop(job, None)

    async def _create(self, record: JobRecord, bodies: dict[str, bytes]) -> None:
        record.input_file = await _persisting(partial(self._service.upload, bodies), _TRIES)
        await anyio.to_thread.run_sync(self._files.save, record)
        asked = False

        async def create() -> None:
            nonlocal asked
            if asked:  # the answer may have been lost, and not the request
                await self._recover(record)
            asked = True
            record.id = record.id or await self._service.create(record, bodies)

        await _persisting(create, _TRIES)
        await anyio.to_thread.run_sync(self._files.save, record)

    async def _recover(self, record: JobRecord) -> None:
        record.id = await self._service.find(record, [job.record.id for job in self._jobs])
        await anyio.to_thread.run_sync(self._files.save, record)

    async def _wait(self, job: BatchJob, show: Callable[[str], None]) -> State | None:
        """Its last state, or None if nobody is left to wait for it."""
        pause, state = _FIRST_POLL, State("lost", [], Outcome("lost"))
        while job.waiting and job.record.id:
            await anyio.sleep(pause)
            try:
                state = await _persisting(partial(self._service.state, job.record.id))
            except LMError as error:
                if error.status != 404:
                    raise
                return State("lost", [], Outcome("lost"))
            if state.results is not None:
                return state
            show(state.text)
            pause = min(pause * 1.5, _LONGEST_POLL)
        return state if job.waiting else None

    def _end(self, job: BatchJob) -> None:
        if job.otherwise.kind == "too large" and len(job.record.entries) > 1:
            self._most_entries = min(self._most_entries, len(job.record.entries) // 2)
            job.otherwise = Outcome("lost")
        waiting, job.waiting = job.waiting, set()
        if job.otherwise.kind == "lost":
            self._forget(job)
        for entry in waiting:
            self._deliver(job, entry)

    def _deliver(self, job: BatchJob, entry: Entry) -> None:
        outcome = (job.outcomes or {}).pop(entry.id, job.otherwise)
        if outcome.kind == "lost":  # it was never run, so sending it again is no retry
            self._queue(entry)
        else:
            entry.end(outcome)


async def _persisting(action: Callable[[], Awaitable[T]], tries: float = math.inf) -> T:
    """A job that is running is paid for, so by default we never give up asking about it."""
    pause = _FIRST_POLL
    while True:
        try:
            try:
                return await action()
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                said = f"The Batch API's answer cannot be read: {error_text(error, 200)}"
                tries = min(tries, _TRIES)
                raise Fault(LMError(said, permanent=True), retry=True) from None
        except Fault as fault:
            tries -= 1
            if not fault.retry or not tries:
                raise fault.error from None
            await anyio.sleep(fault.error.retry_after or pause)
            pause = min(pause * 2, _LONGEST_POLL)


def _for_each_waiter(error: Exception) -> Error:
    """Each call adds its details to its error, so they cannot share one."""
    if not isinstance(error, Error):
        return LMError(f"Cannot follow a batch job: {error_text(error, 200)}", permanent=True)
    own = type(error)(*error.args)
    vars(own).update(vars(error), permanent=is_permanent(error))
    return own
