"""A pool as arrays: each sample's grade by the metric, its vote, its cost and its time."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._datasets.runner import batch
from .._engine import answers, likeness
from .._engine.answers import Ballot
from .._engine.reward import RewardFn
from .._errors import Error, InputError
from .._modules.description import ModuleDescription, describe
from .._prediction import Prediction
from .._signature.fields import Field
from .._text import error_text, to_json
from .._usage import Usage
from .._values import readable
from .pool import Pool
from .pool_file import Sample, awaits_reward
from .trials import is_uncounted, score_of_failure, score_row, tokens_in, uncounted_note

Array: TypeAlias = np.ndarray[Any, Any]

# In place of an answer's number: a sample that has no vote, and one that failed.
NO_VOTE = -1
FAILED = -2
# The grade of a sample that failed, or on which the metric raised.
NO_GRADE = 0


class Columns(NamedTuple):
    """One model's samples: a line for each row or run, and a column for each sample."""

    # The number that the `Grader` gave to its score.
    grade: Array
    # Equal answers of a row have the same number.
    answer: Array
    # So do those that are also written in the same way. It is NaN for a sample with no ballot.
    spelling: Array
    # These two are NaN where there is none.
    reward: Array
    confidence: Array
    # The cost if its prompt is already in the provider's cache, and if it is a call's only one.
    cost: Array
    cost_alone: Array
    # What the first sample of a call costs more than the others, since it fills that cache.
    cost_of_first: Array
    seconds: Array
    judge_cost: Array
    judge_seconds: Array


class Grader:
    """It scores predictions by the metric, and gives each different result a number: its grade."""

    def __init__(self, pool: Pool, metric: RewardFn) -> None:
        self._pool = pool
        self._metric = metric
        # A grade stands for a score, and the checks that were met.
        self._grades: dict[tuple[float | None, frozenset[str]], int] = {(None, frozenset()): 0}
        self._known: dict[tuple[int, str], int] = {}
        self.checks: dict[str, None] = {}
        self.errors: list[Exception] = []
        self.requests = 0

    async def grade(self, row: int, model: str, pred: Prediction) -> int:
        key = _key(row, pred)
        if key not in self._known:
            self._known[key] = await self._ask(row, model, pred)
        return self._known[key]

    def known(self, row: int, pred: Prediction) -> int | None:
        return self._known.get(_key(row, pred))

    async def _ask(self, row: int, model: str, pred: Prediction) -> int:
        module = _Taking(self._pool.programs[model].inputs)
        verdict = await score_row(self._metric, module, self._pool.rows[row], pred)
        self.requests += verdict.usage.requests
        if verdict.error is not None:
            if verdict.is_missing:
                raise verdict.error
            self.errors.append(verdict.error)
            return NO_GRADE
        if verdict.value in (np.inf, -np.inf):
            raise InputError("The metric returned an infinite score, so there is no mean.")
        self.checks.update(dict.fromkeys(verdict.checks))
        met = frozenset(name for name, passed in verdict.checks.items() if passed)
        return self._grades.setdefault((verdict.value, met), len(self._grades))

    def scores(self) -> Array:
        """Each grade's score."""
        values = [value for value, _ in self._grades]
        return np.array([score_of_failure(values), *values[1:]])

    def met(self, check: str) -> Array:
        """Whether each grade meets a check."""
        return np.array([check in met for _, met in self._grades])


def _key(row: int, pred: Prediction) -> tuple[int, str]:
    """The metric may be a model, so it is asked about equal predictions only once."""
    return row, to_json(readable(vars(pred)))


class _Taking(NamedTuple):
    """It stands for a pool's module, so that a `Judge` knows which columns it may show."""

    inputs: list[str] | None

    def __describe__(self) -> ModuleDescription:
        fields = None if self.inputs is None else dict.fromkeys(self.inputs, Field())
        return ModuleDescription(inputs=fields)


@dataclass
class Graded:
    """The rows that have enough samples from every model. Each model has a line for each row."""

    pool: Pool
    grader: Grader
    rows: list[int]
    samples: dict[str, list[list[Sample]]]
    ballots: dict[str, list[list[Ballot | None]]] = field(default_factory=dict)
    columns: dict[str, Columns] = field(default_factory=dict)
    unit: str = "dollars"
    notes: list[str] = field(default_factory=list)


async def grade(pool: Pool, metric: RewardFn, key: Callable[[Any], Any] | None) -> Graded:
    grader = Grader(pool, metric)
    graded = Graded(pool, grader, *_even_part(pool), notes=list(pool.notes))
    if len(graded.rows) < len(pool.rows):
        graded.notes.append(
            f"Only {len(graded.rows):,} of the {len(pool.rows):,} rows have all of their samples, "
            "so the others are left out. Run it again to draw the rest."
        )
    grades = {}
    outputs = {}
    for name, lines in graded.samples.items():
        module = pool.programs[name].module
        outputs[name] = list(describe(module).outputs.values()) if module else []
        grades[name] = np.full((len(lines), len(lines[0])), NO_GRADE)
        graded.ballots[name] = [[None] * len(line) for line in lines]

    async def grade_row(line: int) -> Prediction:
        for name, lines in graded.samples.items():
            for column, each in enumerate(lines[line]):
                if each.prediction is not None:
                    grades[name][line, column] = await grader.grade(each.row, name, each.prediction)
                    ballot = await answers.ballot_of(each.prediction, key, outputs[name])
                    graded.ballots[name][line][column] = ballot
        return Prediction()

    jobs = [{"line": line} for line in range(len(graded.rows))]
    for result in await batch(grade_row, jobs, progress=False):
        if result.error is not None:
            raise result.error
    if all((each == NO_GRADE).all() for each in grades.values()):
        if grader.errors:
            first = grader.errors[0]
            raise Error(f"No sample could be scored: {error_text(first, 300)}") from first
        raise Error(f"Every sample failed. The first: {pool.samples[0].error}")
    _choose_unit(graded)
    for name, samples in graded.samples.items():
        graded.columns[name] = _columns(samples, graded.ballots[name], grades[name], graded.unit)
    return graded


