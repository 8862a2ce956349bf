"""Vote: the most common answer, from no more samples than it takes to be sure of it."""

import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

from .._checks import one_of
from .._details import Attempt, StopReason
from .._engine import answers
from .._engine.answers import Ballot
from .._engine.attempts import Attempts, Models, Temperatures
from .._engine.job import DEFAULT_TEMPERATURE
from .._engine.reward import RewardFn, check_function
from .._engine.run import Run
from .._engine.strategy import Repeating
from .._errors import ConfigurationError, Error
from .._modules.description import ModuleDescription, describe
from .._modules.module import ModuleLike
from .._prediction import Out, Prediction
from .._prompting.messages import is_chat
from .judge import Judge


class Vote(Repeating[Out]):
    """Return the most common answer among up to N.

    Args:
        module: What each attempt runs.
        N: The most attempts.
        by: "answer" returns the attempt whose whole answer is the most common. "field" builds the
            result from each field's own winner, and goes on until every field is decided.
        key: `key(pred)` says what counts as the same answer. Blank text is not a vote. Nor is
            None, unless the key read an output that is None. An error in it ends the call.
        confidence: It stops once the leader is the true mode with this probability, or cannot be
            caught. With None and a reward, it makes all N.
        reward_fn: Weighs each vote by its score, which must not be negative. It is called only
            if the answers differ. The counts, not the weights, decide when to stop. The totals are
            in `details.weights`. Votes that a budget left unscored weigh the mean of the others.
        schedule: "frugal" starts only the attempts that could settle the vote, and counts them in
            the order in which they started. "fast" starts all that it may, and counts them as they
            finish, which favours short answers.
        concurrency: The most attempts at the same time.
        temperature: As for `BestOfN`.
        lm: As for `BestOfN`.
    """

    def __init__(
        self,
        module: ModuleLike[Out],
        N: int,
        *,
        by: Literal["answer", "field"] = "answer",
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
        one_of("schedule", schedule, ("frugal", "fast"))
        one_of("by", by, ("answer", "field"))
        if by == "field" and (key or reward_fn):
            raise ConfigurationError(
                "key and reward_fn apply to whole answers, so they cannot go with by='field'."
            )
        self._by_field = by == "field"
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
        voters: dict[Ballot, Attempt] = {}
        completed = 0
        ended = 0
        async with self._attempts.start(inputs) as run:
            run.needed = self._votes_to_go([], self.N)
            async for attempt in run:
                if ballot := await answers.vote_of(attempt, self._key):
                    voters[ballot] = attempt
                completed += 1
                ended = attempt.index + 1 if self._frugal else completed + _failures(run)
                refusals = self._refusals(run, ended)
                run.needed = self._votes_to_go([*voters, *refusals], self.N - ended)
                if not run.needed:
                    break
            else:
                ended = completed + _failures(run)
            voters |= self._refusals(run, ended)
            ballots = answers.counted(list(voters))
            if not ballots:
                stop: StopReason = "budget" if run.out_of_budget else "exhausted"
                return run.result(run.best(), stop, confidence=0.0, field_confidence=None)
        early = not run.needed and ended < self.N
        stop = "agreement" if early or not self._votes_to_go(ballots, self.N) else "exhausted"

        weights = await self._weigh(run, {ballot: voters[ballot] for ballot in ballots}, inputs)
        if weights:
            winner = self._heaviest(run, voters, weights)
        else:
            winner = answers.winner(ballots, self._by_field)
        if voters[winner].status == "failed":
            raise voters[winner].error or Error("The model refused.")
        tally = answers.tally(ballots, winner)
        if self._by_field:
            pred = answers.merged(ballots, describe(self.module).outputs)
            shares = answers.field_confidence(pred, ballots, ended, by_field=True)
            confidence = min(shares.values(), default=0.0)
        else:
            pred = winner.pred
            shares = answers.field_confidence(pred, ballots, ended)
            confidence = sum(ballot.answer == winner.answer for ballot in ballots) / ended
            if self._key is None and len(tally) == len(ballots) > 2:
                _warn_if_fields_split_it(winner)
        return run.result(
            voters[winner] if pred is winner.pred else pred,
            "budget" if run.out_of_budget else stop,
            confidence=confidence,
            field_confidence=shares,
            tally={label: len(side) for label, side in tally.items()},
            weights={
                label: sum(weights[ballot] for ballot in side)
                for label, side in tally.items()
                if weights and all(voters[ballot].reward is not None for ballot in side)
            },
        )

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        own: dict[str, Any] = {"key": self._key, "confidence": self._confidence}
        # A default is left out, so that saved work from before a setting existed still matches.
        if self._reward_fn is not None or not self._frugal:
            own.update(reward_fn=self._reward_fn, frugal=self._frugal)
        if self._by_field:
            own["by"] = "field"
        return dataclasses.replace(about, settings={**about.settings, **own})

    def __repr__(self) -> str:
        whole = super().__repr__()
        return f"{whole[:-1]}, by='field')" if self._by_field else whole

    def _votes_to_go(self, ballots: Sequence[Ballot], left: int) -> int:
        if left <= 0:
            return 0
        weighted = self._reward_fn is not None
        needed = max(
            votes_to_go(leader, second, left, self._confidence, weighted)
            for leader, second in answers.contests(ballots, self._by_field)
        )
        if not needed and answers.is_spelling_open(ballots):
            return 1
        return needed

    def _refusals(self, run: Run, ended: int) -> dict[Ballot, Attempt]:
        """A refusal through the API fails its attempt, but still votes against acting."""
        attempts = run.attempts[:ended] if self._frugal else run.attempts
        return {
            Ballot(Prediction(), answers.NO_ANSWER, {}): attempt
            for attempt in attempts
            if getattr(attempt.error, "refusal", None)
        }

    async def _weigh(
        self, run: Run, voters: Mapping[Ballot, Attempt], inputs: Mapping[str, Any]
    ) -> dict[Ballot, float]:
        """Each ballot's weight, or nothing if there is no reward or no dispute."""
        if self._reward_fn is None or len({ballot.answer for ballot in voters}) == 1:
            return {}
        answered = [attempt for attempt in voters.values() if attempt.status == "completed"]
        await run.score(answered, self._reward_fn, inputs)
        known = [attempt.reward for attempt in voters.values() if attempt.reward is not None]
        if min(known, default=0) < 0:
            raise ConfigurationError(
                f"A vote's weight cannot be negative, and reward_fn returned {min(known):g}. "
                "Pass such scores through a sigmoid."
            )
        # Where the budget left votes unscored, the best guess is that they weigh what others do.
        guess = sum(known) / len(known) if known and run.out_of_budget else 0.0
        return {
            ballot: guess if attempt.reward is None else attempt.reward
            for ballot, attempt in voters.items()
        }

    def _heaviest(
        self, run: Run, voters: Mapping[Ballot, Attempt], weights: Mapping[Ballot, float]
    ) -> Ballot:
        """The best ballot for the answer that weighs the most. A tie goes to the larger count."""
        ballots = list(weights)
        for sides in answers.stages(ballots):
            sides.sort(key=lambda side: sum(weights[ballot] for ballot in side), reverse=True)
            if not run.out_of_budget:
                self._require_clear_winner([[voters[each] for each in side] for side in sides])
        highest = max(voters[ballot].reward or 0 for ballot in sides[0])
        best = [ballot for ballot in sides[0] if (voters[ballot].reward or 0) == highest]
        return answers.most_typical(best, ballots)

    def _require_clear_winner(self, sides: Sequence[Sequence[Attempt]]) -> None:
        """Raise the reward's error if the scores that are missing could have changed the winner."""
        assert self._reward_fn is not None
        most = 1.0 if isinstance(inspect.unwrap(self._reward_fn), Judge) else math.inf
        lead = sum(attempt.reward or 0.0 for attempt in sides[0])
        for side in sides[1:]:
            unscored = [attempt for attempt in side if attempt.reward is None]
            highest = sum(most if each.reward is None else each.reward for each in side)
            if unscored and highest >= lead:
                raise unscored[0].error or Error("A vote could not be scored.")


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


def _warn_if_fields_split_it(winner: Ballot) -> None:
    if len(winner.fields) > 1 and not is_chat(winner.pred):
        warnings.warn(
            "No two attempts agreed, since the vote compares all of their outputs. "
            "Pass by='field', or key=, such as key=lambda pred: pred.answer.",
            stacklevel=2,
        )


def _failures(run: Run) -> int:
    return sum(attempt.status == "failed" for attempt in run.attempts)
