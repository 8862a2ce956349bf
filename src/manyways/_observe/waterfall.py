"""A finished call as a waterfall: its rows, for a terminal or as a page with no script."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from html import escape

from .._details import Attempt, Call, Span, details
from .._errors import InputError
from .._files import write_report
from .._prediction import Prediction
from .._prompting.messages import show, show_sent
from .._text import printable, shorten
from .._usage import dollars
from .markup import in_frame, whole_page

_BAR = 32
_INSTANT_SECONDS = 0.005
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


class Waterfall:
    """Print it, show it in a notebook, or `save` it as one HTML file."""

    def __init__(self, result: Prediction | BaseException) -> None:
        found = details(result)
        if found.span is None:
            raise InputError(
                "This has no run to show. Pass what a module returned or raised, or a prediction "
                "from a checkpoint that 0.3.0 or a later release wrote."
            )
        self._lines = list(_lines(found.span, found.span, 0))
        usage = found.usage
        parts = [f"{self._lines[0].seconds:.2f} s", f"{usage.requests} requests"]
        parts.append(f"{usage.prompt_tokens + usage.completion_tokens:,} tokens")
        if usage.estimated_cost is not None:
            parts.append(dollars(usage))
        self._title = f"{found.span.name}: {', '.join(parts)}"

    def __repr__(self) -> str:
        labels = [shorten(printable("  " * line.depth + line.label), 40) for line in self._lines]
        width = max(map(len, labels))
        rows = [
            f"{label:<{width}} |{_bar(line)}| {line.seconds:6.2f} s  {line.note}".rstrip()
            for label, line in zip(labels, self._lines, strict=True)
        ]
        return "\n".join([self._title, *rows, "(. queued, # in flight, = running, x cancelled)"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page. It holds every prompt and reply.

        Args:
            path: The file to write.
        """
        write_report(path, self._page())

    def _repr_html_(self) -> str:
        return in_frame("Waterfall", self._page(), min(600, 130 + 24 * len(self._lines)))

    def _page(self) -> str:
        key = "".join(f'<i class="{classes}"></i>{name}' for name, classes in _KEY.items())
        rows = "\n".join(map(_row, self._lines))
        body = f"<p>Click an underlined row for its text.{key}</p>{rows}"
        return whole_page(self._title, _STYLE, body)


def waterfall(result: Prediction | BaseException) -> Waterfall:
    """The attempts, nested calls and judges behind a prediction or an error, along a time axis.

    Args:
        result: What a module returned or raised, or a prediction from a checkpoint.
    """
    return Waterfall(result)


def _bar(line: Line) -> str:
    start, sent, end = (min(_BAR - 1, int(edge * _BAR)) for edge in line.edges)
    fill = "#" if line.kind == "request" else "="
    last = "x" if line.status == "cancelled" else fill
    return (" " * start + "." * (sent - start) + fill * (end - sent) + last).ljust(_BAR)


def _lines(span: Span, root: Span, depth: int) -> Iterator[Line]:
    # A predictor with a single request would only repeat that request's bar.
    alone = depth and span.kind == "module" and [c.kind for c in span.children] == ["request"]
    if alone and span.children[0].status == span.status:
        line = _line(span.children[0], root, depth)
        yield replace(line, label=f"{span.name} ({line.label})")
        return
    yield _line(span, root, depth)
    for child, generation in _as_tree(span.children):
        instant = child.ended is not None and child.ended - child.started < _INSTANT_SECONDS
        if not (child.kind == "reward" and instant and not child.children and not child.error):
            yield from _lines(child, root, depth + 1 + generation)


def _line(span: Span, root: Span, depth: int) -> Line:
    def share(time: float) -> float:
        whole = (root.ended or root.started) - root.started or 1
        return min(1, max(0, (time - root.started) / whole))

    ended = span.ended or root.ended or span.started
    sent = span.started
    label = " ".join(span.name.split())
    notes = []
    texts = []
    if isinstance(span.subject, Attempt):
        attempt = span.subject
        label = f"attempt {attempt.index}"
        if attempt.reward is not None:
            notes.append(f"reward {attempt.reward:g}{', passed' if attempt.passed else ''}")
        shown = {"prediction": attempt.prediction, "feedback": attempt.feedback}
        texts = [(title, show(value)) for title, value in shown.items() if value is not None]
    elif isinstance(span.subject, Call):
        call = span.subject
        sent = call.started
        if sent - span.started >= _INSTANT_SECONDS:
            notes.append(f"queued {sent - span.started:.2f} s")
        if call.cached:
            notes.append("cached")
        elif call.status == "completed" and not call.usage.unmetered:
            notes.append(f"{call.usage.prompt_tokens:,} + {call.usage.completion_tokens:,} tokens")
            if call.usage.cached_tokens:
                notes.append(f"{call.usage.cached_tokens:,} from the prompt cache")
        texts = list(_exchange(call, span))
    elif span.kind == "request":
        sent = ended
        notes = ["never sent"]
    elif span.kind == "tool":
        if "args" in span.subject:  # A checkpoint keeps neither.
            texts = [(key, show(span.subject.get(key))) for key in ("args", "observation")]
        if span.subject.get("failed"):
            notes.append("failed")
    if span.error:
        notes.append(type(span.error).__name__)
        texts.append(("error", str(span.error)))
    elif span.status == "cancelled":
        notes.append("cancelled")
    edges = share(span.started), share(sent), share(ended)
    seconds = ended - span.started
    return Line(depth, label, span.kind, span.status, edges, seconds, ", ".join(notes), texts)


def _as_tree(spans: list[Span]) -> Iterator[tuple[Span, int]]:
    """Each attempt after its parent, with the number of its ancestors."""
    begun = {id(span.subject) for span in spans if span.kind == "attempt"}
    below = defaultdict[int | None, list[Span]](list)
    for span in spans:
        parent = id(span.subject.parent) if span.kind == "attempt" else None
        below[parent if parent in begun else None].append(span)
    pending = [(span, 0) for span in reversed(below[None])]
    while pending:
        span, generation = pending.pop()
        yield span, generation
        pending += [(child, generation + 1) for child in reversed(below[id(span.subject)])]


def _exchange(call: Call, span: Span) -> Iterator[tuple[str, str]]:
    for message in call.messages:
        yield str(message.get("role", "item")), show_sent(message)
    if call.reply:
        yield "reply", call.reply
    for tool_call in getattr(span.notes.get("reply"), "tool_calls", ()):
        yield f"calls {tool_call.name}", tool_call.arguments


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
