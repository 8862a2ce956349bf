"""What a run's failures mean: whether it goes on, and what it raises if it has no answer."""

from collections.abc import Sequence

from .._details import Attempt, details
from .._errors import BudgetExceeded, Error, ends_the_call, is_permanent, source_of_error
from .._protocols import Model
from .._runtime.budget import ran_out, spent
from .._runtime.scope import current
from .._text import error_text


class Outcomes:
    def __init__(self, fail_count: float, models: Sequence[Model | None]) -> None:
        self.budget_error: BudgetExceeded | None = None
        # By the id of each model that the run may use: the error that has ruled it out, if any.
        self.faults: dict[int, Exception | None] = dict.fromkeys(map(id, models))
        self._fail_count = fail_count
        self._failures: list[Exception] = []
        self._accounts = current().accounts

    def count(self, attempt: Attempt, lm: Model | None) -> bool:
        """Count an attempt that has ended, and say whether it completed.

        Its error is raised if the run cannot go on: when retrying cannot fix it, or when
        `fail_count` attempts have failed.
        """
        error = attempt.error
        if error is None:
            if attempt.prediction and details(attempt.prediction).stop_reason == "budget":
                self.budget_error = self.budget_error or spent(self._accounts)
            return attempt.status == "completed"
        if isinstance(error, BudgetExceeded) and ran_out(self._accounts, error):
            self.budget_error = error
            return False
        self._failures.append(error)
        if ends_the_call(error):
            raise error
        if is_permanent(error):
            # A broken model ends only its own attempts. A broken judge would end them all.
            if attempt.prediction is not None:
                raise error
            self.faults[id(lm)] = error
            if all(self.faults.values()):
                raise error
        if len(self._failures) >= self._fail_count:
            raise error
        return False

    def usable(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Those that completed; or else those with an answer that the budget left unjudged."""
        completed = [attempt for attempt in attempts if attempt.status == "completed"]
        answered = (attempt for attempt in attempts if attempt.prediction is not None)
        return completed or [each for each in answered if ran_out(self._accounts, each.error)]

    def why_nothing(self) -> Exception:
        """The error to raise when a run has no answer to return."""
        error = self.budget_error
        last = self._failures[-1] if self._failures else None
        if error and last and error.__cause__ is None:
            # More budget may not be what is needed, so the failure must not be hidden.
            error.args = (f"{error} Before that, an attempt failed with {error_text(last, 300)}",)
            error.__cause__ = last
        return error or last or Error("No attempt has completed, so there is no answer to return.")


def is_recoverable(error: Exception) -> bool:
    """Whether a strategy may go on to another module after one has raised this.

    It may not after a spent budget, a mistake in the set-up, an error in a reward or a key, or a
    side effect. Going on would hide the first three, and could repeat the last.

    Args:
        error: What the module raised.
    """
    if isinstance(error, BudgetExceeded) or ends_the_call(error) or source_of_error(error):
        return False
    return not details(error).side_effects


def highest(attempts: Sequence[Attempt]) -> Attempt:
    """By reward, with ties to the earliest. One with no reward ranks below any that has one."""
    return max(attempts, key=lambda attempt: (attempt.reward is not None, attempt.reward or 0))
