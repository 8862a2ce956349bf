"""A trial is one program on one row, and its score. The rules here hold for every experiment.

- A program or a metric that raises has failed, and a failure never scores better than an answer.
- A trial that a budget stopped, or whose metric's own model gave no verdict, has no score.
- An error that would fail every row ends the experiment.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .._datasets.row_call import call_row, details_of, fails_every_row, gave_no_verdict
from .._details import Call, Span
from .._engine.reward import RewardFn, score
from .._errors import BudgetExceeded
from .._modules.description import describe
from .._modules.module import Module
from .._prediction import Prediction
from .._result import Result
from .._runtime.budget import cut_short, spent
from .._runtime.loops import now
from .._runtime.records import queue_times
from .._runtime.row import Row, using_row
from .._runtime.scope import current
from .._runtime.tracing import span
from .._usage import Usage, add_up


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What a metric or a reward made of one prediction, and what that took."""

    value: float | None = None
    checks: Mapping[str, bool] = field(default_factory=dict)
    error: Exception | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    columns_read: Collection[str] = ()

    @property
    def is_missing(self) -> bool:
        """Whether the error is that of its own model, and so says nothing of the answer."""
        return self.error is not None and gave_no_verdict(self.error)


async def run_row(module: Module, index: int, row: Row) -> Result:
    """Run one row outside a batch. A budget that ends or shortens the call raises."""
    result = await call_row(module, describe(module).inputs, index, row)
    if result.error is not None and fails_every_row(result.error):
        raise result.error
    accounts = current().accounts
    if isinstance(result.error, BudgetExceeded) and spent(accounts):
        raise result.error
    # Its latency and its answer would be the budget's, and not the program's.
    call = details_of(result).span
    if result.error is None and call and cut_short(accounts, call):
        raise spent(accounts) or BudgetExceeded()
    return result


async def score_row(
    function: RewardFn,
    module: object,
    row: Mapping[str, Any],
    pred: Prediction,
    *,
    inputs: Mapping[str, Any] | None = None,
) -> Verdict:
    """Score a prediction by a metric; or, given the call's `inputs`, by a reward.

    A `Judge` shows its model only the columns that `module` takes.
    """
    calls: list[Call] = []
    read: set[str] = set()
    ledgers = (*current().ledgers, calls)
    name = "metric" if inputs is None else "reward_fn"
    try:
        with (
            using_row(row, read),
            span("reward", "judging", ledgers=ledgers, judged=module) as opened,
        ):
            scored = await score(function, inputs or {}, pred, name)
        verdict = Verdict(value=scored.value, checks=scored.checks)
    except Exception as error:
        if fails_every_row(error):
            raise
        verdict = Verdict(error=error)
    return replace(
        verdict,
        usage=add_up(call.usage for call in calls),
        seconds=without_queueing(now() - opened.started, opened),
        columns_read=read,
    )


def score_of_failure(scores: Iterable[float | None]) -> float:
    """It is 0, or the lowest of the scores if that is negative."""
    return min([0.0, *(each for each in scores if each is not None)])


def without_queueing(seconds: float, call: Span | None) -> float:
    """Requests that ran concurrently waited at the same time, so only the longest wait counts."""
    if call is None:
        return seconds
    return max(0.0, seconds - max(queue_times(call), default=0.0))


def is_uncounted(usage: Usage) -> bool:
    """Whether nothing is known of what was spent, which is not the same as spending nothing."""
    return usage.estimated_cost is None and not tokens_in(usage)


def has_uncounted_part(result: Result) -> bool:
    """Whether the call, or an attempt in it, made no counted request and recorded no cost."""
    calls = details_of(result).calls
    if any(call.usage.unmetered and not call.usage.requests for call in calls):
        return True
    return is_uncounted(result.usage)


def tokens_in(usage: Usage) -> int:
    return usage.prompt_tokens + usage.completion_tokens


def uncounted_note(names: Iterable[str]) -> str:
    return (
        f"Nothing counted what {', '.join(names)} spent, so that is unknown, not free. Give an "
        "agent lm.openai_client(), or call mw.record_cost(dollars)."
    )
