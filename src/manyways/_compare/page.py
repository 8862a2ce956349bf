"""A comparison as HTML. It has no script, and loads nothing."""

from html import escape

from .._observe.markup import in_frame, whole_page
from . import table
from .figures import Figures
from .plot import STYLE, VIEWPORT, Mark, Point, key, plot

_STYLE = """
h1 { font-size: 17px; margin: 0 0 12px } h2 { font-size: 14px; margin: 0 }
.top { display: flex; flex-wrap: wrap; gap: 12px 32px } .top > div { overflow-x: auto }
ul { flex: 1 1 260px; margin: 0; padding-left: 18px } li { margin: 4px 0 }
th, td { padding: 2px 0 2px 24px; text-align: right; white-space: pre }
tbody th { padding-left: 0; text-align: left; font-weight: normal }
tr.first > * { border-top: 1px solid var(--soft) }
.plots { display: grid; gap: 16px; margin: 20px 0 }
.plots { grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }
p { margin: 2px 0; opacity: .75; font-size: 13px }
"""
_UNSCORED = "No variant has a reward. Give a metric to score them."


def document(result: Figures) -> str:
    notes = "".join(f"<li>{escape(note)}</li>" for note in result.notes)
    programs = "".join(
        f"<p>{key(i, name)}: {escape(variant.program)}</p>"
        for i, (name, variant) in enumerate(result.variants.items())
    )
    plots = "".join(draw(result) for draw in (_value, _latency, _spend, _quality))
    body = (
        f'<div class="top"><div>{_table(result)}</div><ul>{notes}</ul></div>'
        f'<div class="plots">{plots}</div>{programs}'
    )
    return whole_page(table.heading(result), STYLE + _STYLE, body, head=VIEWPORT)


def frame(result: Figures) -> str:
    return in_frame("Comparison", document(result), 760)


def _table(result: Figures) -> str:
    (_, *names), *lines = table.cells(result)
    head = "".join(f"<th>{key(i, name)}</th>" for i, name in enumerate(names))
    body = "".join(
        f'<tr class="{"" if label[0] == " " else "first"}"><th>{escape(label)}</th>'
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


def _bills(result: Figures) -> tuple[str, list[list[float]]]:
    """An axis of spend, and each variant's place on it: the estimate, then what was reported."""
    usages = [(variant.usage, variant.calls) for variant in result.variants.values()]
    if any(usage.cost is None for usage, _ in usages) or not any(u.cost for u, _ in usages):
        return "Requests a call", [[usage.requests / calls] for usage, calls in usages]
    return "Dollars for 1,000 calls", [
        [1000 * (cost or 0) / calls for cost in (usage.estimated_cost, usage.cost)]
        for usage, calls in usages
    ]


def _value(result: Figures) -> str:
    axis, bills = _bills(result)
    marks = []
    for i, (name, variant) in enumerate(result.variants.items()):
        if variant.reward is not None:
            ends = variant.reward, *(variant.reward_interval or ())
            marks.append(Mark("dot", i, name, [(bills[i][0], y) for y in ends]))
    return _section(
        "Score against spend",
        plot(marks, axis, result.score_name, y_from_zero=False),
        "Upper left is better. Bars are 95% intervals.",
        _UNSCORED,
    )


def _spend(result: Figures) -> str:
    axis, bills = _bills(result)
    marks = []
    for i, (name, variant) in enumerate(result.variants.items()):
        if variant.latency_mean is not None:
            marks.append(Mark("dot", i, name, [(x, variant.latency_mean) for x in bills[i]]))
    caption = "Lower left is better."
    if len(bills[0]) > 1:
        caption += " A dot is the estimated bill, and its bar reaches down to what was reported."
    return _section(
        "Latency against spend", plot(marks, axis, "Mean seconds"), caption, "No call was answered."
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
        plot(marks, "N, the most attempts", result.score_name, x_scale="whole"),
        "Bars are 95% intervals."
        + " A line is what the same calls would have got with a smaller N." * lines,
        _UNSCORED,
    )
