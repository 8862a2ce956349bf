"""Whether an attempt is needed or only speculative, as the limiter and budgets see it.

A run promotes an attempt once a sequential run would be sure to make it. But strategies nest, and
the first attempt of an inner run is still a bet if the outer attempt is one. So an attempt is
needed only when it and every attempt around it have been promoted. Every request made inside an
attempt has that attempt's rank, including the requests of its reward function.

Promotion is never undone. A request can therefore move from the speculative queue to the needed
one, and never has to move back.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_lock = threading.RLock()


class Rank:
    """One attempt's priority. Its `chain` is itself and the attempts around it, innermost first."""

    def __init__(
        self,
        parent: "Rank | None",
        on_unpark: Callable[[], object],
        *,
        has_standby: bool = False,
    ) -> None:
        # How many of its requests are waiting for capacity.
        self.parked = 0
        self.chain: tuple[Rank, ...] = (self,)
        # Whether it may be cancelled because another attempt has won.
        self.racing = False
        # Whether a later attempt has another model, so that waiting out an outage is pointless.
        self.has_standby = has_standby
        if parent:
            self.chain += parent.chain
            self.racing = parent.racing
            self.has_standby |= parent.has_standby
        self.promoted = False
        self.on_unpark = on_unpark
        self.listeners: list[Callable[[], object]] = []

    @property
    def needed(self) -> bool:
        return self.needed_within(None)

    def needed_within(self, outer: "Rank | None") -> bool:
        """Whether it is needed, supposing that `outer`, an attempt around it, is.

        A budget that was opened inside a speculative attempt asks this. If it waited for that
        attempt to be promoted, it would hold back the only requests that it has.
        """
        return all(rank.promoted for rank in self._inside(outer))

    def _inside(self, outer: "Rank | None") -> tuple["Rank", ...]:
        return self.chain[: -len(outer.chain)] if outer else self.chain

    def promote(self) -> None:
        with _lock:
            self.promoted = True
            listeners = self.listeners
            self.listeners = []
        # Listeners take the limiter's lock or a budget's, so ours must be free by now.
        for listener in listeners:
            listener()

    def when_needed(self, callback: Callable[[], object], within: "Rank | None" = None) -> None:
        """Call back once, now or on the thread that makes this attempt needed."""
        with _lock:
            for rank in self._inside(within):
                if not rank.promoted:
                    # Wait for this one, and then look again for others that are not promoted.
                    rank.listeners.append(lambda: self.when_needed(callback, within))
                    return
        callback()


@contextmanager
def parked(rank: Rank | None) -> Iterator[None]:
    """Mark a request as waiting for capacity, for the length of the block.

    Every run around it then starts no more speculative attempts on that model, and looks again when
    the block ends.
    """
    chain = rank.chain if rank else ()
    with _lock:
        for each in chain:
            each.parked += 1
    try:
        yield
    finally:
        with _lock:
            for each in chain:
                each.parked -= 1
        for each in chain:
            each.on_unpark()


class Backlog:
    """What a batch shares with the calls that it makes.

    While `waiting` is true it has rows that have not started. Each of those is sure to be needed,
    so no run inside the batch spends capacity on speculation.
    """

    def __init__(self, waiting: bool = True) -> None:
        self.waiting = waiting
        # Once it is stopping, no further request is sent for its rows.
        self.stopping = False
        self.listeners: set[Callable[[], object]] = set()
        # What its rows are waiting for, in words for the progress display.
        self.notes: dict[object, str] = {}

    def stop(self) -> None:
        self.stopping = True
        self.close()

    def close(self) -> None:
        self.waiting = False
        for listener in self.listeners.copy():
            listener()
