"""Rewards: what a user's function may return, how it is called, and its own limits."""

import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import anyio

from .._checks import accepts, number, positive
from .._errors import BudgetExceeded, ConfigurationError, Error, note_source
from .._limits.limits import Limits, limiter_of
from .._limits.quota import Load
from .._modules.description import describe
from .._modules.module import Module
from .._prediction import Out, Prediction
from .._runtime.budget import cut_short, spent, within_deadline
from .._runtime.invoke import invoke, is_async
from .._runtime.row import WatchedRow, current_row, find_column, reward_args
from .._runtime.scope import Steering, current
from .._runtime.tracing import span
from .._text import shorten


@dataclass(frozen=True)
class Score:
    """A reward together with advice, for a reward function to return.

    Attributes:
        value: The reward.
        feedback: What to do better. `Refine` and `TreeSearch` show it to the next attempt.
        checks: Whether each of a `Judge`'s checks was met, by its sentence.
    """

    value: float
    feedback: str | None = None
    checks: Mapping[str, bool] = field(default_factory=dict, repr=False, compare=False)


RewardFn: TypeAlias = Callable[[dict[str, Any], Out], float | Score | Awaitable[float | Score]]
"""A plain or async function that scores a prediction, given the call's inputs as a dict."""


def check_function(name: str, function: object, parameters: str = "args, pred") -> None:
    """Raise `ConfigurationError` unless an argument is a function with the right parameters.

    Args:
        name: The argument's name, for the error message.
        function: The argument's value.
        parameters: The parameters that it must take, separated by commas.
    """
    if isinstance(function, Module):
        got = "a module; call the judge from inside such a function"
    elif not callable(function):
        got = shorten(repr(function), 60)
    elif not accepts(function, parameters.count(",") + 1):
        got = "a function with other parameters"
    else:
        return
    raise ConfigurationError(f"{name} must be a callable ({parameters}); got {got}.")


def check_threshold(reward_fn: object, threshold: object) -> float | None:
    if reward_fn is not None or threshold is not None:
        check_function("reward_fn", reward_fn)
    return None if threshold is None else number("threshold", threshold)


def reaches(reward: Any, threshold: float) -> Any:
    """Whether a reward ends the search. `tune` asks this of whole arrays of rewards."""
    return reward >= threshold


@contextmanager
def judging(inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A block for judging answers. It yields the `args` that a reward function would get.

    Modules that are called inside it do not get the model, temperature or hints of any strategy
    around it.

    Args:
        inputs: The inputs of the call that is being judged.
    """
    scope = current()
    args = reward_args(inputs)
    try:
        with span("reward", "reward", steering=Steering()) as opened:
            with within_deadline(scope.accounts):
                yield args
            # A verdict that rests on a call which a budget cut short is not the true one.
            if cut_short(scope.accounts, opened):
                raise spent(scope.accounts) or BudgetExceeded()
    except Exception as error:
        note_source(error, "reward")
        raise


def declared_inputs(args: Mapping[str, Any], module: Module | None = None) -> dict[str, Any]:
    """A reward's `args`, without the columns of a row that the judged module does not take.

    Those columns may hold the right answer, which a judge must not see.

    Args:
        args: What the reward function was given.
        module: The module whose inputs to keep. The default is the one that is being judged.
    """
    module = module or current().judged
    row = current_row()
    fields = describe(module).inputs if module else None
    if isinstance(args, WatchedRow):  # Leaving the other columns out is no use of them.
        args = args.unwatched()
    if fields is None:
        return {name: value for name, value in args.items() if find_column(name, row) is None}
    columns = {name: find_column(name, args) for name in fields}
    return {name: args[column] for name, column in columns.items() if column}


def own_score(result: Any) -> Any:
    """A `Score` in place of any other object with a `score`, such as DSPy's metrics return."""
    if isinstance(result, Mapping) and "score" in result:
        return Score(result["score"], result.get("feedback"))
    if hasattr(result, "score"):
        return Score(result.score, getattr(result, "feedback", None))
    return result


async def score(
    reward_fn: RewardFn, inputs: Mapping[str, Any], pred: Prediction, name: str = "reward_fn"
) -> Score:
    with judging(inputs) as args:
        result = own_score(await invoke(reward_fn, args, pred))
    if isinstance(result, Prediction):
        raise ConfigurationError(
            f"{name} returned a judge's whole prediction. Write `verdict = await judge(...)`, "
            "or `judge.sync(...)` in a plain function, and return a number made from its fields."
        )
    if not isinstance(result, Score):
        result = Score(result)
    value = result.value
    if not hasattr(value, "__float__") or math.isnan(value):
        error = Error(
            f"{name} returned {shorten(repr(value), 60)}. Return a number, a bool or mw.Score."
        )
        note_source(error, "reward")
        raise error
    feedback = None if result.feedback is None else str(result.feedback)
    return Score(float(value), feedback, result.checks)


def limited(
    reward_fn: RewardFn, *, concurrency: int = 64, timeout: float | None = None
) -> Callable[[dict[str, Any], Any], Awaitable[float | Score]]:
    """A reward or metric with limits of its own. Every call that uses the result shares them.

    Args:
        reward_fn: The function to limit, such as one that runs tests.
        concurrency: The most that run together. Needed attempts go first, and tenants take turns.
        timeout: The seconds after which one run fails its attempt. Waiting does not count.
    """
    check_function("reward_fn", reward_fn)
    slots = Limits(concurrency)
    seconds = None if timeout is None else positive("timeout", timeout)

    @functools.wraps(reward_fn, updated=())
    async def within_limits(args: dict[str, Any], pred: Any) -> float | Score:
        permit = await limiter_of(slots).acquire(Load(), current().rank)
        # Plain code cannot be interrupted, so a thread that has begun frees the slot itself.
        claimed = threading.Lock()

        def in_thread() -> Any:
            if not claimed.acquire(blocking=False):
                return None
            result = None
            try:
                result = reward_fn(args, pred)
                return result
            finally:
                if inspect.isawaitable(result):  # the work is still to come, on the loop
                    claimed.release()
                else:
                    permit.release()

        work = functools.partial(reward_fn, args, pred) if is_async(reward_fn) else in_thread
        try:
            with anyio.move_on_after(seconds):
                result: float | Score = await invoke(work)
                return result
        finally:
            if claimed.acquire(blocking=False):
                permit.release()
        raise Error(f"The reward did not finish within its timeout of {seconds:g} s.")

    return within_limits
