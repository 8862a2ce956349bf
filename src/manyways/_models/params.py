"""Model parameters: merged from far to near, and finished for each request."""

from collections.abc import Mapping
from typing import Any

CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class BudgetLimit(int):
    """A `max_tokens` that a budget set for a user's model, in place of the request's `own`."""

    own: int | None = None


def without_budget_limit(params: Mapping[str, Any]) -> Mapping[str, Any]:
    limit = params.get("max_tokens")
    if not isinstance(limit, BudgetLimit):
        return params
    others = {name: value for name, value in params.items() if name != "max_tokens"}
    return others if limit.own is None else {**others, "max_tokens": limit.own}


def merge(far: Mapping[str, Any], near: Mapping[str, Any]) -> dict[str, Any]:
    """Nearer parameters win, however the cap is spelled; `extra_body` merges key by key."""
    if not near.keys().isdisjoint(CAPS):
        far = {name: value for name, value in far.items() if name not in CAPS}
    merged = {**far, **near}
    if "extra_body" in far and "extra_body" in near:
        merged["extra_body"] = {**far["extra_body"], **near["extra_body"]}
    return merged


def finish(params: Mapping[str, Any], rollout: tuple[int, ...]) -> dict[str, Any]:
    """Leave out what is None, and shift the seed so that seeded attempts still differ."""
    finished = {name: value for name, value in params.items() if value is not None}
    shift = 0
    for index in rollout:
        shift = shift * 100_003 + index
    if shift and isinstance(finished.get("seed"), int):
        finished["seed"] = (finished["seed"] + shift) % 2**31
    return finished


def output_cap(params: Mapping[str, Any]) -> int | None:
    return next((params[name] for name in CAPS if isinstance(params.get(name), int)), None)


def with_cap_named(params: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    return {(name if name and key in CAPS else key): value for key, value in params.items()}
