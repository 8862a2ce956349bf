"""What `mw.stream` yields. Match on the class, or on `event.type`."""

import json
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, TypeAlias

from ._details import details
from ._jsonable import json_or_repr
from ._prediction import Prediction
from ._usage import Usage

__all__ = [
    "AnyEvent",
    "AttemptCancelled",
    "AttemptFinished",
    "AttemptStarted",
    "Dropped",
    "Event",
    "Feedback",
    "NewBest",
    "Observation",
    "RequestFinished",
    "Result",
    "Reward",
    "TextDelta",
    "Thought",
    "ToolCall",
]

# Marks what a model or a user wrote, which logs leave out.
_CONTENT = {"content": True}


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of all events.

    Attributes:
        path: Where it happened in the tree of calls, outermost call first.
        time: When it happened, in monotonic seconds.
    """

    type: ClassVar[str]
    path: tuple[str, ...]
    time: float

    def as_dict(self, *, content: bool = True) -> dict[str, Any]:
        """The event as a dict of JSON types.

        Args:
            content: False leaves out all text from models, tools and errors.
        """
        names = [f.name for f in fields(self) if content or not f.metadata]
        return {"type": self.type, **{name: json_or_repr(getattr(self, name)) for name in names}}

    def to_json(self) -> str:
        """The event as one line of JSON."""
        return json.dumps(self.as_dict())


@dataclass(frozen=True, kw_only=True)
class AttemptStarted(Event):
    """A strategy began an attempt.

    Attributes:
        index: The attempt's number within its strategy, counting from 0.
    """

    type: ClassVar[Literal["attempt_started"]] = "attempt_started"
    index: int


@dataclass(frozen=True, kw_only=True)
class AttemptFinished(Event):
    """An attempt completed or failed.

    Attributes:
        index: The attempt's number.
        status: "completed" or "failed".
        reward: Its reward, if it was scored.
        prediction: What its module returned, if anything.
        error: The class and message of its error, if it failed.
    """

    type: ClassVar[Literal["attempt_finished"]] = "attempt_finished"
    index: int
    status: str
    reward: float | None
    prediction: Prediction | None = field(metadata=_CONTENT)
    error: str | None = field(metadata=_CONTENT)


@dataclass(frozen=True, kw_only=True)
class AttemptCancelled(Event):
    """An attempt was stopped before it ended.

    Attributes:
        index: The attempt's number.
    """

    type: ClassVar[Literal["attempt_cancelled"]] = "attempt_cancelled"
    index: int


@dataclass(frozen=True, kw_only=True)
class Reward(Event):
    """An attempt was scored.

    Attributes:
        index: The attempt's number.
        reward: Its reward.
        passed: Whether the reward reached the threshold.
    """

    type: ClassVar[Literal["reward"]] = "reward"
    index: int
    reward: float
    passed: bool


@dataclass(frozen=True, kw_only=True)
class NewBest(Event):
    """An attempt has the highest reward so far.

    Attributes:
        index: The attempt's number.
        reward: Its reward.
        prediction: What its module returned.
    """

    type: ClassVar[Literal["new_best"]] = "new_best"
    index: int
    reward: float
    prediction: Prediction = field(metadata=_CONTENT)


@dataclass(frozen=True, kw_only=True)
class Feedback(Event):
    """`Refine` has advice for its next attempt.

    Attributes:
        index: The number of the attempt that the advice is about.
        text: The advice.
    """

    type: ClassVar[Literal["feedback"]] = "feedback"
    index: int
    text: str = field(metadata=_CONTENT)


@dataclass(frozen=True, kw_only=True)
class Thought(Event):
    """`ReAct` reasoned before it acted.

    Attributes:
        hop: The number of the agent's step.
        text: The reasoning.
    """

    type: ClassVar[Literal["thought"]] = "thought"
    hop: int
    text: str = field(metadata=_CONTENT)


@dataclass(frozen=True, kw_only=True)
class ToolCall(Event):
    """ReAct is about to call a tool.

    Attributes:
        hop: The number of the agent's step.
        tool: The tool's name.
        args: The arguments that the model gave.
    """

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    hop: int
    tool: str
    args: Any = field(metadata=_CONTENT)


@dataclass(frozen=True, kw_only=True)
class Observation(Event):
    """A tool returned or failed.

    Attributes:
        hop: The number of the agent's step.
        tool: The tool's name.
        failed: Whether the call failed.
        text: The result or the error, as the model will see it.
    """

    type: ClassVar[Literal["observation"]] = "observation"
    hop: int
    tool: str
    failed: bool
    text: str = field(metadata=_CONTENT)


@dataclass(frozen=True, kw_only=True)
class TextDelta(Event):
    """More of a request's raw reply has arrived. A retry has another `path`.

    Attributes:
        text: The new text.
    """

    type: ClassVar[Literal["text_delta"]] = "text_delta"
    text: str = field(metadata=_CONTENT)


@dataclass(frozen=True, kw_only=True)
class RequestFinished(Event):
    """One try of a request ended.

    Attributes:
        model: The model's name.
        status: "completed", "failed" or "cancelled".
        queued: The seconds that it waited before it was sent.
        seconds: The seconds from when it was sent until it ended.
        usage: Its tokens and cost.
    """

    type: ClassVar[Literal["request_finished"]] = "request_finished"
    model: str
    status: str
    queued: float
    seconds: float
    usage: Usage


@dataclass(frozen=True, kw_only=True)
class Dropped(Event):
    """The reader fell behind, so the oldest events were discarded.

    Attributes:
        count: How many were discarded.
    """

    type: ClassVar[Literal["dropped"]] = "dropped"
    count: int


@dataclass(frozen=True, kw_only=True)
class Result(Event):
    """The last event of a call that succeeded.

    Attributes:
        prediction: What the module returned.
    """

    type: ClassVar[Literal["result"]] = "result"
    prediction: Prediction = field(metadata=_CONTENT)

    def as_dict(self, *, content: bool = True) -> dict[str, Any]:
        """The event as a dict of JSON types, with the call's reward, stop reason and usage.

        Args:
            content: False leaves out the prediction.
        """
        found = details(self.prediction)
        more = {name: getattr(found, name) for name in ("reward", "passed", "stop_reason", "usage")}
        return super().as_dict(content=content) | dict(json_or_repr(more))


AnyEvent: TypeAlias = (
    AttemptStarted
    | AttemptFinished
    | AttemptCancelled
    | Reward
    | NewBest
    | Feedback
    | Thought
    | ToolCall
    | Observation
    | TextDelta
    | RequestFinished
    | Dropped
    | Result
)
"""What a stream yields. A type checker narrows it by a test of `event.type`."""
