"""Records of what a call did and what it cost."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ._errors import InputError
from ._history import History
from ._jsonable import jsonable
from ._prediction import DETAILS, Outputs, Prediction
from ._protocols import Model
from ._usage import Usage, add_up

_UNMETERED = Usage(requests=1, unmetered=1)

StopReason = Literal["threshold", "exhausted", "budget", "agreement", "finished", "max_iters"]


@dataclass(slots=True, kw_only=True)
class Call:
    """One request: the exact body that was sent, and the reply as it came.

    What was spent outside manyways is also listed as a call, with no model and no messages.

    Attributes:
        model: The model's name.
        messages: The conversation that was sent, with any system prompt first.
        request: The request's whole JSON body.
        status: "completed", "failed" or "cancelled".
        reply: The reply's text.
        response: The reply's whole JSON body. It is None for a reply from the cache.
        error: Why it failed, if it did.
        cached: True if our cache answered it, so that nothing was sent.
        fallback: True if it went to a fallback, because the first model was failing.
        usage: Its tokens and cost.
        started: When it was sent, in monotonic seconds.
        ended: When it ended.
    """

    model: str
    messages: list[dict[str, Any]] = field(repr=False)
    request: dict[str, Any] = field(repr=False)
    status: Literal["completed", "failed", "cancelled"] = "cancelled"
    reply: str | None = None
    response: dict[str, Any] | None = field(default=None, repr=False)
    error: Exception | None = None
    cached: bool = False
    fallback: bool = False
    usage: Usage = _UNMETERED
    started: float
    ended: float | None = None


def _unpacked(slot: Any) -> property:
    """A reply's body is seldom read and large as objects, so it may be kept as JSON until then."""

    def get(call: Call) -> Any:
        if isinstance(slot.__get__(call), bytes):
            slot.__set__(call, json.loads(slot.__get__(call)))
        return slot.__get__(call)

    return property(get, slot.__set__)


Call.response = _unpacked(vars(Call)["response"])  # type: ignore[assignment, misc]


@dataclass(frozen=True, slots=True)
class Produced:
    """What one predictor was given and gave back."""

    predictor: Any
    lm: Model
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    span: Span | None = None


@dataclass(slots=True, kw_only=True)
class Attempt:
    """One run of a strategy's module, with its reward.

    Attributes:
        index: Its number within its strategy, counting from 0.
        status: "completed" or "failed". It is "cancelled" until then, and if it never ends.
        prediction: What the module returned.
        reward: Its reward, if it was scored.
        passed: Whether the reward reached the threshold.
        feedback: The advice that its reward or `Refine` gave about it.
        error: What the module or the reward raised, if anything.
        calls: Its requests, including those of its reward.
        started: When it started, in monotonic seconds.
        ended: When it ended.
        threshold: The reward that it needed in order to pass.
        parent: The attempt that it builds on.
        lm: The model that its predictors use unless they have their own.
        rollout: The id that keeps its replies apart from other attempts' in the cache.
        trace: What each of its predictors produced. It is emptied when the run ends.
    """

    index: int
    status: Literal["completed", "failed", "cancelled"] = "cancelled"
    prediction: Prediction | None = None
    reward: float | None = None
    passed: bool = False
    feedback: str | None = None
    error: Exception | None = None
    calls: list[Call] = field(default_factory=list, repr=False)
    started: float
    ended: float | None = None
    threshold: float | None = field(default=None, repr=False)
    parent: Attempt | None = field(default=None, repr=False, compare=False)
    lm: Model | None = field(default=None, repr=False)
    rollout: tuple[int, ...] = field(default=(), repr=False)
    trace: list[Produced] = field(default_factory=list, repr=False, compare=False)

    @property
    def model(self) -> str | None:
        """The name of the first model that answered it."""
        names = (call.model for call in self.calls if call.status == "completed")
        return next(filter(None, names), None)

    @property
    def usage(self) -> Usage:
        """What the attempt and its reward's judges spent."""
        return add_up(call.usage for call in self.calls)


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One action of a `ReAct` run.

    Attributes:
        hop: The number of the agent's step. Tool calls that were made together share it.
        thought: What the model wrote before it acted.
        tool: The tool's name, or None if the model called nothing.
        args: The arguments that the model gave.
        observation: The result or the error, as the model saw it.
        failed: Whether the call failed.
    """

    hop: int
    thought: str
    tool: str | None
    args: Any
    observation: str
    failed: bool


@dataclass(slots=True, kw_only=True, eq=False)
class Span:
    """A node in the tree of calls. `subject` is its Attempt, its Call, or a tool's `output`."""

    kind: str
    name: str
    path: tuple[str, ...]
    subject: Any
    started: float
    ended: float | None = None
    status: str = "cancelled"
    error: Exception | None = None
    call_id: str = ""
    notes: dict[str, Any] = field(default_factory=dict)
    children: list[Span] = field(default_factory=list)

    def below(self) -> Iterator[Span]:
        for child in self.children:
            yield child
            yield from child.below()


