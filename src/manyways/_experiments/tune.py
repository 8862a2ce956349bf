"""tune: every setting's score, cost and time, from one pool."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any

import anyio.to_thread
import numpy as np

from .._engine.reward import RewardFn, check_function
from .._errors import ConfigurationError
from .._prompting.messages import as_text, show
from .._runtime.row import find_column
from .grading import Graded, grade
from .plans import Plan, cascades, plans_for, sizes
from .pool import Pool
from .pool_file import Sample
from .replay import Array, Columns, Replay, cascade
from .report import score_name
from .settings import Miss, Report, Results

# How many orders each row's samples are tried in. Few rows need more of them to be as exact.
_FEWEST_ORDERS = 128
_MOST_ORDERS = 512
_RUNS = 40_000
# The most values in one array, so that memory does not grow with the rows.
_AT_A_TIME = 100_000


async def tune(pool: Pool, metric: RewardFn, *, key: Callable[[Any], Any] | None = None) -> Report:
    """Find what each strategy, N and model would score and cost, by replaying a pool's samples.

    It makes no request, unless the metric does.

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
    return await anyio.to_thread.run_sync(Report, await work_out(pool, metric, key))


async def work_out(pool: Pool, metric: RewardFn, key: Any) -> Results:
    graded = await grade(pool, metric, key)

    def replay_all() -> Results:
        plans = list(_plans(graded.columns))
        scores, means = _replay(plans, graded)
        return Results(
            plans=plans,
            scores=scores,
            means=means,
            unit=graded.unit,
            score_name=score_name(metric),
            ceilings={name: _ceiling(columns) for name, columns in graded.columns.items()},
            misses=sorted(_misses(pool, graded), key=lambda miss: miss.picked[1] == miss.right[1]),
            notes=[*graded.notes, *_caveats(pool, graded)],
            programs=pool.programs,
            key=key,
        )

    # In a thread, since it computes for seconds.
    return await anyio.to_thread.run_sync(replay_all)


def _plans(models: Mapping[str, Columns]) -> Iterator[Plan]:
    rewards = {}
    drawn = {}
    for name, columns in models.items():
        rewards[name] = np.unique(columns.reward[~np.isnan(columns.reward)]).tolist()
        drawn[name] = columns.score.shape[1]
        yield from plans_for(name, drawn[name], rewards[name])
    by_cost = sorted(models, key=lambda name: models[name].cost_alone.mean())
    for first, then in combinations(by_cost, 2):
        yield from cascades(first, then, drawn[first], rewards[first])


def _replay(plans: list[Plan], graded: Graded) -> tuple[Array, Array]:
    """Each plan's score on each row, and its mean cost, seconds and samples."""
    rows = len(graded.rows)
    models = graded.columns
    widest = max(columns.score.shape[1] for columns in models.values())
    wanted = min(max(_FEWEST_ORDERS, _RUNS / rows), _MOST_ORDERS)
    orders = widest * math.ceil(wanted / widest)
    step = max(1, _AT_A_TIME // (orders * widest))
    random = np.random.default_rng(0)
    scores = np.zeros((len(plans), rows))
    totals = np.zeros((len(plans), 3))
    for start in range(0, rows, step):
        part = slice(start, start + step)
        # Every plan gets the same orders, so that differences between plans are not luck.
        replays = {}
        for name, columns in models.items():
            runs = _shuffled(Columns(*(each[part] for each in columns)), orders, random)
            replays[name] = Replay(runs, graded.floor)
        for number, plan in enumerate(plans):
            outcome = replays[plan.model].outcome(plan)
            if plan.then:
                outcome = cascade(outcome, replays[plan.then].outcome(Plan(plan.then)))
            scores[number, part] = outcome.score.reshape(-1, orders).mean(1)
            totals[number] += outcome.cost.sum(), outcome.seconds.sum(), outcome.samples.sum()
    return scores, totals / (rows * orders)


def _shuffled(columns: Columns, orders: int, random: np.random.Generator) -> Columns:
    """Each shuffle is used in all its rotations, so every sample is equally often in each place."""
    rows, size = columns.score.shape
    shuffles = random.random((rows, math.ceil(orders / size), size)).argsort(2)
    rotations = (np.arange(size)[:, None] + np.arange(size)) % size
    order = shuffles[:, :, rotations].reshape(rows, -1, size)[:, :orders]
    lines = np.arange(rows)[:, None, None]
    return Columns(*(np.asfortranarray(each[lines, order].reshape(-1, size)) for each in columns))


def _ceiling(columns: Columns) -> dict[int, tuple[float, float]]:
    """For each k, the cost of k samples and the mean of the highest score among them: pass@k."""
    size = columns.score.shape[1]
    rising = np.sort(columns.score, 1).mean(0)
    ceiling = {}
    for k in sizes(size):
        # The sample with i others below it is the highest of k if the other k - 1 are among those.
        chances = [math.comb(i, k - 1) / math.comb(size, k) for i in range(size)]
        cost = k * columns.cost.mean() + columns.cost_of_first.mean()
        ceiling[k] = float(cost if k > 1 else columns.cost_alone.mean()), float(rising @ chances)
    return ceiling


def _misses(pool: Pool, graded: Graded) -> Iterator[Miss]:
    """The rows on which a sample with the highest reward scored less than some other sample."""
    for name, columns in graded.columns.items():
        for line, samples in enumerate(graded.samples[name]):
            scores = columns.score[line]
            rewards = columns.reward[line]
            if np.isnan(rewards).all():
                continue
            picked = int(np.nanargmax(rewards))
            right = int(np.lexsort((np.nan_to_num(rewards, nan=-np.inf), scores))[-1])
            if scores[picked] < scores[right] and samples[right].prediction is not None:
                row = pool.rows[graded.rows[line]]
                inputs = pool.programs[name].inputs
                shown = [find_column(each, row) for each in inputs or row]
                question = "; ".join(show(row[column]) for column in shown if column)
                answers = _answer(samples[picked]), _answer(samples[right])
                yield Miss(graded.rows[line], name, question, *answers)


def _answer(sample: Sample) -> tuple[str, float | None]:
    outputs = vars(sample.prediction)
    return show(outputs["answer"]) if "answer" in outputs else as_text(
        sample.prediction
    ), sample.reward


def _caveats(pool: Pool, graded: Graded) -> Iterator[str]:
    for name, lines in graded.samples.items():
        errors = [each.error for line in lines for each in line if each.error]
        if errors:
            yield (
                f"{len(errors):,} of the {len(lines) * len(lines[0]):,} samples of {name} failed, "
                f"and count as failed attempts that were paid for. The first: {errors[0][:200]}"
            )
    scores = np.unique(np.concatenate([each.score.ravel() for each in graded.columns.values()]))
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
    if graded.unit != "dollars":
        yield f"Costs are in {graded.unit}, since a model has no price or all are free."
    if any(pool.programs[name].batched for name in graded.samples):
        yield (
            "Samples came through a Batch API, so live calls would be far quicker than shown. "
            "Costs are its half prices only while the models are set to use it."
        )
    yield (
        "Costs include judges, failures and the provider's prompt cache. They assume an idle "
        "quota: your rate limit has room, so every parallel attempt is sent and billed. On a full "
        "quota, a setting marked 'parallel' costs what the same one without that mark does."
    )
