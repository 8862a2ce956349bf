"""Time one call, and score it afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .._datasets.row_call import call_row, details_of, fails_every_row, gave_no_verdict, score_row
from .._details import Attempt, details
from .._engine.outcomes import highest
from .._engine.reward import RewardFn
from .._errors import BudgetExceeded
from .._modules.description import describe
from .._modules.module import Module
from .._prediction import Prediction
from .._result import Result
from .._runtime.budget import spent
from .._runtime.records import queue_times
from .._runtime.row import Row
from .._runtime.scope import current, enter
from .._text import error_text
from .figures import Sample


@dataclass
class Trial:
    """One variant on one row."""

    module: Module
    index: int
    row: Row
    result: Result = field(init=False)
    sample: Sample = field(init=False)
    # The error of the metric's own model, if that gave no verdict.
    unjudged: Exception | None = None

    async def run(self) -> None:
        result = await call_row(self.module, describe(self.module).inputs, self.index, self.row)
        if result.error is not None:
            _raise_if_fatal(result.error)
        found = details_of(result)
        if found.stop_reason == "budget" and (cut := spent(current().accounts)):
            raise cut  # its latency and reward are the budget's, not the variant's
        self.result = result
        self.sample = Sample(
            row=self.index,
            seconds=result.seconds,
            usage=result.usage,
            queued=next(queue_times(found.span), 0.0) if found.span else 0.0,
            error=None if result.error is None else error_text(result.error),
        )

    async def judge(self, metric: RewardFn | None) -> None:
        if self.result.prediction is None:
            return
        found = details_of(self.result)
        leaders = _leaders(self.module, self.result.prediction)
        reward = found.reward
        rewards = {each.index: each.reward for each in leaders if each}
        try:
            if metric:
                reward = await self._score(metric, self.result.prediction)
                rewards = dict.fromkeys(rewards, reward)
                for index in list(rewards)[:-1]:  # the last leader is the result
                    if pred := found.attempts[index].prediction:
                        rewards[index] = await self._score(metric, pred)
        except Exception as error:
            _raise_if_fatal(error)
            self.unjudged = error if gave_no_verdict(error) else None
            self.sample = replace(self.sample, error=f"the metric's {error_text(error)}")
        else:
            by_n = [rewards[each.index] if each else None for each in leaders]
            self.sample = replace(self.sample, reward=reward, reward_by_n=by_n)

    async def _score(self, metric: RewardFn, pred: Prediction) -> float:
        with enter(judged=self.module):  # A `Judge` shows its model that module's inputs.
            return await score_row(metric, self.row, pred)


def _raise_if_fatal(error: Exception) -> None:
    if fails_every_row(error) or (isinstance(error, BudgetExceeded) and spent(current().accounts)):
        raise error


def _leaders(module: Module, pred: Prediction) -> Sequence[Attempt | None]:
    """The attempt that N = 1, 2 ... would have returned, where the run tells.

    It tells if it took the first pass or else the best, and cancelled no attempt before that one.
    """
    found = details(pred)
    if found.stop_reason not in ("threshold", "exhausted") or found.reward is None or found.tally:
        return []
    leaders: list[Attempt | None] = []
    for n in range(1, (describe(module).attempts or 0) + 1):
        done = [attempt for attempt in found.attempts[:n] if attempt.status == "completed"]
        best = highest(done) if done else None
        leaders.append(next((attempt for attempt in done if attempt.passed), best))
    last = leaders[-1] if leaders else None
    # The result is a copy of its attempt's prediction, with the very same values.
    if last is None or any(
        vars(pred).get(name) is not value for name, value in last.prediction or ()
    ):
        return []
    before = found.attempts[: last.index]
    plain = all(a.index == i and a.parent is None for i, a in enumerate(found.attempts))
    return leaders if plain and all(a.status != "cancelled" for a in before) else []
