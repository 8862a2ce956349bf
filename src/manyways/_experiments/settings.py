"""What `tune` found: each setting's figures, the one to choose, and their report."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from .._checks import number
from .._datasets.summary import score_interval, t_interval
from .._errors import ConfigurationError
from .._modules.module import Module
from . import reward_errors
from .grading import Array
from .plans import Plan, Strategy, code_for, label, module_for
from .plot import Mark
from .pool_file import Program
from .replay import Replayed
from .report import Block, Code, Document, Notes, Paragraph, Plot, Reportable, Table, figure
from .reward_errors import ErrorRates, Miss

FORMAT = 1
_FOLDS = 10
_SPLITS = 5
# With fewer rows, even an interval is not to be trusted.
_ENOUGH_ROWS = 30
# A difference of this many standard errors is found four times in five, at 95% confidence.
_DETECTABLE = 2.8
_STEPS_SHOWN = 6


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One way to answer, with what it would score and cost.

    Attributes:
        label: Its name in the report.
        model: The name that its module has in the pool. For a cascade, the first stage's.
        strategy: "once", "best-of-n", "vote", "weighted-vote" or "cascade".
        N: The most attempts. For a cascade, those of the first stage.
        threshold: The reward at which it stops, if it has one.
        by: What a vote compares: "answer" or "field".
        accept: In a cascade from one call, the confidence above which that call's answer is taken.
        score: The mean of the metric.
        interval: The score's 95% confidence interval.
        field_scores: How often it gets each field right, if the metric returns a `Score` with a
            check for each.
        samples: The mean number of attempts that a call makes.
        cost: The mean cost of a call, in the report's `unit`.
        seconds: The mean time of a call.
        code: The line of Python that builds it. Modules have their names in the pool, and the
            reward function has its own name, or else `reward_fn`.
    """

    label: str
    model: str
    strategy: Strategy
    N: int
    threshold: float | None
    by: Literal["answer", "field"]
    accept: float | None
    score: float
    interval: tuple[float, float]
    field_scores: dict[str, float] = field(hash=False)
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
    """All that a report knows, whatever the limits on its choice."""

    plans: list[Plan]
    replayed: Replayed
    unit: str
    score_name: str
    # For each model and k: the cost of k samples, and pass@k.
    ceilings: dict[str, dict[int, tuple[float, float]]]
    error_rates: list[ErrorRates]
    misses: list[Miss]
    notes: list[str]
    programs: Mapping[str, Program]
    key: Any

    @property
    def scores(self) -> Array:
        """Each plan's score on each row."""
        return self.replayed.scores

    @cached_property
    def is_share(self) -> bool:
        """Whether scores lie between 0 and 1, and so can be shown as percentages."""
        return bool(self.scores.min() >= 0 and self.scores.max() <= 1)

    @cached_property
    def settings(self) -> list[Setting]:
        return [self.setting(index, scores) for index, scores in enumerate(self.scores)]

    @cached_property
    def by_cost(self) -> list[int]:
        """The settings' numbers, from the cheapest up."""
        # Rounded, so that a difference in the last bit does not put one before a simpler one.
        ranks = [(float(f"{each.cost:.9g}"), -round(each.score, 9)) for each in self.settings]
        return sorted(range(len(ranks)), key=ranks.__getitem__)

    @cached_property
    def frontier(self) -> list[Setting]:
        frontier: list[Setting] = []
        for each in (self.settings[index] for index in self.by_cost):
            if not frontier or each.score > frontier[-1].score + 1e-9:
                frontier.append(each)
        return frontier

    def interval(self, scores: Array) -> tuple[float, float]:
        low, high = score_interval(scores.tolist())
        if not self.is_share:
            return low, high
        # Rows that nearly all agree have almost no spread, which must not pass for certainty.
        padded = t_interval([*scores.tolist(), 0.0, 1.0])
        return max(0.0, min(low, padded[0])), min(1.0, max(high, padded[1]))

    def setting(self, number: int, scores: Array) -> Setting:
        plan = self.plans[number]
        replayed = self.replayed
        return Setting(
            label=label(plan, several_models=len(self.ceilings) > 1),
            model=plan.model,
            strategy="cascade" if plan.then else plan.strategy,
            N=plan.N,
            threshold=plan.threshold,
            by="field" if plan.by_field else "answer",
            accept=plan.accept,
            score=float(scores.mean()),
            interval=self.interval(scores),
            field_scores={name: float(met[number]) for name, met in replayed.checks.items()},
            samples=float(replayed.samples[number]),
            cost=float(replayed.cost[number]),
            seconds=float(replayed.seconds[number]),
            code=code_for(plan, self.programs, self.key),
            _build=partial(module_for, plan, self.programs, self.key),
        )


