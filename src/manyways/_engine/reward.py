"""Rewards: what a user's function may return, and how it is called."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from .._checks import accepts, number
from .._errors import ConfigurationError, Error
from .._modules.module import Module
from .._prediction import Prediction
from .._runtime.budget import within_deadline
from .._runtime.invoke import invoke
from .._runtime.row import Row, copied
from .._runtime.scope import Steering, current
from .._runtime.tracing import span
from .._text import shorten


@dataclass(frozen=True)
class Score:
    """A reward with advice. Refine passes the feedback to the next attempt as it is."""

    value: float
    feedback: str | None = None


RewardFn: TypeAlias = Callable[
    [dict[str, Any], Prediction], float | Score | Awaitable[float | Score]
]


def check_function(name: str, function: object, parameters: str = "args, pred") -> None:
    """Raise ConfigurationError unless the argument `name` is a function of these parameters."""
    wanted = "those two arguments" if "," in parameters else "that argument"
    if isinstance(function, Module):
        got = "a module; call the judge from inside such a function"
    elif not callable(function):
        got = shorten(repr(function), 60)
    elif not accepts(function, parameters.count(",") + 1):
        got = f"a function that does not take {wanted}"
    else:
        return
    raise ConfigurationError(f"{name} must be a callable ({parameters}); got {got}.")


def check_threshold(reward_fn: object, threshold: object) -> float | None:
    if reward_fn is not None or threshold is not None:
        check_function("reward_fn", reward_fn)
    return None if threshold is None else number("threshold", threshold)


async def score(
    reward_fn: RewardFn, inputs: Mapping[str, Any], pred: Prediction, name: str = "reward_fn"
) -> Score:
    args = copied({**current().row, **inputs})
    args = Row(args) if current().row else args
    with span("reward", "reward", steering=Steering()), within_deadline(current().accounts):
        result = await invoke(reward_fn, args, pred)
    if isinstance(result, Prediction):
        raise ConfigurationError(
            f"{name} returned a judge's whole prediction. Write `verdict = await judge(...)`, "
            "or `judge.sync(...)` in a plain function, and return a number made from its fields."
        )
    value, feedback = (
        (result.value, result.feedback) if isinstance(result, Score) else (result, None)
    )
    if not hasattr(value, "__float__") or math.isnan(value):
        raise Error(
            f"{name} returned {shorten(repr(value), 60)}. Return a number, a bool or mw.Score."
        )
    return Score(float(value), None if feedback is None else str(feedback))
