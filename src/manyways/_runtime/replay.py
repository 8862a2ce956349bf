"""The order in which a run's attempts reached its strategy, kept so that a race can be replayed."""

from typing import Protocol


class ReplyStore(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes) -> None: ...
