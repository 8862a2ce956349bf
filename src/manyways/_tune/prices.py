"""Stored samples at today's prices, since a price may be given or corrected after a run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._datasets.program import models_of
from .._modules.module import Module
from .._protocols import Model, Tokens
from .._usage import Usage
from .records import Sample


class Prices:
    def __init__(self, modules: Mapping[str, Module], reward_fn: Any) -> None:
        self._models = {name: models_of(module) for name, module in modules.items()}
        self._judges = models_of(reward_fn) if reward_fn else []

    def noted(self, sample: Sample, is_new: bool) -> Sample:
        """A sample that has just been drawn or judged, with the prices that it was billed at."""
        return replace(
            sample,
            base_cost=_base_cost(sample.usage, self._models[sample.model])
            if is_new
            else sample.base_cost,
            judge_base_cost=_base_cost(sample.judge_usage, self._judges),
        )

    def current(self, sample: Sample) -> Sample:
        usage, factor = _repriced(sample.usage, sample.base_cost, self._models[sample.model])
        return replace(
            sample,
            usage=usage,
            judge_usage=_repriced(sample.judge_usage, sample.judge_base_cost, self._judges)[0],
            cache_saving=factor * sample.cache_saving,
            cache_fee=factor * sample.cache_fee,
        )


def _repriced(usage: Usage, then: float | None, models: list[Model]) -> tuple[Usage, float]:
    """A bill is scaled by the change in price, which keeps its surcharges and discounts."""
    today = _base_cost(usage, models)
    if today is None or today == then:
        return usage, 1.0
    if not (then and usage.estimated_cost):
        return replace(usage, estimated_cost=usage.estimated_cost or today), 1.0
    return replace(usage, estimated_cost=usage.estimated_cost * today / then), today / then


def _base_cost(usage: Usage, models: list[Model]) -> float | None:
    if len(models) != 1 or not usage.prompt_tokens:  # with several, the tokens cannot be told apart
        return None
    tokens = Tokens(
        prompt=usage.prompt_tokens, completion=usage.completion_tokens, cached=usage.cached_tokens
    )
    return models[0].description.cost(tokens)
