"""A comparison as HTML. It has no script, and loads nothing."""

from html import escape

from .._observe.markup import in_frame, whole_page
from . import table
from .figures import Figures
from .plot import Mark, Point, colour, plot

_STYLE = """
:root { color-scheme: light dark; --soft: color-mix(in srgb, currentColor 14%, transparent) }
body { font: 14px/1.4 system-ui, sans-serif; margin: 16px auto; padding: 0 16px; max-width: 1140px }
h1 { font-size: 17px; margin: 0 0 12px } h2 { font-size: 14px; margin: 0 }
.top { display: flex; flex-wrap: wrap; gap: 12px 32px } .top > div { overflow-x: auto }
ul { flex: 1 1 260px; margin: 0; padding-left: 18px; overflow-wrap: anywhere } li { margin: 4px 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 0 2px 24px; text-align: right; white-space: pre }
tbody th { padding-left: 0; text-align: left; font-weight: normal }
tr.first > * { border-top: 1px solid var(--soft) }
i { display: inline-block; width: 10px; height: 10px; border-radius: 5px; margin-right: 6px }
.plots { display: grid; gap: 16px; margin: 20px 0 }
.plots { grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }
p { margin: 2px 0; opacity: .75; font-size: 13px; overflow-wrap: anywhere }
svg { width: 100% } text { fill: currentColor; font-size: 11px; text-anchor: middle }
text.y { text-anchor: end } .grid { stroke: var(--soft) }
g path { fill: none; stroke: currentColor; stroke-width: 2 } circle { fill: currentColor }
"""


def document(result: Figures) -> str:
    notes = "".join(f"<li>{escape(note)}</li>" for note in result.notes)
    programs = "".join(
        f"<p>{_key(i, name)}: {escape(variant.program)}</p>"
        for i, (name, variant) in enumerate(result.variants.items())
    )
    body = (
        f'<div class="top"><div>{_table(result)}</div><ul>{notes}</ul></div>'
        f'<div class="plots">{_latency(result)}{_spend(result)}{_quality(result)}</div>{programs}'
    )
    viewport = '<meta name="viewport" content="width=device-width">'
    return whole_page(table.heading(result), _STYLE, body, head=viewport)


def frame(result: Figures) -> str:
    return in_frame("Comparison", document(result), 760)


def _key(series: int, name: str) -> str:
    return f'<i style="background: {colour(series)}"></i>{escape(name)}'


def _table(result: Figures) -> str:
    (_, *names), *lines = table.cells(result)
    head = "".join(f"<th>{_key(i, name)}</th>" for i, name in enumerate(names))
    body = "".join(
        f'<tr class="{"" if label[0] == " " else "first"}"><th>{label}</th>'
        f"{''.join(f'<td>{value}</td>' for value in values)}</tr>"
        for label, *values in lines
    )
    return f"<table><thead><tr><td></td>{head}</tr></thead><tbody>{body}</tbody></table>"


def _section(title: str, svg: str, caption: str, otherwise: str) -> str:
    return f"<section><h2>{title}</h2>{svg}<p>{caption if svg else otherwise}</p></section>"


def _latency(result: Figures) -> str:
    marks = []
    for i, (name, variant) in enumerate(result.variants.items()):
        seconds = sorted(sample.seconds for sample in variant.samples if not sample.error)
        steps = [(s, 100 * k / variant.calls) for n, s in enumerate(seconds) for k in (n, n + 1)]
        marks.append(Mark("line", i, name, steps))
    return _section(
        "Latency",
        plot(marks, "Seconds", "Calls answered by then (%)"),
        "Further left is faster. A line that ends below 100% had failed calls.",
        "No call was answered.",
    )


def _spend(result: Figures) -> str:
    usages = [variant.usage for variant in result.variants.values()]
    priced = all(usage.cost is not None for usage in usages) and any(u.cost for u in usages)
    marks = []
    for i, (name, variant) in enumerate(result.variants.items()):
        usage, y = variant.usage, variant.latency_mean
        bills = 1000 * (usage.estimated_cost or 0), 1000 * (usage.cost or 0)
        ends = bills if priced else (usage.requests,)
        points = [] if y is None else [(end / variant.calls, y) for end in ends]
        marks.append(Mark("dot", i, name, points))
    whiskers = (
        " A dot is the estimated bill, and its bar reaches down to what was reported." * priced
    )
    return _section(
        "Latency against spend",
        plot(marks, "Dollars for 1,000 calls" if priced else "Requests a call", "Mean seconds"),
        f"Lower left is better.{whiskers}",
        "No call was answered.",
    )


def _quality(result: Figures) -> str:
    marks = []
    for i, (name, variant) in enumerate(result.variants.items()):
        curve: list[Point] = list(enumerate(variant.reward_by_n, 1))
        marks.append(Mark("line", i, name, curve))
        if variant.reward is not None:
            # Side by side, since variants often share their N.
            x = (variant.N or 1) - 0.12 * sum(
                other.N == variant.N for other in list(result.variants.values())[i + 1 :]
            )
            ends = variant.reward, *(variant.reward_interval or ())
            marks.append(Mark("dot", i, name, [(x, y) for y in ends]))
    lines = any(variant.reward_by_n for variant in result.variants.values())
    return _section(
        "Quality against N",
        plot(marks, "N, the most attempts", "Mean reward", whole_x=True),
        "Bars are 95% intervals."
        + " A line is what the same calls would have got with a smaller N." * lines,
        "No variant has a reward. Give a metric to score them.",
    )
