"""tune: every setting's score, cost and time, from one pool."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any

import anyio.to_thread
import numpy as np

from .._engine import likeness
from .._engine.answers import Ballot
from .._engine.reward import RewardFn, check_function
from .._errors import ConfigurationError
from .._text import error_text
from . import reward_errors
from .grading import Array, Columns, Graded, grade
from .plans import Plan, cascades, plans_for, sizes
from .pool import Pool
from .replay import replay
from .report import score_name
from .settings import Report, Results


async def tune(pool: Pool, metric: RewardFn, *, key: Callable[[Any], Any] | None = None) -> Report:
    """Find what each strategy, N and model would score and cost, by replaying a pool's samples.

    It makes no request, unless the metric does. N runs from 2 to 16 and then in steps of 8, with up
    to four thresholds. A row's samples are tried in at least 128 orders; but a vote on a row whose
    answers partly agree is slow to work out, so it may get as few orders as the row has samples.

    Args:
        pool: What `sample` or `Pool.load` returned.
        metric: `metric(row, pred)` says how right a prediction is, such as True or False.
        key: `key(pred)` says what counts as the same answer, as in `Vote`.
    """
    if not isinstance(pool, Pool):
        raise ConfigurationError("tune takes a pool: await mw.sample(...), or mw.Pool.load(path).")
    check_function("metric", metric, "row, pred")
    if key is not None:
        check_function("key", key, "pred")
    graded = await grade(pool, metric, key)
    # In a thread, since it computes for seconds.
    return await anyio.to_thread.run_sync(_report, graded, score_name(metric), key)


def _report(graded: Graded, name_of_score: str, key: Any) -> Report:
    # A key speaks of whole answers, so it rules out a vote by field.
    with_fields = [name for name, lines in graded.ballots.items() if not key and _has_fields(lines)]
    if with_fields and graded.grader.requests:
        with_fields = []
        graded.notes.append(
            "Votes by field were not tried, since the metric would make requests to score each "
            "answer that they put together."
        )
    plans = list(_plans(graded.columns, with_fields))
    replayed = replay(plans, graded)
    scores = graded.grader.scores()
    results = Results(
        plans=plans,
        replayed=replayed,
        unit=graded.unit,
        score_name=name_of_score,
        ceilings={name: _ceiling(each, scores) for name, each in graded.columns.items()},
        error_rates=reward_errors.error_rates(graded),
        misses=reward_errors.misses(graded),
        notes=[*graded.notes, *_caveats(graded)],
        programs=graded.pool.programs,
        key=key,
    )
    return Report(results)


def _has_fields(lines: list[list[Ballot | None]]) -> bool:
    """Whether some answer has several fields, or a list."""
    values = (ballot.fields for line in lines for ballot in line if ballot and not ballot.tools)
    # A single value makes two contests: one for the record that holds it, and its own.
    return any(len(list(likeness.contests([value]))) > 2 for value in values)


def _plans(models: Mapping[str, Columns], with_fields: list[str]) -> Iterator[Plan]:
    rewards = {}
    drawn = {}
    for name, columns in models.items():
        rewards[name] = np.unique(_given(columns.reward)).tolist()
        drawn[name] = columns.grade.shape[1]
        yield from plans_for(name, drawn[name], rewards[name], name in with_fields)
    by_cost = sorted(models, key=lambda name: models[name].cost_alone.mean())
    for first, then in combinations(by_cost, 2):
        confidences = np.sort(_given(models[first].confidence)).tolist()
        yield from cascades(first, then, drawn[first], rewards[first], confidences)


def _given(values: Array) -> Array:
    given: Array = values[~np.isnan(values)]
    return given


def _ceiling(columns: Columns, scores: Array) -> dict[int, tuple[float, float]]:
    """For each k, the cost of k samples and the mean of the highest score among them: pass@k."""
    size = columns.grade.shape[1]
    rising = np.sort(scores[columns.grade], 1).mean(0)
    ceiling = {}
    for k in sizes(size):
        # The sample with i others below it is the highest of k if the other k - 1 are among those.
        chances = [math.comb(i, k - 1) / math.comb(size, k) for i in range(size)]
        cost = k * columns.cost.mean() + columns.cost_of_first.mean()
        if k == 1:
            cost = columns.cost_alone.mean()
        ceiling[k] = float(cost), float(rising @ chances)
    return ceiling


def _caveats(graded: Graded) -> Iterator[str]:
    if raised := graded.grader.errors:
        yield (
            f"The metric raised on {len(raised):,} different predictions, which count as "
            f"failed. The first error: {error_text(raised[0], 200)}"
        )
    for name, lines in graded.samples.items():
        errors = [each.error for line in lines for each in line if each.error]
        if errors:
            yield (
                f"{len(errors):,} of the {len(lines) * len(lines[0]):,} samples of {name} failed, "
                f"and count as failed attempts that were paid for. The first: {errors[0][:200]}"
            )
    grades = np.hstack([columns.grade for columns in graded.columns.values()])
    scores = np.unique(graded.grader.scores()[grades])
    if len(scores) == 1 and scores[0] <= 0:
        yield (
            f"Every sample scored {scores[0]:g}, so check the metric. A CSV's cells are text, and "
            "text never equals a number."
        )
    rewards = np.concatenate([columns.reward.ravel() for columns in graded.columns.values()])
    if np.isnan(rewards).all():
        yield "The pool has no rewards, so best-of-n and weighted votes were not tried."
    elif (rewards < 0).any():
        yield "Some rewards are negative, and a vote cannot be weighted by those."
    confidences = np.hstack([columns.confidence for columns in graded.columns.values()])
    if len(graded.columns) > 1 and np.isnan(confidences).all():
        yield (
            "No sample has a confidence, so cascades from one cheap call were not tried. Give the "
            "cheaper model logprobs=True."
        )
    if any(graded.pool.programs[name].batched for name in graded.samples):
        yield (
            "Samples came through a Batch API, so live calls would be far quicker than shown. "
            "Costs are its half prices only while the models are set to use it."
        )
    yield (
        "Costs include judges, failures and the provider's prompt cache. They assume an idle "
        "quota: your rate limit has room, so every parallel attempt is sent and billed. On a full "
        "quota, a setting marked 'parallel' costs what the same one without that mark does."
    )