@dataclass(frozen=True, kw_only=True)
class Details:
    """How a prediction, or an error, came about.

    Attributes:
        reward: The reward of the attempt that was returned.
        passed: Whether that reward reached the threshold. None if there was no threshold.
        stop_reason: Why the call ended.
        attempts: Every attempt that a strategy started.
        tally: The number of votes for each answer.
        weights: The total reward of each answer, in a weighted vote.
        confidence: How sure the answer is, from 0 to 1. In a vote, it is the winner's share of the
            attempts that ended. With `logprobs=True` or a decision model, it is the product of
            the fields' confidences.
        field_confidence: The same for each output, by name.
        stage: The index of the stage of a `Cascade` that answered.
        trajectory: An agent's tool calls, each with its result.
        history: The conversation with this turn added, if an input was a `History`.
        state: On an error from an agent, the run so far, which `ReAct.resume` can continue.
        calls: Every request that was made, including those of nested modules and rewards.
        span: The root of the tree of calls, which `waterfall` draws.
    """

    reward: float | None = None
    passed: bool | None = None
    stop_reason: StopReason | None = None
    attempts: list[Attempt] = field(default_factory=list)
    tally: dict[Any, int] = field(default_factory=dict)
    weights: dict[Any, float] = field(default_factory=dict)
    confidence: float | None = None
    field_confidence: dict[str, float] | None = None
    stage: int | None = None
    trajectory: list[Step] = field(default_factory=list)
    history: History | None = field(default=None, repr=False)
    state: dict[str, Any] | None = field(default=None, repr=False)
    calls: list[Call] = field(default_factory=list, repr=False)
    span: Span | None = field(default=None, repr=False, compare=False)

    @property
    def call_id(self) -> str | None:
        """The id that the outermost call has in spans and log records."""
        return (self.span and self.span.call_id) or None

    @property
    def side_effects(self) -> list[str]:
        """The name of each tool with side effects that the call began, in order."""
        spans = self.span.below() if self.span else ()
        return [span.name for span in spans if span.notes.get("side_effects")]

    @property
    def usage(self) -> Usage:
        """What the whole call spent: nested calls, judges and cancelled requests too."""
        return add_up(call.usage for call in self.calls)


def as_dict(
    pred: Prediction | Outputs, mode: Literal["python", "json"] = "python"
) -> dict[str, Any]:
    """The fields of a prediction, as a dict.

    Args:
        pred: What a module returned.
        mode: "python" leaves the values as they are, and "json" converts them to JSON types.
    """
    if not isinstance(pred, Prediction):
        raise _not_a_prediction("as_dict", pred)
    if mode not in ("python", "json"):
        raise InputError(f"mode must be 'python' or 'json'; got {mode!r}.")
    fields = dict(vars(pred))
    return {name: jsonable(value) for name, value in fields.items()} if mode == "json" else fields


def details(result: Prediction | Outputs | BaseException) -> Details:
    """What happened in a call, and what it cost.

    Args:
        result: The prediction that the call returned, or the error that it raised. That may be
            its cancellation, or the `TimeoutError` of a time limit around it.
    """
    if not isinstance(result, Prediction | BaseException):
        raise _not_a_prediction("details", result)
    try:
        # Not getattr(), since a prediction would first write a message about the missing field.
        found: Details | None = object.__getattribute__(result, DETAILS)
    except AttributeError:
        found = None
    if found is None and isinstance(result, TimeoutError):
        found = getattr(result.__cause__ or result.__context__, DETAILS, None)
    return found or Details()


def with_details(pred: Prediction, **changes: Any) -> Prediction:
    """A fresh prediction with the same fields and amended details."""
    fresh = object.__new__(type(pred))
    vars(fresh).update(vars(pred))
    setattr(fresh, DETAILS, _amended(details(pred), changes))
    return fresh


def add_details(error: BaseException, **changes: Any) -> None:
    # Through vars(), which also works on a frozen exception class.
    vars(error)[DETAILS] = _amended(details(error), changes)


def _amended(old: Details, changes: Mapping[str, Any]) -> Details:
    """`dataclasses.replace`, which is several times slower, and would run thrice in each call."""
    if not changes.keys() <= vars(old).keys():
        return replace(old, **changes)  # It raises the error.
    new = object.__new__(Details)
    vars(new).update(vars(old), **changes)
    return new


def _not_a_prediction(function: str, value: object) -> InputError:
    advice = " Await the module's call first." if inspect.isawaitable(value) else ""
    return InputError(f"{function}() takes a Prediction, not a {type(value).__name__}.{advice}")
