"""The one queue that every request passes, across event loops and threads.

`Limiter` decides whose turn it is, and its `Counts` decide whether there is room. These hold:

1. One lock guards the queues and the counts. Nothing awaits or calls a store while holding it.
2. Only the waiter whose turn it is can be let through. A request cannot overtake it just by being
   small enough to fit, so a large one cannot starve.
3. Whatever frees capacity calls `serve` before it lets go of the lock. `serve` takes the capacity
   on the waiter's behalf and only then wakes it, so a newcomer cannot get in between.
4. Capacity that was taken is given back exactly once: by `Permit.release`, or by the limiter if the
   waiter was cancelled or its event loop closed before it could wake.
"""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, Protocol, TypeVar

import anyio.lowlevel

from .._errors import QueueFullError
from .._runtime.loops import Signal, now
from .._runtime.rank import Rank, parked
from .._runtime.scope import current
from .headers import Reading, readings
from .quota import NOTHING, Admission, Load

# While rows of a batch are waiting, one in ten requests is theirs, so that no batch starves.
_LIVE_FOR_EACH_ROW = 9


class _HasTenant(Protocol):
    tenant: Hashable


W = TypeVar("W", bound=_HasTenant)


class Turns(Generic[W]):
    """Each tenant's waiters keep their order. A tenant that is served goes to the back."""

    def __init__(self) -> None:
        self.size = 0
        self._lines: OrderedDict[Hashable, OrderedDict[W, None]] = OrderedDict()

    def __contains__(self, waiter: W) -> bool:
        return waiter in self._lines.get(waiter.tenant, ())

    def __iter__(self) -> Iterator[W]:
        for turn in itertools.zip_longest(*self._lines.values()):
            yield from filter(None, turn)

    def add(self, waiter: W) -> None:
        self._lines.setdefault(waiter.tenant, OrderedDict())[waiter] = None
        self.size += 1

    def first(self) -> W:
        return next(iter(next(iter(self._lines.values()))))

    def remove(self, waiter: W, *, served: bool = False) -> bool:
        if waiter not in self:
            return False
        del self._lines[waiter.tenant][waiter]
        self.size -= 1
        if not self._lines[waiter.tenant]:
            del self._lines[waiter.tenant]
        elif served:
            self._lines.move_to_end(waiter.tenant)
        return True

    def newest_of_longest(self, newcomer: W) -> W:
        """The waiter to refuse: the last of the tenant with the most, or in a tie the newcomer."""
        longest = max(self._lines.values(), key=len)
        own = self._lines[newcomer.tenant]
        return newcomer if len(own) == len(longest) else next(reversed(longest))


class Counts(Protocol):
    """Where a limiter keeps its counts: a `Quota` in this process, or a `SharedQuota`."""

    adaptive: bool

    def undecided(self, needed: bool) -> bool:
        """Whether a delay means only that the store has yet to answer."""

    def delay(self, load: Load, needed: bool, now: float) -> float: ...
    def take(self, load: Load, needed: bool, now: float) -> Admission: ...
    def sent(self, admission: Admission, now: float) -> None: ...
    def release(
        self, admission: Admission, used: Load, now: float, *, answered: bool = False
    ) -> None: ...
    def learn(self, admission: Admission, readings: Mapping[str, Reading], now: float) -> None: ...
    def accepted(self) -> None: ...
    def refused(
        self, admission: Admission, readings: Mapping[str, Reading], wait: float, now: float
    ) -> None: ...


class _Waiter:
    __slots__ = ("admission", "alarm", "is_row", "load", "shed", "signal", "tenant", "undecided")

    def __init__(self, load: Load, tenant: Hashable, is_row: bool, undecided: bool) -> None:
        self.load = load
        self.tenant = tenant
        self.is_row = is_row
        self.admission: Admission | None = None
        self.undecided = undecided
        self.shed = False
        self.signal = Signal()
        # When it will wake by itself to look at the quota again.
        self.alarm = math.inf


