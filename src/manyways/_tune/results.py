"""What `tune` has worked out, before it is put in a report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from .._datasets.summary import score_interval, t_interval
from .._modules.module import Module
from .plans import Plan, Strategy, code_for, label, module_for
from .records import Program
from .replay import Array


class Miss(NamedTuple):
    """A row on which the reward preferred a wrong answer. Each answer comes with its reward."""

    row: int
    model: str
    question: str
    picked: tuple[str, float | None]
    right: tuple[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One way to answer, with what it would score and cost.

    Attributes:
        label: Its name in the report.
        model: The name that its module has in the pool. For a cascade, the first stage's.
        strategy: "once", "best-of-n", "vote", "weighted-vote" or "cascade".
        N: The most attempts. For a cascade, those of the first stage.
        threshold: The reward at which it stops, if it has one.
        score: The mean of the metric.
        interval: The score's 95% confidence interval.
        samples: The mean number of attempts that a call makes.
        cost: The mean cost of a call, in the report's `unit`.
        seconds: The mean time of a call.
        code: The line of Python that builds it.
    """

    label: str
    model: str
    strategy: Strategy
    N: int
    threshold: float | None
    score: float
    interval: tuple[float, float]
    samples: float
    cost: float
    seconds: float
    code: str
    _build: Any = field(repr=False, compare=False)

    @cached_property
    def module(self) -> Module:
        """The setting as a module, ready to call."""
        module: Module = self._build()
        return module


@dataclass(frozen=True, kw_only=True)
class Results:
    plans: list[Plan]
    # For each plan: its score on each row; and its mean cost, seconds and samples.
    scores: Array
    means: Array
    unit: str
    score_name: str
    # For each model and k: the cost of k samples, and pass@k.
    ceilings: dict[str, dict[int, tuple[float, float]]]
    misses: list[Miss]
    notes: list[str]
    programs: Mapping[str, Program]
    key: Any

    @cached_property
    def is_share(self) -> bool:
        """Whether scores lie between 0 and 1, and so can be shown as percentages."""
        return bool(self.scores.min() >= 0 and self.scores.max() <= 1)

    def interval(self, scores: Array) -> tuple[float, float]:
        low, high = score_interval(scores.tolist())
        if not self.is_share:
            return low, high
        # Rows that nearly all agree have almost no spread, which must not pass for certainty.
        padded = t_interval([*scores.tolist(), 0.0, 1.0])
        return max(0.0, min(low, padded[0])), min(1.0, max(high, padded[1]))

    def setting(self, number: int, scores: Array) -> Setting:
        plan = self.plans[number]
        (cost, seconds, samples) = self.means[number].tolist()
        return Setting(
            label=label(plan, several_models=len(self.ceilings) > 1),
            model=plan.model,
            strategy="cascade" if plan.then else plan.strategy,
            N=plan.N,
            threshold=plan.threshold,
            score=float(scores.mean()),
            interval=self.interval(scores),
            samples=samples,
            cost=cost,
            seconds=seconds,
            code=code_for(plan, self.programs, self.key),
            _build=partial(module_for, plan, self.programs, self.key),
        )
