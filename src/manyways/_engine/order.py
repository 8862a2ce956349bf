"""The order in which a run's attempts reach its strategy.

A race has another winner each time. So a cache on disk keeps the order in which the attempts
finished, and `LM(replay=True)` repeats it.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from .._details import Attempt
from .._models.cache import ReplyStore, on_lookup


class LaunchOrder:
    """Attempts are handed over in the order in which they started. They are named by index."""

    def watch(self, index: int) -> None:
        """Called in an attempt's own task, as it begins."""

    def take(self, unseen: Collection[int], ended: Sequence[int], more_to_come: bool) -> int | None:
        """The attempt to hand over now. `unseen` is in launch order, and includes `ended`."""
        first = next(iter(unseen), None)
        return first if first in ended else None

    def waits_for_launch(self, unseen: Collection[int]) -> bool:
        """Whether the next attempt to hand over is one that has not started."""
        return False

    async def close(self, unseen: Iterable[Attempt]) -> None:
        """Called once the strategy has its answer."""


class FinishOrder(LaunchOrder):
    """Attempts are handed over as they end, or in a replay as they did when it was recorded.

    A recording is known by the run's place in the call, and by the requests of its first attempt.
    """

    def __init__(self, place: Sequence[str]) -> None:
        self._place = place
        self._started = 0
        self._taken: list[int] = []
        self._keys: list[tuple[ReplyStore, str]] = []
        self._replaying = False
        self._recorded: list[int] = []

    def watch(self, index: int) -> None:
        self._started += 1
        on_lookup.set((*on_lookup.get(), partial(self._note, index)))

    async def _note(self, index: int, store: ReplyStore, request_key: str, replay: bool) -> None:
        """Hear that a cache on disk is looking up a request of one attempt."""
        self._replaying |= replay
        if index != 0:
            return
        key = f"order:{'/'.join(self._place)}:{request_key}"
        if not replay:
            self._keys.append((store, key))
        elif not self._recorded:
            stored = await store.get(key)
            if stored:
                self._recorded = json.loads(stored)

    def take(self, unseen: Collection[int], ended: Sequence[int], more_to_come: bool) -> int | None:
        if not self._replaying:
            candidates: Collection[int] = ended
        elif self._due() in unseen:
            candidates = [self._recorded[len(self._taken)]]
        elif more_to_come and self.waits_for_launch(unseen):
            return None
        else:
            # The attempt that came next in the recording cannot come, so launch order takes over.
            candidates = unseen
        index = super().take(candidates, ended, more_to_come)
        if index is not None:
            self._taken.append(index)
        return index

    def waits_for_launch(self, unseen: Collection[int]) -> bool:
        due = self._due()
        return due is not None and due not in unseen

    def _due(self) -> int | None:
        if len(self._taken) < len(self._recorded):
            return self._recorded[len(self._taken)]
        return None

    async def close(self, unseen: Iterable[Attempt]) -> None:
        if self._replaying:
            for attempt in unseen:  # The recorded run cancelled these.
                attempt.status = "cancelled"
                attempt.error = None
        elif self._started > 1:
            for store, key in self._keys:
                await store.put(key, json.dumps(self._taken).encode())
