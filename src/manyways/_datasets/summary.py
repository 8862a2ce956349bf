"""What reports say of a sample: 95% intervals for its mean, its percentiles, its first items."""

import math
import statistics
from collections.abc import Sequence

_Z = statistics.NormalDist().inv_cdf(0.975)


def score_interval(scores: Sequence[float]) -> tuple[float, float]:
    """For a pass rate, Wilson's, which stays honest near 0 and 1; for other scores, Student's."""
    if not set(scores) <= {0, 1}:
        return t_interval(scores)
    return share_interval(statistics.fmean(scores), len(scores))


def share_interval(share: float, n: float) -> tuple[float, float]:
    """Wilson's interval for a share of `n` trials."""
    centre = (n * share + _Z**2 / 2) / (n + _Z**2)
    half = _Z * math.sqrt(n * share * (1 - share) + _Z**2 / 4) / (n + _Z**2)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def t_interval(values: Sequence[float]) -> tuple[float, float]:
    n = len(values)
    mean = statistics.fmean(values)
    if n < 2 or not math.isfinite(mean):
        return -math.inf, math.inf
    # Student's t: exact for the fewest rows, then a series in 1 / (n - 1).
    series = (_Z**3 + _Z) / 4 / (n - 1) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96 / (n - 1) ** 2
    t = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}.get(n, _Z + series)
    half = t * statistics.stdev(values) / math.sqrt(n)
    return mean - half, mean + half


def first_few(items: Sequence[str], most: int) -> list[str]:
    """The first items, and then how many were left out."""
    if len(items) <= most:
        return list(items)
    return [*items[:most], f"and {len(items) - most:,} more"]


def percentile(values: Sequence[float], rank: int) -> float:
    if len(values) == 1:
        return values[0]
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]
