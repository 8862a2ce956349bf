"""The table of figures, which the terminal and the report share."""

import math
import textwrap

from .figures import Figures, Variant, calls_needed, if_all_billed


def heading(result: Figures) -> str:
    repeats = math.ceil(next(iter(result.variants.values())).calls / result.rows)
    return (
        f"{result.rows:,} row{'s' * (result.rows > 1)}{f', {repeats} times each' * (repeats > 1)} "
        f"on {', '.join(result.models) or 'no model'}, {result.concurrency} at a time, cache off"
    )


def cells(result: Figures) -> list[list[str]]:
    """A column for each variant, and a line for each measure that any of them has."""
    columns = [_column(variant, result.score_name) for variant in result.variants.values()]
    lines = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return [["", *result.variants], *(line for line in lines if any(line[1:]))]


def text(result: Figures) -> str:
    lines = [heading(result), "", *aligned(cells(result)), "", *bullets(result.notes)]
    return "\n".join(lines).rstrip()


def aligned(lines: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return [
        "   ".join([label.ljust(first), *map(str.rjust, values, widths)]).rstrip()
        for label, *values in lines
    ]


def bullets(notes: list[str]) -> list[str]:
    return [textwrap.fill(f"- {note}", 96, subsequent_indent="  ") for note in notes]


def figure(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def _column(variant: Variant, score_name: str) -> dict[str, str]:
    usage = variant.usage
    calls = variant.calls
    tokens = (usage.prompt_tokens + usage.completion_tokens) / calls

    def seconds(value: float | None, percentile: int = 1) -> str:
        weak = calls - variant.failures < calls_needed(percentile)
        return "" if value is None else f"{'*' * weak}{figure(value)} s"

    def spent(value: float) -> str:
        ends = dict.fromkeys(figure(value * f) for f in (1, if_all_billed(usage)))
        return "unknown" if 0 < usage.unmetered == usage.requests else " to ".join(ends)

    cost = "unknown" if usage.requests else ""
    if usage.estimated_cost is not None:
        mark = "about " if usage.estimated_cost != usage.cost else ""
        cost = f"{mark}${figure(1000 * usage.estimated_cost / calls)}"
    # The spaces at the ends keep the labels of the intervals apart.
    return {
        score_name: "" if variant.reward is None else f"{variant.reward:,.3f}",
        "  95% interval ": " to ".join(f"{end:,.3f}" for end in variant.reward_interval or ()),
        "Gain over the first": "" if variant.gain is None else f"{variant.gain:+,.3f}",
        "  95% interval  ": " to ".join(f"{end:+,.3f}" for end in variant.gain_interval or ()),
        "Latency, mean": seconds(variant.latency_mean),
        "  p50": seconds(variant.latency_p50, 50),
        "  p95": seconds(variant.latency_p95, 95),
        "  p99": seconds(variant.latency_p99, 99),
        "Speed-up": "" if variant.speedup is None else f"{figure(variant.speedup)}x",
        "  95% interval": " to ".join(map(figure, variant.speedup_interval or ())),
        "Requests a call": figure(usage.requests / calls),
        "Tokens a call": spent(tokens),
        "Cost of 1,000 calls": cost,
        "Failed calls": f"{variant.failures:,}",
    }
