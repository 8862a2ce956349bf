"""The order in which a run's attempts reached its strategy, kept so that a race can be replayed."""

import json
from typing import Protocol


class ReplyStore(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes) -> None: ...


class FinishOrder:
    """A run is known by its place in the call and by the requests of its first attempt."""

    def __init__(self, place: str) -> None:
        self.order: list[int] = []
        self.replaying = False
        self._place = place
        self._keys: list[tuple[ReplyStore, str]] = []

    async def note(self, store: ReplyStore, request_key: str, attempt: int, replay: bool) -> None:
        """Hear of a request of one attempt. The order is stored under the first one's."""
        self.replaying = self.replaying or replay
        key = f"order:{self._place}:{request_key}"
        if attempt == 0 and not replay:
            self._keys.append((store, key))
        elif attempt == 0 and not self.order:
            stored = await store.get(key)
            if stored:
                self.order = json.loads(stored)

    async def save(self, order: list[int]) -> None:
        for store, key in self._keys:
            await store.put(key, json.dumps(order).encode())