async def rewarded_by(pool: Pool, metric: RewardFn) -> Pool:
    """The pool with the metric's scores in place of its rewards."""
    graded = await grade(pool, metric, None)
    scores = graded.grader.scores()
    samples = []
    for name, lines in graded.samples.items():
        for line, rewards in zip(lines, scores[graded.columns[name].grade].tolist(), strict=True):
            samples += [replace(each, reward=x) for each, x in zip(line, rewards, strict=True)]
    return Pool(pool.rows, samples, pool.programs)


def _even_part(pool: Pool) -> tuple[list[int], dict[str, list[list[Sample]]]]:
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
    return kept, {name: [found[name][row][:n] for row in kept] for name, n in drawn.items()}


def _answer_numbers(samples: list[Sample], ballots: list[Ballot | None]) -> list[int]:
    counted = answers.counted([ballot for ballot in ballots if ballot])
    known: dict[Hashable, int] = {}
    numbers = []
    for sample, ballot in zip(samples, ballots, strict=True):
        if sample.prediction is None:
            numbers.append(FAILED)
        elif ballot and ballot in counted:
            numbers.append(known.setdefault(ballot.answer, len(known)))
        else:
            numbers.append(NO_VOTE)
    return numbers


def _spelling_numbers(ballots: list[Ballot | None]) -> list[float]:
    known: dict[Hashable, int] = {}
    numbers = [np.nan] * len(ballots)
    for place, ballot in enumerate(ballots):
        if ballot:
            form = None if ballot.keyed else likeness.spelled(ballot.fields)
            numbers[place] = known.setdefault(form, len(known))
    return numbers


def _choose_unit(graded: Graded) -> None:
    """Take the best unit in which every model's spend is known, so that none passes for free."""
    every: list[Usage] = []
    uncounted = []
    partly = []
    has_tokens = True
    for name, lines in graded.samples.items():
        samples = [each for line in lines for each in line]
        every += [usage for each in samples for usage in (each.usage, each.judge_usage)]
        answered = [each for each in samples if each.prediction is not None]
        unknown = [each for each in answered if each.uncounted or is_uncounted(each.usage)]
        if unknown and len(unknown) == len(answered):
            uncounted.append(name)
        elif unknown:
            partly.append(name)
        if answered and not any(tokens_in(each.usage) for each in answered):
            has_tokens = False
    priced = all(usage.estimated_cost is not None for usage in every if tokens_in(usage))
    if uncounted:
        graded.unit = "samples"
        graded.notes.append(f"Costs are in samples. {uncounted_note(uncounted)}")
        return
    if not (priced and any(usage.estimated_cost for usage in every)):
        graded.unit = "tokens" if has_tokens else "samples"
        graded.notes.append(
            f"Costs are in {graded.unit}, since a model has no price or all are free."
        )
    if partly:
        graded.notes.append(
            f"Nothing counted part of what {', '.join(partly)} spent, so it costs more than shown."
        )


def _columns(
    samples: list[list[Sample]], ballots: list[list[Ballot | None]], grade: Array, unit: str
) -> Columns:
    def each(value: Callable[[Sample], float | None]) -> Array:
        return np.array([[value(sample) for sample in line] for line in samples], float)

    def spent(usage: Usage) -> float:
        return {"dollars": usage.estimated_cost, "tokens": tokens_in(usage)}.get(unit) or 0.0

    billed = each(lambda sample: 1 if unit == "samples" else spent(sample.usage))
    saving = each(lambda sample: sample.cache_saving if unit == "dollars" else 0)
    fee = each(lambda sample: sample.cache_fee if unit == "dollars" else 0)
    # In the pool, as in a real call, one sample of a row filled the provider's prompt cache and
    # the others read it. In another order, another sample would have been the one to fill it.
    discount = saving - fee
    size = billed.shape[1]
    first = discount.argmin(1)[:, None]
    cold = np.take_along_axis(discount, first, 1)
    warm = (discount.sum(1, keepdims=True) - cold) / (size - 1) if size > 1 else cold
    return Columns(
        grade=grade,
        answer=np.array(list(map(_answer_numbers, samples, ballots))),
        spelling=np.array(list(map(_spelling_numbers, ballots))),
        reward=each(lambda sample: sample.reward),
        confidence=each(lambda sample: sample.confidence),
        cost=billed + discount - warm,
        # A single call does not pay to store its input.
        cost_alone=billed + discount - np.take_along_axis(saving, first, 1),
        cost_of_first=np.broadcast_to(warm - cold, billed.shape),
        seconds=each(lambda sample: sample.seconds),
        judge_cost=each(lambda sample: spent(sample.judge_usage)),
        judge_seconds=each(lambda sample: sample.judge_seconds),
    )
