"""The model that a command line names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._datasets.program import Inventory, all_models
from .._errors import ConfigurationError
from .._limits.limits import Limits
from .._models.lm import LM
from .._models.param_checks import CLIENT_OPTIONS
from .._models.params import merge
from .._models.providers import ALIASES, PROVIDERS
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
    logprobs: bool = False

    def apply(
        self, modules: Sequence[Module], concurrency: int, judges: Sequence[Any] = ()
    ) -> None:
        """--model sets the default; limits and the cache go to all of the program's models."""
        if self.model:
            self._set_default(self.model, concurrency)
            self._check_reach([*modules, *filter(None, judges)])
        elif self.base_url or self.param or self._price() or self.fallback or self.logprobs:
            raise ConfigurationError(
                "--base-url, --fallback, --logprobs, --param and --price need --model."
            )
        found = all_models(*modules)
        # A module with no signature is the user's own, whose code may name a model.
        if not found and any(describe(module).outputs for module in modules):
            raise ConfigurationError("No model is configured. Pass --model, such as gpt-6-luna.")
        models = [lm for lm in found if isinstance(lm, LM)]
        change_limits(models, requests_per_minute=self.rpm, tokens_per_minute=self.tpm)
        for lm in models:
            lm.update(cache=self.cache, batch_api=self.batch_api or None)

    def _set_default(self, name: str, concurrency: int) -> None:
        options = model_params(self.param)
        if self.logprobs:
            options["logprobs"] = True
        width = max(64, concurrency)
        if self.fallback:
            fallback = other_model(self.fallback, self.base_url, limits=Limits(width), **options)
            options["fallback"] = fallback
        options.update(base_url=self.base_url, price=self._price(), limits=Limits(width))
        configure(lm=LM(name, **options))

    def _check_reach(self, programs: Sequence[Any]) -> None:
        """An option that changes nothing would pass off one model's results as another's."""
        overrides = [own for each in programs for own in Inventory(each).on_default_model]
        if not overrides:
            raise ConfigurationError(
                f"--model {self.model} would change nothing, since the program names its own "
                "models. Leave --model out, or take lm= out of the program."
            )
        for name, value in model_params(self.param).items():
            if name in CLIENT_OPTIONS or name == "extra_body":
                continue
            if not any(merge({name: value}, own).get(name) == value for own in overrides):
                raise ConfigurationError(
                    f"--param {name} would change nothing, since the program's predictors or "
                    "strategies set their own. Change it in the program."
                )

    def _price(self) -> Any:
        if self.cached_price is None:
            return self.price
        if self.price is None:
            raise ConfigurationError("--cached-price goes with --price.")
        return *self.price, self.cached_price


def other_model(name: str, base_url: str | None, **options: Any) -> LM:
    """A model that is named beside --model. With no provider in front, it is at the same server."""
    prefix, _, rest = name.partition("/")
    provider = PROVIDERS.get(ALIASES.get(prefix, prefix)) if rest else None
    is_elsewhere = provider is not None and not provider.is_also_a_name
    return LM(name, base_url=None if is_elsewhere else base_url, **options)


def change_limits(models: Sequence[LM], **given: Any) -> None:
    """Each model gets its own, unless it already shares them or is the same model as another."""
    changes = {name: value for name, value in given.items() if value}
    quotas: dict[object, Limits] = {}
    for lm in models if changes else ():
        address = lm.model, lm.base_url
        limits = quotas.get(lm.limits) or quotas.get(address) or replace(lm.limits, **changes)
        quotas[lm.limits] = quotas[address] = limits
        lm.update(limits=limits)


def model_params(given: Sequence[str]) -> dict[str, Any]:
    return {name: _value(text) for name, text in pairs("--param", given).items()}


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def several_models(
    options: Mapping[str, Any],
    modules: Sequence[Module],
    concurrency: int,
    judges: Sequence[Any] = (),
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
        pick(ModelOptions, options, model=model, **own).apply(modules, concurrency, judges)
        if model:
            models[model] = nearest_lm()
    return dict(reversed(models.items()))


def _nth(values: Sequence[Any], index: int) -> Any:
    return values[index % len(values)] if values else None


class OnModel(Module):
    """A program, run with this model as its default."""

    def __init__(self, module: Module, lm: Model) -> None:
        self._module = module
        self._lm = lm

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