class Report(Reportable):
    """Each setting's score, cost and time. Print it, show it in a notebook, or `save` it.

    Attributes:
        settings: Every setting that was tried.
        frontier: Those that no other beats on both score and cost, from the cheapest up.
        unit: What costs are in: "dollars"; or without prices "tokens", or else "samples".
        pass_at_k: For each model and k, the score if the best of k samples were always picked.
            That takes knowing the right answer, so it is a ceiling and not a setting.
        error_rates: How often the reward, and each check of a `Judge`, passed a wrong answer or
            failed a right one. It is empty unless the metric gives 1 to a right answer.
        recommendation: The sentence that the report opens with.
        notes: What to bear in mind, such as that there are too few rows.
    """

    def __init__(self, results: Results, **limits: float | None) -> None:
        self._results = results
        self.unit = results.unit
        self.error_rates = results.error_rates
        self.settings = results.settings
        self.frontier = results.frontier
        self.pass_at_k = {
            model: {k: score for k, (_, score) in ceiling.items()}
            for model, ceiling in results.ceilings.items()
        }
        self._limits = limits
        self._summary = _choose(results, **limits)
        self.recommendation = self._summary.recommendation()
        self.notes = self._summary.notes()

    def best(
        self,
        *,
        max_cost: float | None = None,
        min_score: float | None = None,
        max_seconds: float | None = None,
    ) -> Setting:
        """The cheapest setting within one paired standard error of the best that the limits allow.

        The best of many settings looks better than it is. So the result's `score` is that of the
        whole choice, cross-validated, and may be lower than the same setting's in `settings`.

        Args:
            max_cost: The most that a call may cost on average, in the report's `unit`.
            min_score: Return the cheapest setting that reaches this score.
            max_seconds: The most time that a call may take on average.
        """
        limits = self._limits_with(max_cost=max_cost, min_score=min_score, max_seconds=max_seconds)
        return _choose(self._results, **limits).choice

    def within(
        self,
        *,
        max_cost: float | None = None,
        min_score: float | None = None,
        max_seconds: float | None = None,
    ) -> "Report":
        """The same report, which recommends what `best` returns for these limits.

        Args:
            max_cost: As for `best`.
            min_score: As for `best`.
            max_seconds: As for `best`.
        """
        limits = self._limits_with(max_cost=max_cost, min_score=min_score, max_seconds=max_seconds)
        return Report(self._results, **limits)

    def _limits_with(self, **given: float | None) -> dict[str, float | None]:
        return self._limits | {name: limit for name, limit in given.items() if limit is not None}

    def _document(self) -> Document:
        return self._summary.document()

    def _data(self) -> dict[str, Any]:
        def as_dict(setting: Setting) -> dict[str, object]:
            return {f.name: getattr(setting, f.name) for f in fields(setting) if f.compare}

        return {
            "format": FORMAT,
            "unit": self.unit,
            "best": as_dict(self._summary.choice),
            "frontier": list(map(as_dict, self.frontier)),
            "settings": list(map(as_dict, self.settings)),
            "pass_at_k": self.pass_at_k,
            "error_rates": list(map(asdict, self.error_rates)),
            "notes": self.notes,
        }


def _choose(
    results: Results,
    max_cost: float | None = None,
    min_score: float | None = None,
    max_seconds: float | None = None,
) -> "Summary":
    allowed = results.by_cost
    for name, limit, unit in ("cost", max_cost, results.unit), ("seconds", max_seconds, "seconds"):
        if limit is None:
            continue
        most = number(f"max_{name}", limit) * (1 + 1e-9)
        values = {index: getattr(results.settings[index], name) for index in allowed}
        allowed = [index for index in allowed if values[index] <= most]
        if not allowed:
            raise ConfigurationError(
                f"No setting is within max_{name}={limit:g}. The least that any allowed "
                f"setting takes is {min(values.values()):.3g} {unit} a call."
            )
    highest = max(results.settings[index].score for index in allowed)
    if min_score is not None and number("min_score", min_score) > highest:
        raise ConfigurationError(
            f"No setting reaches min_score={min_score:g}. The highest score within the other "
            f"limits is {highest:.3g}."
        )
    contest = Contest(results.scores[np.array(allowed)], min_score)
    return Summary(results, allowed[contest.winner()], contest.held_out_scores())


