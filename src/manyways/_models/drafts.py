"""Replies that are still being written, for whoever watches a call's drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._details import Span
from .._runtime.scope import current
from .._runtime.tracing import emit
from ..events import TextDelta


class Drafted(NamedTuple):
    """Where a module's outputs are in a reply."""

    fields: Sequence[str]
    # The field that takes the whole text, if the reply is not JSON.
    prose: str | None = None
    # The tool whose arguments they are, if any.
    tool: str | None = None


@dataclass(eq=False)
class Writing:
    """One try's text, or the arguments of its one call. `span` ends when the try does."""

    drafted: Drafted
    span: Span | None
    tool: str
    pieces: list[str] = field(default_factory=list)
    size: int = 0


class Watcher:
    def __init__(self, drafted: Drafted, on_draft: Callable[[Writing], None]) -> None:
        self._drafted = drafted
        self._on_draft = on_draft
        self._writing = Writing(drafted, None, "")

    def on_text(self, piece: str) -> None:
        emit(TextDelta, text=piece)
        self._add("", piece)

    def on_arguments(self, tool: str, piece: str) -> None:
        self._add(tool or self._writing.tool, piece)

    def _add(self, tool: str, piece: str) -> None:
        # Each try has a span of its own, so a retry starts afresh.
        if self._writing.span is not current().span or self._writing.tool != tool:
            self._writing = Writing(self._drafted, current().span, tool)
        self._writing.pieces.append(piece)
        self._writing.size += len(piece)
        if piece and tool in ("", self._drafted.tool):
            self._on_draft(self._writing)
