"""Time one call, and score it afterwards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from .._datasets.result import Result, details_of
from .._datasets.row_call import call_row, fails_every_row, score_row
from .._details import Attempt, Details, Span
from .._errors import BudgetExceeded
from .._modules.module import Module
from .._runtime.budget import spent
from .._runtime.row import Row
from .._runtime.scope import current
from .._strategies.best_of_n import BestOfN
from .._strategies.refine import Refine
from .._strategies.reward import RewardFn
from .._strategies.run import highest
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

    async def run(self) -> None:
        result = await call_row(self.module, self.module._input_fields(), self.index, self.row)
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
            queued=next(_queued(found._span), 0.0) if found._span else 0.0,
            error=None if result.error is None else error_text(result.error),
        )

    async def judge(self, metric: RewardFn | None) -> None:
        if self.result.prediction is None:
            return
        found = details_of(self.result)
        leaders = _leaders(self.module, found)
        reward, rewards = found.reward, {each.index: each.reward for each in leaders if each}
        try:
            if metric:
                reward = await score_row(metric, self.row, self.result.prediction)
                rewards = dict.fromkeys(rewards, reward)
                for index in list(rewards)[:-1]:  # the last leader is the result
                    if pred := found.attempts[index].prediction:
                        rewards[index] = await score_row(metric, self.row, pred)
        except Exception as error:
            _raise_if_fatal(error)
            self.sample = replace(self.sample, error=f"the metric's {error_text(error)}")
        else:
            by_n = [rewards[each.index] if each else None for each in leaders]
            self.sample = replace(self.sample, reward=reward, reward_by_n=by_n)


def _raise_if_fatal(error: Exception) -> None:
    if fails_every_row(error) or (isinstance(error, BudgetExceeded) and spent(current().accounts)):
        raise error


def _queued(span: Span) -> Iterator[float]:
    if span.kind == "request" and span.subject:
        yield max(0.0, span.subject.started - span.started)
    for child in span.children:
        yield from _queued(child)


def _leaders(module: Module, found: Details) -> Sequence[Attempt | None]:
    """The attempt that N = 1, 2 ... would have returned. A race does not tell: it hides losers."""
    if not isinstance(module, BestOfN | Refine) or found.stop_reason == "budget":
        return []
    plan = module._attempts
    in_order = isinstance(module, Refine) or plan._concurrency == 1 or plan._ordered
    if not in_order and plan._threshold is not None:
        return []
    leaders: list[Attempt | None] = []
    for n in range(1, plan._N + 1):
        done = [attempt for attempt in found.attempts[:n] if attempt.status == "completed"]
        best = highest(done) if done else None
        leaders.append(next((attempt for attempt in done if attempt.passed), best))
    return leaders
