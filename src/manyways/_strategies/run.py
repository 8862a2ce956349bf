"""One call of a strategy: making an attempt, what a failure means, and the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from .. import events
from .._details import Attempt, Span, StopReason
from .._errors import BudgetExceeded, Error, LMError, is_permanent
from .._lm.params import merge
from .._prediction import Prediction, add_details, details, with_details
from .._runtime.budget import ran_out, spent
from .._runtime.loops import now
from .._runtime.protocols import Model
from .._runtime.scope import current
from .._runtime.tracing import emit, span
from .._text import error_text
from .reward import Score, score

if TYPE_CHECKING:
    from .attempts import Attempts


class Run:
    def __init__(self, plan: Attempts, inputs: Mapping[str, Any]) -> None:
        self.attempts: list[Attempt] = []
        self._plan = plan
        self._inputs = inputs
        self._accounts = current().accounts
        self._budget_error: Exception | None = None
        self._highest: float | None = None
        self._failures: list[Exception] = []
        self._dead: dict[Model | None, Exception] = {}

    @property
    def out_of_budget(self) -> bool:
        """Whether a budget has stopped an attempt, so that no more are started."""
        return self._budget_error is not None

    def result(self, pred: Attempt | Prediction, stop_reason: StopReason) -> Prediction:
        """What the strategy returns: an attempt's prediction or a new one, with the details."""
        reward, passed = None, None
        if isinstance(pred, Attempt):
            if pred.prediction is None:
                raise Error(f"Attempt {pred.index} has no prediction to return.")
            reward, passed = pred.reward, None if self._plan._threshold is None else pred.passed
            pred = pred.prediction
        return with_details(
            pred, reward=reward, passed=passed, stop_reason=stop_reason, attempts=self.attempts
        )

    def best(self) -> Prediction:
        """The result with the highest reward, ties to the earliest; for when none has passed.

        Out of budget, an answer that was never judged will do. With no answer, it raises the error.
        """
        usable = [attempt for attempt in self.attempts if attempt.status == "completed"]
        if not usable:
            answered = (attempt for attempt in self.attempts if attempt.prediction is not None)
            usable = [attempt for attempt in answered if ran_out(self._accounts, attempt.error)]
        if not usable:
            raise self._why_nothing()
        return self.result(highest(usable), "budget" if self.out_of_budget else "exhausted")

    def fail(self, attempt: Attempt, error: Exception) -> None:
        """Count a completed attempt as failed after all. Raises the error if that ends the call."""
        attempt.status, attempt.error = "failed", error
        self._count(attempt)

    def _why_nothing(self) -> Exception:
        last = self._failures[-1] if self._failures else None
        if last and isinstance(self._budget_error, BudgetExceeded):
            # More budget may not be what is needed, so the failure must not be hidden.
            error = BudgetExceeded(
                f"{self._budget_error} Before that, an attempt failed with {error_text(last, 300)}"
            )
            error._account, error.__cause__ = self._budget_error._account, last
            return error
        return self._budget_error or last or Error("Every attempt was cancelled.")

    def _begin(self) -> Attempt:
        self.attempts.append(attempt := Attempt(index=len(self.attempts), started=now()))
        return attempt

    async def _make(self, attempt: Attempt, **changes: Any) -> None:
        """Run the module, then the reward. The outcome is left on the attempt, not raised."""
        plan, outer, index = self._plan, current(), attempt.index
        steering = replace(
            outer.steering,
            lm=plan._lm_for(index) or outer.steering.lm,
            params=merge(outer.steering.params, plan._params_for(index)),
            rollout=(*outer.steering.rollout, index),
        )
        ledgers, repeated = (*outer.ledgers, attempt.calls), outer.repeated or plan._N > 1
        changes.update(steering=steering, ledgers=ledgers, repeated=repeated)
        try:
            with span("attempt", "attempt", attempt, number=index, **changes) as opened:
                emit(events.AttemptStarted, index=index)
                if error := self._dead.get(plan._lm_for(index)):
                    raise error
                attempt.prediction = await plan._module.acall(**self._inputs)
                if plan._reward_fn is not None:
                    scored = await score(plan._reward_fn, self._inputs, attempt.prediction)
                    self._judge(attempt, scored)
            attempt.status = "completed"
        except Exception as error:
            attempt.status, attempt.error = "failed", error
        finally:
            attempt.ended = now()
            _report(attempt, opened)

    def _judge(self, attempt: Attempt, scored: Score) -> None:
        index, threshold = attempt.index, self._plan._threshold
        attempt.reward, attempt.feedback = scored.value, scored.feedback
        attempt.passed = threshold is not None and scored.value >= threshold
        emit(events.Reward, index=index, reward=scored.value, passed=attempt.passed)
        if self._highest is None or scored.value > self._highest:
            self._highest = scored.value
            emit(events.NewBest, index=index, reward=scored.value, prediction=attempt.prediction)

    def _count(self, attempt: Attempt) -> bool:
        """Whether a finished attempt completed. Raises its error if that ends the call."""
        error = attempt.error
        if error is None:
            if attempt.prediction and details(attempt.prediction).stop_reason == "budget":
                self._budget_error = self._budget_error or spent(self._accounts)
            return attempt.status == "completed"
        if ran_out(self._accounts, error):
            self._budget_error = error
            return False
        self._failures.append(error)
        if is_permanent(error):
            if not isinstance(error, LMError) or attempt.prediction is not None:
                raise error
            self._dead[self._plan._lm_for(attempt.index)] = error
            if all(lm in self._dead for lm in self._plan._lms):
                raise error
        if len(self._failures) >= self._plan._fail_count:
            raise error
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            add_details(error, attempts=self.attempts)


def highest(attempts: Sequence[Attempt]) -> Attempt:
    """By reward, ties to the earliest."""
    return max(attempts, key=lambda attempt: attempt.reward or 0)


def _report(attempt: Attempt, at: Span) -> None:
    if attempt.status == "cancelled":
        emit(events.AttemptCancelled, at, index=attempt.index)
        return
    error = attempt.error and error_text(attempt.error)
    outcome = {"status": attempt.status, "reward": attempt.reward, "prediction": attempt.prediction}
    emit(events.AttemptFinished, at, index=attempt.index, error=error, **outcome)
