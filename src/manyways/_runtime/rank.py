"""Whether an attempt is needed, as a sequential run would make it too, or only speculative."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

PATIENCE = 600.0

_lock = threading.RLock()


class Rank:
    """One attempt's standing. It is needed once it, and every attempt around it, is promoted."""

    def __init__(self, parent: "Rank | None", on_unpark: Callable[[], object]) -> None:
        # How many of its requests are waiting for capacity.
        self.parked = 0
        self.chain: tuple[Rank, ...] = (self, *parent.chain) if parent else (self,)
        self.promoted = False
        self.on_unpark = on_unpark
        self.listeners: list[Callable[[], object]] = []

    @property
    def needed(self) -> bool:
        return self.needed_within(None)

    def needed_within(self, outer: "Rank | None") -> bool:
        """Whether it is needed, if one takes an attempt around it for granted."""
        return all(rank.promoted for rank in self._inside(outer))

    def _inside(self, outer: "Rank | None") -> tuple["Rank", ...]:
        return self.chain[: -len(outer.chain)] if outer else self.chain

    def promote(self) -> None:
        with _lock:
            self.promoted = True
            listeners, self.listeners = self.listeners, []
        for listener in listeners:
            listener()

    def when_needed(self, callback: Callable[[], object], within: "Rank | None" = None) -> None:
        """Call back once, now or on the thread that makes this attempt needed."""
        with _lock:
            for rank in self._inside(within):
                if not rank.promoted:
                    rank.listeners.append(lambda: self.when_needed(callback, within))
                    return
        callback()


@contextmanager
def parked(rank: Rank | None) -> Iterator[None]:
    """Tell the fan-outs around a request that it is waiting, so they start no more like it."""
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
    """A batch's unstarted rows. While there are any, they are a better use of spare capacity."""

    def __init__(self, waiting: bool = True, patience: float = PATIENCE) -> None:
        self.waiting = waiting
        # The seconds for which its requests wait out an outage, and what it knows of each model.
        self.patience = patience
        self.watches: dict[int, Any] = {}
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
