"""Counts of requests, tokens and dollars."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """Requests, tokens and dollars.

    Cached and reasoning tokens are part of the prompt and completion counts. `unmetered` counts
    the requests that may be billed but reported no usage, such as cancelled ones; the other
    figures leave them out. `cost` is None when no request's cost is known.
    """

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    unmetered: int = 0


def add_up(usages: Iterable[Usage]) -> Usage:
    parts = list(usages)
    costs = [part.cost for part in parts if part.cost is not None]
    return Usage(
        requests=sum(part.requests for part in parts),
        prompt_tokens=sum(part.prompt_tokens for part in parts),
        completion_tokens=sum(part.completion_tokens for part in parts),
        cached_tokens=sum(part.cached_tokens for part in parts),
        reasoning_tokens=sum(part.reasoning_tokens for part in parts),
        cost=sum(costs) if costs else None,
        unmetered=sum(part.unmetered for part in parts),
    )
