"""Read what a model did in one ReAct step, whichever way it wrote it."""

import contextlib
import copy
import re
from itertools import count
from typing import Any

from .._prompting.json_text import find_json, read_json, without_thinking
from .._prompting.messages import show
from .._prompting.shape import Shape, Unreadable
from .._protocols import Reply, ToolSpec
from .._text import whole_characters
from .agent_run import Action, Turn
from .toolbox import FINISH, Toolbox, read_arguments

_ARGUMENTS = ("args", "arguments", "parameters", "input")
_CALL_KEYS = {"tool", "name", "thought", "id", "type", *_ARGUMENTS}
# A special token, or a tag that speaks of a call.
_CALL_MARKUP = (
    r"<[|\uff5c]\w|(?i:<[^<>\s]{0,20}(?:tool.?(?:call|use)|invoke))|```tool_|<function|\[TOOL_"
)
# How many characters on each side of a tool's name can show that it is being called.
_NEARBY = 120
# A label such as "Action:" or "<tool>", the start of a tag or a command, or a namespace.
_BEFORE_A_CALL = re.compile(
    r"(?:(?:action|tool|function|call|command|name|recipient)\w{0,6}\W{0,3}[:=>\]]\W{0,6}"
    r"|\bto=|[<@>]|(?:^|\s)/|\w\.)\Z",
    re.I,
)
# Arguments in brackets, or the end of a tag.
_AFTER_A_CALL = re.compile(r"[(\[]|\W{0,12}\{|\s*\(\s*[\"')]|[\"']?\s*/?>")
# A word that is given a value, as in city=, "city":, <city>, name="city" or --city.
_KEY = re.compile(r"""\b(\w+)["']?\s*[:=>]|--(\w+)""")
_NOT_PROSE = re.compile(r"(?:```(?:json)?\s*|<tool_call>\s*)?\[?\s*\{")
_CUT_OFF = "That reply was cut off, so no call in it was run. Write less, or work in smaller steps."


class Unusable(Exception):
    """A turn that goes on as an observation, raised so that the cache does not keep its reply."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn


def read_turn(
    reply: Reply, provider_ids: set[str], toolbox: Toolbox, step: Shape | None = None
) -> Turn:
    """`provider_ids` are those in use. `step` is given where steps are written as JSON."""
    text = whole_characters(without_thinking(reply.text))
    if reply.cut_off and (reply.tool_calls or step):
        # Some servers close the JSON of a call that was cut off, so a whole one proves nothing.
        raise Unusable(Turn(text, reminder=_CUT_OFF))
    turn = Turn(text, echo=reply.echo)
    calls: list[tuple[str, dict[str, Any]]] = [
        (call.id, {"tool": _meant(call.name, toolbox), "args": call.arguments})
        for call in reply.tool_calls
    ]
    if not calls and (written := _written_calls(reply, toolbox, step)):
        calls = [("", call) for call in written]
        turn.thought = str(written[0].get("thought", ""))
    taken = set(provider_ids)
    for provider_id, output in calls:
        if not provider_id or provider_id in taken:
            provider_id = _unused_id(taken)
        taken.add(provider_id)
        with contextlib.suppress(ValueError):  # `act` will quote them
            output["args"] = read_arguments(output["args"])
        output = {"thought": turn.thought, **output}
        args = copy.copy(output["args"])  # An override of `act` may change those in `output`.
        turn.actions.append(Action(provider_id, output["tool"], args, output))
    if not calls:
        _read_answer(turn, reply, toolbox)
    if turn.reminder or not all(toolbox.is_valid(a.name, a.args) for a in turn.actions):
        raise Unusable(turn)
    return turn


def _unused_id(taken: set[str]) -> str:
    # Mistral's chat templates demand exactly nine characters.
    candidates = (f"call{number:05}" for number in count())
    return next(candidate for candidate in candidates if candidate not in taken)


def _meant(name: str, toolbox: Toolbox) -> str:
    """The one tool in a name that a model's own markup has leaked into, or else the name."""
    words = set(re.findall(r"[\w-]+", name))
    fits = [spec.name for spec in toolbox.specs if spec.name in words]
    return fits[0] if len(fits) == 1 else name


