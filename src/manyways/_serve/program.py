"""A module as a chat model: messages become its inputs."""

import typing
from dataclasses import replace
from typing import Any

from .._errors import ConfigurationError, InputError
from .._history import History
from .._modules.chat import read_message
from .._modules.description import describe, walk
from .._modules.module import ModuleLike, as_module
from .._prediction import Prediction
from .._protocols import Json
from .._runtime.scope import ClientRequest, current, enter


class ServedModule:
    def __init__(self, name: str, module: ModuleLike[Any]) -> None:
        self._module = as_module(module, f"The model {name!r}")
        for found in walk(self._module):
            settings = found.description.settings
            if settings.get("approval"):
                raise ConfigurationError(
                    f"Cannot serve {name!r}: its tool {settings.get('name')!r} needs approval, "
                    "which an OpenAI client cannot give. Write a service for this agent."
                )
        fields = describe(self._module).inputs or {}
        self._history = next((key for key, f in fields.items() if _is_history(f.annotation)), None)
        others = [key for key in fields if key != self._history]
        needed = [key for key in others if fields[key].required] or others[:1]
        if len(needed) != 1:
            raise ConfigurationError(
                f"Cannot serve {name!r}: it must need exactly one input besides a History, to take "
                f"the user's message. It needs: {', '.join(needed) or 'none that it names'}."
            )
        self._input = needed[0]

    async def answer(self, messages: list[Json], options: Json) -> Prediction:
        turns = [read_message(number, each) for number, each in enumerate(messages, 1)]
        if self._input == "messages":
            steering = replace(current().steering, client=ClientRequest(messages[-1], options))
            with enter(steering=steering):
                return await self._module.acall(**self._past([]), messages=messages)
        for name in options.keys() & {"tools", "response_format"}:
            raise InputError(f"This model has fixed outputs, so it takes no `{name}`.")
        # The instructions are in the signature, and a client does not get to rewrite them.
        turns = [turn for turn in turns if turn.role not in ("system", "developer")]
        if not turns or turns[-1].role != "user":
            raise InputError("The last message must be the user's.")
        if any(turn.images for turn in turns):
            raise InputError("This model takes only text.")
        *earlier, last = turns
        past = [{**(turn.raw or {}), "role": turn.role, "content": turn.text} for turn in earlier]
        client = ClientRequest({"role": "user", "content": last.text}, {}, History(past))
        with enter(steering=replace(current().steering, client=client)):
            return await self._module.acall(**self._past(past), **{self._input: last.text})

    def _past(self, turns: list[Json]) -> Json:
        return {self._history: History(turns)} if self._history else {}


def _is_history(annotation: Any) -> bool:
    if isinstance(annotation, str):  # It was written under `from __future__ import annotations`.
        return annotation.removesuffix(" | None").rpartition(".")[2] == "History"
    return History in (annotation, *typing.get_args(annotation))
