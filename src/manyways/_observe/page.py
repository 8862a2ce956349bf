"""A waterfall as HTML. It has no script, and loads nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from .markup import in_frame, whole_page


@dataclass(frozen=True)
class Line:
    depth: int
    label: str
    kind: str
    status: str
    # As shares of the whole call: when it began, left the queue, and ended.
    edges: tuple[float, float, float]
    seconds: float
    note: str
    # Titled texts: the exact prompt and reply.
    texts: list[tuple[str, str]]


_STYLE = """
:root { color-scheme: light dark; --soft: color-mix(in srgb, currentColor 8%, transparent) }
body { font: 14px/1.4 system-ui, sans-serif; margin: 16px; background: Canvas }
h1 { font-size: 16px; margin: 0 0 4px }
p { margin: 0 0 10px; opacity: .8 }
p i { position: static; display: inline-block; width: 18px; margin: 0 4px -1px 12px }
.row { display: grid; grid-template-columns: 26% 1fr 56px 24%; gap: 10px; padding: 2px 4px }
.row > * { overflow: hidden; white-space: nowrap; text-overflow: ellipsis }
.time { text-align: right; font-variant-numeric: tabular-nums }
summary { cursor: pointer } summary:hover, [open] > summary { background: var(--soft) }
summary > :first-child { text-decoration: underline dotted }
.track { position: relative }
i { position: absolute; top: 4px; height: 12px; min-width: 2px; background: #8a94a6 }
i.request { background: #2f7ed8 } i.queued { background: #e9b949; min-width: 0 }
i.passed { background: #2e9e5b } i.failed { background: #d64545 }
i.cancelled { opacity: .4; border-right: 3px solid CanvasText; box-sizing: border-box }
dl { margin: 4px 0 10px 24px } dt { font-weight: 600; margin-top: 6px } dd { margin: 0 }
pre { margin: 0; padding: 6px; background: var(--soft) }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
"""
_KEY = {
    "queued": "queued",
    "in flight": "request",
    "passed": "passed",
    "failed": "failed",
    "cancelled": "request cancelled",
}


def document(title: str, lines: Sequence[Line]) -> str:
    key = "".join(f'<i class="{classes}"></i>{name}' for name, classes in _KEY.items())
    rows = "\n".join(map(_row, lines))
    return whole_page(title, _STYLE, f"<p>Click an underlined row for its text.{key}</p>{rows}")


def frame(title: str, lines: Sequence[Line]) -> str:
    return in_frame("Waterfall", document(title, lines), min(600, 130 + 24 * len(lines)))


def _row(line: Line) -> str:
    start, sent, end = line.edges
    outcome = "passed" if line.note.endswith("passed") else line.status
    cells = (
        f'<span style="padding-left: {14 * line.depth}px">{escape(line.label)}</span>'
        '<span class="track">'
        f'<i class="queued" style="left: {start:.2%}; width: {sent - start:.2%}"></i>'
        f'<i class="{line.kind} {outcome}" style="left: {min(sent, 0.995):.2%}; '
        f'width: {end - sent:.2%}"></i></span>'
        f'<span class="time">{line.seconds:.2f} s</span><span>{escape(line.note)}</span>'
    )
    if not line.texts:
        return f'<div class="row">{cells}</div>'
    # A browser drops the first line break in <pre>, so it gets one to drop.
    texts = (f"<dt>{escape(t)}</dt><dd><pre>\n{escape(text)}</pre></dd>" for t, text in line.texts)
    return f'<details><summary class="row">{cells}</summary><dl>{"".join(texts)}</dl></details>'
