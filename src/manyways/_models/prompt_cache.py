"""Our picture of the provider's prompt cache, and the gate that lets one request fill it.

Requests that arrive together with the same long prefix all miss the cache, and each pays in full.
So the first of them, the leader, is sent alone, and the others wait until the provider has read its
prompt. A prefix is *cold* if it is long enough to be cached and we have not seen it read lately.

The gate only saves money, and must never cost a call its answer. These hold:

1. A request leads only from the moment that it leaves the limiter. One that is still queued,
   perhaps as speculation, holds nobody up.
2. A follower holds no slot and no budget while it waits.
3. A leader releases its followers however it ends: read, failed or cancelled. If it was not read,
   one of them leads next.
4. No try waits for more than `LONGEST_HOLD` seconds in all, however many leaders it follows.

The picture may be wrong, since providers drop entries as they please. That costs a cache miss.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._protocols import Request
from .._runtime.loops import Signal, now

LONGEST_HOLD = 4.0
# The shortest lifetime that a provider gives an entry. Each use renews it.
_LIFETIME = 300.0
_MOST_KEPT = 20_000
_IMAGE_BYTES = 4000
BYTES_A_TOKEN = 4
# No provider keeps fewer than 512 tokens, and a token is seldom under three bytes.
SHORTEST_MARKED = 1500


class Prefix(NamedTuple):
    """A prompt up to the `cache_at` of one of its messages. `size` is in bytes."""

    message: int
    size: int
    key: int


class Prompt(NamedTuple):
    size: int
    prefixes: Sequence[Prefix]


def measure(request: Request) -> Prompt:
    """A request's size, and a hash of its prompt up to each `cache_at` that is far enough in."""
    # Providers put the tools and the schema first, so a change in either starts another prefix.
    front = repr(request.tools) if request.tools else ""
    key = hash((front, request.schema and request.schema.key))
    size = len(front)
    prefixes = []
    for index, message in enumerate(request.messages):
        text = message.text
        calls = tuple(message.tool_calls)
        size += _IMAGE_BYTES * len(message.images) + sum(len(call.arguments) for call in calls)
        head = text[: message.cache_at]
        key = hash((key, message.role, head, calls, tuple(message.images)))
        size += _size(head)
        if message.cache_at is not None and size >= SHORTEST_MARKED:
            prefixes.append(Prefix(index, size, key))
        if len(head) < len(text):
            key = hash((key, text))
            size += _size(text[len(head) :])
    return Prompt(size, prefixes)


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


class Leader:
    """A request that has gone first. The others wait until the provider has read its prompt."""

    def __init__(self, keys: list[int]) -> None:
        self.keys = keys
        self.until = now() + LONGEST_HOLD
        self.waiters: list[Signal] = []

    async def wait(self, until: float) -> None:
        signal = Signal()
        self.waiters.append(signal)
        await signal.wait(until=min(until, self.until))


class PromptCache:
    """Threads share it with no lock, since the worst that a race can do is to let two go first."""

    def __init__(self, shortest_tokens: int) -> None:
        self._shortest_tokens = shortest_tokens
        # When each prefix was last used. Starting a new dict is a cheap way to forget old ones.
        self._recent: dict[int, float] = {}
        self._older: dict[int, float] = {}
        self._leaders: dict[int, Leader] = {}

    def held(self, prompt: Prompt) -> int:
        """How many bytes of this prompt the provider is thought to hold."""
        for _, size, key in reversed(prompt.prefixes):
            if self._recent.get(key, self._older.get(key, -math.inf)) > now() - _LIFETIME:
                return size if size >= self._shortest_tokens * BYTES_A_TOKEN else 0
        return 0

    def cold(self, prompt: Prompt) -> list[int]:
        """The keys of its prefixes that are worth waiting for: those with a long part not held."""
        least = self.held(prompt) + self._shortest_tokens * BYTES_A_TOKEN
        return [key for _, size, key in prompt.prefixes if size >= least]

    def leader(self, cold: list[int]) -> Leader | None:
        """The request to wait for, if one that shares a cold prefix has already been sent."""
        found = filter(None, map(self._leaders.get, reversed(cold)))
        return next((leader for leader in found if leader.until > now()), None)

    def go_first(self, cold: list[int]) -> Leader:
        leader = Leader(cold)
        for key in cold:
            self._leaders.setdefault(key, leader)
        return leader

    def was_read(self, prompt: Prompt) -> None:
        if len(self._recent) > _MOST_KEPT:
            self._older = self._recent
            self._recent = {}
        self._recent.update((prefix.key, now()) for prefix in prompt.prefixes)

    def release(self, leader: Leader) -> None:
        """Its prompt has been read, or else it has failed and another may go first."""
        leader.until = -math.inf
        for key in leader.keys:
            if self._leaders.get(key) is leader:
                self._leaders.pop(key, None)
        for signal in leader.waiters:
            signal.set()

    def __reduce__(self) -> tuple[Any, ...]:
        return PromptCache, (self._shortest_tokens,)
