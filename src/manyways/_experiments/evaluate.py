"""evaluate: a metric's mean over a dataset, and how far to trust it."""

import math
import os
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

from .._datasets.fingerprint import OnChange
from .._datasets.runner import RowsJob, collect
from .._datasets.summary import percentile, score_interval
from .._engine.reward import RewardFn, check_function
from .._errors import BudgetExceeded, InputError
from .._modules.module import ModuleLike, as_module
from .._result import Result
from .._text import error_text
from .._usage import Usage, add_up, dollars
from .trials import Verdict, score_of_failure, score_row


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How a module scored on a dataset. Print it for a summary.

    Attributes:
        score: The mean of the rows' scores. It is minus infinity if no row could be scored.
        interval: The mean's 95% interval: Wilson's if every score is 0 or 1, and else Student's t.
        usage: What all the rows spent, including the metric's own requests.
        latency_p50: The median time that a row took, in seconds.
        latency_p95: The time within which 95% of the rows finished.
        results: Each row's result, in input order.
    """

    score: float
    interval: tuple[float, float]
    usage: Usage
    latency_p50: float
    latency_p95: float
    results: list[Result] = field(repr=False)

    @property
    def failures(self) -> list[Result]:
        """The rows whose module or metric raised. Each has the lowest score, and at most 0."""
        return [each for each in self.results if each.error is not None and each.score is not None]

    @property
    def unscored(self) -> list[Result]:
        """The rows that a budget stopped, or that the metric's model gave no verdict on."""
        return [result for result in self.results if result.score is None]

    def __str__(self) -> str:
        score = "no score"
        if self.score > -math.inf:
            low, high = self.interval
            score = f"score {self.score:.3f} (95% interval {low:.3f} to {high:.3f})"
        unscored = f", {len(self.unscored):,} left unscored" if self.unscored else ""
        text = (
            f"{score} on {len(self.results):,} rows, {len(self.failures):,} failed{unscored}; "
            f"{self.usage.requests:,} requests, {dollars(self.usage)}; "
            f"latency p50 {self.latency_p50:.2f} s, p95 {self.latency_p95:.2f} s"
        )
        for result in self.results:
            if result.error is not None:
                where = "module" if result.prediction is None else "metric"
                said = error_text(result.error, 300)
                return f"{text}\nFirst failure, in the {where} on row {result.index}: {said}"
        return text


async def evaluate(
    module: ModuleLike,
    rows: Any,
    metric: RewardFn,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: OnChange = "error",
) -> Evaluation:
    """Run a module on each row, and score the results.

    A row that fails scores 0, or the lowest score of any row if that is negative. A row that a
    budget stopped, or on which the metric's own model failed, is left out of the mean.

    Args:
        module: What to run on each row.
        rows: The rows, as for `batch`.
        metric: `metric(row, pred)` scores one result. It may be plain or async, and returns a
            number, a bool or a `Score`.
        concurrency: The most rows that run at the same time, as for `batch`.
        checkpoint: A file that keeps finished rows, so that a second run does not pay for them
            again. The metric does run again, so if it calls a model, give that model a cache.
        progress: Whether to show progress, as for `batch`.
        max_errors: Stop once this many rows have failed.
        patience: The seconds to wait for a provider's outage to end before stopping.
        on_change: What to do with saved rows if the program has changed since: "error" raises
            `ConfigurationError`, "redo" runs them again, and "keep" keeps them.
    """
    check_function("metric", metric, "row, pred")
    module = as_module(module)
    failed: set[int] = set()

    async def add_score(result: Result) -> Result:
        verdict = Verdict()
        if result.prediction is not None:
            verdict = await score_row(metric, module, result.inputs, result.prediction)
        error = result.error or verdict.error
        is_unknown = isinstance(error, BudgetExceeded) or verdict.is_missing
        if error is not None and not is_unknown:
            failed.add(result.index)
        usage = add_up([result.usage, verdict.usage])
        return replace(result, score=verdict.value, error=error, usage=usage)

    job = RowsJob(module, rows, concurrency, checkpoint, progress, max_errors, patience, on_change)
    results = await collect(replace(job, then=add_score))
    if not results:
        raise InputError("There are no rows to evaluate.")
    answered = [result.score for result in results if result.score is not None]
    # With no answer to go by, even 0 might be better than what the metric gives to any answer.
    floor = score_of_failure(answered) if answered else -math.inf
    for index, result in enumerate(results):
        if result.index in failed:
            results[index] = replace(result, score=floor)
    scores = [result.score for result in results if result.score is not None] or [floor]
    seconds = [result.seconds for result in results]
    return Evaluation(
        score=statistics.fmean(scores),
        interval=score_interval(scores),
        usage=add_up(result.usage for result in results),
        latency_p50=percentile(seconds, 50),
        latency_p95=percentile(seconds, 95),
        results=results,
    )
