"""A worker's side: the limiter's counts, kept in a store that a thread of our own talks to.

A thread serves every event loop, asyncio or trio, and renews leases while they are all busy.
"""

import contextlib
import logging
import math
import multiprocessing.util
import queue
import threading
import uuid
from collections import deque
from collections.abc import Mapping
from time import monotonic
from typing import NamedTuple

from ..headers import Reading
from ..limiter import Limiter
from ..quota import NOTHING, Admission, Load, Quota
from .store import Answer, HeaderReport, Report, Store, Terms

_log = logging.getLogger("manyways")

LEASE_SECONDS = 5.0
RENEWAL_SECONDS = 1.0
# A store that takes longer than this to answer counts as unreachable.
PATIENCE_SECONDS = 2.0
# A report is held back this long, in case it can share a round trip with a request for room.
LINGER_SECONDS = 0.02
# A worker that is waiting for other workers' slots polls, at first quickly and then less often.
SHORTEST_POLL = 0.01
LONGEST_POLL = 0.5
# The store keeps a freed slot for a worker that has none, and it lies idle until that one asks.
LONGEST_IDLE_POLL = 0.05
# More in one report would hold up the store for the others.
MOST_WANTS = 1024
# The share of a worker that never heard how many workers there are.
BLIND_SHARE = 0.1


class _Grant(NamedTuple):
    time: float
    load: Load
    needed: bool
    totals: Load


