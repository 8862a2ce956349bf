"""The one source of instrumentation: a tree of spans, and the events within them."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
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
    # Takes the dollars of each `record_cost`, which belong to no request's span.
    on_cost: Callable[[float], None] | None = None


settings = _Settings()
# The id for the next outermost call, where a server has one that its client knows.
given_call_id: ContextVar[str] = ContextVar("manyways.call_id", default="")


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
        opened = Span(kind=kind, name=name, path=(name,), subject=subject, started=now())
        parent = current().span
        if parent:
            if number is None:
                number = len(parent.children)
            opened.path = _path(parent.path, name, number)
            opened.call_id = parent.call_id
            parent.children.append(opened)
        else:
            opened.call_id = given_call_id.get() or os.urandom(8).hex()
        self._opened = opened
        self._scope = enter(span=opened, **changes)
        self._traced = settings.tracer(opened) if settings.tracer else None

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
        data = event.as_dict(content=settings.content) | _owner()
        _log.debug("%s", json.dumps(data), extra={"event": data})


def for_logs(error: BaseException) -> str:
    """An error's message may quote a prompt or a reply, so by default it is left out."""
    if settings.content:
        return error_text(error)
    status = f" ({error.status})" if isinstance(error, LMError) and error.status else ""
    return f"{type(error).__name__}{status}"


def tenant_label() -> str | None:
    tenant = current().tenant
    return None if tenant is None else str(tenant)


def _owner() -> dict[str, str | None]:
    at = current().span
    call_id = at.call_id if at else given_call_id.get()
    return {"call_id": call_id or None, "tenant": tenant_label()}


def _add_owner(record: logging.LogRecord) -> bool:
    """Say whose call a record is about, unless the application has used these names itself."""
    for name, value in _owner().items():
        vars(record).setdefault(name, value)
    return True


# A logger's filter does not see the records of its children, so each has its own.
_log.addFilter(_add_owner)
logging.getLogger("manyways").addFilter(_add_owner)
