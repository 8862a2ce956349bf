"""History: a conversation so far."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

from pydantic_core import core_schema

from ._errors import InputError
from ._text import whole_characters


class _Frozen(dict[str, Any]):
    """A dict, so that it is JSON as it stands; but one that cannot be changed."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A History cannot be changed. Build a new one: mw.History([*old, turn]).")

    __setitem__ = __delitem__ = __ior__ = _refuse
    update = pop = popitem = clear = setdefault = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _Frozen, (dict(self),)


class History(tuple[Mapping[str, Any], ...]):
    """Messages with a `role` and a `content`, sent to the model as real turns.

    It is immutable, and `json.dumps` accepts it.

    Args:
        messages: Dicts such as `{"role": "user", "content": "Hi"}`. The roles are "user",
            "assistant" and "tool", and tool calls are written as in Chat Completions.
    """

    __slots__ = ()

    def __new__(cls, messages: Iterable[Mapping[str, Any]] = ()) -> Self:
        if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
            raise InputError("A History is built from a list of dicts with role and content.")
        checked: list[Mapping[str, Any]] = []
        unanswered: set[str] = set()
        for position, message in enumerate(messages):
            try:
                checked.append(_check(message, unanswered))
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                problem = error if type(error) is ValueError else "it needs a role and a content"
                raise InputError(f"History message {position} is not valid: {problem}.") from None
        if unanswered:
            raise InputError(f"The history has no result for the tool call {min(unanswered)!r}.")
        return super().__new__(cls, checked)

    def __repr__(self) -> str:
        return f"History({list(self)!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        def build(messages: list[dict[str, Any]]) -> History:
            try:
                return cls(messages)
            except InputError as error:
                raise ValueError(str(error).rstrip(".")) from None

        return core_schema.no_info_after_validator_function(
            build,
            handler(list[dict[str, Any]]),
            serialization=core_schema.plain_serializer_function_ser_schema(list),
        )


def _check(message: Mapping[str, Any], unanswered: set[str]) -> _Frozen:
    role = message["role"]
    calls = message.get("tool_calls") or ()
    content = (message.get("content") or "") if calls else message["content"]
    if role not in ("user", "assistant", "tool"):
        # A history often comes from a client, who must not get to write the instructions.
        raise ValueError(
            "its role must be user, assistant or tool; instructions go in the signature"
        )
    if not isinstance(content, str):
        raise ValueError("its content must be text")
    checked: dict[str, Any] = {"role": role, "content": whole_characters(content)}
    if role == "tool":
        if message.get("tool_call_id") not in unanswered:
            raise ValueError("it answers no tool call")
        checked["tool_call_id"] = message["tool_call_id"]
        unanswered.remove(message["tool_call_id"])
    elif unanswered:
        raise ValueError(f"the tool call {min(unanswered)!r} before it has no result")
    if calls and role == "assistant":
        checked["tool_calls"] = tuple(map(_call, calls))
        unanswered.update(call["id"] for call in checked["tool_calls"])
    return _Frozen(checked)


def _call(call: Mapping[str, Any]) -> _Frozen:
    name = str(call["function"]["name"])
    arguments = call["function"]["arguments"]
    if not isinstance(json.loads(arguments), dict):
        raise ValueError("a call's arguments must be a JSON object, as text")
    function = _Frozen(name=name, arguments=arguments)
    return _Frozen(id=str(call["id"]), type="function", function=function)