class SharedQuota:
    """The limiter calls the public methods under its lock, and none of them blocks."""

    def __init__(self, store: Store, terms: Terms, max_queue: int | None) -> None:
        self.adaptive = terms.adaptive
        self.limiter = Limiter(self, max_queue)
        self._store = store
        # This worker's own requests, and all that it has to go by while the store is away.
        self._own = Quota(*terms)
        self._news = Report(uuid.uuid4().hex, terms, LEASE_SECONDS)
        self._grants: deque[_Grant] = deque()
        # Whether the first waiter is needed, if it lacks a grant; and the same of the last refusal.
        self._wanted: bool | None = None
        self._turned_down: bool | None = None
        # Whether the last answer left someone waiting.
        self._scarce = False
        self._ask_for = terms.concurrency
        self._poll = SHORTEST_POLL
        self._ask_at = -math.inf
        self._report_at = -math.inf
        self._answer_by = math.inf
        self._workers = 0
        self._counted_at = -math.inf
        self._reason = ""
        self._away = False
        self._warned = False
        self._disagreed = False
        self._retired = False
        self._exiting = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def undecided(self, needed: bool) -> bool:
        if self._away or self._grants or self._own.paused_until > monotonic():
            return False
        return not (self._turned_down if needed else self._scarce)

    def delay(self, load: Load, needed: bool, now: float) -> float:
        if now >= self._answer_by and not self._away:
            self._fall_back(f"no answer in {PATIENCE_SECONDS:g} s")
        if self._away:
            self._start()
            self._warn()
            return self._own.delay(load, needed, now)
        if now < self._own.paused_until:
            return self._own.paused_until - now
        if self._grants:
            grant = self._grants[0]
            if grant.time <= now and (needed or not grant.needed):
                return 0.0
        elif self._wanted != needed:
            self._wanted = needed
            self._start()
            self._wake.put(None)
        # The thread serves the queue when it has news. This timer is for a store that hangs.
        return min(self._answer_by - now, PATIENCE_SECONDS)

    def take(self, load: Load, needed: bool, now: float) -> Admission:
        self._own.recover(now)
        admission = self._own.take(load, needed, now)
        if not self._away:
            # It may have been asked for by a request that has since been cancelled.
            grant = self._grants.popleft()
            admission.fleet_totals = grant.totals
            if load is not grant.load:
                self._settle(load, grant.load, now)
        return admission

    def sent(self, admission: Admission, now: float) -> None:
        """The store is not told, since that would take another round trip."""

    def release(
        self, admission: Admission, used: Load, now: float, *, answered: bool = False
    ) -> None:
        self._own.release(admission, used, now, answered=answered)
        if answered:
            self._news.answered += 1
        self._settle(used, admission.load if admission.fleet_totals else used, now)

    def learn(self, admission: Admission, readings: Mapping[str, Reading], now: float) -> None:
        self._own.learn(admission, readings, now)
        if not self._away:
            self._note(admission, readings, None, now)

    def accepted(self) -> None:
        self._own.accepted()
        self._news.accepted += 1

    def refused(
        self, admission: Admission, readings: Mapping[str, Reading], wait: float, now: float
    ) -> None:
        self._own.refused(admission, readings, wait, now)
        self._note(admission, readings, wait, now)
        self._report_by(now)

    def retire(self) -> None:
        """Leave once idle. The garbage collector calls this, so it takes no lock."""
        self._retired = True
        self._wake.put(None)

    def _note(
        self, admission: Admission, readings: Mapping[str, Reading], pause: float | None, now: float
    ) -> None:
        header_report = HeaderReport(
            now - admission.time, admission.load, admission.fleet_totals, readings, pause
        )
        self._news.header_reports.append(header_report)

    def _settle(self, used: Load, reserved: Load, now: float) -> None:
        self._news.settled = self._news.settled.plus(used).plus(reserved, -1)
        self._report_by(now + LINGER_SECONDS)
        if self._turned_down is not None and self._ask_at > now:  # there may be room now
            self._ask_at = now
            self._wake.put(None)

    def _report_by(self, time: float) -> None:
        if time < self._report_at and not self._away:
            self._report_at = time
            self._wake.put(None)

    def _fall_back(self, reason: str) -> None:
        self._away = True
        self._reason = reason
        self._own.share = 1 / (self._workers + 1) if self._workers else BLIND_SHARE
        self._grants.clear()
        self._wanted = None
        self._turned_down = None

    def _warn(self) -> None:
        """Only when a request meets the outage: an idle worker has nothing to complain of."""
        if not self._warned:
            self._warned = True
            _log.warning(
                "The shared quota at %s is out of reach (%s). Until it is back, this worker "
                "keeps to 1/%d of the limits.",
                self._store,
                self._reason,
                round(1 / self._own.share),
            )

    def _start(self) -> None:
        if not self._thread:
            thread = threading.Thread(target=self._run, name="manyways-quota", daemon=True)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        # Unlike atexit, this also runs at the end of a process that multiprocessing forked.
        at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)
        while True:
            report = self._next_report()
            try:
                answer: Answer | str = self._store.exchange(report)
            except Exception as error:
                answer = str(error) or type(error).__name__
            with self.limiter.lock:
                self._answer_by = math.inf
                if not report.lease:
                    break
                if not isinstance(answer, str):
                    self._hear(report, answer, monotonic())
                elif not self._away:
                    self._fall_back(answer)
        self._store.close()
        at_exit.cancel()
        with self.limiter.lock:  # a later exit handler may yet make a call
            self._thread = None
            self._exiting = False
            self._wanted = None
            self._turned_down = None

    def _exit(self) -> None:
        self._exiting = True
        self._wake.put(None)
        thread = self._thread
        if thread and not self._away:
            thread.join(PATIENCE_SECONDS)

    def _next_report(self) -> Report:
        """Hand out grants as they fall due, until there is something to tell or to ask."""
        while True:
            with self.limiter.lock:
                now = monotonic()
                self._hand_out(now)
                if self._exiting or (self._retired and self._is_idle()):
                    return self._report(now, leaving=True)
                due = self._report_at
                if self._wanted is not None:
                    # A needed request does not wait out the refusal of a speculative one.
                    fresh = self._turned_down is None or (self._wanted and not self._turned_down)
                    due = min(due, now if fresh else self._ask_at)
                if due <= now:
                    return self._report(now)
                if self._grants:
                    due = min(due, self._grants[0].time)
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=due - now)

    def _is_idle(self) -> bool:
        return not (self._own.in_flight or self.limiter.waiting(1))

    def _hand_out(self, now: float) -> None:
        self.limiter.review(now)
        while self._grants and self._grants[0].time <= now:  # cancelled on the way, or paused
            self._settle(NOTHING, self._grants.popleft().load, now)
            if not self._grants:
                self.limiter.review(now)
        if self._wanted is not None and not self.limiter.waiting(1):
            self._wanted = None
            self._report_by(now)  # to give up its place in line

    def _report(self, now: float, leaving: bool = False) -> Report:
        report = self._news
        self._news = Report(report.worker, report.terms, report.lease)
        if leaving:
            report.lease = 0
        else:
            report.in_flight = self._own.in_flight + len(self._grants)
            booked = sum(grant.needed for grant in self._grants)
            report.needed_in_flight = self._own.needed_in_flight + booked
            if not (self._away or self._grants or now < self._own.paused_until):
                report.wants = self.limiter.waiting(min(self._ask_for, MOST_WANTS))
        self._report_at = now + RENEWAL_SECONDS
        self._ask_at = math.inf
        self._answer_by = now + PATIENCE_SECONDS
        return report

    def _hear(self, report: Report, answer: Answer, now: float) -> None:
        if self._away:
            _log.info("The shared quota at %s is back.", self._store)
            self._away = False
            self._warned = False
            self._own.share = 1
            self._counted_at = now
            # An answer that came too late knows nothing of what was sent meanwhile: ask anew.
            for load, _ in report.wants[: len(answer.grants)]:
                self._settle(NOTHING, load, now)
            report.wants = []
            answer = answer._replace(grants=[], wait=0)
            self._report_by(now)
        # A store that has just come back has not heard from everyone yet.
        if answer.workers >= self._workers or now > self._counted_at + LEASE_SECONDS:
            self._workers = answer.workers
            self._counted_at = now
        if not answer.agreed and not self._disagreed:
            _log.warning(
                "The workers that share the quota at %s give different limits, so the strictest "
                "hold. If they are meant to be separate quotas, name each with ?quota=NAME.",
                self._store,
            )
        self._disagreed = not answer.agreed
        if answer.paused:
            self._own.paused_until = max(self._own.paused_until, now + answer.paused)
        for (load, needed), (wait, totals) in zip(report.wants, answer.grants, strict=False):
            self._grants.append(_Grant(now + wait, load, needed, totals))
        self._plan(report, answer, now)

    def _plan(self, report: Report, answer: Answer, now: float) -> None:
        """Settle when to ask next, and for how many."""
        granted = len(answer.grants)
        self._wanted = None
        self._turned_down = report.wants[granted][1] if answer.wait else None
        if report.wants:
            self._scarce = bool(answer.wait or answer.grants[-1][0])
            self._ask_for = 2 * granted + 16 if self._scarce else report.terms.concurrency
        if granted or not answer.wait:
            # One that holds slots asks anyway whenever it frees one.
            self._poll = SHORTEST_POLL * (10 if granted or report.in_flight else 1)
        wait = answer.wait
        if wait < 0:
            longest = LONGEST_POLL if report.in_flight else LONGEST_IDLE_POLL
            wait = min(self._poll, longest)
            self._poll = min(self._poll * 1.3, longest)
        # Tokens that others give back may make room sooner than the store could foresee.
        self._ask_at = min(self._ask_at, now + min(wait, LONGEST_POLL))
