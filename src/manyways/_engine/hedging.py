"""How many speculative attempts to keep going, and how soon to add one."""

import math
import threading
from collections import deque
from collections.abc import Iterable

from .._details import Attempt

# "auto" hedges the slowest tenth of attempts, and widens while that adds about half to the bill.
SLOW_SHARE = 0.1
WIDTH_OVERHEAD = 0.5
_WINDOW = 500
_ENOUGH = 10


class Hedging:
    """What the latest attempts of one `Attempts` have shown."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Each attempt's seconds, and whether it was cancelled before its end.
        self._durations: deque[tuple[float, bool]] = deque(maxlen=_WINDOW)
        self._passes: deque[bool] = deque(maxlen=_WINDOW)

    def choose(self, hedge: float | str | None) -> tuple[float, float]:
        """The attempts to run beyond the needed ones, and the seconds after which to add one."""
        if hedge is None:
            return math.inf, math.inf
        if hedge != "auto":
            return 0, float(hedge)
        with self._lock:
            if len(self._passes) < _ENOUGH:
                return 1, math.inf
            pass_rate = (sum(self._passes) + 1) / (len(self._passes) + 2)
            return int(WIDTH_OVERHEAD / pass_rate), _slow(self._durations)

    def learn(self, attempts: Iterable[Attempt]) -> None:
        with self._lock:
            for attempt in attempts:
                cancelled = attempt.status == "cancelled"
                cached = any(call.cached for call in attempt.calls)
                if attempt.ended is not None and attempt.status != "failed" and not cached:
                    self._durations.append((attempt.ended - attempt.started, cancelled))
                if not cancelled:
                    self._passes.append(attempt.passed)

    def __reduce__(self) -> tuple[type["Hedging"], tuple[()]]:
        # A copy runs somewhere else, and learns for itself.
        return Hedging, ()


def _slow(durations: Iterable[tuple[float, bool]]) -> float:
    # Kaplan-Meier. Hedging cancels the slow attempts, so a plain quantile would keep sinking.
    ordered = sorted(durations)
    still_running = 1.0
    for position, (seconds, cancelled) in enumerate(ordered):
        if not cancelled:
            still_running *= 1 - 1 / (len(ordered) - position)
            if still_running <= SLOW_SHARE:
                return seconds
    return ordered[-1][0] if ordered else math.inf
