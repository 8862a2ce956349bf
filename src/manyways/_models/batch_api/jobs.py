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
from ..exchange import Unsent
from ..faults import Fault
from .files import JobFiles, JobRecord
from .services import Outcome, Service, State

T = TypeVar("T")

_log = logging.getLogger("manyways")

# A job is sent once this many ticks in a row have brought no request. Ticks, unlike a deadline,
# also stretch when the loop is busy starting rows.
_TICK_SECONDS = 0.25
_QUIET_TICKS = 4
_MOST_TICKS = 240
_FIRST_POLL = 1.0
_LONGEST_POLL = 60.0
# What an entry adds to a job around its body.
_ENVELOPE_BYTES = 200
_TRIES = 5


@dataclass(eq=False)
class Entry:
    key: str
    body: bytes
    # The limit that a budget set on its reply. It ends the entry's id, for a later run to read.
    limit: int | None
    backlog: Backlog | None
    id: str = ""
    picked_up: bool = False
    job: "BatchJob | None" = None
    outcome: Outcome | Exception | None = None
    ended: anyio.Event = field(default_factory=anyio.Event)

    @property
    def sent_limit(self) -> int | None:
        """The limit that it was really sent with, which may have been an earlier run's."""
        _, _, *limit = self.id.split("-")
        return int(limit[0]) if limit else None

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
    # Whether a request to create it got neither an id nor a clear refusal.
    unanswered: bool = False
    # The entries whose calls have finished. A restart asks again for every round of any other
    # call, so the record stays until all are here.
    finished: set[str] = field(default_factory=set)


class Jobs:
    """One model's jobs in one wire format, on one event loop."""

    def __init__(self, service: Service, files: JobFiles, path: str, stored: list[JobRecord]):
        self._service = service
        self._files = files
        self._path = path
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
            job, entry_id = earlier.popleft()
            entry.picked_up = True
            self._join(entry, job, entry_id)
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
        entry.job = job
        entry.id = entry_id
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
        quiet = 0
        count = len(self._pending)
        for _ in range(_MOST_TICKS):
            await anyio.sleep(_TICK_SECONDS)
            quiet = quiet + 1 if len(self._pending) == count else 0
            count = len(self._pending)
            if quiet == _QUIET_TICKS:
                return

    def _send_one(self) -> None:
        job = BatchJob(JobRecord(path=self._path, entries=[]))
        size = 0
        bodies: dict[str, bytes] = {}
        for entry in list(self._pending)[: self._most_entries]:
            size += len(entry.body) + _ENVELOPE_BYTES
            if bodies and size > self._service.most_bytes:
                break
            del self._pending[entry]
            entry.job = job
            entry.id = f"{entry.key}-{uuid.uuid4().hex[:12]}"
            if entry.limit:
                entry.id += f"-{entry.limit}"
            job.waiting.add(entry)
            bodies[entry.id] = entry.body
        job.record.entries = list(bodies)
        job.following = anyio.CancelScope()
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
                    await self._create(job, bodies)
                    bodies.clear()
                elif job.record.id is None:
                    await self._recover_after_restart(job.record)
                state = await self._wait(job, show)
                if state is not None:
                    routes = state.results or []
                    job.outcomes = await _persisting(partial(self._service.results, routes))
                    job.otherwise = state.otherwise
                    self._end(job)
        except Exception as error:
            may_exist = not bodies or job.unanswered or job.record.id
            failure = self._fate_unknown(job.record, error) if may_exist else error
            for entry in job.waiting:
                self._unclaimed[entry.key].append((job, entry.id))
                entry.end(_for_each_waiter(failure))
            job.waiting.clear()
            if not may_exist:
                self._forget(job)
        finally:
            if job.following is scope:
                job.following = None
            for backlog in backlogs:
                backlog.notes.pop(job, None)

    async def _create(self, job: BatchJob, bodies: dict[str, bytes]) -> None:
        record = job.record
        record.account = await self._service.account()
        record.input_file = await _persisting(partial(self._service.upload, bodies), _TRIES)
        await anyio.to_thread.run_sync(self._files.save, record)

        async def create() -> None:
            if job.unanswered:  # The answer may have been lost, and not the request.
                await self._recover(record)
            try:
                record.id = record.id or await self._service.create(record, bodies)
            except Exception as error:
                job.unanswered = job.unanswered or not _is_refusal(error)
                raise

        await _persisting(create, _TRIES)
        await anyio.to_thread.run_sync(self._files.save, record)

    async def _recover(self, record: JobRecord) -> None:
        record.id = await self._service.find(record, [job.record.id for job in self._jobs])
        await anyio.to_thread.run_sync(self._files.save, record)

    async def _recover_after_restart(self, record: JobRecord) -> None:
        await _persisting(partial(self._recover, record))
        # A key sees only its own project's jobs, so another key's list proves nothing.
        if record.id is None and record.account not in (None, await self._service.account()):
            raise Error("It was sent with another API key, and this key cannot see it.")

    def _fate_unknown(self, record: JobRecord, error: Exception) -> Error:
        """It is no LMError, or a fallback or another attempt would pay for the requests again."""
        name = record.id or "that was being sent"
        return Error(
            f"Cannot tell what became of the batch job {name}, so its {len(record.entries):,} "
            "requests were not sent again. To collect it, run again with the API key that sent it. "
            f"If the provider has no such job, delete {self._files.path(record)}. The cause: "
            f"{error_text(error, 300)}",
            permanent=True,
        )

    async def _wait(self, job: BatchJob, show: Callable[[str], None]) -> State | None:
        """Its last state, or None if nobody is left to wait for it."""
        pause = _FIRST_POLL
        state = State("lost", [], Outcome("lost"))
        while job.waiting and job.record.id:
            await anyio.sleep(pause)
            state = await _persisting(partial(self._service.state, job.record.id))
            if state.results is not None:
                return state
            show(state.text)
            pause = min(pause * 1.5, _LONGEST_POLL)
        return state if job.waiting else None

    def _end(self, job: BatchJob) -> None:
        if job.otherwise.kind == "too large" and len(job.record.entries) > 1:
            self._most_entries = min(self._most_entries, len(job.record.entries) // 2)
            job.otherwise = Outcome("lost")
        waiting = job.waiting
        job.waiting = set()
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
            if fault.error.status == 404 and fault.detail is not None:
                # A new job, or its results, may take a moment to appear.
                tries = min(tries, _TRIES)
                fault.retry = True
            tries -= 1
            if not fault.retry or not tries:
                raise fault.error from None
            await anyio.sleep(fault.error.retry_after or pause)
            pause = min(pause * 2, _LONGEST_POLL)


def _is_refusal(error: Exception) -> bool:
    """Whether it is certain that the provider created nothing."""
    if isinstance(error, Unsent):
        return True
    status = error.error.status if isinstance(error, Fault) else None
    return status is not None and 300 <= status < 500 and status not in (408, 409)


def _for_each_waiter(error: Exception) -> Error:
    """Each call adds its details to its error, so they cannot share one."""
    if not isinstance(error, Error):
        return LMError(f"Cannot follow a batch job: {error_text(error, 200)}", permanent=True)
    own = type(error)(*error.args)
    vars(own).update(vars(error), permanent=is_permanent(error))
    return own
