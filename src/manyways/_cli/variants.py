"""The models of a command that takes --model more than once, each with its own parameters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._errors import ConfigurationError
from .._modules.description import ModuleDescription, describe, walk
from .._modules.module import Module
from .._prediction import Prediction
from .._protocols import Model
from .._runtime.scope import context, nearest_lm
from .models import ModelOptions, model_params
from .options import pick

_FOR_EACH_MODEL = ("base_url", "price", "cached_price")
# A name and a line of Python are stored and shown, so these are never part of one.
_SECRETS = ("api_key", "extra_headers")


@dataclass(frozen=True)
class NamedModel:
    """A model, and the arguments of `LM` that make it again."""

    lm: Model
    name: str
    arguments: Mapping[str, Any]

    @property
    def code(self) -> str:
        shown = {name: value for name, value in self.arguments.items() if name not in _SECRETS}
        return f"mw.LM({in_python(self.name, **shown)})"


def split_model(text: str) -> tuple[str, list[str]]:
    """The name and the parameters in "gpt-6 reasoning_effort=low"."""
    name, *params = re.split(r"\s+(?=\w+=)", text.strip())
    for secret in _SECRETS:
        if secret in model_params(params):
            raise ConfigurationError(
                f"A model's name is shown in reports. Give {secret} with --param."
            )
    return name, params


def several_models(
    options: Mapping[str, Any],
    modules: Sequence[Module],
    concurrency: int,
    judges: Sequence[Any] = (),
) -> dict[str, NamedModel]:
    """Each --model, by the text that names it. The first becomes the default model."""
    given = [text.strip() for text in options["model"]]
    _check(given, options, modules)
    if not given:
        shared = {name: _nth(options[name], 0) for name in _FOR_EACH_MODEL}
        pick(ModelOptions, options, model=None, **shared).apply(modules, concurrency, judges)
    models = {}
    for index, text in reversed(list(enumerate(given))):
        name, params = split_model(text)
        own = {each: _nth(options[each], index) for each in _FOR_EACH_MODEL}
        chosen = pick(ModelOptions, options, model=name, param=[*options["param"], *params], **own)
        chosen.apply(modules, concurrency, judges)
        lm = nearest_lm()
        arguments: dict[str, Any] = {"base_url": chosen.base_url}
        if chosen.price:
            arguments["price"] = lm.description.price
        if chosen.logprobs:
            arguments["logprobs"] = True
        models[text] = NamedModel(lm, name, arguments | model_params(chosen.param))
    return dict(reversed(models.items()))


def _check(given: Sequence[str], options: Mapping[str, Any], modules: Sequence[Module]) -> None:
    if len(set(given)) < len(given):
        raise ConfigurationError(
            "A --model is given twice. To try it with other parameters, add them to its name: "
            "--model 'gpt-6 reasoning_effort=low'."
        )
    if len(model_params(options["param"])) < len(options["param"]):
        raise ConfigurationError(
            "A --param is given twice, and it applies to every model. To try several values, add "
            "each to a model's name: --model 'gpt-6 reasoning_effort=low'."
        )
    parts = [found for module in modules for found in walk(module)]
    if len(given) > 1 and any(found.description.settings.get("lm") for found in parts):
        raise ConfigurationError(
            "The program names its own model, so several --model would change nothing. Leave "
            "lm= out of it."
        )
    for name in _FOR_EACH_MODEL:
        if len(options[name]) not in (0, 1, len(given)):
            flag = name.replace("_", "-")
            raise ConfigurationError(f"Give --{flag} once for all models, or once for each.")


def _nth(values: Sequence[Any], index: int) -> Any:
    return values[index % len(values)] if values else None


def in_python(*values: Any, **named: Any) -> str:
    """The arguments of a call. Those that are None are left out."""
    given = [f"{name}={value!r}" for name, value in named.items() if value is not None]
    return ", ".join([*map(repr, values), *given])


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
