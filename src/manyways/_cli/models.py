"""The model that a command line names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._datasets.program import all_models
from .._errors import ConfigurationError
from .._limits.limits import Limits
from .._models.lm import LM
from .._modules.description import ModuleDescription, describe, walk
from .._modules.module import Module
from .._prediction import Prediction
from .._protocols import Model
from .._runtime.scope import configure, context, nearest_lm
from .options import pairs, pick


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


def several_models(
    options: Mapping[str, Any], modules: Sequence[Module], concurrency: int
) -> dict[str, Model]:
    """For a command that takes --model more than once. The first becomes the default model."""
    names = options["model"] or [None]
    if len(set(names)) < len(names):
        raise ConfigurationError("A --model is given twice.")
    parts = [found for module in modules for found in walk(module)]
    if len(names) > 1 and any(found.description.settings.get("lm") for found in parts):
        raise ConfigurationError(
            "The program names its own model, so several --model would change nothing. Leave "
            "lm= out of it."
        )
    per_model = ("base_url", "price", "cached_price")
    for name in per_model:
        if len(options[name]) not in (0, 1, len(names)):
            flag = name.replace("_", "-")
            raise ConfigurationError(f"Give --{flag} once for all models, or once for each.")
    models = {}
    for index, model in reversed(list(enumerate(names))):
        own = {name: _nth(options[name], index) for name in per_model}
        pick(ModelOptions, options, model=model, **own).apply(modules, concurrency)
        if model:
            models[model] = nearest_lm()
    return dict(reversed(models.items()))


def _nth(values: Sequence[Any], index: int) -> Any:
    return values[index % len(values)] if values else None


class OnModel(Module):
    """A program, run with this model as its default."""

    def __init__(self, module: Module, lm: Model) -> None:
        self._module, self._lm = module, lm

    async def forward(self, /, **inputs: Any) -> Prediction:
        with context(lm=self._lm):
            return await self._module.acall(**inputs)

    def __describe__(self) -> ModuleDescription:
        inner = describe(self._module)
        return replace(
            super().__describe__(),
            inputs=inner.inputs,
            outputs=inner.outputs,
            attempts=inner.attempts,
            settings={"lm": [self._lm]},
        )

    def __repr__(self) -> str:
        return f"{self._module!r} on {self._lm.description.name}"
