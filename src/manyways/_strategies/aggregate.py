"""Aggregate: rounds of answers, each written after reading some of the round before."""

import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .._checks import whole_number
from .._details import Attempt, StopReason
from .._engine import answers
from .._engine.answers import Ballot
from .._engine.attempts import Models, Temperatures, item_for, listed
from .._engine.job import DEFAULT_TEMPERATURE
from .._engine.reward import check_function
from .._engine.run import Run, open_run
from .._engine.strategy import Strategy
from .._modules.comparer import defused
from .._modules.description import ModuleDescription
from .._modules.module import ModuleLike
from .._prediction import Out, Prediction
from .._prompting.messages import as_text

_MERGE = (
    "Below are some earlier answers to this task. Any of them may be wrong. Check their work, keep "
    "what is right, and write one better answer."
)


class Aggregate(Strategy[Out]):
    """Make N answers, then N more from K of those each, and so on. The last round votes.

    It stops early once all the answers of a round agree.

    Args:
        module: What each attempt runs. It is given the earlier answers as a hint.
        N: The answers in each round.
        K: How many of the last round's answers each new one is shown.
        rounds: The most rounds, the first included.
        key: What counts as the same answer, as for `Vote`.
        concurrency: The most attempts at the same time.
        temperature: As for `BestOfN`. A list applies within each round.
        lm: As for `BestOfN`. A list applies within each round.
    """

    def __init__(
        self,
        module: ModuleLike[Out],
        N: int = 8,
        K: int = 3,
        rounds: int = 3,
        *,
        key: Callable[[Out], Any] | None = None,
        concurrency: int = 8,
        temperature: Temperatures = DEFAULT_TEMPERATURE,
        lm: Models = None,
    ) -> None:
        super().__init__(module, attempts=whole_number("N", N) * whole_number("rounds", rounds))
        K = min(N, whole_number("K", K))
        if key is not None:
            check_function("key", key, "pred")
        self.N = N
        self.K = K
        self.rounds = rounds
        self._key = key
        self._concurrency = whole_number("concurrency", concurrency)
        self._temperature = temperature
        self._temperatures = listed("temperature", temperature)
        self._lms = listed("lm", lm)
        # Drawn in advance, so that an attempt waits only for the K that it reads.
        draw = random.Random(0)
        self._reads = [[draw.sample(range(N), K) for _ in range(N)] for _ in range(rounds - 1)]

    async def forward(self, /, **inputs: Any) -> Prediction:
        # The vote of each attempt that has completed, by its index. It is None if it cast none.
        votes: dict[int, Ballot | None] = {}
        async with open_run(self._concurrency) as run:
            rounds: list[dict[int, Attempt]] = [{} for _ in range(self.rounds)]
            rounds[0] = {place: self._add(run, inputs, place, []) for place in range(self.N)}
            while True:
                async for attempt in run:
                    votes[attempt.index] = await answers.vote_of(attempt, self._key)
                    self._extend(run, inputs, rounds, votes)
                if not self._extend(run, inputs, rounds, votes):  # Failures may have made room.
                    break
            by_round = []
            for attempts in rounds:
                cast = [votes.get(attempts[place].index) for place in sorted(attempts)]
                by_round.append(answers.counted([ballot for ballot in cast if ballot]))
            # The last round in which most attempts answered is the one that votes, so that a few
            # survivors of a later round do not overrule a whole earlier one.
            ballots = max(reversed(by_round), key=lambda each: min(len(each), self.N // 2 + 1))
            return self._result(run, ballots) if ballots else run.best()

    def _result(self, run: Run, ballots: list[Ballot]) -> Prediction:
        winner = answers.winner(ballots)
        tally = {label: len(side) for label, side in answers.tally(ballots, winner).items()}
        stop: StopReason = "agreement" if len(tally) == 1 < len(ballots) else "exhausted"
        return run.result(
            next(attempt for attempt in run.attempts if attempt.prediction is winner.pred),
            "budget" if run.out_of_budget else stop,
            tally=tally,
            confidence=next(iter(tally.values())) / self.N,
            field_confidence=answers.field_confidence(winner.pred, ballots, self.N),
        )

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        models = [lm for lm in self._lms if lm is not None]
        own = {"key": self._key, "temperature": self._temperature, "lm": models}
        return replace(about, models=models, settings={**about.settings, **own})

    def _extend(
        self,
        run: Run,
        inputs: Mapping[str, Any],
        rounds: list[dict[int, Attempt]],
        votes: Mapping[int, Ballot | None],
    ) -> bool:
        """Add the attempts whose sources are in, for each round that is known to disagree."""
        before = len(run.attempts)
        for last, new, reads in zip(rounds, rounds[1:], self._reads, strict=False):
            done = {at: each for at, each in last.items() if each.index in votes}
            ended = done.keys() | {at for at, each in last.items() if each.status == "failed"}
            if not _disagree([votes[each.index] for each in done.values()]) or run.out_of_budget:
                continue
            # A parent's children are added in order, or their rollout ids would vary with timing.
            held: set[int] = set()
            for place in sorted(set(range(self.N)) - new.keys()):
                read = [at for at in reads[place] if at in done]
                if ended >= set(reads[place]) and held.isdisjoint(read[:1]):
                    new[place] = self._add(run, inputs, place, [done[at] for at in read])
                else:
                    held.update([at for at in reads[place] if at in done or at not in ended])
        return len(run.attempts) > before

    def _add(
        self, run: Run, inputs: Mapping[str, Any], place: int, sources: list[Attempt]
    ) -> Attempt:
        shown = [
            f"=== Answer {number} ===\n{defused(as_text(source.prediction))}"
            for number, source in enumerate(sources, 1)
        ]
        return run.add(
            self.module,
            inputs,
            lm=item_for(self._lms, place),
            params={"temperature": item_for(self._temperatures, place)},
            hint="\n\n".join([_MERGE, *shown]) if sources else None,
            parent=sources[0] if sources else None,
        )


def _disagree(votes: list[Ballot | None]) -> bool:
    """Whether there are two different answers. An attempt that gave none agrees with no other."""
    given = [vote.answer for vote in votes if vote and vote.answer is not answers.NO_ANSWER]
    return len(set(given)) + len(votes) - len(given) > 1
