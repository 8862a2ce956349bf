"""One attempt: what it is to do, its id, and doing it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from .. import events
from .._details import Attempt, Span
from .._models.params import merge
from .._modules.module import Module
from .._protocols import Default, Model
from .._runtime.loops import now
from .._runtime.row import copied
from .._runtime.scope import Steering, ambient_lm, current
from .._runtime.tracing import emit, span
from .._text import error_text
from .reward import RewardFn, reaches, score

Hint: TypeAlias = str | Callable[[Any], str | None] | None
"""Advice for every predictor in an attempt, or a function that gives each its own.

The function is given None where the advice is for another framework's agent or for a command.
"""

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
    hint_was_read: bool = False
    # What the user should be told about how it went.
    warnings: Sequence[str] = ()

    def hint_for(self, predictor: Module | None) -> str | None:
        self.hint_was_read = True
        return self.hint(predictor) if callable(self.hint) else self.hint


class Rollouts:
    """The rollout ids of one run, which keep its attempts apart in the cache and shift their seeds.

    An id is a path of whole numbers, with a step or more for each strategy around the attempt. The
    n-th attempt with no parent has the step n. An attempt with a parent adds an odd negative step
    to its parent's path, so its id does not depend on which attempt happened to finish first. A
    second run in one call starts with an even negative step; with a `plan`, the runs of another
    plan or on other inputs do not count. Ids are part of the cache's keys: keep them.
    """

    def __init__(self, plan: object = None, inputs: Mapping[str, Any] | None = None) -> None:
        span = current().span
        earlier = span.notes.setdefault("runs", []) if span else []
        this = plan, copied(inputs)
        repeats = sum(plan is None or other[0] is None or _same(this, other) for other in earlier)
        earlier.append(this)
        self._start = (-2 * repeats,) if repeats else ()
        self._children: Counter[tuple[int, ...]] = Counter()

    def next(self, parent: Attempt | None = None) -> tuple[int, ...]:
        path = parent.rollout if parent else ()
        number = self._children[path]
        self._children[path] += 1
        step = -2 * number - 1 if parent else number
        return (*self._start, *path, step)


def _same(first: object, second: object) -> bool:
    with contextlib.suppress(Exception):  # arrays and data frames refuse to say
        return first == second
    return False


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
    index = attempt.index
    if job.revises:
        revised.set(job.revises)  # The attempt has a task of its own, so this ends with it.
    # The module is never copied or changed. All that sets this attempt apart goes into the scope,
    # on top of what any outer attempt has put there.
    changes["ledgers"] = (*outer.ledgers, attempt.calls)
    changes["repeated"] = outer.repeated or job.repeats
    changes["judged"] = job.module
    changes["steering"] = _steering(job, attempt, outer.steering, made)
    try:
        with span("attempt", "attempt", attempt, number=index, **changes) as opened:
            attempt.lm = ambient_lm()
            emit(events.AttemptStarted, index=index)
            if error:
                raise error
            attempt.prediction = await job.module.acall(**job.inputs)
            job.warnings = _what_reached_nothing(job, attempt)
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


def _steering(job: Job, attempt: Attempt, outer: Steering, made: dict[Any, Any]) -> Steering:
    hints = outer.hints
    if job.hint is not None:
        hints += (job.hint_for,)
    return replace(
        outer,
        lm=job.lm or outer.lm,
        params=merge(outer.params, job.params),
        rollout=(*outer.rollout, *job.rollout),
        hints=hints,
        shared=job.inputs if job.repeats else outer.shared,
        made=outer.made if outer.shared else made,
        traces=(*outer.traces, attempt.trace),
    )


def _what_reached_nothing(job: Job, attempt: Attempt) -> list[str]:
    found = []
    if job.hint is not None and not job.hint_was_read:
        found.append(
            f"The strategy's hint reached nothing in {job.module!r}, so its attempts do not learn "
            "from each other. Only manyways modules and lm.openai_client() take hints."
        )
    if job.lm is not None:
        was_used = any(produced.lm is job.lm for produced in attempt.trace)
        if not was_used and all(call.model != job.lm.description.name for call in attempt.calls):
            found.append(
                f"The strategy's lm, {job.lm.description.name}, reached nothing in {job.module!r}. "
                "Only manyways modules that have no lm of their own use it."
            )
    return found


def _report(attempt: Attempt, at: Span) -> None:
    if attempt.status == "cancelled":
        emit(events.AttemptCancelled, at, index=attempt.index)
        return
    error = attempt.error and error_text(attempt.error)
    emit(
        events.AttemptFinished,
        at,
        index=attempt.index,
        status=attempt.status,
        reward=attempt.reward,
        prediction=attempt.prediction,
        error=error,
    )
