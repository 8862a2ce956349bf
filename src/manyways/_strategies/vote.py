"""Vote: the most common answer, from no more samples than it takes to be sure of it."""

import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from numbers import Real
from typing import Any, Literal, TypeAlias

from .._details import Attempt
from .._engine.attempts import Attempts
from .._errors import ConfigurationError, Error
from .._prediction import Prediction
from ..lowlevel import (
    DEFAULT_TEMPERATURE,
    Models,
    ModuleDescription,
    ModuleLike,
    Out,
    RewardFn,
    Run,
    StopReason,
    Temperatures,
    answer_of,
    check_function,
)
from .base import Repeating
from .judge import Judge

_Votes: TypeAlias = dict[Hashable, list[Attempt]]


class Vote(Repeating[Out]):
    """Return the most common answer among up to N.

    Args:
        module: What each attempt runs.
        N: The most attempts.
        key: `key(pred)` says what counts as the same answer. None and blank text are not votes.
        confidence: It stops once the leader is the true mode with this probability, or cannot be
            caught. With None and a reward, it makes all N.
        reward_fn: Weighs each vote by its score, which must not be negative. It is called only
            if the answers differ.
        schedule: "frugal" starts only the attempts that could settle the vote. "fast" starts all
            that it may, and counts them as they finish.
        concurrency: The most attempts at the same time.
        temperature: As for `BestOfN`.
        lm: As for `BestOfN`.
    """

    def __init__(
        self,
        module: ModuleLike[Out],
        N: int,
        *,
        key: Callable[[Out], Any] | None = None,
        confidence: float | None = 0.95,
        reward_fn: RewardFn[Out] | None = None,
        schedule: Literal["frugal", "fast"] = "frugal",
        concurrency: int = 8,
        temperature: Temperatures = DEFAULT_TEMPERATURE,
        lm: Models = None,
    ) -> None:
        if key is not None:
            check_function("key", key, "pred")
        if reward_fn is not None:
            check_function("reward_fn", reward_fn)
        if confidence is not None and not (isinstance(confidence, Real) and 0.5 < confidence < 1):
            raise ConfigurationError(f"confidence must lie between 0.5 and 1; got {confidence!r}.")
        if schedule not in ("frugal", "fast"):
            raise ConfigurationError(f"schedule must be 'frugal' or 'fast'; got {schedule!r}.")
        self._key = key
        self._confidence = confidence
        self._reward_fn = reward_fn
        # A frugal vote counts in launch order, since finish order favours short answers.
        self._frugal = schedule == "frugal"
        attempts = Attempts(
            module,
            N,
            concurrency=concurrency,
            temperature=temperature,
            lm=lm,
            ordered=self._frugal,
            hedge=math.inf if self._frugal else None,
        )
        super().__init__(attempts)

    async def forward(self, /, **inputs: Any) -> Prediction:
        votes: _Votes = {}
        counted = ended = 0
        async with self._attempts.start(inputs) as run:
            run.needed = self._votes_to_go(votes, self.N)
            async for attempt in run:
                for answer in await answer_of(attempt.prediction, self._key) or ():
                    votes.setdefault(answer, []).append(attempt)
                counted += 1
                ended = attempt.index + 1 if self._frugal else counted + _failures(run)
                run.needed = self._votes_to_go(votes, self.N - ended)
                if not run.needed:
                    break
            else:
                ended = counted + _failures(run)
            if not votes:
                best = run.best()
                return run.result(
                    best, "budget" if run.out_of_budget else "exhausted", confidence=0.0
                )
        early = not run.needed and ended < self.N
        agreed = early or not self._votes_to_go(votes, self.N)
        weights = await self._weigh(run, votes, inputs)
        ranking = sorted(votes, key=lambda each: (-weights.get(each, 0), -len(votes[each])))
        if weights and not run.out_of_budget:
            self._require_clear_winner(votes, ranking[0])
        self._warn_if_all_differ(votes)
        stop: StopReason = "agreement" if agreed else "exhausted"
        return run.result(
            max(votes[ranking[0]], key=lambda attempt: attempt.reward or 0),
            "budget" if run.out_of_budget else stop,
            tally={answer: len(votes[answer]) for answer in ranking},
            weights={each: weights[each] for each in weights if not _unscored(votes[each])},
            confidence=len(votes[ranking[0]]) / ended,
        )

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        own: dict[str, Any] = {"key": self._key, "confidence": self._confidence}
        if self._reward_fn is not None or not self._frugal:
            own.update(reward_fn=self._reward_fn, frugal=self._frugal)
        return dataclasses.replace(about, settings={**about.settings, **own})

    async def _weigh(
        self, run: Run, votes: _Votes, inputs: Mapping[str, Any]
    ) -> dict[Hashable, float]:
        if self._reward_fn is None or len(votes) == 1:
            return {}
        voters = [attempt for group in votes.values() for attempt in group]
        await run.score(voters, self._reward_fn, inputs)
        if (lowest := min(attempt.reward or 0 for attempt in voters)) < 0:
            raise ConfigurationError(
                f"A vote's weight cannot be negative, and reward_fn returned {lowest:g}. "
                "Pass such scores through a sigmoid."
            )
        # Where the budget left votes unscored, the best guess is that they weigh what others do.
        known = [attempt.reward for attempt in voters if attempt.reward is not None]
        guess = sum(known) / len(known) if known and run.out_of_budget else 0.0
        return {
            answer: sum(guess if each.reward is None else each.reward for each in group)
            for answer, group in votes.items()
        }

    def _require_clear_winner(self, votes: _Votes, winner: Hashable) -> None:
        """Raise the reward's error if the scores that are missing could have changed the winner."""
        assert self._reward_fn is not None
        most = 1.0 if isinstance(inspect.unwrap(self._reward_fn), Judge) else math.inf
        lead = sum(attempt.reward or 0.0 for attempt in votes[winner])
        for answer, group in votes.items():
            highest = sum(most if each.reward is None else each.reward for each in group)
            if answer != winner and _unscored(group) and highest >= lead:
                raise _unscored(group)[0].error or Error("A vote could not be scored.")

    def _warn_if_all_differ(self, votes: _Votes) -> None:
        has_several_outputs = all(isinstance(answer, tuple) for answer in votes)
        if self._key is None and has_several_outputs and len(votes) > 2 and _top_two(votes)[0] == 1:
            warnings.warn(
                "No two attempts agreed, since the vote compares all of their outputs. "
                "Pass key=, such as key=lambda pred: pred.answer.",
                stacklevel=2,
            )

    def _votes_to_go(self, votes: _Votes, left: int) -> int:
        return votes_to_go(*_top_two(votes), left, self._confidence, self._reward_fn is not None)


