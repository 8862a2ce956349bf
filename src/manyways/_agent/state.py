"""An agent's run as JSON, and back. Users store these, so a change needs a new version."""

import copy
import functools
import json
from collections.abc import Mapping
from typing import Any

import pydantic
from typing_extensions import TypedDict

from .._errors import InputError
from .._history import History
from .._jsonable import json_or_repr
from .._prompting.json_text import Written
from .._prompting.messages import show
from .._protocols import Echo, Json
from .._signature.inputs import Inputs
from .._text import one_line
from .agent_run import Action, AgentRun, Status, Turn

VERSION = 1
Decisions = Mapping[str, bool | str | None]
# The keys of an action's `output` that are ours. Any others come from a subclass's own fields.
_OUR_KEYS = ("thought", "tool", "args", "observation", "failed", "answer")


class _SavedAction(TypedDict):
    id: str
    provider_id: str
    tool: str
    # Arguments and inputs are JSON text, since a database may reorder keys and rewrite numbers.
    args: str
    status: Status
    approved: bool
    observation: str | None
    failed: bool
    fields: Json
    inner: list["_SavedRun"]


class _SavedEcho(TypedDict):
    origin: str
    content: list[Json] | Json


class _SavedTurn(TypedDict):
    thought: str
    reminder: str
    echo: _SavedEcho | None
    actions: list[_SavedAction]


class _SavedRun(TypedDict):
    signature: str
    tools: list[str]
    inputs: str
    images: list[str]
    history: list[Json] | None
    turns: list[_SavedTurn]


def to_state(run: AgentRun) -> Json:
    # A copy, so that nothing done to the state can reach a reply that a cache still holds.
    return copy.deepcopy({"version": VERSION, **_save_run(run)})


def from_state(state: Any, decisions: Decisions, signature: str, tools: list[str]) -> AgentRun:
    """The run in a state, with the decisions applied, for an agent of this signature and tools."""
    _check_decisions(decisions)
    if not isinstance(state, Mapping):
        advice = " Read it with json.loads first." if isinstance(state, str | bytes) else ""
        raise _refusal(f"The state must be a dict, not a {type(state).__name__}.{advice}")
    version = state.get("version")
    if type(version) is not int or version < 1:
        raise _refusal("The state is damaged, or is not an agent's state: it has no version.")
    if version > VERSION:
        raise _refusal(
            f"The state has version {version}, from a newer release. This release reads version "
            f"{VERSION}. Upgrade manyways."
        )
    try:
        run = _load_run(_validator().validate_python(dict(state), strict=True), decisions)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = one_line(".".join(map(str, problem["loc"])), 100)
        raise _refusal(f"The state is damaged at {where}: {problem['msg']}.") from None
    except (ValueError, RecursionError, InputError) as error:
        raise _refusal(f"The state is damaged: {error}") from None
    for what, saved, own in (
        ("other tools", ", ".join(run.tools), ", ".join(tools)),
        ("another signature", run.signature, signature),
    ):
        if saved != own:
            raise _refusal(
                f"The state is from an agent with {what}. That agent had "
                f"{one_line(saved, 1000) or 'none'}, and this one has {own or 'none'}."
            )
    run.taken = True
    return run


def _check_decisions(decisions: object) -> None:
    if not isinstance(decisions, Mapping) or not all(isinstance(key, str) for key in decisions):
        raise _refusal("decisions must be a dict with call ids as keys, such as {call.id: True}.")
    for decision in decisions.values():
        if not isinstance(decision, bool | str | None):
            raise _refusal(
                "A decision must be True to approve, or False or a reason to decline; got "
                f"{one_line(repr(decision), 60)}."
            )


def _refusal(message: str) -> InputError:
    return InputError(message, permanent=True)


@functools.cache
def _validator() -> pydantic.TypeAdapter[_SavedRun]:
    return pydantic.TypeAdapter(_SavedRun)


def _save_run(run: AgentRun) -> _SavedRun:
    return {
        "signature": run.signature,
        "tools": run.tools,
        "inputs": json.dumps(run.inputs.values),
        "images": run.inputs.images,
        "history": json.loads(json.dumps(run.inputs.history)),
        # A turn that only gave the answer has no effects, and is asked for again.
        "turns": [_save_turn(turn) for turn in run.turns if turn.answer is None],
    }


def _load_run(saved: _SavedRun, decisions: Decisions) -> AgentRun:
    values = json.loads(saved["inputs"])
    if not isinstance(values, dict):
        raise ValueError("its inputs are not a JSON object.")
    history = None if saved["history"] is None else History(saved["history"])
    turns = [_load_turn(turn, decisions) for turn in saved["turns"]]
    inputs = Inputs(values, saved["images"], history)
    return AgentRun(saved["signature"], saved["tools"], inputs, turns, taken=False)


def _save_turn(turn: Turn) -> _SavedTurn:
    return {
        "thought": turn.thought,
        "reminder": turn.reminder,
        "echo": {"origin": turn.echo.origin, "content": turn.echo.content} if turn.echo else None,
        "actions": [_save_action(action) for action in turn.actions],
    }


def _load_turn(saved: _SavedTurn, decisions: Decisions) -> Turn:
    actions = [_load_action(action, saved["thought"], decisions) for action in saved["actions"]]
    echo = Echo(**saved["echo"]) if saved["echo"] else None
    return Turn(saved["thought"], actions, reminder=saved["reminder"], echo=echo)


def _save_action(action: Action) -> _SavedAction:
    output, done = action.output, action.status == "done"
    fields = {} if done else {key: output[key] for key in output if key not in _OUR_KEYS}
    return {
        "id": action.id,
        "provider_id": action.provider_id,
        "tool": action.name,
        "args": _as_written(action.args),
        "status": action.status,
        "approved": action.approved,
        "observation": show(output["observation"]) if "observation" in output else None,
        "failed": bool(output.get("failed")),
        "fields": json_or_repr(fields),
        "inner": [] if done else [_save_run(run) for run in action.inner],
    }


def _load_action(saved: _SavedAction, thought: str, decisions: Decisions) -> Action:
    args = json.loads(saved["args"], parse_float=Written)
    output = {**saved["fields"], "thought": thought, "tool": saved["tool"], "args": copy.copy(args)}
    if saved["observation"] is not None:
        output.update(observation=saved["observation"], failed=saved["failed"])
    action = Action(
        saved["provider_id"],
        saved["tool"],
        args,
        output,
        id=saved["id"],
        status=saved["status"],
        approved=saved["approved"],
        inner=[_load_run(run, decisions) for run in saved["inner"]],
    )
    action.decide(decisions.get(action.id))
    return action


def _as_written(value: Any) -> str:
    """JSON text in which numbers keep their digits, so that a price of 19.90 stays 19.90."""
    if isinstance(value, dict):
        pairs = (f"{json.dumps(str(key))}: {_as_written(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_written, value)) + "]"
    return value.text if isinstance(value, Written) else json.dumps(value, default=json_or_repr)
