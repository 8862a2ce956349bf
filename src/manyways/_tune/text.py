"""A report in a terminal."""

import textwrap

from .._compare.table import aligned, bullets
from .summary import Summary

_MISSES_SHOWN = 3


def document(summary: Summary) -> str:
    parts = [
        textwrap.fill(summary.recommendation(), 96),
        f"    {summary.choice.code}",
        "\n".join([summary.heading(), "", *aligned(summary.table())]),
        textwrap.fill(summary.ceilings(), 96),
    ]
    if summary.results.misses:
        said, misses = summary.misses(_MISSES_SHOWN)
        lines = [
            f"  Row {row}: {asked}\n    picked {a}\n    right  {b}" for row, asked, a, b in misses
        ]
        parts.append("\n".join([said, *lines]))
    return "\n\n".join([*parts, "\n".join(bullets(summary.notes()))])
