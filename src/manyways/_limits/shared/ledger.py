"""The store's side: one `Quota`, lent to workers by lease and in turn.

`ledger.lua` does the same inside Redis, and a test holds the two to the same answers.
"""

import math
import time
from dataclasses import dataclass

from ..quota import NOTHING, Admission, Load, Quota
from .store import Answer, Report, Terms

# A request that fits within this time is booked immediately, which saves it a second round trip.
BOOKING_SECONDS = 0.25
# How long a worker that was turned down keeps its place in line without asking again.
PLACE_SECONDS = 1.5


@dataclass(slots=True)
class _Worker:
    terms: Terms
    heard: float
    expires: float
    in_flight: int
    needed_in_flight: int
    # Its place in line, how many needed requests wait, and the first if it waits for a rate.
    place: float = math.inf
    waiting: int = 0
    claim: Load = NOTHING


class Ledger:
    """It makes no I/O and takes no lock: whoever hosts it makes one call at a time."""

    def __init__(self) -> None:
        self._quota = Quota(1, {}, adaptive=False)
        self._workers: dict[str, _Worker] = {}
        self._places = 0

    def exchange(self, report: Report, now: float | None = None) -> Answer:
        now = time.monotonic() if now is None else now
        before = self._workers.pop(report.worker, None)
        others = {name: worker for name, worker in self._workers.items() if worker.expires > now}
        me = _Worker(
            report.terms, now, now + report.lease, report.in_flight, report.needed_in_flight
        )
        self._workers = {**others, report.worker: me}
        self._count(now)
        self._hear(report, now)
        line = [w for w in others.values() if w.waiting and now - w.heard < PLACE_SECONDS]
        me.place = before.place if before and before.waiting else math.inf
        grants, wait = self._grant(me, report.wants, line, now)
        return Answer(
            grants,
            wait if wait < math.inf else -1,
            paused=max(0, self._quota.paused_until - now),
            workers=len(self._workers),
            agreed=all(worker.terms == me.terms for worker in others.values()),
        )

    def _count(self, now: float) -> None:
        """Add up the leases. Where workers disagree on a limit, the strictest holds."""
        quota = self._quota
        workers = self._workers.values()
        rates: dict[str, float] = {}
        for worker in workers:
            for meter, limit in worker.terms.per_minute.items():
                rates[meter] = min(limit, rates.get(meter, limit))
        concurrency = min(worker.terms.concurrency for worker in workers)
        quota.set_limits(concurrency, rates, any(w.terms.adaptive for w in workers), now)
        quota.recover(now)
        quota.in_flight = sum(worker.in_flight for worker in workers)
        quota.needed_in_flight = sum(worker.needed_in_flight for worker in workers)

    def _hear(self, report: Report, now: float) -> None:
        quota = self._quota
        for _ in range(report.accepted):
            quota.accepted()
        quota.charge(report.settled, now)
        for age, load, totals, readings, pause in report.header_reports:
            # Totals from before the store was emptied say nothing of what has gone since.
            if totals is None or totals.requests > quota.totals.requests:
                totals = quota.totals
            admission = Admission(now - age, load, True, totals)
            if pause is None:
                quota.learn(admission, readings, now)
            else:
                quota.refused(admission, readings, pause, now)
        for _ in range(report.answered):
            quota.cool(now)

    def _grant(
        self, me: _Worker, wants: list[tuple[Load, bool]], line: list[_Worker], now: float
    ) -> tuple[list[tuple[float, Load]], float]:
        grants: list[tuple[float, Load]] = []
        for load, needed in wants:
            if line and not needed:
                wait = math.inf
            else:
                wait = self._quota.delay(load, needed, now, *_ahead(me, line))
            if wait > (BOOKING_SECONDS if needed else 0):
                if needed:
                    if me.place == math.inf:
                        self._places += 1
                        me.place = self._places
                    me.waiting = sum(needed for _, needed in wants[len(grants) :])
                    me.claim = load if wait < math.inf else NOTHING
                return grants, wait
            grants.append((wait, self._quota.take(load, needed, now).totals))
            me.in_flight += 1
            if needed:
                me.needed_in_flight += 1
            me.place = math.inf
            if wait:
                break  # one booking for each worker, so that they take turns
        return grants, 0


def _ahead(me: _Worker, line: list[_Worker]) -> tuple[int, Load]:
    """What is kept for others: slots for those that hold fewer, rate for those that asked first."""
    slots = 0
    load = NOTHING
    for other in line:
        owed = me.in_flight - other.in_flight
        if other.place < me.place:
            owed += 1
            load = load.plus(other.claim)
        slots += min(other.waiting, max(0, owed))
    return slots, load
