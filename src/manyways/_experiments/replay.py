"""What each plan would have returned, billed and taken, had it drawn these samples in some order.

Every array has a line for each run, and a run is one row with its samples in one order. The
stopping rules are the strategies' own.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._engine.reward import reaches
from .._strategies.vote import votes_to_go
from .plans import Plan

Array: TypeAlias = np.ndarray[Any, Any]

# In place of an answer's number: a sample that has no vote, and one that failed.
NO_VOTE = -1
FAILED = -2
_LOWEST = np.finfo(float).min


class Columns(NamedTuple):
    """One model's samples: a line for each row or run, and a column for each sample."""

    score: Array
    # Equal answers of a row have the same number.
    answer: Array
    # NaN where there is none.
    reward: Array
    # The cost if its prompt is already in the provider's cache, and if it is a call's only one.
    cost: Array
    cost_alone: Array
    # What the first sample of a call costs more than the others, since it fills that cache.
    cost_of_first: Array
    seconds: Array
    judge_cost: Array
    judge_seconds: Array


class Outcome(NamedTuple):
    score: Array
    cost: Array
    seconds: Array
    samples: Array
    # Whether a cascade would accept it.
    sure: Array


@dataclass
class _Tallies:
    """The state of a vote after each sample, in the columns of arrays."""

    leader: Array
    second: Array
    winner: Array
    weighted_winner: Array