def _written_calls(reply: Reply, toolbox: Toolbox, step: Shape | None) -> list[dict[str, Any]]:
    calls = []
    alone = bool(_NOT_PROSE.match(without_thinking(reply.text)))
    with contextlib.suppress(ValueError):
        for text in find_json(reply.text):
            data = read_json(text)
            for item in data if isinstance(data, list) else [data]:
                call = _as_call(item, toolbox, alone)
                if call:
                    calls.append(call)
    if step and len(calls) <= 1:
        with contextlib.suppress(Unreadable):
            return [{"tool": "", "args": None, **step.parse(reply)}]
    return [] if reply.cut_off else calls


def _as_call(data: Any, toolbox: Toolbox, alone: bool) -> dict[str, Any] | None:
    """Amid prose, only an object that names a tool is a call."""
    if not isinstance(data, dict) or not data.keys() <= _CALL_KEYS:
        return None
    name = data.get("tool", data.get("name"))
    key = next((key for key in _ARGUMENTS if key in data), "")
    if not isinstance(name, str) or data.keys() <= toolbox.outputs.fields.keys():
        return None
    if name != FINISH and name not in toolbox.tools and not (key and alone):
        return None
    return {"thought": str(data.get("thought", "")), "tool": name, "args": data.get(key)}


def _read_answer(turn: Turn, reply: Reply, toolbox: Toolbox) -> None:
    try:
        turn.answer = _answer(turn.thought, reply, toolbox)
    except ValueError as error:
        turn.reminder = (
            f"That reply could not be used: {error}. Call a tool, or call {FINISH} with "
            f"{', '.join(toolbox.outputs.fields)}."
        )


def _answer(text: str, reply: Reply, toolbox: Toolbox) -> dict[str, Any]:
    """The outputs in a reply that made no call. Raises ValueError."""
    outputs = toolbox.outputs
    (name, declared), *others = outputs.fields.items()
    try:
        answer = outputs.parse(reply)
    except Unreadable as bad:
        takes_prose = not others and declared.annotation in (..., str)
        # If it is said to end in calls and has none, the server has lost them.
        ended = reply.ended_normally and reply.finish_reason != "tool_calls"
        if takes_prose and ended and _is_prose(text, name, toolbox):
            return outputs.load({name: text})
        raise ValueError(bad.reason if ended else "it was cut off") from None
    # A tool's arguments may have the names of the outputs, and so pass for the answer.
    for tool in toolbox.tools.values():
        in_answer = any(_is_called(tool.spec, show(value)) for value in answer.values())
        if _is_called(tool.spec, text) and not in_answer:
            raise ValueError(f"it writes a call of {tool.name} as text")
    return answer


def _is_prose(text: str, output: str, toolbox: Toolbox) -> bool:
    """False for a broken tool call or JSON answer, which must not be returned as the answer."""
    if not text or _NOT_PROSE.match(text) or re.search(rf'"{output}"\s*:|{_CALL_MARKUP}', text):
        return False
    return not any(_is_called(spec, text) for spec in toolbox.specs)


def _is_called(tool: ToolSpec, text: str) -> bool:
    """Whether the tool's name is used as code, in any notation, and not as a word in a sentence.

    It leans to yes. That costs one more step, where a wrong no would return a call as the answer.
    """
    name = re.escape(tool.name)
    for found in re.finditer(rf"(?<![\w-]){name}(?![\w-])", text, re.ASCII):
        before = text[max(0, found.start() - _NEARBY) : found.start()]
        after = text[found.end() : found.end() + _NEARBY]
        if _BEFORE_A_CALL.search(before) or _AFTER_A_CALL.match(after):
            return True
        keys = {"".join(groups) for groups in _KEY.findall(after)}
        if not keys.isdisjoint(tool.parameters.get("properties", ())):
            return True
    return False
