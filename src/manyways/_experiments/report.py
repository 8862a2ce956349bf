"""A report: a title and a list of blocks, shown in a terminal, on a page or in a notebook.

Blocks hold plain text, which is escaped here. The page has no script, and loads nothing.
"""

import json
import math
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, Literal

from .._errors import ConfigurationError
from .._files import write_report
from .._observe.markup import in_frame, whole_page
from .._text import printable
from .plot import PLOT_STYLE, Mark, key, plot

_WIDTH = 96
_VIEWPORT = '<meta name="viewport" content="width=device-width">'
_STYLE = """
:root { color-scheme: light dark; --soft: color-mix(in srgb, currentColor 14%, transparent) }
body { font: 14px/1.4 system-ui, sans-serif; margin: 16px auto; padding: 0 16px; max-width: 860px }
body { background: Canvas; overflow-wrap: anywhere }
h1 { font-size: 19px } h2 { font-size: 16px; margin: 28px 0 4px } p { margin: 6px 0 }
ul { padding-left: 18px } li { margin: 4px 0 }
pre { padding: 10px; background: var(--soft); white-space: pre-wrap; user-select: all }
.key span { display: inline-block; margin-right: 16px } .scrolls { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
table { margin: 8px 0; overflow-wrap: normal } tr { border-top: 1px solid var(--soft) }
tr:first-child, tr.more { border: 0 } tr.more td:first-child { padding-left: 1em }
th, td { padding: 3px 12px 3px 0; text-align: left; vertical-align: top }
.figures :is(th, td) + * { text-align: right } .figures td + td { white-space: nowrap }
.figures td:first-child { min-width: 7em } .examples td { overflow-wrap: anywhere; min-width: 5em }
.plots { display: grid; gap: 0 24px; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }
.plots section { display: flex; flex-direction: column } .small { margin-top: auto }
.narrow { display: none }
@media (max-width: 600px) {
  .narrow { display: block } .wide { display: none } table { font-size: 12px }
  th, td { padding-right: 6px } .figures td + td { white-space: normal }
}
"""


