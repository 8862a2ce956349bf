"""How many speculative attempts to keep going, and how soon to add one."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable

from .._details import Attempt

# "auto" hedges the slowest tenth of attempts, and widens while that adds about half to the bill.
SLOW_SHARE = 0.1
WIDTH_OVERHEAD = 0.5
_WINDOW, _ENOUGH = 500, 10


class _Seen:
    def __init__(self) -> None:
        # (seconds, whether it was cancelled before its end)
        self.durations: deque[tuple[float, bool]] = deque(maxlen=_WINDOW)
        self.passes: deque[bool] = deque(maxlen=_WINDOW)


_seen: weakref.WeakKeyDictionary[object, _Seen] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def choose(plan: object, hedge: float | str | None) -> tuple[float, float]:
    """The attempts to run beyond the needed ones, and the seconds after which to add another."""
    if hedge is None:
        return math.inf, math.inf
    if hedge != "auto":
        return 0, float(hedge)
    with _lock:
        seen = _seen.get(plan)
        if seen is None or len(seen.passes) < _ENOUGH:
            return 1, math.inf
        pass_rate = (sum(seen.passes) + 1) / (len(seen.passes) + 2)
        return int(WIDTH_OVERHEAD / pass_rate), _slow(seen.durations)


def learn(plan: object, attempts: Iterable[Attempt]) -> None:
    with _lock:
        seen = _seen.setdefault(plan, _Seen())
        for attempt in attempts:
            cancelled = attempt.status == "cancelled"
            cached = any(call.cached for call in attempt.calls)
            if attempt.ended is not None and attempt.status != "failed" and not cached:
                seen.durations.append((attempt.ended - attempt.started, cancelled))
            if not cancelled:
                seen.passes.append(attempt.passed)


def _slow(durations: Iterable[tuple[float, bool]]) -> float:
    # Kaplan-Meier. Hedging cancels the slow attempts, so a plain quantile would keep sinking.
    ordered, still_running = sorted(durations), 1.0
    for position, (seconds, cancelled) in enumerate(ordered):
        if not cancelled:
            still_running *= 1 - 1 / (len(ordered) - position)
            if still_running <= SLOW_SHARE:
                return seconds
    return ordered[-1][0] if ordered else math.inf
