"""What `compare` measured: each call, the figures drawn from them, and their report."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import Any

from .._datasets.program import program_name
from .._datasets.summary import percentile, score_interval, t_interval
from .._modules.description import describe
from .._modules.module import Module
from .._text import shorten
from .._usage import Usage, add_up
from .plot import Mark, Point
from .report import Document, Legend, Notes, Plot, Reportable, SmallPlots, Table, figure
from .trials import tokens_in, uncounted_note

FORMAT = 1
# The share of a variant's time spent in our limiter's queue, above which that is worth saying.
_QUEUED = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One variant's call on one row. It holds no prompt or reply.

    Attributes:
        row: The row's position.
        seconds: How long the call took.
        usage: What it spent.
        uncounted: Whether it spent something more, which nothing counted.
        queued: How long its first request waited for our limiter.
        reward: Its score, if it has one.
        reward_by_n: The score that N = 1, 2 ... would have got, where the run tells.
        error: Why the call or its metric failed.
    """

    row: int
    seconds: float
    usage: Usage
    uncounted: bool = False
    queued: float = 0.0
    reward: float | None = None
    reward_by_n: Sequence[float | None] = ()
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One variant's figures. Latencies are in seconds, over the calls that did not fail.

    Intervals are 95% confidence intervals. A figure that cannot be given is None.

    Attributes:
        program: What was run.
        N: The most attempts that it makes.
        calls: How many calls were measured.
        failures: How many of those failed.
        latency_mean: The mean time of a call.
        latency_p50: The median, which a report marks as weak with fewer than 5 calls.
        latency_p95: The 95th percentile, which needs 59 calls.
        latency_p99: The 99th percentile, which needs 299 calls.
        speedup: The first variant's mean latency over this one's, on the calls that both answered.
        speedup_interval: Its interval, paired by row.
        usage: What all of its calls spent.
        reward: Its mean score.
        reward_interval: Its interval.
        reward_by_n: The mean score that the same calls would have got with N = 1, 2 and so on. It
            is known for `Refine`, and for a `BestOfN` that is sequential, is ordered or has no
            threshold.
        gain: Its score less the first variant's.
        gain_interval: Its interval, paired by row.
        samples: Each call's figures.
    """

    program: str
    N: int | None
    calls: int
    failures: int
    latency_mean: float | None
    latency_p50: float | None
    latency_p95: float | None
    latency_p99: float | None
    speedup: float | None
    speedup_interval: tuple[float, float] | None
    usage: Usage
    reward: float | None
    reward_interval: tuple[float, float] | None
    reward_by_n: list[float]
    gain: float | None = None
    gain_interval: tuple[float, float] | None = None
    samples: list[Sample] = field(repr=False)


def summarize(
    module: Module, samples: list[Sample], baseline: list[Sample], floor: float
) -> Variant:
    """`floor` is the reward of a call that has none."""
    seconds = [sample.seconds for sample in samples if not sample.error]
    speedup, speedup_interval = _speedup(baseline, samples)
    rewards = _rewards(samples, floor)
    before = _rewards(baseline, floor)
    gains = []
    if rewards and before and samples is not baseline:
        # Paired by row, since hard rows are hard for both: two intervals may hide a gain.
        gains = [a - b for a, b in zip(rewards, before, strict=True)]
    return Variant(
        program=program_name(module),
        N=describe(module).attempts,
        calls=len(samples),
        failures=len(samples) - len(seconds),
        latency_mean=statistics.fmean(seconds) if seconds else None,
        latency_p50=percentile(seconds, 50) if seconds else None,
        latency_p95=percentile(seconds, 95) if seconds else None,
        latency_p99=percentile(seconds, 99) if seconds else None,
        speedup=speedup,
        speedup_interval=None if samples is baseline else speedup_interval,
        usage=add_up(sample.usage for sample in samples),
        reward=statistics.fmean(rewards) if rewards else None,
        reward_interval=score_interval(rewards) if len(rewards) > 1 else None,
        gain=statistics.fmean(gains) if gains else None,
        gain_interval=t_interval(gains) if len(gains) > 1 else None,
        reward_by_n=_reward_by_n(samples, floor),
        samples=samples,
    )


def _reward_by_n(samples: Sequence[Sample], floor: float) -> list[float]:
    """It is known only if every answered call tells. A failed call fails with any N."""
    if not all(sample.reward_by_n or sample.error for sample in samples):
        return []
    return [
        statistics.fmean(floor if reward is None else reward for reward in at_n)
        for at_n in zip_longest(*(sample.reward_by_n for sample in samples))
    ]


def calls_needed(percentile: int) -> int:
    """With fewer, the true percentile is above even the slowest call more than 1 time in 20."""
    return math.ceil(math.log(0.05) / math.log(percentile / 100))


def _rewards(samples: Sequence[Sample], floor: float) -> list[float]:
    """Each row's mean, or nothing if no call was scored."""
    if all(sample.reward is None for sample in samples):
        return []
    return _by_row((s.row, floor if s.reward is None else s.reward) for s in samples)


