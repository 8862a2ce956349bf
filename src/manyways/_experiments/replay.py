"""What each plan would have returned, billed and taken, had it drawn a pool's samples.

A run is one row with its samples in one order, and every array has a line for each run. The
stopping rules are the strategies' own. Where a row's answers are either the same or have nothing in
common, a vote is mere counting, which numpy does. Any other row is put to `Vote`'s own functions,
in fewer orders, since that is slower.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import anyio.from_thread
import numpy as np

from .._engine import answers, likeness
from .._engine.answers import Ballot
from .._engine.reward import reaches
from .._modules.description import describe
from .._strategies.vote import votes_to_go
from .grading import FAILED, NO_GRADE, Array, Columns, Graded
from .plans import Plan

# How many orders each row's samples are tried in. Few rows need more of them to be as exact.
_FEWEST_ORDERS = 128
_MOST_ORDERS = 512
_RUNS = 40_000
_SLOW_RUNS = 1_500
# The most values in one array, so that memory does not grow with the rows.
_AT_A_TIME = 100_000
_LOWEST = np.finfo(float).min


class Replayed(NamedTuple):
    """A line for each plan."""

    # Its score on each row.
    scores: Array
    # The share of its answers that meet each of the metric's checks.
    checks: dict[str, Array]
    cost: Array
    seconds: Array
    samples: Array


class Outcome(NamedTuple):
    grade: Array
    cost: Array
    seconds: Array
    samples: Array
    # Whether a cascade would accept it.
    sure: Array


def replay(plans: Sequence[Plan], graded: Graded) -> Replayed:
    """It must run in a worker thread, from which it may ask the metric about a merged answer."""
    grader = graded.grader
    rows = len(graded.rows)
    scores = np.zeros((len(plans), rows))
    failures = np.zeros((len(plans), rows))
    checks = {name: np.zeros(len(plans)) for name in grader.checks}
    totals = np.zeros((3, len(plans)))
    for lines, orders, outcomes in _outcomes(plans, graded):
        values = grader.scores()
        values[NO_GRADE] = 0
        met = {name: grader.met(name) for name in checks}
        for number, outcome in outcomes.items():
            grades = outcome.grade.reshape(-1, orders)
            scores[number, lines] = values[grades].mean(1)
            failures[number, lines] = (grades == NO_GRADE).mean(1)
            for name in checks:
                checks[name][number] += met[name][grades].sum() / (orders * rows)
            spent = outcome.cost, outcome.seconds, outcome.samples
            totals[:, number] += [each.sum() / (orders * rows) for each in spent]
        outcomes.clear()  # Or these would stay in memory while the next are made.
    # Only now is the lowest score known, since a merged answer may have it.
    return Replayed(scores + failures * grader.scores()[NO_GRADE], checks, *totals)


def _outcomes(
    plans: Sequence[Plan], graded: Graded
) -> Iterator[tuple[list[int], int, dict[int, Outcome]]]:
    """A few rows at a time: their lines, the number of orders, and each plan's outcome."""
    every = range(len(graded.rows))
    by_field = any(plan.by_field for plan in plans)
    plain = {line for line in every if _is_plain(graded, line, by_field)}
    others = [line for line in every if line not in plain]
    numbered = dict(enumerate(plans))
    votes = {number: plan for number, plan in numbered.items() if plan.is_vote}
    rest = {number: plan for number, plan in numbered.items() if not plan.is_vote}
    many = min(max(_FEWEST_ORDERS, _RUNS / len(every)), _MOST_ORDERS)
    few = min(many, _SLOW_RUNS / max(1, len(others)))
    widest = max(columns.grade.shape[1] for columns in graded.columns.values())
    random = np.random.default_rng(0)
    for lines, wanted, chosen, counter in (
        (sorted(plain), many, numbered, _Counts),
        (others, many, rest, _Counts),
        (others, few, votes, _Ballots),
    ):
        orders = widest * math.ceil(wanted / widest)
        step = max(1, _AT_A_TIME // (orders * widest))
        for start in range(0, len(lines), step):
            part = lines[start : start + step]
            # Every plan gets the same orders, so that differences between plans are not luck.
            models = {}
            for name, columns in graded.columns.items():
                order = shuffles(len(part), columns.grade.shape[1], orders, random)
                runs = _Runs(graded, name, np.repeat(part, orders), order)
                models[name] = _Replay(runs, counter)
            yield part, orders, {n: _outcome(plan, models) for n, plan in chosen.items()}


def _is_plain(graded: Graded, line: int, by_field: bool) -> bool:
    """Whether counting equal answers is enough to tell how any vote on this row is graded."""
    for name, columns in graded.columns.items():
        ballots = graded.ballots[name][line]
        kinds = {
            (answer, grade, likeness.canonical(ballot.fields)): ballot
            for ballot, answer, grade in zip(
                ballots, columns.answer[line], columns.grade[line], strict=True
            )
            if ballot and answer >= 0
        }
        different = list(kinds.values())
        if len(different) < 2:
            continue
        if by_field or any(ballot.tools for ballot in different):
            return False
        if len({ballot.answer for ballot in different}) < len(different):
            return False
        # A value that agrees only with itself has an agreement of 1.
        if max(likeness.agreement([ballot.fields for ballot in different])) > 1:
            return False
    return True


def shuffles(rows: int, size: int, orders: int, random: np.random.Generator) -> Array:
    """Each shuffle is used in all its rotations, so every sample is equally often in each place."""
    shuffled = random.random((rows, math.ceil(orders / size), size)).argsort(2)
    rotations = (np.arange(size)[:, None] + np.arange(size)) % size
    order: Array = shuffled[:, :, rotations].reshape(rows, -1, size)[:, :orders]
    return order.reshape(-1, size)


class _Runs:
    """One model's samples: for each run, those of the row in `lines`, in the `order` given."""

    def __init__(self, graded: Graded, model: str, lines: Array, order: Array) -> None:
        self.graded = graded
        self.model = model
        self.lines = lines
        self.order = order
        self.every = np.arange(len(lines))
        shuffled = (each[lines[:, None], order] for each in graded.columns[model])
        self.columns = Columns(*map(np.asfortranarray, shuffled))


class _Counts:
    """The state of a vote after each sample, found by counting equal answers."""

    def __init__(self, runs: _Runs) -> None:
        self._runs = runs
        answer = runs.columns.answer
        reward = np.nan_to_num(runs.columns.reward, posinf=0, neginf=0)
        self.leader = np.zeros(answer.shape, int, order="F")
        self.second = np.zeros_like(self.leader)
        self._winner = np.zeros_like(self.leader)
        self._heaviest = np.zeros_like(self.leader)
        # For each sample, the count and the weight of its answer. A failure loses to a blank.
        counts = np.where(answer == FAILED, -1, 0)
        weights = np.zeros(answer.shape)
        for index in range(answer.shape[1]):
            agrees = (answer == answer[:, [index]]) & (answer >= 0)
            counts += agrees
            weights += agrees * reward[:, [index]]
            seen = answer[:, : index + 1]
            count = counts[:, : index + 1]
            weight = weights[:, : index + 1]
            # `argmax` takes the first of equals, as the strategy does.
            winner = count.argmax(1)
            others = seen != seen[runs.every, winner][:, None]
            self._winner[:, index] = winner
            self.leader[:, index] = count.max(1, initial=0)
            self.second[:, index] = (count * others).max(1, initial=0)
            heaviest = np.where(weight == weight.max(1, keepdims=True), count, -1).argmax(1)
            group = seen == seen[runs.every, heaviest][:, None]
            self._heaviest[:, index] = np.where(group, reward[:, : index + 1], -1).argmax(1)

    def to_go(self, plan: Plan, index: int, going: Array) -> Array:
        """The fewest further votes that could end it, once the sample at `index` is counted."""
        table = _stopping_rule(plan.N, plan.confidence, plan.is_weighted)
        needed: Array = table[self.leader[:, index], self.second[:, index], plan.N - index - 1]
        return needed

    def winner(self, last: Array, weighed: Array) -> Array:
        """The place of the sample that wins, where the one at `last` is the last counted."""
        every = self._runs.every
        return np.where(weighed, self._heaviest[every, last], self._winner[every, last])

    def merged(self, last: Array) -> Array:
        """The grade of a vote by field."""
        winner = self._winner[self._runs.every, last]
        grades: Array = self._runs.columns.grade[self._runs.every, winner]
        return grades


class _Ballots(_Counts):
    """The same, found by the functions that `Vote` uses wherever counting does not settle it."""

    def __init__(self, runs: _Runs) -> None:
        super().__init__(runs)
        # Votes of every N pass through the same states.
        self._contests = functools.cache(self._find_contests)
        self._place = functools.cache(self._find_place)
        self._grade = functools.cache(self._find_grade)
        module = runs.graded.pool.programs[runs.model].module
        self._outputs = describe(module).outputs if module else {}
        lines = runs.graded.ballots[runs.model]
        self._ballots = [
            [lines[line][column] for column in order]
            for line, order in zip(runs.lines.tolist(), runs.order.tolist(), strict=True)
        ]
        self._has_calls = np.array([any(b and b.tools for b in each) for each in self._ballots])

    def to_go(self, plan: Plan, index: int, going: Array) -> Array:
        needed = super().to_go(plan, index, going)
        if plan.confidence is None:  # It makes all N attempts, whatever they say.
            return needed
        rule = _stopping_rule(plan.N, plan.confidence, plan.is_weighted)[:, :, plan.N - index - 1]
        for run in np.flatnonzero(going & (self._has_calls | plan.by_field)).tolist():
            contests = self._contests(run, index, plan.by_field)
            needed[run] = max(rule[contest] for contest in contests)
        return needed

    def winner(self, last: Array, weighed: Array) -> Array:
        runs = self._runs.columns
        every = self._runs.every
        places = super().winner(last, weighed)
        # Counting settles it if one answer leads, and every sample of it has the same grade.
        alike = runs.answer == runs.answer[every, places][:, None]
        differ = alike & (runs.grade != runs.grade[every, places][:, None])
        is_tied = self.leader[every, last] == self.second[every, last]
        is_open = self._has_calls | differ.any(1) | (is_tied & ~weighed)
        for run in np.flatnonzero(is_open).tolist():
            if self._counted(run, last[run]):
                places[run] = self._place(run, last[run], weighed[run])
        return places

    def merged(self, last: Array) -> Array:
        grades = super().merged(last)
        for run, index in enumerate(last.tolist()):
            if self._counted(run, index):
                grades[run] = self._grade(run, index)
        return grades

    def _counted(self, run: int, index: int) -> list[Ballot]:
        return answers.counted([ballot for ballot in self._ballots[run][: index + 1] if ballot])

    def _find_contests(self, run: int, index: int, by_field: bool) -> set[tuple[int, int]]:
        return answers.contests(self._counted(run, index), by_field=by_field)

    def _find_place(self, run: int, index: int, weighed: bool) -> int:
        ballots = self._counted(run, index)
        if not weighed:
            return self._ballots[run].index(answers.winner(ballots))
        rewards = np.nan_to_num(self._runs.columns.reward[run]).tolist()
        weights = dict(zip(self._ballots[run], rewards, strict=True))
        for sides in answers.stages(ballots):
            sides.sort(key=lambda side: sum(weights[ballot] for ballot in side), reverse=True)
        highest = max(weights[ballot] for ballot in sides[0])
        best = [ballot for ballot in sides[0] if weights[ballot] == highest]
        return self._ballots[run].index(answers.most_typical(best, ballots))

    def _find_grade(self, run: int, index: int) -> int:
        runs = self._runs
        pred = answers.merged(self._counted(run, index), self._outputs)
        row = runs.graded.rows[runs.lines[run]]
        known = runs.graded.grader.known(row, pred)
        if known is not None:
            return known
        return anyio.from_thread.run(runs.graded.grader.grade, row, runs.model, pred)


class _Replay:
    def __init__(self, runs: _Runs, counter: type[_Counts]) -> None:
        self._runs = runs
        self._counter = counter
        self._cost = runs.columns.cost.cumsum(1) + runs.columns.cost_of_first[:, :1]
        self._searches: dict[tuple[float | None, bool], list[Array]] = {}

    def outcome(self, plan: Plan) -> Outcome:
        if plan.strategy == "once":
            first = Columns(*(each[:, 0] for each in self._runs.columns))
            sure = first.confidence > (np.nan if plan.accept is None else plan.accept)
            return Outcome(first.grade, first.cost_alone, first.seconds, np.ones(len(sure)), sure)
        if plan.is_vote:
            return self._vote(plan)
        key = plan.threshold, plan.sequential
        if key not in self._searches:
            self._searches[key] = self._best_of_n(*key)
        return Outcome(*(by_n[:, plan.N - 1] for by_n in self._searches[key]))

    def _best_of_n(self, threshold: float | None, sequential: bool) -> list[Array]:
        """The parts of an outcome, with a column for each N."""
        runs = self._runs.columns
        columns = np.arange(runs.grade.shape[1])
        passes = reaches(runs.reward, np.nan if threshold is None else threshold)
        found = np.logical_or.accumulate(passes, 1)
        # A sequential run makes an attempt unless an earlier one has passed.
        made = ~_shifted(found, False)
        # An attempt with no reward has failed. A pass is the highest of those made, too.
        merit = np.where(made & ~np.isnan(runs.reward), np.maximum(runs.reward, _LOWEST), -np.inf)
        highest = np.maximum.accumulate(merit, 1)
        winner = np.maximum.accumulate(np.where(merit > _shifted(highest, -np.inf), columns, 0), 1)
        grade = np.where(highest > -np.inf, np.take_along_axis(runs.grade, winner, 1), NO_GRADE)
        ends = runs.seconds + runs.judge_seconds
        if sequential:
            cost = ((runs.cost + runs.judge_cost) * made).cumsum(1) + runs.cost_of_first[:, :1]
            return [grade, cost, (ends * made).cumsum(1), made.cumsum(1), found]
        # All N are sent and billed. One is judged unless an earlier one has passed by then.
        cancelled_at = _shifted(np.minimum.accumulate(np.where(passes, ends, np.inf), 1), np.inf)
        cost = self._cost + (runs.judge_cost * (runs.seconds <= cancelled_at)).cumsum(1)
        seconds = np.maximum.accumulate(ends * made, 1)
        return [grade, cost, seconds, np.broadcast_to(columns + 1, grade.shape), found]

    @functools.cached_property
    def _votes(self) -> _Counts:
        return self._counter(self._runs)

    def _vote(self, plan: Plan) -> Outcome:
        runs = self._runs.columns
        every = self._runs.every
        counted, sent, seconds = self._schedule(plan)
        last = counted - 1
        cost = self._cost[every, sent - 1]
        unanimous = self._votes.leader[every, last] == counted
        if plan.by_field:
            return Outcome(self._votes.merged(last), cost, seconds, sent, unanimous)
        # The reward is called only if the answers differ.
        weighed = (self._votes.second[every, last] > 0) & plan.is_weighted
        winner = self._votes.winner(last, weighed)
        grade = runs.grade[every, winner]
        if plan.is_weighted:
            was_counted = np.arange(runs.answer.shape[1]) < counted[:, None]
            judged = was_counted & (runs.answer >= 0) & weighed[:, None]
            cost = cost + (runs.judge_cost * judged).sum(1)
            seconds = seconds + (runs.judge_seconds * judged).max(1)
            # A vote for another answer that could not be scored might have outweighed the winner.
            rival = runs.answer != runs.answer[every, winner][:, None]
            grade = np.where((judged & rival & np.isnan(runs.reward)).any(1), NO_GRADE, grade)
        return Outcome(grade, cost, seconds, sent, unanimous)

    def _schedule(self, plan: Plan) -> tuple[Array, Array, Array]:
        """How many attempts a vote counts, how many it sends, and when it ends."""
        runs = self._runs.columns
        every = self._runs.every
        n = plan.N
        # Two votes that are written differently call for a third, to settle the spelling.
        is_pair = (~np.isnan(runs.spelling)).cumsum(1) == 2
        differ = np.fmax.accumulate(runs.spelling, 1) > np.fmin.accumulate(runs.spelling, 1)
        # A vote keeps as many attempts open as it needs more votes, and counts them in order.
        needed = np.full(len(every), votes_to_go(0, 0, n, plan.confidence, plan.is_weighted))
        sent = needed.copy()
        counted = np.zeros(len(every), int)
        sent_at = np.zeros((n + 1, len(every)))
        start = np.zeros(len(every))
        clock = np.zeros(len(every))
        for index in range(n):
            going = needed > 0
            counted += going
            start = np.maximum(start, sent_at[index])
            clock = np.where(going, np.maximum(clock, start + runs.seconds[:, index]), clock)
            # The strategy is not shown a failed attempt, so that only makes room for another.
            shown = going & (runs.answer[:, index] != FAILED)
            needed = np.where(shown, self._votes.to_go(plan, index, shown), needed)
            if index + 1 == n:
                break
            needed = np.maximum(needed, shown & is_pair[:, index] & differ[:, index])
            # A result that is ready is counted before any more attempts start.
            next_ends = np.maximum(start, sent_at[index + 1]) + runs.seconds[:, index + 1]
            is_ready = (index + 1 < sent) & (next_ends <= clock)
            wanted = np.minimum(n, counted + needed)
            more = (wanted > sent) & ~is_ready
            sent_at[sent[more], every[more]] = clock[more]
            sent = np.where(more, wanted, sent)
        return counted, sent, clock


def _outcome(plan: Plan, models: dict[str, _Replay]) -> Outcome:
    first = models[plan.model].outcome(plan)
    if plan.then is None:
        return first
    second = models[plan.then].outcome(Plan(plan.then))
    doubted = ~first.sure
    return Outcome(
        grade=np.where(doubted, second.grade, first.grade),
        cost=first.cost + doubted * second.cost,
        seconds=first.seconds + doubted * second.seconds,
        samples=first.samples + doubted * second.samples,
        sure=second.sure,
    )


@functools.lru_cache(maxsize=256)
def _stopping_rule(n: int, confidence: float | None, weighted: bool) -> Array:
    """Vote's stopping rule as a table, by the two highest counts and the attempts left."""
    table = np.zeros((n + 1, n + 1, n + 1), int)
    for leader in range(n + 1):
        for second in range(min(leader, n - leader) + 1):
            for left in range(n - leader - second + 1):
                table[leader, second, left] = votes_to_go(
                    leader, second, left, confidence, weighted
                )
    return table


def _shifted(values: Array, first: float) -> Array:
    """Each column's left neighbour."""
    return np.concatenate([np.full_like(values[:, :1], first), values[:, :-1]], axis=1)
