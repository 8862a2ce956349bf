"""Tournament: answers meet in pairs, and the better of each pair goes on."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from .._details import Attempt
from .._engine.answers import answer_in, vote_of
from .._engine.attempts import Attempts, Models, Temperatures
from .._engine.job import DEFAULT_TEMPERATURE
from .._engine.reward import check_function, declared_inputs, judging
from .._engine.run import open_run
from .._engine.strategy import Repeating
from .._errors import BudgetExceeded, ConfigurationError
from .._modules.description import ModuleDescription
from .._modules.module import ModuleLike
from .._prediction import Out, Prediction
from .._protocols import Model
from .._runtime.invoke import invoke
from .judge import ask_judge, pair_judge


class Tournament(Repeating[Out]):
    """Make N answers, and return the winner of a knockout among them.

    Each match is asked in both orders. If the two verdicts differ, the earlier attempt goes on. If
    a verdict that could decide a match cannot be had, the call raises the judge's error. If a
    budget is the cause, the earlier attempt goes on, and `stop_reason` is "budget".

    Args:
        module: What each attempt runs.
        N: The number of attempts. Answers that `Vote` would call equal enter once, and blank ones
            not at all.
        judge: A sentence that says what better means, or `judge(args, first, second)`, which is
            true if the first is better.
        judge_lm: The model that reads the sentence, in place of the configured one.
        concurrency: The most attempts at the same time.
        temperature: As for `BestOfN`.
        lm: As for `BestOfN`.
    """

    def __init__(
        self,
        module: ModuleLike[Out],
        N: int,
        judge: str | Callable[[dict[str, Any], Out, Out], bool | Awaitable[bool]],
        *,
        judge_lm: Model | None = None,
        concurrency: int = 8,
        temperature: Temperatures = DEFAULT_TEMPERATURE,
        lm: Models = None,
    ) -> None:
        # Attempts enter in order, so that of two equal answers it is always the earlier that plays.
        attempts = Attempts(
            module, N, concurrency=concurrency, temperature=temperature, lm=lm, ordered=True
        )
        super().__init__(attempts)
        self._judge = judge
        self._concurrency = concurrency
        if isinstance(judge, str) and judge.strip():
            self._referee = pair_judge(judge, judge_lm)
        else:
            check_function("judge", judge, "args, first, second")

    async def forward(self, /, **inputs: Any) -> Prediction:
        # The bracket is fixed, so that the matches do not depend on which reply comes first.
        waiting: dict[tuple[int, int], Attempt | None] = {}
        entered = set[int]()
        seen: set[Hashable] = {None}  # An attempt with no answer never plays.
        final = (self.N - 1).bit_length()

        async def advance(place: int, side: Attempt | None) -> None:
            # At each level, `place ^ 1` is the opponent's place. Whichever side arrives first
            # waits there, and the second plays the match. None is an empty side, which loses.
            for level in range(final):
                if (place ^ 1) << level < self.N:
                    if (level, place ^ 1) not in waiting:
                        waiting[level, place] = side
                        return
                    other = waiting[level, place ^ 1]
                    if side and other:
                        side = await self._match(inputs, side, other)
                    side = side or other
                place //= 2
            waiting[final, 0] = side

        def give_byes(places: Iterable[int]) -> None:
            for place in set(places) - entered:
                entered.add(place)
                run.spawn(advance, place, None)

        async with self._attempts.start(inputs) as run:
            async for attempt in run:
                answer = answer_in(await vote_of(attempt))
                plays = answer not in seen
                seen.add(answer)
                entered.add(attempt.index)
                run.spawn(advance, attempt.index, attempt if plays else None)
                give_byes(each.index for each in run.attempts if each.status == "failed")
            give_byes(range(self.N))
            await anext(run, None)  # the last matches
            winner = waiting[final, 0]
            return run.best([winner] if winner else None)

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        runs = about.runs
        if runs and isinstance(self._judge, str):
            runs = {**runs, "_referee": 2 * (self.N - 1)}
        return replace(about, runs=runs, settings={**about.settings, "judge": self._judge})

    async def _match(self, inputs: Mapping[str, Any], *sides: Attempt) -> Attempt:
        earlier, later = sorted(sides, key=lambda attempt: attempt.index)
        try:
            with judging(inputs) as args:
                return await self._both_ways(args, earlier, later)
        except BudgetExceeded:  # The result will say that the budget cut it short.
            return earlier

    async def _both_ways(self, args: dict[str, Any], earlier: Attempt, later: Attempt) -> Attempt:
        """The later attempt if it is the better one in both orders, and otherwise the earlier."""
        orders = [
            {"args": args, "first": earlier.prediction, "second": later.prediction},
            {"args": args, "first": later.prediction, "second": earlier.prediction},
        ]
        async with open_run(min(2, self._concurrency), allow_side_effects=True) as run:
            forwards, backwards = await ask_judge(run, self._verdict, orders)
            # One verdict for the earlier answer settles it, whatever the other would have been.
            if forwards.prediction and forwards.prediction.first_is_better:
                return earlier
            if backwards.prediction and not backwards.prediction.first_is_better:
                return earlier
            if error := forwards.error or backwards.error:
                raise error
        return later

    async def _verdict(self, args: dict[str, Any], first: Any, second: Any) -> Prediction:
        if isinstance(self._judge, str):
            return await self._referee.acall(declared_inputs(args, self.module), first, second)
        verdict = await invoke(self._judge, args, first, second)
        if verdict not in (True, False):
            raise ConfigurationError(f"judge must return True or False; got {verdict!r:.60}.")
        return Prediction(first_is_better=bool(verdict))
