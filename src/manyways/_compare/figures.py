"""What was measured of each call, and the figures drawn from that."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .._datasets.summary import percentile, score_interval, t_interval
from .._usage import Usage, add_up


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One variant's call on one row. It holds no prompt or reply."""

    row: int
    seconds: float
    usage: Usage
    # How long its first request waited for our limiter.
    queued: float = 0.0
    reward: float | None = None
    # The reward that N = 1, 2 ... would have got, where the run tells.
    reward_by_n: Sequence[float | None] = ()
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One variant's figures. Latencies are in seconds, over the calls that did not fail.

    `speedup` is the first variant's mean latency over this one's, on the calls that both answered.
    `reward` is its mean score, and `gain` is that less the first variant's, on the same rows.
    Intervals are 95% confidence intervals. A figure that cannot be given is None.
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


@dataclass(frozen=True, kw_only=True, repr=False)
class Figures:
    """A whole comparison's figures, which its table and its page show."""

    variants: dict[str, Variant]
    rows: int
    concurrency: int
    models: list[str]
    simulated: bool
    score_name: str = "Reward"
    notes: list[str] = field(default_factory=list)


def summarize(
    program: str, N: int | None, samples: list[Sample], baseline: list[Sample], floor: float
) -> Variant:
    """`floor` is the reward of a call that has none."""
    seconds = [sample.seconds for sample in samples if not sample.error]
    speedup, speedup_interval = _speedup(baseline, samples)
    rewards = _rewards(samples, floor)
    before = _rewards(baseline, floor)
    # Paired by row, since hard rows are hard for both: two intervals may overlap and hide a gain.
    paired = rewards and before and samples is not baseline
    gains = [a - b for a, b in zip(rewards, before, strict=True)] if paired else []
    curves = [sample.reward_by_n or [None] * (N or 0) for sample in samples]
    replayed = any(s.reward_by_n for s in samples) and all(
        s.reward_by_n or s.error for s in samples
    )
    return Variant(
        program=program,
        N=N,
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
        reward_by_n=[
            statistics.fmean(floor if reward is None else reward for reward in at_n)
            for at_n in (zip(*curves, strict=True) if replayed else ())
        ],
        samples=samples,
    )


def score_name(metric: object) -> str:
    name = getattr(metric, "__name__", "")
    return f"Score ({name})" if name.isidentifier() else "Score"


def calls_needed(percentile: int) -> int:
    """With fewer, the true percentile is above even the slowest call more than 1 time in 20."""
    return math.ceil(math.log(0.05) / math.log(percentile / 100))


def if_all_billed(usage: Usage) -> float:
    """The factor on tokens and cost if each request that reported none cost what the rest did."""
    return usage.requests / max(1, usage.requests - usage.unmetered)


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
