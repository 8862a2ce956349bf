"""The model that a command line names."""

import json
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from .._datasets.program import Inventory, reachable_models
from .._datasets.runner import ROWS_AT_ONCE
from .._errors import ConfigurationError
from .._limits.limits import Limits
from .._models.lm import LM
from .._models.params import CLIENT_OPTIONS, merge
from .._models.providers import ALIASES, PROVIDERS
from .._models.sender import Sender
from .._modules.description import describe, with_inner
from .._modules.module import Module
from .._protocols import Model
from .._runtime.scope import Wrapper, configure, current, enter, nearest_lm
from .options import pairs

_ENOUGH_REQUESTS = 100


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
        self,
        modules: Sequence[Module],
        concurrency: int,
        judges: Sequence[Any] = (),
        limit: int | None = None,
    ) -> None:
        """--model sets the default. Limits and the cache go to every model that is asked.

        `concurrency` is the default model's, and `limit` replaces that of every model.
        """
        if self.model:
            self._set_default(self.model, concurrency)
            self._check_reach([*modules, *filter(None, judges)])
        elif self.base_url or self.param or self._price() or self.fallback or self.logprobs:
            raise ConfigurationError(
                "--base-url, --fallback, --logprobs, --param and --price need --model."
            )
        found = reachable_models(*modules)
        # A module with no signature is the user's own, whose code may name a model.
        if not found and any(describe(module).outputs for module in modules):
            raise ConfigurationError("No model is configured. Pass --model, such as gpt-6-luna.")
        if self.rpm or self.tpm or limit or self.cache or self.batch_api:
            quotas = _Quotas(
                requests_per_minute=self.rpm, tokens_per_minute=self.tpm, concurrency=limit
            )
            cache = self.cache and self.cache.expanduser().absolute()
            settings = _ForEveryModel(quotas, cache, self.batch_api)
            # Forecasts and Ray need the known ones to be set up before any request.
            for lm in found:
                if isinstance(lm, LM):
                    settings.apply(lm)
            _wrap_until_the_command_ends(settings)
        if self.cache or self.batch_api:
            option = "--batch-api" if self.batch_api else "--cache"
            _wrap_until_the_command_ends(partial(_check_takes, option, bool(found)))

    def _set_default(self, name: str, concurrency: int) -> None:
        options = model_params(self.param)
        if self.logprobs:
            options["logprobs"] = True
        if self.fallback:
            limits = limits_for(concurrency)
            fallback = other_model(self.fallback, self.base_url, limits=limits, **options)
            options["fallback"] = fallback
        options.update(base_url=self.base_url, price=self._price(), limits=limits_for(concurrency))
        configure(lm=LM(name, **options))

    def _check_reach(self, programs: Sequence[Any]) -> None:
        """An option that changes nothing would pass off one model's results as another's."""
        inventories = [Inventory(each) for each in programs]
        overrides = [own for each in inventories for own in each.on_default_model]
        if not overrides:
            raise ConfigurationError(
                f"--model {self.model} would change nothing, since the program names its own "
                "models. Leave --model out, or take lm= out of the program."
            )
        if not any(each.surely_uses_default for each in inventories):
            watch = _WatchDefault(nearest_lm())
            _wrap_until_the_command_ends(watch)
            click.get_current_context().call_on_close(watch.warn_if_unused)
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


def limits_for(concurrency: int) -> Limits:
    """The usual limits, widened if so many rows would otherwise wait for each other."""
    return Limits(max(ROWS_AT_ONCE, concurrency))


def other_model(name: str, base_url: str | None, **options: Any) -> LM:
    """A model that is named beside --model. With no provider in front, it is at the same server."""
    prefix, _, rest = name.partition("/")
    provider = PROVIDERS.get(ALIASES.get(prefix, prefix)) if rest else None
    is_elsewhere = provider is not None and not provider.is_also_a_name
    return LM(name, base_url=None if is_elsewhere else base_url, **options)