def votes_to_go(
    leader: int, second: int, left: int, confidence: float | None, weighted: bool
) -> int:
    """The stopping rule: the fewest further votes that could end it, if all go to the leader.

    `leader` and `second` are the two highest counts, and `left` attempts may still be made.
    `tune` replays this same rule over recorded samples.
    """
    for more in range(left):
        if confidence is None and weighted:  # the last vote could outweigh all the others
            break
        if leader + more > second + left - more:  # the leader could not be caught
            return more
        if confidence is not None and _chance_of_leading(leader + more, second) >= confidence:
            return more
    return left


@functools.lru_cache(maxsize=4096)
def _chance_of_leading(leader: int, second: int) -> float:
    """P(p > 1/2) for p ~ Beta(leader + 1, second + 1), in closed form."""
    draws = leader + second + 1
    doubt: float = sum(math.comb(draws, k) for k in range(second + 1)) / 2**draws
    return 1 - doubt


def _top_two(votes: _Votes) -> tuple[int, int]:
    leader, second, *_ = *sorted(map(len, votes.values()), reverse=True), 0, 0
    return leader, second


def _unscored(attempts: list[Attempt]) -> list[Attempt]:
    return [attempt for attempt in attempts if attempt.reward is None]


def _failures(run: Run) -> int:
    return sum(attempt.status == "failed" for attempt in run.attempts)