@dataclass(frozen=True)
class Contest:
    """The settings that the limits allow, from cheapest to most costly, with each row's score."""

    scores: Array
    min_score: float | None

    def winner(self, rows: Array | slice = slice(None)) -> int:
        scores = self.scores[:, rows]
        means = scores.mean(1)
        top = int(means.argmax())
        if self.min_score is not None:
            return int((means >= min(self.min_score, means[top])).argmax())
        gaps = scores[top] - scores
        errors = gaps.std(1) / math.sqrt(max(1, gaps.shape[1] - 1))
        return int((means[top] - means <= errors + 1e-12).argmax())

    def held_out_scores(self) -> Array:
        """Each row's score under the setting that the other rows would have chosen."""
        count = self.scores.shape[1]
        if count < 2:
            return np.array(self.scores[self.winner()])
        total = np.zeros(count)
        random = np.random.default_rng(0)
        for _ in range(_SPLITS):
            folds = random.permutation(count) % _FOLDS
            for fold in range(min(count, _FOLDS)):
                total[folds == fold] += self.scores[self.winner(folds != fold), folds == fold]
        return total / _SPLITS


def _rows_needed(gains: Array) -> int:
    """About how many rows it takes to show a gain of this size, to two digits."""
    gain = max(abs(float(gains.mean())), 0.01 * float(np.abs(gains).max()))
    needed = (_DETECTABLE * float(gains.std()) / gain) ** 2 if gain else 0
    return int(float(f"{max(_ENOUGH_ROWS, 2 * len(gains), needed):.2g}"))