def _wrap_until_the_command_ends(wrapper: Wrapper) -> None:
    click.get_current_context().with_resource(enter(wrappers=(*current().wrappers, wrapper)))


def _check_takes(option: str, has_other_models: bool, model: Model) -> Model:
    """Only a request can show that an agent uses an SDK client, whose model is a bare sender."""
    if isinstance(model, Sender):
        problem = f"{option} does nothing for requests that go through lm.openai_client()"
        if not has_other_models:
            raise ConfigurationError(f"{problem}. Leave it out.")
        warnings.warn(f"{problem}.", stacklevel=1)
    return model


class _Quotas:
    """Changed limits. Each model gets its own, unless it shares them or is the same as another."""

    def __init__(self, **given: Any) -> None:
        self._changes = {name: value for name, value in given.items() if value}
        self._by_address: dict[tuple[str, str], Limits] = {}
        self._by_old = weakref.WeakKeyDictionary[Limits, Limits]()
        # Ray's actors can share only limits that were sent to them, so there new models get these.
        self._spare: Limits | None = None

    def apply(self, lm: LM) -> None:
        if not self._changes:
            return
        address = lm.model, lm.base_url
        known = self._by_old.get(lm.limits) or self._by_address.get(address) or self._spare
        limits = known or replace(lm.limits, **self._changes)
        self._by_old[lm.limits] = limits
        self._by_address[address] = limits
        lm.update(limits=limits)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_old": {}, "_spare": Limits(**self._changes)}


class _ForEveryModel:
    """Gives a command's options to each model that is asked, even one that a function builds."""

    goes_to_workers = True

    def __init__(self, quotas: _Quotas, cache: Path | None, batch_api: bool) -> None:
        self._quotas = quotas
        self._cache = cache
        self._batch_api = batch_api
        self._done = weakref.WeakSet[LM]()
        self._found_late = set[tuple[str, str]]()

    def __call__(self, model: Model) -> Model:
        if isinstance(model, LM) and model in self._done:
            return model
        for lm in with_inner([model]):
            if isinstance(lm, LM) and lm not in self._done:
                self._check_is_built_once(lm)
                self.apply(lm)
        return model

    def apply(self, lm: LM) -> None:
        self._done.add(lm)
        self._quotas.apply(lm)
        lm.update(cache=self._cache, batch_api=self._batch_api or None)

    def _check_is_built_once(self, lm: LM) -> None:
        if not self._batch_api or lm.description.batched:
            return
        if (lm.model, lm.base_url) in self._found_late:
            raise ConfigurationError(
                f"The program builds {lm!r} anew for each call, so --batch-api would make a job of "
                "each. Build it once, outside the function."
            )
        self._found_late.add((lm.model, lm.base_url))

    def __reduce__(self) -> tuple[Any, ...]:
        return _ForEveryModel, (self._quotas, self._cache, self._batch_api)


class _WatchDefault:
    """Only the requests can tell whether code that builds its own modules uses --model."""

    def __init__(self, default: Model) -> None:
        self._default = default
        self._others: list[str] = []
        self._is_settled = False

    def __call__(self, model: Model) -> Model:
        self._is_settled = self._is_settled or self._default in with_inner([model])
        if not self._is_settled:
            self._others.append(model.description.name)
            if len(self._others) == _ENOUGH_REQUESTS:
                self.warn_if_unused()
        return model

    def warn_if_unused(self) -> None:
        if self._others and not self._is_settled:
            self._is_settled = True
            warnings.warn(
                f"--model and --param have changed nothing so far: no request went to "
                f"{self._default.description.name}. The program's own code asks "
                f"{', '.join(dict.fromkeys(self._others))}.",
                stacklevel=1,
            )


def change_limits(models: Sequence[LM], **given: Any) -> None:
    quotas = _Quotas(**given)
    for lm in models:
        quotas.apply(lm)


def model_params(given: Sequence[str]) -> dict[str, Any]:
    return {name: _value(text) for name, text in pairs("--param", given).items()}


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
