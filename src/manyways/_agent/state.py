"""An agent's run as JSON, and back. Users store these, so a change needs a new version."""

import copy
import functools
import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, NotRequired

import pydantic
from typing_extensions import TypedDict

from .._errors import InputError
from .._history import History
from .._jsonable import json_or_repr
from .._prediction import Prediction
from .._prompting.json_text import Written
from .._prompting.messages import show
from .._protocols import Echo, Json
from .._signature.inputs import Inputs
from .._text import one_line
from .._values import Rebuilder, stored_outputs
from .agent_run import Action, AgentRun, Status, Turn, new_id

# Version 1 has no ids for runs and records, no counts of approvals, and no results.
VERSION = 2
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
    approvals: int
    acted: bool
    observation: str | None
    images: NotRequired[list[str]]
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


class _SavedResult(TypedDict):
    outputs: Json
    types: NotRequired[Json]
    stop_reason: Literal["finished", "max_iters"]


class _SavedRun(TypedDict):
    id: str
    result: _SavedResult | None
    signature: str
    tools: list[str]
    inputs: str
    images: list[str]
    history: list[Json] | None
    turns: list[_SavedTurn]


class _SavedState(_SavedRun):
    record: str
    revision: int


class State(NamedTuple):
    """A run as its caller last saw it, with the id and revision of the record that holds it."""

    run: AgentRun
    record: str
    revision: int


def to_state(state: State) -> Json:
    saved = {"record": state.record, "revision": state.revision, **_save_run(state.run)}
    # A copy, so that nothing done to the state can reach a reply that a cache still holds.
    return copy.deepcopy({"version": VERSION, **saved})


def to_record(revision: int, runs: list[AgentRun]) -> str:
    return json.dumps(
        {"version": VERSION, "revision": revision, "runs": list(map(_save_run, runs))}
    )


def from_record(text: str) -> tuple[int, list[AgentRun]]:
    record = json.loads(text)
    common = {"version": record["version"], "record": "", "revision": record["revision"]}
    return record["revision"], [from_state(run | common).run for run in record["runs"]]


def from_state(state: Any) -> State:
    if not isinstance(state, Mapping):
        advice = " Read it with json.loads first." if isinstance(state, str | bytes) else ""
        raise _refusal(f"The state must be a dict, not a {type(state).__name__}.{advice}")
    version = state.get("version")
    if type(version) is not int or version < 1:
        raise _refusal("The state is damaged, or is not an agent's state: it has no version.")
    if version > VERSION:
        raise _refusal(
            f"The state has version {version}, from a newer release. This release reads up to "
            f"version {VERSION}. Upgrade manyways."
        )
    try:
        current = _upgraded(state) if version == 1 else dict(state)
        saved = _validator().validate_python(current, strict=True)
        run = _load_run(saved)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = one_line(".".join(map(str, problem["loc"])), 100)
        raise _refusal(f"The state is damaged at {where}: {problem['msg']}.") from None
    except (ValueError, LookupError, TypeError, RecursionError, InputError) as error:
        raise _refusal(f"The state is damaged: {error}") from None
    return State(run, saved["record"], saved["revision"])


def _upgraded(run: Mapping[str, Any]) -> Json:
    """A run of version 1, with what version 2 has added."""

    def action(saved: Json) -> Json:
        inner = [_upgraded(each) for each in saved["inner"]]
        return {**saved, "approvals": 0, "acted": saved["status"] == "begun", "inner": inner}

    turns = [{**turn, "actions": list(map(action, turn["actions"]))} for turn in run["turns"]]
    # The first call's id is all that the states of one run have in common.
    name = next((each["id"] for turn in turns for each in turn["actions"]), new_id())
    return {**run, "turns": turns, "id": name, "result": None, "record": name, "revision": 0}


def check_agent(run: AgentRun, signature: str, tools: list[str]) -> None:
    """Refuse a run that an agent of this signature and these tools cannot carry on."""
    if run.tools != tools:
        raise _mismatch("other tools", ", ".join(run.tools), ", ".join(tools))
    if run.signature != signature:
        raise _mismatch("another signature", run.signature, signature)