class Block:
    def text(self) -> str:
        """What a terminal shows, which is nothing for a block that only the page has."""
        return ""

    def html(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Heading(Block):
    words: str

    def html(self) -> str:
        return f"<h2>{escape(self.words)}</h2>"


@dataclass(frozen=True)
class Paragraph(Block):
    words: str

    def text(self) -> str:
        return textwrap.fill(self.words, _WIDTH, break_long_words=False, break_on_hyphens=False)

    def html(self) -> str:
        return f"<p>{escape(self.words)}</p>"


@dataclass(frozen=True)
class Code(Block):
    source: str

    def text(self) -> str:
        return textwrap.indent(self.source, "    ")

    def html(self) -> str:
        return f"<pre>{escape(self.source)}</pre>"


@dataclass(frozen=True)
class Notes(Block):
    notes: Sequence[str]

    def text(self) -> str:
        items = [textwrap.fill(f"- {note}", _WIDTH, subsequent_indent="  ") for note in self.notes]
        return "\n".join(items)

    def html(self) -> str:
        items = "".join(f"<li>{escape(note)}</li>" for note in self.notes)
        return f"<ul>{items}</ul>"


@dataclass(frozen=True)
class Table(Block):
    """A header, then lines of a label and figures. An indented label belongs to the line above."""

    lines: Sequence[Sequence[str]]

    def text(self) -> str:
        first, *widths = (max(map(len, column)) for column in zip(*self.lines, strict=True))
        return "\n".join(
            "   ".join([label.ljust(first), *map(str.rjust, values, widths)]).rstrip()
            for label, *values in self.lines
        )

    def html(self) -> str:
        return _table(self.lines, "figures")


@dataclass(frozen=True)
class Examples(Block):
    """A header, then lines of free text. A terminal shows the first 3, and the page 50."""

    lines: Sequence[Sequence[str]]

    def text(self) -> str:
        header, *lines = self.lines
        width = max(map(len, header))
        examples = [
            "\n".join(f"  {name:{width}}  {cell}" for name, cell in zip(header, line, strict=True))
            for line in lines[:3]
        ]
        return "\n\n".join(examples)

    def html(self) -> str:
        return _table(self.lines[:51], "examples")


@dataclass(frozen=True)
class Legend(Block):
    """The name of each series, in its colour."""

    names: Sequence[str]

    def html(self) -> str:
        keys = "".join(f"<span>{key(*each)}</span>" for each in enumerate(self.names))
        return f'<p class="key">{keys}</p>'


@dataclass(frozen=True, kw_only=True)
class Plot(Block):
    """A plot as wide as the page. With nothing to draw, it says `otherwise`."""

    title: str
    caption: str
    marks: Sequence[Mark]
    x_label: str
    y_label: str
    x_scale: Literal["plain", "whole", "log"] = "plain"
    y_from_zero: bool = True
    legend: Sequence[str] = ()
    otherwise: str = ""

    def html(self) -> str:
        # Text scales with its picture, so a phone gets a narrower picture and not a smaller one.
        return self.section({"wide": (780, 440), "narrow": (366, 440)})

    def section(self, sizes: dict[str, tuple[int, int]]) -> str:
        pictures = []
        for name, size in sizes.items():
            svg = plot(self.marks, self.x_label, self.y_label, self.x_scale, self.y_from_zero, size)
            if svg:
                pictures.append(f'<div class="{name}">{svg}</div>')
        caption = Paragraph(self.caption if pictures else self.otherwise)
        parts = [Heading(self.title).html(), caption.html(), Legend(self.legend).html(), *pictures]
        return f"<section>{''.join(parts)}</section>"


@dataclass(frozen=True)
class SmallPlots(Block):
    """Plots side by side."""

    plots: Sequence[Plot]

    def html(self) -> str:
        sections = "".join(each.section({"small": (366, 264)}) for each in self.plots)
        return f'<div class="plots">{sections}</div>'


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]

    def text(self) -> str:
        parts = [block.text() for block in (Paragraph(self.title), *self.blocks)]
        return printable("\n\n".join(filter(None, parts)))

    def html(self) -> str:
        body = "".join(block.html() for block in self.blocks)
        return whole_page(self.title, _STYLE + PLOT_STYLE, body, head=_VIEWPORT)


class Reportable:
    """A result that can be printed, shown in a notebook and saved."""

    def _document(self) -> Document:
        raise NotImplementedError

    def _data(self) -> dict[str, Any]:
        """What the JSON file holds, with its `format`."""
        raise NotImplementedError

    def as_dict(self) -> dict[str, Any]:
        """The figures as JSON types. No prompt or reply is among them."""
        # JSON has no infinity, which a reward or an interval may be.
        data: dict[str, Any] = json.loads(json.dumps(self._data()), parse_constant=lambda _: None)
        return data

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that loads nothing, or its figures as JSON.

        Args:
            path: A `.html` or `.json` file.
        """
        path = Path(path).expanduser()
        if check_suffix(path) == ".json":
            write_report(path, json.dumps(self.as_dict()) + "\n")
        else:
            write_report(path, self._document().html())

    def __repr__(self) -> str:
        return self._document().text()

    def _repr_html_(self) -> str:
        return in_frame("Report", self._document().html(), 900)


def check_suffix(path: Path) -> str:
    if path.suffix.lower() not in (".json", ".html"):
        raise ConfigurationError(f"A report is saved as .html or .json; got {path.name!r}.")
    return path.suffix.lower()


def figure(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    rounded = abs(float(f"{value:.3g}"))
    decimals = max(0, 2 - math.floor(math.log10(rounded)))
    return f"{value:,.{decimals}f}"


def score_name(metric: object) -> str:
    name = getattr(metric, "__name__", "")
    return f"Score ({name})" if name.isidentifier() else "Score"


def _table(lines: Sequence[Sequence[str]], kind: str) -> str:
    header = "".join(f"<th>{escape(cell)}</th>" for cell in lines[0])
    rows = [f"<tr>{header}</tr>"]
    for line in lines[1:]:
        opening = '<tr class="more">' if line[0].startswith(" ") else "<tr>"
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in line)
        rows.append(f"{opening}{cells}</tr>")
    return f'<div class="scrolls"><table class="{kind}">{"".join(rows)}</table></div>'
