"""A pool as arrays: each sample's score by the metric, its answer, its cost and its time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .._datasets.row_call import fails_every_row, gave_no_verdict, score_row
from .._datasets.runner import RowsJob, run
from .._engine.answers import answer_of
from .._engine.reward import RewardFn
from .._errors import Error, InputError
from .._modules.description import ModuleDescription
from .._prediction import Prediction
from .._runtime.scope import enter
from .._signature.fields import Field
from .._text import error_text, to_json
from .._usage import Usage
from .._values import readable
from .pool import Pool
from .pool_file import Sample, awaits_reward
from .replay import FAILED, NO_VOTE, Array, Columns


@dataclass
class Graded:
    """The rows that have enough samples from every model. Each model has a line for each row."""

    rows: list[int]
    samples: dict[str, list[list[Sample]]]
    columns: dict[str, Columns] = field(default_factory=dict)
    unit: str = "dollars"
    # The score of a failure: 0, or the lowest of all if that is negative.
    floor: float = 0.0
    notes: list[str] = field(default_factory=list)


async def grade(pool: Pool, metric: RewardFn, key: Callable[[Any], Any] | None) -> Graded:
    graded = _even_part(pool)
    shapes = {name: (len(lines), len(lines[0])) for name, lines in graded.samples.items()}
    scores = {name: np.full(shape, np.nan) for name, shape in shapes.items()}
    answers = {name: np.full(shape, FAILED) for name, shape in shapes.items()}
    errors: list[Exception] = []

    async def score_of(name: str, row: Mapping[str, Any], pred: Prediction) -> float:
        try:
            with enter(judged=_Taking(pool.programs[name].inputs)):
                return await score_row(metric, row, pred)
        except Exception as error:
            if fails_every_row(error) or gave_no_verdict(error):
                raise
            errors.append(error)
            return np.nan

    async def number_of(pred: Prediction, numbers: dict[Hashable, int]) -> int:
        vote = await answer_of(pred, key)
        return NO_VOTE if vote is None else numbers.setdefault(vote, len(numbers))

    async def grade_row(line: int) -> Prediction:
        # The metric may be a model, so it is asked about equal predictions only once.
        known: dict[str, tuple[float, int]] = {}
        numbers: dict[Hashable, int] = {}
        for name, lines in graded.samples.items():
            for column, each in enumerate(lines[line]):
                if each.prediction is None:
                    continue
                text = to_json(readable(vars(each.prediction)))
                if text not in known:
                    pred = each.prediction
                    row = pool.rows[each.row]
                    known[text] = (
                        await score_of(name, row, pred),
                        await number_of(pred, numbers),
                    )
                scores[name][line, column], answers[name][line, column] = known[text]
        return Prediction()

    lines = [{"line": line} for line in range(len(graded.rows))]
    async with run(RowsJob(grade_row, lines, None, progress=False)) as results:
        async for result in results:
            if result.error is not None:
                raise result.error
    scored = not all(np.isnan(each).all() for each in scores.values())
    if errors and not scored:
        raise Error(f"No sample could be scored: {error_text(errors[0], 300)}") from errors[0]
    if not scored:
        raise Error(f"Every sample failed. The first: {pool.samples[0].error}")
    if any(np.isinf(each).any() for each in scores.values()):
        raise InputError("The metric returned an infinite score, so there is no mean to compare.")
    if errors:
        graded.notes.append(
            f"The metric raised on {len(errors):,} different predictions, which count as "
            f"failed. The first error: {error_text(errors[0], 200)}"
        )
    graded.floor = min(float(np.nanmin(each, initial=0)) for each in scores.values())
    scores = {name: np.nan_to_num(each, nan=graded.floor) for name, each in scores.items()}
    graded.unit = _unit(graded.samples)
    for name, samples in graded.samples.items():
        graded.columns[name] = _columns(samples, scores[name], answers[name], graded.unit)
    return graded


async def rewarded_by(pool: Pool, metric: RewardFn) -> Pool:
    """The pool with the metric's scores in place of its rewards."""
    graded = await grade(pool, metric, None)
    samples = []
    for name, lines in graded.samples.items():
        for line, scores in zip(lines, graded.columns[name].score.tolist(), strict=True):
            samples += [replace(each, reward=x) for each, x in zip(line, scores, strict=True)]
    return Pool(pool.rows, samples, pool.programs)


