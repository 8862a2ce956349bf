"""A module as a chat model: messages become its inputs, and its prediction becomes a message."""

import base64
import secrets
import typing
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pydantic_core

from .._details import Details, details
from .._errors import ConfigurationError, InputError, LMError, source_of_error
from .._history import History
from .._jsonable import json_or_repr
from .._modules.chat import read_message
from .._modules.description import describe, walk
from .._modules.module import ModuleLike, as_module
from .._prediction import Prediction
from .._prompting.messages import is_chat, show
from .._protocols import Json, Message, Tokens
from .._runtime.scope import Wrapper, current, enter
from .._text import to_json_bytes
from .steering import Conversation, WithConversation, WithOptions

_INSTRUCTING = ("system", "developer")
# In a tool call's id, this comes before whatever else the provider needs back with the call.
_CARRIED = "__mw_"


@dataclass
class Answer:
    """What a call came to, as a message of Chat Completions."""

    message: Json = field(default_factory=lambda: {"role": "assistant", "content": None})
    cut_off: bool = False
    tokens: Tokens = Tokens(prompt=0, completion=0)  # noqa: RUF009 (it is frozen)
    details: Json = field(default_factory=dict)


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

    async def answer(self, messages: list[Json], options: Json) -> Answer:
        try:
            if self._input == "messages":
                pred = await self._chat(messages, options)
            else:
                pred = await self._predict(messages, options)
        except LMError as error:
            if error.refusal is None or source_of_error(error):  # A judge does not speak for it.
                raise
            message = {"role": "assistant", "content": None, "refusal": error.refusal}
            return _answer(message, details(error))
        if not is_chat(pred):
            return _answer(_message_of_fields(pred), details(pred))
        # Clients know only OpenAI's words, and any other ending left the reply unfinished.
        cut_off = pred.finish_reason not in ("stop", "tool_calls")
        extracted = None if pred.answer == pred.text else pred.answer
        return _answer(_message_of_chat(pred), details(pred), cut_off, extracted)

    async def _chat(self, messages: list[Json], options: Json) -> Prediction:
        _read(messages)
        messages = [_unpacked(message) for message in messages]
        if not options:
            return await self._call(messages, History())
        with _wrapping(partial(WithOptions, last_message=messages[-1], options=options)):
            return await self._call(messages, History())

    async def _predict(self, messages: list[Json], options: Json) -> Prediction:
        turns = _read(messages)
        for name in "tools", "response_format":
            if name in options:
                raise InputError(f"This model has fixed outputs, so it takes no `{name}`.")
        if any(isinstance(part, dict) and "text" not in part for part in _parts(messages)):
            raise InputError("This model takes only text.")
        instructions = "\n\n".join(turn.text for turn in turns if turn.role in _INSTRUCTING)
        turns = [turn for turn in turns if turn.role not in _INSTRUCTING]
        if not turns or turns[-1].role != "user":
            raise InputError("The last message must be the user's.")
        *earlier, last = turns
        past = History({**(t.raw or {}), "role": t.role, "content": t.text} for t in earlier)
        conversation = Conversation(
            question=last.text,
            past=History() if self._history else past,
            instructions=instructions.strip(),
            effort=options.get("reasoning_effort"),
        )
        with _wrapping(partial(WithConversation, conversation=conversation)):
            pred = await self._call(last.text, past)
        if conversation.instructions and not conversation.reached_a_model:
            raise InputError("This model cannot follow a system message. Leave it out.")
        return pred

    async def _call(self, value: Any, past: History) -> Prediction:
        inputs = {self._input: value}
        if self._history:
            inputs[self._history] = past
        return await self._module.acall(**inputs)


def _wrapping(wrapper: Wrapper) -> enter:
    steering = current().steering
    return enter(steering=replace(steering, wrappers=(*steering.wrappers, wrapper)))


def _is_history(annotation: Any) -> bool:
    if isinstance(annotation, str):  # It was written under `from __future__ import annotations`.
        return annotation.removesuffix(" | None").rpartition(".")[2] == "History"
    return History in (annotation, *typing.get_args(annotation))


def _read(messages: list[Json]) -> list[Message]:
    turns = [read_message(number, each) for number, each in enumerate(messages, 1)]
    for number, turn in enumerate(turns, 1):
        names = [name for call in turn.tool_calls for name in (call.id, call.name)]
        if turn.role == "tool":
            names.append(turn.tool_call_id)
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"In message {number}, a tool call's id and name must be strings.")
    return turns


def _parts(messages: list[Json]) -> list[Any]:
    contents = [message.get("content") for message in messages]
    return [part for content in contents if isinstance(content, list) for part in content]


def _answer(message: Json, found: Details, cut_off: bool = False, extracted: Any = None) -> Answer:
    usage = found.usage
    tokens = Tokens(
        prompt=usage.prompt_tokens,
        completion=usage.completion_tokens,
        cached=usage.cached_tokens,
        reasoning=usage.reasoning_tokens,
    )
    shown = {
        "answer": json_or_repr(extracted),
        "reward": found.reward,
        "confidence": found.confidence,
        "field_confidence": found.field_confidence,
        "stop_reason": found.stop_reason,
        "requests": usage.requests,
        "cost": usage.cost,
        "estimated_cost": usage.estimated_cost,
    }
    return Answer(message, cut_off, tokens, shown)


def _message_of_fields(pred: Prediction) -> Json:
    fields = dict(vars(pred))
    message: Json = {"role": "assistant"}
    if len(fields) > 1 and (reasoning := fields.pop("reasoning", None)):
        message["reasoning_content"] = show(reasoning)
    message["content"] = show(*fields.values()) if len(fields) == 1 else show(fields)
    return message


def _message_of_chat(pred: Prediction) -> Json:
    message: Json = {"role": "assistant", "content": pred.text}
    if reasoning := vars(pred).get("reasoning"):
        message["reasoning_content"] = show(reasoning)
    if pred.tool_calls:
        message["content"] = pred.text or None
        message["tool_calls"] = [_packed_call(call) for call in pred.tool_calls]
    return message


def _packed_call(call: Json) -> Json:
    """A tool call whose id also holds its other keys, such as the model's thought signature.

    Clients drop the fields that they do not know, and the server stores nothing. The id is the one
    thing that every client sends back, on either API.
    """
    # Some providers give a call no id, and the client needs one to answer it.
    call_id = call["id"] or f"call_{secrets.token_hex(12)}"
    carried = {key: value for key, value in call.items() if key not in ("id", "type", "function")}
    if carried:
        call_id += _CARRIED + base64.urlsafe_b64encode(to_json_bytes(carried)).decode().rstrip("=")
    return {**call, "id": call_id}


def _unpacked(message: Json) -> Json:
    """A client's message with its calls as they were before `_packed_call`."""
    if isinstance(message.get("tool_call_id"), str):
        return {**message, "tool_call_id": message["tool_call_id"].partition(_CARRIED)[0]}
    if message.get("tool_calls"):
        return {**message, "tool_calls": [_unpacked_call(call) for call in message["tool_calls"]]}
    return message


def _unpacked_call(call: Json) -> Json:
    call_id, found, packed = call["id"].partition(_CARRIED)
    if not found:
        return call
    # A client that has cut the id short loses only the signature, as if another model had called.
    with suppress(ValueError, TypeError):
        call = {**pydantic_core.from_json(base64.urlsafe_b64decode(packed + "==")), **call}
    return {**call, "id": call_id}
