"""Read what a model did in one ReAct step, whichever way it wrote it."""

import contextlib
import re
from itertools import count
from typing import Any

from .._prompting.json_text import find_json, read_json, without_thinking
from .._prompting.shape import Shape, Unreadable
from .._protocols import Reply
from .._text import whole_characters
from .agent_run import Action, Turn
from .toolbox import FINISH, Toolbox, read_arguments

_ARGUMENTS = ("args", "arguments", "parameters", "input")
_CALL_KEYS = {"tool", "name", "thought", "id", "type", *_ARGUMENTS}
# A special token, or a tag that speaks of a call.
_CALL_MARKUP = r"<[|\uff5c]\w|(?i:<[^<>\s]{0,20}(?:tool.?(?:call|use)|invoke))|```tool_"
_NOT_PROSE = re.compile(r"(?:```(?:json)?\s*|<tool_call>\s*)?\[?\s*\{")


class Unusable(Exception):
    """A turn that goes on as an observation, raised so that the cache does not keep its reply."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn


def read_turn(reply: Reply, taken: set[str], toolbox: Toolbox, step: Shape | None = None) -> Turn:
    """`taken` holds the provider ids in use. `step` is given where steps are written as JSON."""
    text = whole_characters(without_thinking(reply.text))
    calls: list[tuple[str, dict[str, Any]]]
    if reply.tool_calls:
        turn = Turn(text, echo=reply.echo)
        calls = [
            (c.id, {"tool": _meant(c.name, toolbox), "args": c.arguments}) for c in reply.tool_calls
        ]
    else:
        calls = [("", call) for call in _written_calls(reply, toolbox, step)]
        turn = Turn(str(calls[0][1].get("thought", "")) if calls else text, echo=reply.echo)
    for provider_id, output in calls:
        if not provider_id or provider_id in taken:
            provider_id = _unused_id(taken)
        taken.add(provider_id)
        with contextlib.suppress(ValueError):  # `act` will quote them
            output["args"] = read_arguments(output["args"])
        output = {"thought": turn.thought, **output}
        args = dict(output["args"]) if isinstance(output["args"], dict) else output["args"]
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
    outputs = toolbox.outputs
    (name, declared), *others = outputs.fields.items()
    try:
        turn.answer = outputs.parse(reply)
        return
    except Unreadable as bad:
        reason = bad.reason
    takes_prose = not others and declared.annotation in (..., str)
    if takes_prose and not reply.cut_off and _is_prose(turn.thought, name, toolbox):
        try:
            turn.answer = outputs.load({name: turn.thought})
            return
        except ValueError as error:
            reason = str(error)
    turn.reminder = (
        f"That reply could not be used: {reason}. Call a tool, or call {FINISH} with "
        f"{', '.join(outputs.fields)}."
    )


def _is_prose(text: str, output: str, toolbox: Toolbox) -> bool:
    """False for a broken tool call or JSON answer, which must not be returned as the answer."""
    tools = "|".join(spec.name for spec in toolbox.specs)
    broken = rf'"(?:name|tool)"\s*:\s*"(?:{tools})"|"{output}"\s*:|<function|\[TOOL_CALLS'
    broken += rf"""|<[^<>]{{0,40}}\bname=["']?(?:{tools})\b|\bto=functions\.|{_CALL_MARKUP}"""
    return bool(text) and not _NOT_PROSE.match(text) and not re.search(broken, text)