class _Taking(NamedTuple):
    """It stands for a pool's module, so that a `Judge` knows which columns it may show."""

    inputs: list[str] | None

    def __describe__(self) -> ModuleDescription:
        fields = None if self.inputs is None else dict.fromkeys(self.inputs, Field())
        return ModuleDescription(inputs=fields)


def _even_part(pool: Pool) -> Graded:
    """An interrupted pool is ragged. Each model's N is the one that keeps most of its samples."""
    found = defaultdict[str, dict[int, list[Sample]]](lambda: defaultdict(list))
    for each in pool.samples:
        # What an outage took says nothing of the model, so it is missing and has not failed.
        if not (each.redraw or awaits_reward(each, pool.programs[each.model])):
            found[each.model][each.row].append(each)
    drawn = {}
    rows = set(pool.rows)
    for name, by_row in found.items():
        counts = sorted(map(len, by_row.values()), reverse=True)
        drawn[name] = max(enumerate(counts, 1), key=lambda pair: pair[0] * pair[1])[1]
        rows &= {row for row, samples in by_row.items() if len(samples) >= drawn[name]}
    if not (found and rows):
        first = next((f" The first error: {s.error}" for s in pool.samples if s.error), "")
        raise InputError(
            f"The pool has no row with samples from every model. Draw more of it.{first}"
        )
    kept = sorted(rows)
    samples = {name: [found[name][row][:n] for row in kept] for name, n in drawn.items()}
    graded = Graded(kept, samples, notes=list(pool.notes))
    if len(kept) < len(pool.rows):
        graded.notes.append(
            f"Only {len(kept):,} of the {len(pool.rows):,} rows have all of their samples, so the "
            "others are left out. Run it again to draw the rest."
        )
    return graded


def _unit(samples: Mapping[str, list[list[Sample]]]) -> str:
    """Dollars, unless some model or judge has no price or all of them are free."""
    every = [each for lines in samples.values() for line in lines for each in line]
    usages = [usage for each in every for usage in (each.usage, each.judge_usage)]
    priced = all(usage.estimated_cost is not None for usage in usages if _tokens(usage))
    if priced and any(usage.estimated_cost for usage in usages):
        return "dollars"
    return "tokens" if any(map(_tokens, usages)) else "samples"


def _tokens(usage: Usage) -> int:
    return usage.prompt_tokens + usage.completion_tokens


def _columns(samples: list[list[Sample]], score: Array, answer: Array, unit: str) -> Columns:
    def each(value: Callable[[Sample], float | None]) -> Array:
        return np.array([[value(sample) for sample in line] for line in samples], float)

    def spent(usage: Usage) -> float:
        return (usage.estimated_cost or 0.0) if unit == "dollars" else _tokens(usage)

    billed = each(lambda sample: 1 if unit == "samples" else spent(sample.usage))
    saving = each(lambda sample: sample.cache_saving) * (unit == "dollars")
    fee = each(lambda sample: sample.cache_fee) * (unit == "dollars")
    # In the pool, as in a real call, one sample of a row filled the provider's prompt cache and
    # the others read it. In another order, another sample would have been the one to fill it.
    discount = saving - fee
    size = billed.shape[1]
    first = discount.argmin(1)[:, None]
    cold = np.take_along_axis(discount, first, 1)
    warm = (discount.sum(1, keepdims=True) - cold) / (size - 1) if size > 1 else cold
    return Columns(
        score=score,
        answer=answer,
        reward=each(lambda sample: sample.reward),
        cost=billed + discount - warm,
        # A single call does not pay to store its input.
        cost_alone=billed + discount - np.take_along_axis(saving, first, 1),
        cost_of_first=np.broadcast_to(warm - cold, billed.shape),
        seconds=each(lambda sample: sample.seconds),
        judge_cost=each(lambda sample: spent(sample.judge_usage)),
        judge_seconds=each(lambda sample: sample.judge_seconds),
    )