def _mismatch(what: str, saved: str, own: str) -> InputError:
    return _refusal(
        f"The state is from an agent with {what}. That agent had "
        f"{one_line(saved, 1000) or 'none'}, and this one has {own or 'none'}."
    )


def check_decisions(decisions: object) -> None:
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
def _validator() -> pydantic.TypeAdapter[_SavedState]:
    return pydantic.TypeAdapter(_SavedState)


def _save_run(run: AgentRun) -> _SavedRun:
    result: Any = None
    if run.result:
        outputs, stop_reason = run.result
        result = {**stored_outputs(Prediction(**outputs)), "stop_reason": stop_reason}
    return {
        "id": run.id,
        "result": result,
        "signature": run.signature,
        "tools": run.tools,
        "inputs": json.dumps(run.inputs.values),
        "images": run.inputs.images,
        "history": json.loads(json.dumps(run.inputs.history)),
        # A turn that only gave the answer has no effects, so it can be asked for again.
        "turns": [_save_turn(turn) for turn in run.turns if turn.answer is None or run.result],
    }


def _load_run(saved: _SavedRun) -> AgentRun:
    values = json.loads(saved["inputs"])
    if not isinstance(values, dict):
        raise ValueError("its inputs are not a JSON object.")
    history = None if saved["history"] is None else History(saved["history"])
    turns = [_load_turn(turn) for turn in saved["turns"]]
    inputs = Inputs(values, saved["images"], history)
    run = AgentRun(saved["signature"], saved["tools"], inputs, turns, taken=False, restored=True)
    run.id = saved["id"]
    result = saved["result"]
    if result:
        outputs = vars(Rebuilder({}).prediction(dict(result)))
        run.result = outputs, result["stop_reason"]
        if turns and not (turns[-1].actions or turns[-1].reminder):
            turns[-1].answer = outputs
    return run


def _save_turn(turn: Turn) -> _SavedTurn:
    return {
        "thought": turn.thought,
        "reminder": turn.reminder,
        "echo": {"origin": turn.echo.origin, "content": turn.echo.content} if turn.echo else None,
        "actions": [_save_action(action) for action in turn.actions],
    }


def _load_turn(saved: _SavedTurn) -> Turn:
    actions = [_load_action(action, saved["thought"]) for action in saved["actions"]]
    echo = Echo(**saved["echo"]) if saved["echo"] else None
    return Turn(saved["thought"], actions, reminder=saved["reminder"], echo=echo)


def _save_action(action: Action) -> _SavedAction:
    output = action.output
    done = action.status == "done"
    fields = {} if done else {key: output[key] for key in output if key not in _OUR_KEYS}
    saved: _SavedAction = {
        "id": action.id,
        "provider_id": action.provider_id,
        "tool": action.name,
        "args": _as_written(action.args),
        "status": action.status,
        "approved": action.approved and not action.running,
        "approvals": action.approvals,
        "acted": action.has_acted,
        "observation": show(output["observation"]) if "observation" in output else None,
        "failed": bool(output.get("failed")),
        "fields": json_or_repr(fields),
        "inner": [] if done else [_save_run(run) for run in action.inner],
    }
    if action.images:
        saved["images"] = action.images
    return saved


def _load_action(saved: _SavedAction, thought: str) -> Action:
    args = json.loads(saved["args"], parse_float=Written)
    output = {**saved["fields"], "thought": thought, "tool": saved["tool"], "args": copy.copy(args)}
    if saved["observation"] is not None:
        output.update(observation=saved["observation"], failed=saved["failed"])
    return Action(
        saved["provider_id"],
        saved["tool"],
        args,
        output,
        id=saved["id"],
        status=saved["status"],
        approved=saved["approved"],
        approvals=saved["approvals"],
        acted=saved["acted"],
        images=saved.get("images", []),
        inner=[_load_run(run) for run in saved["inner"]],
    )


def _as_written(value: Any) -> str:
    """JSON text in which numbers keep their digits, so that a price of 19.90 stays 19.90."""
    if isinstance(value, dict):
        pairs = (f"{json.dumps(str(key))}: {_as_written(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_written, value)) + "]"
    if isinstance(value, Written):
        return value.text
    return json.dumps(value, default=json_or_repr)
