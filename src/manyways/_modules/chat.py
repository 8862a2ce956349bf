"""Chat: messages as they are given, and free text in return."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .._checks import one_of
from .._details import with_details
from .._errors import ConfigurationError, InputError
from .._models.ask import Drafted, ask
from .._models.wire import signed
from .._prediction import Prediction
from .._prompting import confidence
from .._prompting.extract import EXTRACTORS
from .._prompting.json_text import without_thinking
from .._prompting.messages import reused
from .._protocols import (
    Json,
    Message,
    Model,
    ToolRequest,
    ToolSpec,
    ToolsRefused,
    finish_reason,
)
from .._runtime.invoke import invoke
from .._runtime.scope import nearest_lm
from .._signature.fields import Field, Spec
from .._signature.inputs import Inputs, check_inputs
from .._text import to_json, whole_characters
from .description import ModuleDescription
from .predictor import Predictor

_OUTPUTS = ("text", "reasoning", "tool_calls", "finish_reason", "answer")
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Chat(Predictor):
    """Ask a model for free text, with no schema and no second try.

    Its input, `messages`, is a string or a list of OpenAI-style messages. Its prediction has
    `text`, `reasoning`, `tool_calls`, `finish_reason` and `answer`.

    Args:
        system: A system message to put first.
        extract: "boxed", "number", "choice", "code" or a function of the text. `answer` is what
            it finds, or None. Without it, `answer` is the whole text. A reply that was cut off,
            or ended for an unknown reason, has no answer.
        lm: The model, in place of the configured one.
        **params: Model parameters, and OpenAI's `tools`, `tool_choice` or `response_format`.
    """

    def __init__(
        self,
        system: str | None = None,
        *,
        extract: str | Callable[[str], Any] | None = None,
        lm: Model | None = None,
        **params: Any,
    ) -> None:
        if not isinstance(system, str | None):
            raise ConfigurationError("system must be a string.")
        if not callable(extract):
            one_of("extract", extract, (None, *EXTRACTORS))
        self._tools = [read_tool(each) for each in params.pop("tools", None) or ()]
        form: Json = {
            name: params.pop(name) for name in ("tool_choice", "response_format") if name in params
        }
        outputs = dict.fromkeys(_OUTPUTS, Field(annotation=Any))
        super().__init__(
            Spec(system or "", {"messages": Field(is_input=True)}, outputs), lm, params
        )
        self._params = {**self._params, **form}
        self._extract = extract

    def __repr__(self) -> str:
        return f"Chat(extract={self._extract!r})" if isinstance(self._extract, str) else "Chat()"

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        own = {"extract": self._extract, "tools": [tool.raw for tool in self._tools]}
        return replace(about, settings={**about.settings, **own}, requests=1)

    async def forward(self, /, **inputs: Any) -> Prediction:
        checked = check_inputs(self.signature, inputs)
        lm = nearest_lm(self.lm)
        given = checked.values.get("messages")
        conversation = given if isinstance(given, list) else ()
        request = self._request(
            self._messages(checked), conversation=conversation, tools=self._tools
        )
        try:
            reply = await ask(lm, request, lambda reply: reply, Drafted(_OUTPUTS, prose="text"))
        except ToolsRefused:
            raise ConfigurationError(f"{lm.description} takes no tools.") from None
        written = whole_characters(reply.text)
        text = without_thinking(written)
        thinking = written.strip().removesuffix(text).strip()
        text = text if thinking else written
        calls = [call.as_json() for call in reply.tool_calls]
        if calls:
            calls[0] |= signed.pack(reply.echo)
        if reply.ended_normally:
            ending = finish_reason(False, calls)
            answer = await self._answer_in(text)
        else:
            ending = reply.finish_reason or "length"
            answer = None
        values = text, reply.reasoning or thinking, calls, ending, answer
        pred = self._produced(checked, dict(zip(_OUTPUTS, values, strict=True)))
        if reply.logprobs and answer is not None:
            sure = confidence.of_text(reply, str(answer))
            if sure is not None:
                return with_details(pred, field_confidence={"answer": sure}, confidence=sure)
        return pred

    async def _answer_in(self, text: str) -> Any:
        if callable(self._extract):
            return await invoke(self._extract, text)
        return EXTRACTORS[self._extract](text) if self._extract else text

    def _messages(self, inputs: Inputs) -> list[Message]:
        given = inputs.values.get("messages")
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        if not (isinstance(given, list) and given) or inputs.images:
            raise InputError("messages must be a string or a list of OpenAI-style messages.")
        system = self.signature.instructions
        messages = [Message("system", system)] if system else []
        messages += [read_message(number, each) for number, each in enumerate(given, 1)]
        # The instructions and the conversation so far will be sent again; the question may be.
        if len(messages) > 1:
            messages[0] = reused(messages[0])
            messages[-2] = reused(messages[-2])
        if self._is_shared(inputs.values):
            messages[-1] = reused(messages[-1])
        last = messages[-1]
        if last.role == "user" and not last.raw:
            text = self._with_hints(last.text)
            if text != last.text:
                messages[-1] = replace(last, text=text)
        elif hint := self._with_hints("").strip():
            messages.append(Message("user", hint))
        return messages


def read_message(number: int, given: Any) -> Message:
    if not isinstance(given, dict) or given.get("role") not in _ROLES:
        raise InputError(f"Message {number} needs a role, one of {', '.join(_ROLES)}.")
    content = given.get("content")
    if isinstance(content, str) and len(given) == 2:
        return Message(given["role"], content)
    try:
        parts: list[Json] = [{"text": content}] if isinstance(content, str) else content or []
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        urls += [p["file"]["file_data"] for p in parts if "file_data" in p.get("file", ())]
        if not all(isinstance(url, str) for url in urls):
            raise TypeError
        calls = given.get("tool_calls") or ()
        echo = next(filter(None, map(signed.unpack, calls)), None)
        if calls:
            given = given | {"tool_calls": [signed.without(call) for call in calls]}
        return Message(
            given["role"],
            "\n".join(part["text"] for part in parts if "text" in part),
            images=urls,
            tool_calls=[_call(each) for each in calls],
            echo=echo,
            tool_call_id=given.get("tool_call_id", ""),
            raw=given,
        )
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"Message {number} is not in OpenAI's form.") from None


def _call(given: Json) -> ToolRequest:
    name = given["function"]["name"]
    arguments = given["function"].get("arguments", "{}")
    return ToolRequest(
        given["id"], name, arguments if isinstance(arguments, str) else to_json(arguments)
    )


def read_tool(given: Any) -> ToolSpec:
    function = given.get("function") if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise ConfigurationError(
            "Chat takes tools in OpenAI's form, {'type': 'function', 'function': {'name': ...}}. "
            "To have functions run for you, use ReAct."
        )
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return ToolSpec(function["name"], function.get("description", ""), parameters, dict(given))
