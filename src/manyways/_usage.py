"""Counts of requests, tokens and dollars."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """Requests, tokens and dollars.

    Attributes:
        requests: The requests that were sent, including retries and cancelled ones.
        prompt_tokens: The input tokens that the provider reported.
        completion_tokens: The output tokens that it reported.
        cached_tokens: The part of `prompt_tokens` that was read from the provider's prompt cache.
        reasoning_tokens: The part of `completion_tokens` that the model spent on thinking.
        cost: The dollars for the reported tokens. None if no request's cost is known.
        unmetered: The requests that may be billed but reported no usage, such as cancelled ones,
            and the attempts that made no counted request and recorded no cost. The token counts
            and `cost` leave them out.
        estimated_cost: `cost` plus an estimate for the unmetered requests.
        unpriced: The requests to a model whose price is not known. Both costs leave them out.
    """

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    unmetered: int = 0
    estimated_cost: float | None = field(default=None, compare=False)
    unpriced: int = field(default=0, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.estimated_cost is None:
            object.__setattr__(self, "estimated_cost", self.cost)


def add_up(usages: Iterable[Usage]) -> Usage:
    parts = list(usages)
    costs = [part.cost for part in parts if part.cost is not None]
    estimates = [part.estimated_cost for part in parts if part.estimated_cost is not None]
    if not any(estimates) and any(part.unpriced for part in parts):
        # Replies from a cache must not make an unknown bill look like none.
        costs = []
        estimates = []
    return Usage(
        requests=sum(part.requests for part in parts),
        prompt_tokens=sum(part.prompt_tokens for part in parts),
        completion_tokens=sum(part.completion_tokens for part in parts),
        cached_tokens=sum(part.cached_tokens for part in parts),
        reasoning_tokens=sum(part.reasoning_tokens for part in parts),
        cost=sum(costs) if costs else None,
        unmetered=sum(part.unmetered for part in parts),
        estimated_cost=sum(estimates) if estimates else None,
        unpriced=sum(part.unpriced for part in parts),
    )


def dollars(usage: Usage) -> str:
    """The bill as summaries show it, marked where part of it is an estimate."""
    cost = usage.estimated_cost
    if cost is None:
        return "cost unknown"
    text = f"${cost:,.{2 if cost >= 1 else 4}f}"
    if usage.unpriced:
        return f"at least {text}"
    if cost != usage.cost:
        return f"{text} (estimated)"
    return f"at least {text}" if usage.unmetered and cost else text