class Replay:
    def __init__(self, runs: Columns, floor: float) -> None:
        # The score of a call that fails.
        self._floor = floor
        self._runs = runs
        self._lines = np.arange(len(runs.score))
        self._cost = runs.cost.cumsum(1) + runs.cost_of_first[:, :1]
        self._searches: dict[tuple[float | None, bool], list[Array]] = {}

    def outcome(self, plan: Plan) -> Outcome:
        if plan.strategy == "once":
            runs = self._runs
            ones = np.ones(len(self._lines))
            return Outcome(runs.score[:, 0], runs.cost_alone[:, 0], runs.seconds[:, 0], ones, ones)
        if plan.strategy != "best-of-n":
            return self._vote(plan)
        key = plan.threshold, plan.sequential
        if key not in self._searches:
            self._searches[key] = self._best_of_n(*key)
        return Outcome(*(by_n[:, plan.N - 1] for by_n in self._searches[key]))

    def _best_of_n(self, threshold: float | None, sequential: bool) -> list[Array]:
        """The parts of an outcome, with a column for each N."""
        runs = self._runs
        columns = np.arange(self._runs.score.shape[1])
        passes = reaches(runs.reward, np.nan if threshold is None else threshold)
        found = np.logical_or.accumulate(passes, 1)
        # A sequential run makes an attempt unless an earlier one has passed.
        made = ~_shifted(found, False)
        # An attempt with no reward has failed. A pass is the highest of those made, too.
        merit = np.where(made & ~np.isnan(runs.reward), np.maximum(runs.reward, _LOWEST), -np.inf)
        highest = np.maximum.accumulate(merit, 1)
        winner = np.maximum.accumulate(np.where(merit > _shifted(highest, -np.inf), columns, 0), 1)
        score = np.where(highest > -np.inf, np.take_along_axis(runs.score, winner, 1), self._floor)
        ends = runs.seconds + runs.judge_seconds
        if sequential:
            cost = ((runs.cost + runs.judge_cost) * made).cumsum(1) + runs.cost_of_first[:, :1]
            return [score, cost, (ends * made).cumsum(1), made.cumsum(1), found]
        # All N are sent and billed. One is judged unless an earlier one has passed by then.
        cancelled_at = _shifted(np.minimum.accumulate(np.where(passes, ends, np.inf), 1), np.inf)
        cost = self._cost + (runs.judge_cost * (runs.seconds <= cancelled_at)).cumsum(1)
        seconds = np.maximum.accumulate(ends * made, 1)
        return [score, cost, seconds, np.broadcast_to(columns + 1, score.shape), found]

    def _vote(self, plan: Plan) -> Outcome:
        runs = self._runs
        tallies = self._tallies
        lines = self._lines
        n = plan.N
        weighted = plan.strategy == "weighted-vote"
        rule = _rule(n, plan.confidence, weighted)
        # A vote keeps as many attempts open as it needs more votes, and counts them in order.
        needed = np.full(len(lines), rule[0, 0, n])
        sent = needed.copy()
        counted = np.zeros(len(lines), int)
        sent_at = np.zeros((n + 1, len(lines)))
        start = np.zeros(len(lines))
        clock = np.zeros(len(lines))
        for index in range(n):
            going = needed > 0
            counted += going
            start = np.maximum(start, sent_at[index])
            clock = np.where(going, np.maximum(clock, start + runs.seconds[:, index]), clock)
            asked = rule[tallies.leader[:, index], tallies.second[:, index], n - index - 1]
            # The strategy is not shown a failed attempt, so that only makes room for another.
            needed = np.where(going & (runs.answer[:, index] != FAILED), asked, needed)
            wanted = np.minimum(n, counted + needed)
            more = wanted > sent
            sent_at[sent[more], lines[more]] = clock[more]
            sent = np.maximum(sent, wanted)
        last = counted - 1
        cost = self._cost[lines, sent - 1]
        winner = tallies.winner[lines, last]
        failed = np.zeros(len(lines), bool)
        if weighted:
            split = tallies.second[lines, last] > 0
            voted = runs.answer >= 0
            winner = np.where(split, tallies.weighted_winner[lines, last], winner)
            judged = voted & split[:, None] & (np.arange(voted.shape[1]) < counted[:, None])
            cost = cost + (runs.judge_cost * judged).sum(1)
            clock = clock + (runs.judge_seconds * judged).max(1)
            # A vote for another answer that could not be scored might have outweighed the winner.
            rival = runs.answer != runs.answer[lines, winner][:, None]
            failed = (judged & rival & np.isnan(runs.reward)).any(1)
        unanimous = tallies.leader[lines, last] == counted
        score = np.where(failed, self._floor, runs.score[lines, winner])
        return Outcome(score, cost, clock, sent, unanimous)

    @functools.cached_property
    def _tallies(self) -> _Tallies:
        answer = self._runs.answer
        reward = np.nan_to_num(self._runs.reward, posinf=0, neginf=0)
        tallies = _Tallies(*(np.zeros(answer.shape, int, order="F") for _ in range(4)))
        # For each sample, the count and the weight of its answer. A failure loses to a blank.
        counts = np.where(answer == FAILED, -1, 0)
        weights = np.zeros(answer.shape)
        for index in range(answer.shape[1]):
            agrees = (answer == answer[:, [index]]) & (answer >= 0)
            counts += agrees
            weights += agrees * reward[:, [index]]
            seen, count, weight = (each[:, : index + 1] for each in (answer, counts, weights))
            # `argmax` takes the first of equals, as the strategy does.
            winner = count.argmax(1)
            others = seen != seen[self._lines, winner][:, None]
            tallies.winner[:, index] = winner
            tallies.leader[:, index] = count.max(1, initial=0)
            tallies.second[:, index] = (count * others).max(1, initial=0)
            heaviest = np.where(weight == weight.max(1, keepdims=True), count, -1).argmax(1)
            group = seen == seen[self._lines, heaviest][:, None]
            best = np.where(group, reward[:, : index + 1], -1).argmax(1)
            tallies.weighted_winner[:, index] = best
        return tallies


def cascade(first: Outcome, second: Outcome) -> Outcome:
    doubted = ~first.sure
    return Outcome(
        score=np.where(doubted, second.score, first.score),
        cost=first.cost + doubted * second.cost,
        seconds=first.seconds + doubted * second.seconds,
        samples=first.samples + doubted * second.samples,
        sure=second.sure,
    )


@functools.lru_cache(maxsize=256)
def _rule(n: int, confidence: float | None, weighted: bool) -> Array:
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
