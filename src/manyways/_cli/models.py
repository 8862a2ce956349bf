"""The model that a command line names."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._datasets.program import all_models
from .._errors import ConfigurationError
from .._limits.limits import Limits
from .._models.lm import LM
from .._modules.description import describe
from .._modules.module import Module
from .._runtime.scope import configure
from .options import pairs


@dataclass(kw_only=True)
class ModelOptions:
    model: str | None
    base_url: str | None
    param: Sequence[str]
    price: tuple[float, float] | None
    rpm: float | None
    tpm: float | None
    cached_price: float | None
    cache: Path | None = None
    batch_api: bool = False
    fallback: str | None = None

    def apply(self, modules: Sequence[Module], concurrency: int) -> None:
        """--model sets the default; limits and the cache go to all of the program's models."""
        if self.model:
            params = model_params(self.param)
            if self.fallback:
                params["fallback"] = LM(self.fallback, **params)
            wide, price = Limits(max(64, concurrency)), self._price()
            configure(lm=LM(self.model, base_url=self.base_url, price=price, limits=wide, **params))
        elif self.base_url or self.param or self._price() or self.fallback:
            raise ConfigurationError("--base-url, --fallback, --param and --price need --model.")
        found, limits = all_models(*modules), None
        # A module with no signature is the user's own, whose code may name a model.
        if not found and any(describe(module).outputs for module in modules):
            raise ConfigurationError("No model is configured. Pass --model, such as gpt-6-luna.")
        models = [lm for lm in found if isinstance(lm, LM)]
        if models and (self.rpm or self.tpm):
            old = models[0].limits
            limits = replace(
                old,
                requests_per_minute=self.rpm or old.requests_per_minute,
                tokens_per_minute=self.tpm or old.tokens_per_minute,
            )
        for lm in models:
            lm.update(limits=limits, cache=self.cache, batch_api=self.batch_api or None)

    def _price(self) -> Any:
        if self.cached_price is None:
            return self.price
        if self.price is None:
            raise ConfigurationError("--cached-price goes with --price.")
        return *self.price, self.cached_price


def model_params(given: Sequence[str]) -> dict[str, Any]:
    return {name: _value(text) for name, text in pairs("--param", given).items()}


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
