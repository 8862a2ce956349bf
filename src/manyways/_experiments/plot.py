"""A small plot as inline SVG, for reports.

It is drawn by hand so that its text takes the page's colour, in a light or a dark theme.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal, TypeAlias

Point: TypeAlias = tuple[float, float]
_Box: TypeAlias = tuple[float, float, float, float]

PLOT_STYLE = """
i { display: inline-block; width: 10px; height: 10px; border-radius: 5px; margin-right: 6px }
svg { width: 100% } text { fill: currentColor; font-size: 11px; text-anchor: middle }
text.y { text-anchor: end } .grid { stroke: var(--soft) }
.name text { text-anchor: start; stroke: Canvas; stroke-width: 3; paint-order: stroke }
.name text { fill: color-mix(in srgb, currentColor 65%, CanvasText) } .name path { stroke-width: 1 }
g path { fill: none; stroke: currentColor; stroke-width: 2 } circle { fill: currentColor }
.dot path { stroke-width: 3; opacity: .25 } .speck { opacity: .45 }
.dashed path { stroke-dasharray: 5 4; stroke-width: 1.5 }
"""

# Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_LEFT = 56
_TOP = 10
_RIGHT_MARGIN = 20
_BOTTOM_MARGIN = 44
_LETTER = 6.1
_LINE = 14
_LONGEST_LABEL = 46


@dataclass(frozen=True)
class Mark:
    """A "dot" is drawn at the first point, with a whisker through the others, and is labelled.

    A "speck" is a faint point whose label shows only under the pointer. A "dashed" line is
    labelled at its end. Where labels do not all fit, those of earlier marks are placed first.
    """

    kind: Literal["line", "dashed", "dot", "speck"]
    series: int | None
    label: str
    points: Sequence[Point]


def colour(series: int | None) -> str:
    if series is None:
        return "gray"
    if series < len(_COLOURS):
        return _COLOURS[series]
    # Steps of the golden angle never come back to the same hue.
    return f"hsl({(275 + 137.5 * (series - len(_COLOURS))) % 360:g} 55% 52%)"


def key(series: int | None, name: str) -> str:
    return f'<i style="background: {colour(series)}"></i>{escape(name)}'


def plot(
    marks: Sequence[Mark],
    x_label: str,
    y_label: str,
    x_scale: Literal["plain", "whole", "log"],
    y_from_zero: bool,
    size: tuple[int, int],
) -> str:
    marks = [m for m in marks if m.points and all(math.isfinite(x + y) for x, y in m.points)]
    if not marks:
        return ""
    xs, ys = zip(*(point for mark in marks for point in mark.points), strict=True)
    right = size[0] - _RIGHT_MARGIN
    bottom = size[1] - _BOTTOM_MARGIN
    is_log = x_scale == "log" and min(xs) > 0
    if is_log:
        x_ticks = _log_ticks(xs, size[0] // 70)
    else:
        x_ticks = _ticks([0, *xs], least_step=1 if x_scale == "whole" else 0)
    y_ticks = _ticks([0, *ys] if y_from_zero else ys)
    across = _scale(x_ticks, _LEFT, right, math.log if is_log else float)
    up = _scale(y_ticks, bottom, _TOP, float)

    parts = [
        f'<text x="{(_LEFT + right) / 2}" y="{size[1] - 8}">{escape(x_label)}</text>',
        f'<text transform="translate(12 {(_TOP + bottom) / 2}) rotate(-90)">'
        f"{escape(y_label)}</text>",
    ]
    for tick in x_ticks:
        parts.append(f'<path class="grid" d="M{across(tick)} {_TOP}V{bottom}"/>')
        parts.append(f'<text x="{across(tick)}" y="{bottom + 16}">{tick:,.10g}</text>')
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {up(tick)}H{right}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 6}" y="{up(tick) + 4}">{tick:,.10g}</text>')
    placed = [(mark, [(across(x), up(y)) for x, y in mark.points]) for mark in marks]
    # The first marks matter most, so they are drawn last, on top.
    parts += [_shape(mark, points) for mark, points in reversed(placed)]
    parts += _labels(placed, (_LEFT, 0, size[0], bottom))
    label = escape(f"{y_label} against {x_label}")
    opening = f'<svg viewBox="0 0 {size[0]} {size[1]}" role="img" aria-label="{label}">'
    return f"{opening}{''.join(parts)}</svg>"


def _shape(mark: Mark, points: list[Point]) -> str:
    path = "L".join(f"{x} {y}" for x, y in dict.fromkeys(points))
    radius = {"dot": 4.5, "speck": 2.5}.get(mark.kind)
    dot = f'<circle cx="{points[0][0]}" cy="{points[0][1]}" r="{radius}"/>' if radius else ""
    return (
        f'<g class="{mark.kind}" color="{colour(mark.series)}"><title>{escape(mark.label)}</title>'
        f'<path d="M{path}"/>{dot}</g>'
    )


def _labels(placed: list[tuple[Mark, list[Point]]], frame: _Box) -> Iterator[str]:
    """Each label goes near its point, on no other label and over as little else as it can."""
    named = [
        (mark, points[0 if mark.kind == "dot" else -1])
        for mark, points in placed
        if mark.kind in ("dot", "dashed")
    ]
    taken: list[_Box] = [(x - 6, y - 6, x + 6, y + 6) for _, (x, y) in named]
    ink = [(x, y, x, y) for mark, points in placed if mark.kind != "dot" for x, y in points]
    for mark, point in named:
        text = mark.label
        if len(text) > _LONGEST_LABEL:  # Long labels tend to differ at their ends.
            text = f"{text[:12]}\N{HORIZONTAL ELLIPSIS}{text[13 - _LONGEST_LABEL :]}"
        places = _places(point, _LETTER * len(text), frame)
        free = [box for box in places if not _hits(box, taken)]
        if not free:
            continue
        costs = [math.dist(_nearest(box, point), point) + 25 * _hits(box, ink) for box in free]
        box = free[costs.index(min(costs))]
        taken.append(box)
        x, y = _nearest(box, point)
        leader = f"M{point[0]} {point[1]}L{x:.1f} {y:.1f}"
        yield (
            f'<g class="name" color="{colour(mark.series)}"><path d="{leader}"/>'
            f'<text x="{box[0] + 2:.1f}" y="{box[3] - 3:.1f}">{escape(text)}</text></g>'
        )


def _places(point: Point, width: float, frame: _Box) -> Iterator[_Box]:
    x, y = point
    for left in x + 8, x - 8 - width, max(frame[0], min(x - width / 2, frame[2] - width)):
        for step in range(-12, 13):
            top = y + (step - 0.5) * _LINE
            if frame[0] <= left <= frame[2] - width and frame[1] <= top <= frame[3] - _LINE:
                yield left, top, left + width, top + _LINE


def _nearest(box: _Box, point: Point) -> Point:
    return max(box[0], min(point[0], box[2])), max(box[1], min(point[1], box[3]))


def _hits(box: _Box, others: list[_Box]) -> int:
    return sum(box[0] < b[2] and b[0] < box[2] and box[1] < b[3] and b[1] < box[3] for b in others)


def _scale(
    ticks: list[float], start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    low = warp(ticks[0])
    high = warp(ticks[-1])
    return lambda value: round(start + (end - start) * (warp(value) - low) / (high - low), 1)


def _ticks(values: Sequence[float], least_step: float = 0) -> list[float]:
    """Round numbers that span the values."""
    low = min(values)
    high = max(values)
    if high - low <= 1e-9 * abs(high):
        high = low + 1
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = max(least_step, next(power * k for k in (1, 2, 5, 10) if 6 * power * k >= high - low))
    first = math.floor(low / step + 1e-9)
    last = math.ceil(high / step - 1e-9)
    return [step * index for index in range(first, last + 1)]


def _log_ticks(values: Sequence[float], most: int) -> list[float]:
    low = min(values) / 1.05
    high = max(values) * 1.05
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in (1, 2, 5), (1, 3), (1,):
        ticks = [step * 10.0**power for power in powers for step in steps]
        first = max(tick for tick in ticks if tick <= low)
        last = min(tick for tick in ticks if tick >= high)
        ticks = [tick for tick in ticks if first <= tick <= last]
        if len(ticks) <= most + 1:
            break
    return ticks