class Summary:
    """What a report says, in words, tables and plots."""

    def __init__(self, results: Results, winner: int, held_out: Array) -> None:
        self.results = results
        self.settings = results.settings
        self.frontier = results.frontier
        # The same setting twice: with its cross-validated score, and as the table has it.
        self.choice = results.setting(winner, held_out)
        self.chosen = self.settings[winner]
        self._held_out = held_out
        self._singles = {s.model: i for i, s in enumerate(self.settings) if s.strategy == "once"}
        self.calls = 1
        self.cost_name = f"{results.unit.title()} a call"
        if results.unit == "dollars":  # One call costs a fraction of a cent.
            self.calls = 1000
            self.cost_name = "Dollars for 1,000 calls"
        self.scale = 100 if results.is_share else 1

    def heading(self) -> str:
        drawn = ", ".join(f"{max(ks)} of {name}" for name, ks in self.results.ceilings.items())
        rows = self.results.scores.shape[1]
        return f"{len(self.settings):,} settings on {rows:,} rows. Samples for each row: {drawn}."

    def recommendation(self) -> str:
        choice = self.choice
        single = self.settings[self._singles[self.choice.model]]
        dollars = self.calls * choice.cost
        if self.results.unit != "dollars":
            price = f"{figure(choice.cost)} {self.results.unit} a call"
        elif dollars >= 1:
            price = f"${dollars:,.2f} for 1,000 calls"
        else:
            price = f"${figure(dollars)} for 1,000 calls"
        score = self.score(choice.score)
        said = f'Use "{choice.label}", which should score {score} on new rows, at {price}'
        if choice.strategy == "once":
            return f"{said}, since nothing else that is allowed is clearly better."
        gain = self._gain(self._held_out - self.results.scores[self._singles[choice.model]])
        times = f", for {choice.cost / single.cost:.1f} times the cost" if single.cost else ""
        return f"{said}: {gain} over one call of {choice.model}{times}."

    def score(self, value: float, digits: int = 1) -> str:
        return f"{value:.{digits}%}" if self.results.is_share else f"{value:,.{digits + 2}f}"

    def _gain(self, gains: Array) -> str:
        low, high = t_interval(gains.tolist())
        mean = self.scale * gains.mean()
        half = self.scale * (high - low) / 2
        digits = 1 if self.results.is_share else 3
        said = f"{mean:+.{digits}f}"
        if math.isfinite(half):
            said += f" ± {half:.{digits}f}"
        return f"{said} points" if self.results.is_share else said

    def shown(self) -> list[Setting]:
        """The choice, the single calls, and the frontier in steps of about equal score."""
        first = self.frontier[0].score
        last = self.frontier[-1].score
        steps = [first + (last - first) * k / _STEPS_SHOWN for k in range(_STEPS_SHOWN, 0, -1)]
        reaching = [next(s for s in self.frontier if s.score >= step - 1e-9) for step in steps]
        singles = [self.settings[index] for index in self._singles.values()]
        return list(dict.fromkeys([self.chosen, *singles, *reaching, *self.faster()]))

    def faster(self) -> list[Setting]:
        """The quickest setting with the very score of the choice, if that is much quicker."""
        same = [each for each in self.settings if each.score == self.chosen.score]
        quickest = min(same, key=lambda each: each.seconds)
        return [quickest] if quickest.seconds < 0.8 * self.chosen.seconds - 0.01 else []

    def table(self) -> list[list[str]]:
        cost = "$/1,000 calls" if self.calls > 1 else self.results.unit.title()
        lines = [["Setting", "Score", "95% interval", cost, "Samples", "Seconds"]]
        for each in sorted(self.shown(), key=lambda each: each.cost):
            interval = " to ".join(self.score(end, digits=0) for end in each.interval)
            label = f"{each.label} (chosen)" if each is self.chosen else each.label
            seconds = f"{each.seconds:.2f}" if each.seconds < 10 else f"{each.seconds:.0f}"
            spent = [figure(self.calls * each.cost), f"{each.samples:.1f}", seconds]
            lines.append([label, self.score(each.score), interval, *spent])
        return lines

    def ceilings(self) -> str:
        tops = [
            f"pass@{max(ks)} of {name} is {self.score(ks[max(ks)][1])}"
            for name, ks in self.results.ceilings.items()
        ]
        return f"The ceiling, if the best sample were always picked: {', '.join(tops)}."

    def notes(self) -> list[str]:
        notes = [*self._too_few(), *self.results.notes]
        if self.score(self.choice.score) != self.score(self.chosen.score):
            notes.append(
                "The best of many settings looks better than it is. So the recommendation's score "
                "is cross-validated: each row is scored by the setting that the other rows chose."
            )
        return notes

    def _too_few(self) -> list[str]:
        scores = self.results.scores
        means = scores.mean(1)
        rows = scores.shape[1]
        single = max(self._singles.values(), key=lambda index: means[index])
        others = [index for index in range(len(means)) if index != single]
        rival = max(others, key=lambda index: means[index], default=single)
        gains = scores[rival] - scores[single]
        low, high = t_interval(gains.tolist())
        # Within a point either way, the settings are known to be about as good.
        is_known = not low < 0 < high or (self.results.is_share and high - low < 0.02)
        if rows >= _ENOUGH_ROWS and is_known:
            return []
        return [
            f"Too few rows to tell whether any setting beats '{self.settings[single].label}'. On "
            f"{rows:,} rows, the highest of them differs by {self._gain(gains)}. It would take "
            f"about {_rows_needed(gains):,} rows to show a real difference of that size."
        ]

    def document(self) -> Document:
        by_cost = self._marks(lambda setting: self.calls * setting.cost)
        frontier = [(self.calls * each.cost, self.scale * each.score) for each in self.frontier]
        by_cost.append(Mark("line", None, "The frontier", frontier))
        for name, ceiling in self.results.ceilings.items():
            points = [(self.calls * cost, self.scale * y) for cost, y in ceiling.values()]
            by_cost.append(Mark("dashed", None, f"pass@k ceiling of {name}", points))
        y_label = self.results.score_name + (", %" if self.results.is_share else "")
        plot = partial(Plot, y_label=y_label, x_scale="log", y_from_zero=False)
        blocks: list[Block] = [
            Code(self.choice.code),
            plot(
                title="Score against cost",
                caption="Upper left is better. The grey line joins the settings that no other "
                "beats on both. Bars are 95% intervals.",
                marks=by_cost,
                x_label=self.cost_name,
                legend=self._families(),
            ),
            Paragraph(self.heading()),
            Table(self.table()),
            *self._by_field(),
            Paragraph(self.ceilings()),
            Notes(self.notes()),
            plot(
                title="Score against latency",
                caption="The same settings. Further left is faster.",
                marks=self._marks(lambda setting: setting.seconds),
                x_label="Mean seconds",
            ),
        ]
        several = len(self._singles) > 1
        blocks += reward_errors.blocks(self.results.error_rates, self.results.misses, several)
        return Document(self.recommendation(), blocks)

    def _by_field(self) -> list[Block]:
        if len(self.chosen.field_scores) < 2:
            return []
        lines = [["Score for each field", *self.chosen.field_scores]]
        for each in sorted(self.shown(), key=lambda each: each.cost):
            lines.append([each.label, *(f"{share:.1%}" for share in each.field_scores.values())])
        return [Table(lines)]

    def _family(self, setting: Setting) -> str:
        kind = "vote by field" if setting.by == "field" else setting.strategy
        return f"{setting.model}: {kind}" if len(self._singles) > 1 else kind

    def _families(self) -> list[str]:
        return list(dict.fromkeys(map(self._family, self.settings)))

    def _marks(self, x_of: Callable[[Setting], float]) -> list[Mark]:
        marks = []
        families = self._families()
        shown = self.shown()
        for each in dict.fromkeys([*shown, *self.settings]):
            series = families.index(self._family(each))
            is_shown = each in shown
            ends = filter(math.isfinite, each.interval if is_shown else ())
            points = [(x_of(each), self.scale * y) for y in (each.score, *ends)]
            label = f"\N{BLACK STAR} {each.label}" if each is self.chosen else each.label
            marks.append(Mark("dot" if is_shown else "speck", series, label, points))
        return marks
