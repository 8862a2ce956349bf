"""The one source of instrumentation: a tree of spans, and the events within them."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._details import Span
from .._errors import LMError
from .._text import error_text
from ..events import Event
from .loops import now
from .scope import current, enter

_log = logging.getLogger("manyways.events")


@dataclass
class _Settings:
    content: bool = False
    # Wraps each span, as OpenTelemetry must to make its own span current.
    tracer: Callable[[Span], contextlib.AbstractContextManager[Any]] | None = None


settings = _Settings()


class span:
    """Open a span below the current one, and make these changes to the scope inside it.

    A generator would be shorter, but its objects would burden the collector for the whole call.
    """

    __slots__ = ("_opened", "_scope", "_traced")

    def __init__(
        self,
        kind: str,
        name: str,
        subject: Any = None,
        *,
        number: int | None = None,
        **changes: Any,
    ) -> None:
        parent, path = current().span, (name,)  # type: Span | None, tuple[str, ...]
        if parent:
            path = _path(parent.path, name, len(parent.children) if number is None else number)
        self._opened = Span(kind=kind, name=name, path=path, subject=subject, started=now())
        if parent:
            parent.children.append(self._opened)
        self._scope = enter(span=self._opened, **changes)
        self._traced = settings.tracer(self._opened) if settings.tracer else None

    def __enter__(self) -> Span:
        if self._traced:
            self._traced.__enter__()
        self._scope.__enter__()
        return self._opened

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        opened = self._opened
        if isinstance(error, Exception | None):  # anything else leaves it cancelled
            opened.error = opened.error or error
            opened.status = "failed" if opened.error else "completed"
        opened.ended = now()
        self._scope.__exit__()
        if self._traced:
            self._traced.__exit__(kind, error, traceback)


@functools.lru_cache(maxsize=4096)
def _path(parent: tuple[str, ...], name: str, number: int) -> tuple[str, ...]:
    """Calls of one program have the same paths, and can share them."""
    return (*parent, f"{name}[{number}]")


def emit(kind: Callable[..., Event], at: Span | None = None, /, **fields: Any) -> None:
    scope = current()
    logged = _log.isEnabledFor(logging.DEBUG)
    if not scope.listeners and not logged:
        return
    at = at or scope.span
    event = kind(path=at.path if at else (), time=now(), **fields)
    for listener in scope.listeners:
        listener(event)
    if logged and event.type != "text_delta":
        data = event.as_dict(content=settings.content)
        _log.debug("%s", json.dumps(data), extra={"event": data})


def for_logs(error: BaseException) -> str:
    """An error's message may quote a prompt or a reply, so by default it is left out."""
    if settings.content:
        return error_text(error)
    status = f" ({error.status})" if isinstance(error, LMError) and error.status else ""
    return f"{type(error).__name__}{status}"
