"""A History as messages for a model, and with one more turn added."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._history import History
from .._protocols import Json, Message, ToolRequest
from .._signature.inputs import Inputs
from .messages import reused, show, show_fields

HISTORY_CHARACTERS = 200_000


class Past:
    """The turns that are sent. A turn runs from one user message to the next, and goes whole."""

    def __init__(self, history: History | None) -> None:
        self._turns: list[list[Message]] = []
        for stored in history or ():
            if stored["role"] == "user" or not self._turns:
                self._turns.append([])
            calls = [ToolRequest(c["id"], **c["function"]) for c in stored.get("tool_calls", ())]
            answers = stored.get("tool_call_id", "")
            self._turns[-1].append(
                Message(stored["role"], stored["content"], tool_calls=calls, tool_call_id=answers)
            )
        size = 0
        for kept, turn in enumerate(reversed(self._turns)):
            size += sum(len(m.text) + sum(len(c.arguments) for c in m.tool_calls) for m in turn)
            if size > HISTORY_CHARACTERS:
                del self._turns[: len(self._turns) - kept]
                break

    def shrink(self) -> bool:
        """Drop the older half. False if nothing was left."""
        had_any = bool(self._turns)
        del self._turns[: (len(self._turns) + 1) // 2]
        return had_any

    def with_tools(self) -> list[Message]:
        # The next call's history starts with this one, so each turn's end is worth keeping.
        return [message for *rest, last in self._turns for message in (*rest, reused(last))]

    def as_text(self) -> list[Message]:
        """For a request with no tools, in which servers refuse tool calls."""
        messages = []
        for message in self.with_tools():
            actions = (f"Action: {call.name} {call.arguments}" for call in message.tool_calls)
            if message.role == "tool":
                messages.append(Message("user", f"Observation: {message.text}"))
            else:
                text = "\n".join(filter(None, (message.text, *actions)))
                messages.append(Message(message.role, text))
            if message.cache_at is not None:
                messages[-1] = reused(messages[-1])
        return messages


def with_turn(
    inputs: Inputs, outputs: Mapping[str, Any], steps: Sequence[Message] = ()
) -> History | None:
    """One input or output is stored as its plain text, as a chat shows it."""
    if inputs.history is None:
        return None
    answer = {name: value for name, value in outputs.items() if name != "reasoning"} or outputs
    asked = show(*inputs.values.values()) if len(inputs.values) == 1 else show_fields(inputs.values)
    said = show(*answer.values()) if len(answer) == 1 else show(answer)
    turn = Message("user", asked), *steps, Message("assistant", said)
    return History([*inputs.history, *map(_stored, turn)])


def _stored(message: Message) -> Json:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    return {
        "role": message.role,
        "content": message.text,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
