"""One attempt: what it is to do, and doing it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from .. import events
from .._details import Attempt, Span
from .._models.params import merge
from .._modules.module import Module
from .._protocols import Default, Model
from .._runtime.loops import now
from .._runtime.scope import ambient_lm, current
from .._runtime.tracing import emit, span
from .._text import error_text
from .reward import RewardFn, reaches, score

Hint: TypeAlias = str | Callable[[Module], str | None] | None
"""Advice for every predictor in an attempt, or a function that gives each its own."""

DEFAULT_TEMPERATURE = Default(1.0)
"""The temperature of attempts, unless the user gives one. It is dropped if a model refuses it."""

# The earlier attempt that the running one is asked to improve on.
revised: ContextVar[Attempt | None] = ContextVar("manyways.revised", default=None)


@dataclass(eq=False, kw_only=True, slots=True)
class Job:
    module: Module
    inputs: Mapping[str, Any]
    reward_fn: RewardFn | None
    threshold: float | None
    lm: Model | None
    params: Mapping[str, Any]
    rollout: tuple[int, ...]
    speculative: bool
    hint: Hint = None
    revises: Attempt | None = None
    # Whether it may be one of several.
    repeats: bool
    has_standby: bool = False
    # The record is made when the job is added, or for a planned job when it starts.
    attempt: Attempt | None = None


async def make(
    job: Job,
    attempt: Attempt,
    error: Exception | None,
    on_reward: Callable[[Attempt], None],
    made: dict[Any, Any],
    **changes: Any,
) -> None:
    """Run the module, then the reward. The outcome is left on the attempt, and is not raised.

    With an `error`, the attempt fails with that and sends nothing. `changes` go into the scope.
    """
    outer = current()
    if job.revises:
        revised.set(job.revises)  # The attempt has a task of its own, so this ends with it.
    hint = job.hint
    index = attempt.index
    hints = () if hint is None else (hint if callable(hint) else lambda predictor: hint,)
    # The module is never copied or changed. All that sets this attempt apart goes into the scope,
    # on top of what any outer attempt has put there.
    changes.update(ledgers=(*outer.ledgers, attempt.calls), repeated=outer.repeated or job.repeats)
    changes["judged"] = job.module
    changes["has_standby"] = outer.has_standby or job.has_standby
    changes["steering"] = replace(
        outer.steering,
        lm=job.lm or outer.steering.lm,
        params=merge(outer.steering.params, job.params),
        rollout=(*outer.steering.rollout, *job.rollout),
        hints=(*outer.steering.hints, *hints),
        shared=job.inputs if job.repeats else outer.steering.shared,
        made=outer.steering.made if outer.steering.shared else made,
        traces=(*outer.steering.traces, attempt.trace),
    )
    try:
        with span("attempt", "attempt", attempt, number=index, **changes) as opened:
            attempt.lm = ambient_lm()
            emit(events.AttemptStarted, index=index)
            if error:
                raise error
            attempt.prediction = await job.module.acall(**job.inputs)
            if job.reward_fn is not None:
                scored = await score(job.reward_fn, job.inputs, attempt.prediction)
                attempt.reward = scored.value
                attempt.feedback = scored.feedback
                attempt.passed = job.threshold is not None and reaches(scored.value, job.threshold)
                emit(events.Reward, index=index, reward=scored.value, passed=attempt.passed)
                on_reward(attempt)
        attempt.status = "completed"
    except Exception as raised:
        attempt.status = "failed"
        attempt.error = raised
    finally:
        attempt.ended = now()
        _report(attempt, opened)


def _report(attempt: Attempt, at: Span) -> None:
    if attempt.status == "cancelled":
        emit(events.AttemptCancelled, at, index=attempt.index)
        return
    error = attempt.error and error_text(attempt.error)
    outcome = {"status": attempt.status, "reward": attempt.reward, "prediction": attempt.prediction}
    emit(events.AttemptFinished, at, index=attempt.index, error=error, **outcome)
