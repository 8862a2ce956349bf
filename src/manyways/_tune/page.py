"""A report as HTML. It has no script, and loads nothing."""

import math
from collections.abc import Callable
from html import escape

from .._compare.plot import STYLE, VIEWPORT, Mark, key, plot
from .._observe.markup import whole_page
from .results import Setting
from .summary import Summary

_MISSES_SHOWN = 50
_STYLE = """
body { max-width: 860px } h1 { font-size: 19px } h2 { font-size: 16px; margin: 28px 0 4px }
pre { padding: 10px; background: var(--soft); white-space: pre-wrap; user-select: all }
p { margin: 6px 0 } .key span { display: inline-block; margin-right: 16px } li { margin: 4px 0 }
table { width: 100% } .scrolls { overflow-x: auto } tr { border-bottom: 1px solid var(--soft) }
th, td { padding: 3px 12px 3px 0; text-align: left; vertical-align: top }
.figures :is(th, td) + * { text-align: right } .figures td + td { white-space: nowrap }
.figures td:first-child { min-width: 9em }
.misses td { overflow-wrap: anywhere; min-width: 5em } .narrow { display: none }
@media (max-width: 600px) { .narrow { display: block } .wide { display: none } }
@media (max-width: 600px) { table { font-size: 12px } }
"""


def document(summary: Summary) -> str:
    colours = _colours(summary)
    legend = "".join(f"<span>{key(series, name)}</span>" for name, series in colours.items())
    by_cost = _marks(summary, lambda setting: summary.calls * setting.cost)
    by_cost += [_frontier(summary), *_ceilings(summary)]
    notes = "".join(f"<li>{escape(note)}</li>" for note in summary.notes())
    body = [
        f"<pre>{escape(summary.choice.code)}</pre>",
        f"<h2>Score against cost</h2><p>{escape(summary.heading())} Upper left is better. The "
        "grey line joins the settings that no other beats on both. Bars are 95% intervals.</p>",
        f'<p class="key">{legend}</p>{_in_two_widths(summary, by_cost, summary.cost_name)}',
        _table(summary.table(), "figures"),
        f"<p>{escape(summary.ceilings())}</p><ul>{notes}</ul>",
        "<h2>Score against latency</h2><p>The same settings. Further left is faster.</p>",
        _in_two_widths(summary, _marks(summary, lambda setting: setting.seconds), "Mean seconds"),
    ]
    if summary.results.misses:
        said, misses = summary.misses(_MISSES_SHOWN)
        body.append(f"<h2>Where the reward was wrong</h2><p>{escape(said)}</p>")
        body.append(_table([["Row", "Question", "Picked", "Right"], *misses], "misses"))
    return whole_page(summary.recommendation(), STYLE + _STYLE, "".join(body), head=VIEWPORT)


def _family(summary: Summary, setting: Setting) -> str:
    several = len(summary.results.ceilings) > 1
    return f"{setting.model}: {setting.strategy}" if several else setting.strategy


def _colours(summary: Summary) -> dict[str, int]:
    families = dict.fromkeys(_family(summary, setting) for setting in summary.settings)
    return {name: series for series, name in enumerate(families)}


def _marks(summary: Summary, x_of: Callable[[Setting], float]) -> list[Mark]:
    marks = []
    colours = _colours(summary)
    shown = summary.shown()
    for each in dict.fromkeys([*shown, *summary.settings]):
        series = colours[_family(summary, each)]
        is_shown = each in shown
        ends = filter(math.isfinite, each.interval if is_shown else ())
        points = [(x_of(each), summary.scale * y) for y in (each.score, *ends)]
        label = f"\N{BLACK STAR} {each.label}" if each is summary.chosen else each.label
        marks.append(Mark("dot" if is_shown else "speck", series, label, points))
    return marks


def _frontier(summary: Summary) -> Mark:
    points = [(summary.calls * each.cost, summary.scale * each.score) for each in summary.frontier]
    return Mark("line", None, "The frontier", points)


def _ceilings(summary: Summary) -> list[Mark]:
    marks = []
    for name, ceiling in summary.results.ceilings.items():
        points = [(summary.calls * cost, summary.scale * y) for cost, y in ceiling.values()]
        marks.append(Mark("dashed", None, f"pass@k ceiling of {name}", points))
    return marks


def _in_two_widths(summary: Summary, marks: list[Mark], x_label: str) -> str:
    """Text scales with its picture, so a phone gets a narrower picture and not a smaller one."""
    y_label = summary.results.score_name + (", %" if summary.results.is_share else "")
    parts = []
    for name, size in ("wide", (780, 440)), ("narrow", (366, 440)):
        svg = plot(marks, x_label, y_label, x_scale="log", y_from_zero=False, size=size)
        parts.append(f'<div class="{name}">{svg}</div>')
    return "".join(parts)


def _table(lines: list[list[str]], name: str) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in lines[0])
    rows = ["".join(f"<td>{escape(cell)}</td>" for cell in line) for line in lines[1:]]
    body = "".join(f"<tr>{row}</tr>" for row in [head, *rows])
    return f'<div class="scrolls"><table class="{name}">{body}</table></div>'