def _speedup(
    baseline: Sequence[Sample], samples: Sequence[Sample]
) -> tuple[float | None, tuple[float, float] | None]:
    pairs = [(a, b) for a, b in zip(baseline, samples, strict=True) if not (a.error or b.error)]
    before = _by_row((a.row, a.seconds) for a, _ in pairs)
    after = _by_row((b.row, b.seconds) for _, b in pairs)
    if not (sum(before) and sum(after)):
        return None, None
    slow = statistics.fmean(before)
    fast = statistics.fmean(after)
    if len(before) < 2:
        return slow / fast, None
    # The delta method on the ratio's logarithm.
    low, high = t_interval([a / slow - b / fast for a, b in zip(before, after, strict=True)])
    return slow / fast, (slow / fast * math.exp(low), slow / fast * math.exp(high))


def _by_row(values: Iterable[tuple[int, float]]) -> list[float]:
    """A mean for each row, since repeats of one row are not independent."""
    rows = defaultdict[int, list[float]](list)
    for row, value in values:
        rows[row].append(value)
    return [statistics.fmean(each) for each in rows.values()]


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Reportable):
    """The figures of each variant, by name. Print it, show it in a notebook, or `save` it.

    Attributes:
        variants: Each variant's figures, by name.
        rows: How many rows were run.
        concurrency: How many rows a variant ran concurrently.
        models: The names of the models that answered.
        simulated: Whether the simulator stood in for a model.
        score_name: What the report calls the scores: after the metric, or else "Reward".
        notes: Warnings that go with the figures, such as too few rows for a percentile.
    """

    variants: dict[str, Variant]
    rows: int
    concurrency: int
    models: list[str]
    simulated: bool
    score_name: str = "Reward"
    notes: list[str] = field(default_factory=list)

    def _data(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def _document(self) -> Document:
        columns = [_column(variant, self.score_name) for variant in self.variants.values()]
        lines = [
            [cells[0][0], *(text for _, text in cells)] for cells in zip(*columns, strict=True)
        ]
        table = Table([["", *self.variants], *(line for line in lines if any(line[1:]))])
        legend = Legend([f"{name}: {each.program}" for name, each in self.variants.items()])
        plots = SmallPlots([_value(self), _latency(self), _spend(self), _quality(self)])
        return Document(self._title(), [table, Notes(self.notes), legend, plots])

    def _title(self) -> str:
        rows = "1 row" if self.rows == 1 else f"{self.rows:,} rows"
        repeats = math.ceil(next(iter(self.variants.values())).calls / self.rows)
        if repeats > 1:
            rows += f", {repeats} times each"
        models = ", ".join(self.models) or "no model"
        return f"{rows} on {models}, {self.concurrency} at a time, cache off"


def caveats(variants: dict[str, Variant]) -> Iterator[str]:
    answered = min(filter(None, (v.calls - v.failures for v in variants.values())), default=0)
    weak = [f"p{p} needs {calls_needed(p)}" for p in (50, 95, 99) if answered < calls_needed(p)]
    if answered and weak:
        yield (
            f"Too few calls ({answered}) for the figures marked *: {', '.join(weak)}. "
            "Add rows or repeats."
        )
    for name, variant in variants.items():
        if errors := Counter(sample.error for sample in variant.samples if sample.error):
            yield (
                f"{name}: {variant.failures} of {variant.calls} calls failed, most often with "
                f"{shorten(errors.most_common(1)[0][0], 200).rstrip('.')}. They count in spend "
                "and reward, and not in latency or speed-up."
            )
        waited = sum(sample.queued for sample in variant.samples)
        if waited > max(_QUEUED * sum(s.seconds for s in variant.samples), 0.01 * variant.calls):
            yield (
                f"{name}: calls waited {waited / variant.calls:.2f} s on average for the model's "
                "limits. For the latency of an idle service, lower concurrency."
            )
    uncounted = [name for name, variant in variants.items() if _is_uncounted(variant)]
    if uncounted:
        yield uncounted_note(uncounted)
    counted = [each for each in variants.values() if not _is_uncounted(each)]
    if any(each.usage.unmetered for each in counted):
        yield (
            "Cancelled requests report no usage, and may still be billed. A cost marked 'about' "
            "is an estimate that counts them in full, as the top of a range of tokens does."
        )


def _is_uncounted(variant: Variant) -> bool:
    answered = [sample for sample in variant.samples if not sample.error]
    return bool(answered) and all(sample.uncounted for sample in answered)


def _cost(variant: Variant) -> str:
    usage = variant.usage
    if usage.estimated_cost is None or _is_uncounted(variant):
        return "unknown"
    dollars = f"${figure(1000 * usage.estimated_cost / variant.calls)}"
    if usage.unpriced or any(each.uncounted and not each.error for each in variant.samples):
        return f"at least {dollars}"
    return dollars if usage.estimated_cost == usage.cost else f"about {dollars}"


def _tokens(variant: Variant) -> str:
    """A range, if some requests reported none. Its top is if each took what the others did."""
    usage = variant.usage
    if not tokens_in(usage) or _is_uncounted(variant):
        return "unknown"
    reported = tokens_in(usage) / variant.calls
    factor = usage.requests / max(1, usage.requests - usage.unmetered)
    return " to ".join(dict.fromkeys([figure(reported), figure(reported * factor)]))


def _column(variant: Variant, score_name: str) -> list[tuple[str, str]]:
    """Each figure's label and text. The text is empty if there is no such figure."""
    usage = variant.usage
    calls = variant.calls
    # A server that reports no usage still shows how many requests it got.
    is_hidden = _is_uncounted(variant) and not usage.requests

    def seconds(value: float | None, percentile: int = 1) -> str:
        mark = "*" if calls - variant.failures < calls_needed(percentile) else ""
        return "" if value is None else f"{mark}{figure(value)} s"

    return [
        (score_name, "" if variant.reward is None else f"{variant.reward:,.3f}"),
        ("  95% interval", " to ".join(f"{end:,.3f}" for end in variant.reward_interval or ())),
        ("Gain over the first", "" if variant.gain is None else f"{variant.gain:+,.3f}"),
        ("  95% interval", " to ".join(f"{end:+,.3f}" for end in variant.gain_interval or ())),
        ("Latency, mean", seconds(variant.latency_mean)),
        ("  p50", seconds(variant.latency_p50, 50)),
        ("  p95", seconds(variant.latency_p95, 95)),
        ("  p99", seconds(variant.latency_p99, 99)),
        ("Speed-up", "" if variant.speedup is None else f"{figure(variant.speedup)}x"),
        ("  95% interval", " to ".join(map(figure, variant.speedup_interval or ()))),
        ("Requests a call", "unknown" if is_hidden else figure(usage.requests / calls)),
        ("Tokens a call", _tokens(variant)),
        ("Cost of 1,000 calls", _cost(variant)),
        ("Failed calls", f"{variant.failures:,}"),
    ]


def _bills(result: Comparison) -> tuple[str, list[list[float]]]:
    """An axis of spend, and each variant's place on it: the estimate, then what was reported.

    A variant whose spend is unknown has no place.
    """
    counted = [each for each in result.variants.values() if not _is_uncounted(each)]
    costs = [each.usage.cost for each in counted]
    in_dollars = None not in costs and any(costs)
    bills: list[list[float]] = []
    for variant in result.variants.values():
        usage = variant.usage
        if _is_uncounted(variant):
            bills.append([])
        elif in_dollars:
            ends = usage.estimated_cost or 0.0, usage.cost or 0.0
            bills.append([1000 * each / variant.calls for each in ends])
        else:
            bills.append([usage.requests / variant.calls])
    return ("Dollars for 1,000 calls" if in_dollars else "Requests a call"), bills


def _value(result: Comparison) -> Plot:
    axis, bills = _bills(result)
    marks = []
    for i, (name, variant) in enumerate(result.variants.items()):
        if variant.reward is not None:
            ends = variant.reward, *(variant.reward_interval or ())
            marks.append(Mark("dot", i, name, [(x, y) for x in bills[i][:1] for y in ends]))
    return Plot(
        title="Score against spend",
        caption="Upper left is better. Bars are 95% intervals.",
        marks=marks,
        x_label=axis,
        y_label=result.score_name,
        y_from_zero=False,
        otherwise="No variant has both a score and a known spend.",
    )


def _latency(result: Comparison) -> Plot:
    marks = []
    for i, (name, variant) in enumerate(result.variants.items()):
        seconds = sorted(sample.seconds for sample in variant.samples if not sample.error)
        steps = [(s, 100 * k / variant.calls) for n, s in enumerate(seconds) for k in (n, n + 1)]
        marks.append(Mark("line", i, name, steps))
    return Plot(
        title="Latency",
        caption="Further left is faster. A line that ends below 100% had failed calls.",
        marks=marks,
        x_label="Seconds",
        y_label="Calls answered by then (%)",
        otherwise="No call was answered.",
    )


def _spend(result: Comparison) -> Plot:
    axis, bills = _bills(result)
    marks = []
    for i, (name, variant) in enumerate(result.variants.items()):
        if variant.latency_mean is not None:
            marks.append(Mark("dot", i, name, [(x, variant.latency_mean) for x in bills[i]]))
    caption = "Lower left is better."
    if any(len(bill) > 1 for bill in bills):
        caption += " A dot is the estimated bill, and its bar reaches down to what was reported."
    return Plot(
        title="Latency against spend",
        caption=caption,
        marks=marks,
        x_label=axis,
        y_label="Mean seconds",
        otherwise="No variant has both an answer and a known spend.",
    )


def _quality(result: Comparison) -> Plot:
    variants = list(result.variants.values())
    marks = []
    for i, (name, variant) in enumerate(result.variants.items()):
        curve: list[Point] = list(enumerate(variant.reward_by_n, 1))
        marks.append(Mark("line", i, name, curve))
        if variant.reward is not None:
            # Side by side, since variants often share their N.
            later = sum(other.N == variant.N for other in variants[i + 1 :])
            x = (variant.N or 1) - 0.12 * later
            ends = variant.reward, *(variant.reward_interval or ())
            marks.append(Mark("dot", i, name, [(x, y) for y in ends]))
    caption = "Bars are 95% intervals."
    if any(variant.reward_by_n for variant in variants):
        caption += " A line is what the same calls would have got with a smaller N."
    return Plot(
        title="Quality against N",
        caption=caption,
        marks=marks,
        x_label="N, the most attempts",
        y_label=result.score_name,
        x_scale="whole",
        otherwise="No variant has a reward. Give a metric to score them.",
    )
