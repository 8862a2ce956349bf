"""The counts behind the limiter: slots, and buckets of requests and tokens.

A request fits when a slot is free and every bucket holds enough for it. Each rate that the user
gave has a bucket, and so has each rate that the provider's headers announce. A request is charged
an estimate when it is let through, and the difference when it ends. So a bucket may go into debt,
which later requests wait out.

Nothing here does I/O, takes a lock or reads a clock. The caller passes the time, which lets the
same code serve one process, or many from a Ray actor.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .headers import Reading

# Providers may enforce a minute's quota second by second, and requests bunch up on the way there.
BURST_SECONDS = 0.7
# A request reaches the provider some time after it leaves us, and not always the same time after.
TRANSIT_SECONDS = 0.3
# How long we distrust headers that showed room for a request that was refused.
PACED_SECONDS = 300.0
# How long after the last 429 all slots are used again.
RECOVERY_SECONDS = 30.0
# A slot freed by a reply is not spare yet: its caller may be about to ask for the next step.
COOLING_SECONDS = 0.025


class Load(NamedTuple):
    """What a request takes from each meter."""

    requests: float = 1
    input: float = 0
    output: float = 0

    def on(self, meter: str) -> float:
        if meter == "tokens":
            return self.input + self.output
        if meter == "requests":
            return self.requests
        return self.input if meter == "input-tokens" else self.output

    def plus(self, other: "Load", times: float = 1) -> "Load":
        return Load(
            self.requests + other.requests * times,
            self.input + other.input * times,
            self.output + other.output * times,
        )


NOTHING = Load(requests=0)


@dataclass(slots=True)
class Admission:
    """When a request was let through, and the running totals just after it."""

    time: float
    load: Load
    needed: bool
    totals: Load
    # The totals of all workers, if a shared store let it through.
    fleet_totals: Load | None = None
    # Whether it is among the quota's `_unsent`.
    unsent: bool = False


@dataclass(slots=True)
class Bucket:
    """A token bucket. `level` rises by `rate` each second up to `capacity`, and may be negative."""

    rate: float
    capacity: float
    level: float
    updated: float

    def refill(self, now: float) -> None:
        if now > self.updated:
            level = self.level + (now - self.updated) * self.rate
            self.level = level if level < self.capacity else self.capacity
            self.updated = now


class Quota:
    """`shared/ledger.lua` keeps the same counts in Redis: change the two together."""

    def __init__(
        self, concurrency: int, per_minute: Mapping[str, float], adaptive: bool, local: bool = False
    ) -> None:
        """Only a `local` quota, whose requests leave from this process, is told when they do."""
        self._local = local
        self.in_flight = 0
        self.needed_in_flight = 0
        self.paused_until = -math.inf
        # The part of the quota that is ours. It is below 1 only while a shared store cannot be
        # reached, and each request then counts for that much more.
        self.share = 1.0
        # When each slot that was just freed will count as spare. Needed requests may take it now.
        self._cooling: deque[float] = deque()
        # How many slots we allow ourselves: fewer than all after 429s that came with no headers.
        self._window = math.inf
        self._given: dict[str, Bucket] = {}
        self._learned: dict[str, Bucket] = {}
        # Everything ever charged. The difference between two totals is what was sent in between.
        self.totals = NOTHING
        # What has been let through and is not on the wire yet. It will reach the provider together
        # with whatever is let through next, so until then it takes up part of the burst.
        self._unsent = NOTHING
        self._paused_at = -math.inf
        self._paced_until = -math.inf
        self.set_limits(concurrency, per_minute, adaptive, -math.inf)

    def set_limits(
        self, concurrency: int, per_minute: Mapping[str, float], adaptive: bool, now: float
    ) -> None:
        self._concurrency = concurrency
        self.adaptive = adaptive
        self._window = min(self._window, concurrency)
        before = self._given
        self._given = {}
        for meter, limit in per_minute.items():
            burst = max(1, limit / 60 * BURST_SECONDS)
            level = burst
            old = before.get(meter)
            if old:
                old.refill(now)
                level = min(burst, old.level)
            self._given[meter] = Bucket(limit / 60, burst, level, now)
        self._buckets = [*self._given.items(), *self._learned.items()]

    def undecided(self, needed: bool) -> bool:
        return False

    def recover(self, now: float) -> None:
        """Undo what has expired: a window narrowed by 429s, and slots that were cooling."""
        if now - self._paused_at > RECOVERY_SECONDS:
            self._window = self._concurrency
        while self._cooling and self._cooling[0] <= now + 1e-6:
            self._cooling.popleft()

    def delay(
        self, load: Load, needed: bool, now: float, slots_ahead: int = 0, ahead: Load = NOTHING
    ) -> float:
        """Seconds until the load fits, after what is ahead of it; infinite for lack of a slot."""
        self.recover(now)
        free = (int(self._window * self.share + 1e-6) or 1) - self.in_flight - slots_ahead
        wait = self.paused_until - now
        times = 1 / self.share
        if not needed:
            # Speculation leaves room for the needed requests that other callers are about to make.
            # One needed request in flight may be this call's own, and each of the rest stands for
            # another caller. Their number varies by about its square root, so that many slots are
            # kept free. In each bucket, room is kept for one more request from each of them.
            others = max(0, self.needed_in_flight - 1)
            free -= int(math.sqrt(others))
            times *= 1 + others
            if 0 < free <= len(self._cooling):
                wait = max(wait, self._cooling[0] - now)
        if free <= 0:
            return math.inf
        for meter, bucket in self._buckets:
            bucket.refill(now)
            # A request larger than the bucket goes when the bucket is full, and leaves a debt.
            level = min(bucket.level, bucket.capacity - self._unsent.on(meter) / self.share)
            short = ahead.on(meter) + min(load.on(meter) * times, bucket.capacity) - level
            if short > 1e-6:
                wait = max(wait, short / bucket.rate)
        return wait if wait > 0 else 0.0

    def take(self, load: Load, needed: bool, now: float) -> Admission:
        """Charge a request for which `delay` has just returned 0. `release` must follow."""
        self.in_flight += 1
        if needed:
            self.needed_in_flight += 1
            if self._cooling:
                self._cooling.popleft()
        self.charge(load, now)
        if self._local and self._buckets:
            self._unsent = self._unsent.plus(load)
            return Admission(now, load, needed, self.totals, unsent=True)
        return Admission(now, load, needed, self.totals)

    def sent(self, admission: Admission, now: float) -> None:
        """Note that a request is on the wire. A second call for the same request does nothing."""
        if admission.unsent:
            for meter, bucket in self._buckets:
                bucket.refill(now)
                room = bucket.capacity - self._unsent.on(meter) / self.share
                bucket.level = min(bucket.level, room)
            admission.unsent = False
            self._unsent = self._unsent.plus(admission.load, -1)

    def release(
        self, admission: Admission, used: Load, now: float, *, answered: bool = False
    ) -> None:
        """Free the slot, and settle the reservation against what was really used."""
        self.sent(admission, now)  # one that never left must stop counting as unsent
        self.in_flight -= 1
        if admission.needed:
            self.needed_in_flight -= 1
        if answered:
            self.cool(now)
        if used is not admission.load:
            self.charge(used.plus(admission.load, -1), now)

    def cool(self, now: float) -> None:
        self._cooling.append(now + COOLING_SECONDS)

    def charge(self, load: Load, now: float) -> None:
        self.totals = self.totals.plus(load, 1 / self.share)
        for meter, bucket in self._buckets:
            bucket.refill(now)
            bucket.level = min(bucket.capacity, bucket.level - load.on(meter) / self.share)

    def learn(self, admission: Admission, readings: Mapping[str, Reading], now: float) -> None:
        """Set the provider's own buckets from the headers of the reply to one request."""
        since = self.totals.plus(admission.totals, -1)
        for meter, (limit, remaining, rate, is_per_minute) in readings.items():
            # The header describes the moment when its request arrived. Since then the provider's
            # bucket has refilled, and we have sent more.
            level = remaining + (now - admission.time - TRANSIT_SECONDS) * rate - since.on(meter)
            bucket = self._learned.get(meter)
            if not bucket:
                bucket = Bucket(rate, 1, level, now)
                self._learned[meter] = bucket
                self._buckets.append((meter, bucket))
            bucket.refill(now)
            bucket.rate = rate
            # Only what was seen to remain is known to be allowed in one burst.
            seen = max(bucket.capacity, remaining, rate * BURST_SECONDS)
            paced = now < self._paced_until and is_per_minute
            capacity = max(1, rate * BURST_SECONDS if paced else min(seen, limit))
            # Replies come out of order, so a header may only lower our own count. The level rises
            # here only by as much as the capacity has grown.
            bucket.level = min(bucket.level + max(0, capacity - bucket.capacity), level, capacity)
            bucket.capacity = capacity

    def accepted(self) -> None:
        """Widen the window slowly after a success, as TCP does after it has backed off."""
        if self._window < self._concurrency:
            self._window = min(self._concurrency, self._window + min(0.1, 1 / self._window))

    def refused(
        self, admission: Admission, readings: Mapping[str, Reading], wait: float, now: float
    ) -> None:
        """Pause everyone after a 429."""
        self.paused_until = max(self.paused_until, now + wait)
        if not self.adaptive:
            return
        self._paused_at = now
        if not self._learned:
            # With no headers to go by, keep to as many requests as it is still working on.
            self._window = max(1.0, min(self._window, (self.in_flight - 1) / self.share))
        elif all(r.remaining >= 2 * admission.load.on(meter) for meter, r in readings.items()):
            # It refused us although its headers showed room, so it must be enforcing the minute's
            # quota over a shorter time. For a while, we spread requests evenly.
            self._paced_until = now + PACED_SECONDS
            for meter, bucket in self._learned.items():
                bucket.refill(now)
                if meter in readings and readings[meter].is_per_minute:
                    bucket.capacity = max(1, bucket.rate * BURST_SECONDS)
                    bucket.level = min(bucket.level, 0)