class Limiter:
    """Serves needed requests first, then the rows of batches, then speculative requests.

    Within each of these three queues, tenants take turns. Only the first waiter has a timer, so a
    long queue costs nothing while it waits.
    """

    def __init__(self, quota: Counts, max_queue: int | None) -> None:
        self.lock = threading.RLock()
        self.quota = quota
        self._max_queue = math.inf if max_queue is None else max_queue
        self._live = Turns[_Waiter]()
        self._rows = Turns[_Waiter]()
        self._speculative = Turns[_Waiter]()
        # How many live requests in a row have gone ahead of a waiting row.
        self._overtaken = 0
        # Waiters about which a shared store has not answered yet, and whether each arrived at a
        # full queue. They are refused only if the store turns out to have no room.
        self._undecided: dict[_Waiter, bool] = {}

    async def acquire(self, load: Load, rank: Rank | None = None) -> "Permit":
        """Wait until this request may be sent. With no rank, it counts as needed."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        needed = rank is None or rank.needed
        time = now()
        scope = current()
        is_row = scope.backlog is not None
        queue = self._needed_queue(is_row) if needed else self._speculative
        with self.lock:
            is_first = not queue.size and self._next_queue(arriving=queue) is queue
            if is_first and not self.quota.delay(load, needed, time):
                return Permit(self, self._take(queue, load, time))
            waiter = _Waiter(load, scope.tenant, is_row, self.quota.undecided(needed))
            queue.add(waiter)
            # Rows do not count: a batch bounds them itself, and has nobody to hand a refusal to.
            full = queue is self._live and queue.size > self._max_queue
            if waiter.undecided:
                self._undecided[waiter] = full
            elif full:
                self._shed(waiter)
        try:
            if rank and not needed:
                rank.when_needed(lambda: self._promote(waiter))
            # A trip to the store is no sign of scarcity, so it must not hold up a fan-out.
            while waiter.undecided and not waiter.admission:
                await self._wait(waiter)
            with parked(rank):
                while not waiter.admission:
                    await self._wait(waiter)
            await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            # `serve` may have taken capacity for this waiter just as it was cancelled.
            with self.lock:
                for each in self._live, self._rows, self._speculative:
                    each.remove(waiter)
                if waiter.admission:
                    self.quota.release(waiter.admission, NOTHING, now())
                self.serve(now())
            raise
        return Permit(self, waiter.admission)

    def waiting(self, most: int) -> list[tuple[Load, bool]]:
        """The front of the queue, and whether each is needed. The caller holds the lock."""
        front = itertools.islice(itertools.chain(self._live, self._rows, self._speculative), most)
        return [(waiter.load, waiter not in self._speculative) for waiter in front]

    def review(self, time: float) -> None:
        """Serve the queue after news from the store. The caller holds the lock."""
        self.serve(time)
        for waiter, was_full in reversed(list(self._undecided.items())):
            needed = waiter in self._live or waiter in self._rows
            if needed or waiter in self._speculative:
                if self.quota.undecided(needed):
                    continue
                if was_full and self._live.size > self._max_queue:
                    self._shed(waiter)
                waiter.undecided = False
                waiter.signal.set()
            del self._undecided[waiter]

    def serve(self, time: float, awake: _Waiter | None = None) -> None:
        """Let through as many as fit, and set the next one's timer. The caller holds the lock."""
        while queue := self._next_queue():
            first = queue.first()
            delay = self.quota.delay(first.load, queue is not self._speculative, time)
            if delay:
                # If its timer will fire soon enough already, there is no need to wake it.
                if time + delay >= first.alarm - 0.001:
                    return
                first.alarm = time + delay
                # Waking it makes it set its timer. That fails if its event loop has closed, and
                # it is then dropped below, so that it cannot block the queue.
                if first is awake or first.signal.set():
                    return
            else:
                first.admission = self._take(queue, first.load, time)
                if first is not awake and not first.signal.set():  # its loop has closed
                    self.quota.release(first.admission, NOTHING, time)
                    first.admission = None
            queue.remove(first, served=True)

    def _needed_queue(self, is_row: bool) -> Turns[_Waiter]:
        return self._rows if is_row else self._live

    def _next_queue(self, arriving: Turns[_Waiter] | None = None) -> Turns[_Waiter] | None:
        """The queue whose turn it is, counting a request that is `arriving` as already queued."""
        if self._overtaken >= _LIVE_FOR_EACH_ROW and self._rows.size:
            return self._rows
        for queue in self._live, self._rows, self._speculative:
            if queue.size or queue is arriving:
                return queue
        return None

    def _take(self, queue: Turns[_Waiter], load: Load, time: float) -> Admission:
        if queue is self._live and self._rows.size:
            self._overtaken += 1
        else:
            self._overtaken = 0
        return self.quota.take(load, queue is not self._speculative, time)

    def _shed(self, newcomer: _Waiter) -> None:
        """Refuse a waiter of the tenant with the most, so that no tenant can fill the queue."""
        refused = self._live.newest_of_longest(newcomer)
        self._live.remove(refused)
        refused.shed = True
        refused.signal.set()

    def _promote(self, waiter: _Waiter) -> None:
        with self.lock:
            if self._speculative.remove(waiter):
                self._needed_queue(waiter.is_row).add(waiter)
                self.serve(now())

    async def _wait(self, waiter: _Waiter) -> None:
        with self.lock:
            if waiter.shed:
                raise QueueFullError(
                    f"The queue for the model is full (max_queue={self._max_queue}), so this "
                    "request was not sent. Try again later, or raise the limits."
                )
            waiter.signal.clear()
            waiter.alarm = math.inf
            self.serve(now(), awake=waiter)
        if not waiter.admission:
            await waiter.signal.wait(until=waiter.alarm)


class Permit:
    """The right to send one request: a slot, and the tokens that were reserved for it.

    Set `used` to what the request really took, and then call `release`. A second call does nothing.
    """

    __slots__ = ("_admission", "_limiter", "_readings", "_released", "used")

    def __init__(self, limiter: Limiter, admission: Admission) -> None:
        self.used = admission.load
        self._limiter = limiter
        self._admission = admission
        self._readings: Mapping[str, Reading] = {}
        self._released = False

    @property
    def tokens_per_minute(self) -> float | None:
        """The provider's limit, if the response has announced one."""
        reading = self._readings.get("tokens")
        return reading.limit if reading else None

    def sent(self) -> None:
        """The request is on the wire, which on a busy machine may be long after it was let go."""
        if self._admission.unsent:
            with self._limiter.lock:
                self._limiter.quota.sent(self._admission, now())

    def saw(self, status: int, headers: Mapping[str, str]) -> None:
        """Learn the provider's limits from a response's headers."""
        quota = self._limiter.quota
        if not quota.adaptive:
            return
        self._readings = readings(headers)
        with self._limiter.lock:
            if self._readings:
                quota.learn(self._admission, self._readings, now())
            if status < 400:
                quota.accepted()

    def refused(self, wait: float) -> None:
        """After a 429, return the reservation and pause every request for `wait` seconds."""
        self.used = NOTHING
        with self._limiter.lock:
            self._limiter.quota.refused(self._admission, self._readings, wait, now())

    def release(self, *, answered: bool = False) -> None:
        limiter = self._limiter
        with limiter.lock:
            if not self._released:
                self._released = True
                time = now()
                limiter.quota.release(self._admission, self.used, time, answered=answered)
                limiter.serve(time)
