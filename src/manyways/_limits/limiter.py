"""The one queue that every request passes, across event loops and threads."""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Protocol

import anyio.lowlevel

from .._errors import QueueFullError
from .._runtime.loops import Signal, now
from .._runtime.rank import Rank, parked
from .._runtime.scope import current
from .headers import Reading, readings
from .quota import NOTHING, Load, Stamp


class Counts(Protocol):
    """Where a limiter keeps its counts: a `Quota` in this process, or a `SharedQuota`."""

    adaptive: bool

    def undecided(self, needed: bool) -> bool:
        """Whether a delay means only that the store has yet to answer."""

    def delay(self, load: Load, needed: bool, now: float) -> float: ...
    def take(self, load: Load, needed: bool, now: float) -> Stamp: ...
    def release(self, stamp: Stamp, used: Load, now: float, *, answered: bool = False) -> None: ...
    def learn(self, stamp: Stamp, readings: Mapping[str, Reading], now: float) -> None: ...
    def accepted(self) -> None: ...
    def refused(
        self, stamp: Stamp, readings: Mapping[str, Reading], wait: float, now: float
    ) -> None: ...


class _Waiter:
    __slots__ = ("alarm", "load", "shed", "signal", "stamp", "undecided")

    def __init__(self, load: Load, undecided: bool) -> None:
        self.load = load
        self.stamp: Stamp | None = None
        self.undecided = undecided
        self.shed = False
        self.signal = Signal()
        # When it will wake by itself to look at the quota again.
        self.alarm = math.inf


class Limiter:
    """Serves needed requests in order, then speculative ones with what is spare.

    Only the first waiter has a timer, so a long queue costs nothing.
    """

    def __init__(self, quota: Counts, max_queue: int | None) -> None:
        self.lock = threading.RLock()
        self._max_queue = math.inf if max_queue is None else max_queue
        self.quota = quota
        self._needed: OrderedDict[_Waiter, None] = OrderedDict()
        self._speculative: OrderedDict[_Waiter, None] = OrderedDict()
        # Those for which the store may yet have room, and whether each came past `max_queue`.
        self._undecided: dict[_Waiter, bool] = {}

    async def acquire(self, load: Load, rank: Rank | None = None) -> "Permit":
        await anyio.lowlevel.checkpoint_if_cancelled()
        needed, time = rank is None or rank.needed, now()
        with self.lock:
            first = not self._needed and (needed or not self._speculative)
            if first and not self.quota.delay(load, needed, time):
                return Permit(self, self.quota.take(load, needed, time))
            # A batch bounds its own rows, and has nobody to hand a refusal to.
            full = needed and len(self._needed) >= self._max_queue and current().backlog is None
            undecided = self.quota.undecided(needed)
            if full and not undecided:
                raise self._queue_full()
            waiter = _Waiter(load, undecided)
            (self._needed if needed else self._speculative)[waiter] = None
            if undecided:
                self._undecided[waiter] = full
        try:
            if rank and not needed:
                rank.when_needed(lambda: self._promote(waiter))
            # A trip to the store is no sign of scarcity, so it must not hold up a fan-out.
            while waiter.undecided and not waiter.stamp:
                await self._wait(waiter)
            with parked(rank):
                while not waiter.stamp:
                    await self._wait(waiter)
            await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            with self.lock:
                self._needed.pop(waiter, None)
                self._speculative.pop(waiter, None)
                if waiter.stamp:
                    self.quota.release(waiter.stamp, NOTHING, now())
                self.serve(now())
            raise
        return Permit(self, waiter.stamp)

    def waiting(self, most: int) -> list[tuple[Load, bool]]:
        """The front of the queue, and whether each is needed. The caller holds the lock."""
        front = itertools.islice(itertools.chain(self._needed, self._speculative), most)
        return [(waiter.load, waiter in self._needed) for waiter in front]

    def review(self, time: float) -> None:
        """Serve the queue after news from the store. The caller holds the lock."""
        self.serve(time)
        for waiter, was_full in reversed(list(self._undecided.items())):
            needed = waiter in self._needed
            if needed or waiter in self._speculative:
                if self.quota.undecided(needed):
                    continue
                if was_full and len(self._needed) > self._max_queue:
                    del self._needed[waiter]
                    waiter.shed = True
                waiter.undecided = False
                waiter.signal.set()
            del self._undecided[waiter]

    def _queue_full(self) -> QueueFullError:
        return QueueFullError(
            f"The queue for the model is full (max_queue={self._max_queue}), so this "
            "request was not sent. Try again later, or raise the limits."
        )

    def _promote(self, waiter: _Waiter) -> None:
        with self.lock:
            if waiter in self._speculative:
                self._needed[waiter] = self._speculative.pop(waiter)
                self.serve(now())

    async def _wait(self, waiter: _Waiter) -> None:
        with self.lock:
            if waiter.shed:
                raise self._queue_full()
            waiter.signal.clear()
            waiter.alarm = math.inf
            self.serve(now(), awake=waiter)
        if not waiter.stamp:
            await waiter.signal.wait(until=waiter.alarm)

    def serve(self, time: float, awake: _Waiter | None = None) -> None:
        while queue := self._needed or self._speculative:
            first, needed = next(iter(queue)), queue is self._needed
            delay = self.quota.delay(first.load, needed, time)
            if delay:
                if time + delay >= first.alarm - 0.001:
                    return
                first.alarm = time + delay
                if first is awake or first.signal.set():
                    return
            else:
                first.stamp = self.quota.take(first.load, needed, time)
                if first is not awake and not first.signal.set():  # its loop has closed
                    self.quota.release(first.stamp, NOTHING, time)
                    first.stamp = None
            del queue[first]


class Permit:
    """A slot and a reservation. Set `used` once it is known; `release` settles it."""

    __slots__ = ("_limiter", "_readings", "_released", "_stamp", "used")

    def __init__(self, limiter: Limiter, stamp: Stamp) -> None:
        self.used = stamp.load
        self._limiter = limiter
        self._stamp = stamp
        self._readings: Mapping[str, Reading] = {}
        self._released = False

    def saw(self, status: int, headers: Mapping[str, str]) -> None:
        quota = self._limiter.quota
        if not quota.adaptive:
            return
        self._readings = readings(headers)
        with self._limiter.lock:
            if self._readings:
                quota.learn(self._stamp, self._readings, now())
            if status < 400:
                quota.accepted()

    def refused(self, wait: float) -> None:
        self.used = NOTHING
        with self._limiter.lock:
            self._limiter.quota.refused(self._stamp, self._readings, wait, now())

    def release(self, *, answered: bool = False) -> None:
        limiter, time = self._limiter, now()
        with limiter.lock:
            if not self._released:
                self._released = True
                limiter.quota.release(self._stamp, self.used, time, answered=answered)
                limiter.serve(time)
