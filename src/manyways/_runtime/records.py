"""A request's entries: in the tree of spans, and in the details of calls."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from .._checks import number
from .._details import Call, Span
from .._errors import ConfigurationError, Error
from .._protocols import Json, ModelDescription, Request, Tokens
from .._usage import Usage
from ..events import RequestFinished
from .budget import within_deadline
from .loops import Signal, now
from .rank import parked
from .scope import current, using
from .tracing import emit, settings, span

# Set while a user's own model is answering. It takes back the entry that was made for that model.
outer_entry: ContextVar[Callable[[], None] | None] = ContextVar(
    "manyways.outer_entry", default=None
)
# The names of the user's functions and modules that are running, the innermost last.
_code_names: ContextVar[tuple[str, ...]] = ContextVar("manyways.code_names", default=())
_on_finish: ContextVar[list[Callable[[], None]] | None] = ContextVar(
    "manyways.on_finish", default=None
)


class Work:
    """The block of a call or a batch. Only the outermost one has anything to do when it ends."""

    __slots__ = ("_callbacks", "_is_outermost")

    def __enter__(self) -> Self:
        self._callbacks: list[Callable[[], None]] = []
        self._is_outermost = _on_finish.get() is None
        if self._is_outermost:
            _on_finish.set(self._callbacks)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._is_outermost:
            _on_finish.set(None)

    def finish(self) -> None:
        """Say that it will not be run again."""
        while self._callbacks:
            self._callbacks.pop()()


def when_finished(callback: Callable[[], None]) -> None:
    """Call back once the outermost call or batch has finished, and will not be run again."""
    callbacks = _on_finish.get()
    if callbacks is not None:
        callbacks.append(callback)


def withdraw_outer_entry() -> bool:
    """Whether a user's model is around this request, which is then counted in its place."""
    withdraw = outer_entry.get()
    if withdraw:
        withdraw()
    return withdraw is not None


@contextmanager
def request_span(model: ModelDescription, request: Request) -> Iterator[Span]:
    """A request's span, from when it joins the queue."""
    withdraw_outer_entry()
    with span("request", model.name) as opened:
        opened.notes["messages"] = request.messages
        try:
            yield opened
        finally:
            if not settings.tracer:  # only it reads these later, and a batch keeps every span
                calls = getattr(opened.notes.get("reply"), "tool_calls", None)
                opened.notes = {"reply": opened.notes["reply"]} if calls else {}
            call = opened.subject
            if call:
                opened.error = call.error
                emit(
                    RequestFinished,
                    model=call.model,
                    status=call.status,
                    usage=call.usage,
                    queued=call.started - opened.started,
                    seconds=now() - call.started,
                )


def record(model: ModelDescription, body: Json) -> Call:
    """Enter a request in the details of every call and attempt around it."""
    scope = current()
    if scope.steering.shared is None:
        messages = messages_in(body)
    else:
        # Attempts often send equal bodies, of which only one copy is kept.
        latest = scope.steering.made.get(None)
        if latest is None or latest[0] != body:
            latest = body, messages_in(body)
            scope.steering.made[None] = latest
        body, messages = latest
    call = Call(model=model.name, messages=messages, request=body, started=now())
    if scope.span:
        scope.span.subject = call
    for ledger in scope.ledgers:
        ledger.append(call)
    return call


def messages_in(body: Json) -> list[Json]:
    """The conversation in a body of any wire format."""
    system = body.get("system") or body.get("instructions")
    messages = [{"role": "system", "content": system}] if system else []
    turns = body.get("messages") or body.get("input") or []
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    return messages + turns


def record_cost(dollars: float) -> None:
    """Count money that the running module, tool or reward has spent outside manyways.

    It is added to the call's usage and to every budget around it. Under a `cost` budget, each
    later call of that function or module reserves the most that it has recorded, and starts only
    if that fits.

    Args:
        dollars: What was spent. Record 0 to say that the work was free.
    """
    cost = number("dollars", dollars, least=0)
    if math.isinf(cost):
        raise ConfigurationError("dollars must be finite.")
    record_elsewhere(Usage(cost=cost))
    names = _code_names.get()
    for account in current().accounts:
        account.add_cost(names[-1] if names else "", cost)
    if settings.on_cost:
        settings.on_cost(cost)


async def wait_for_running_code(name: str) -> None:
    """Wait while calls that are running have reserved the cost that this one would record."""
    scope = current()
    around = _code_names.get()

    def must_wait() -> bool:
        # The code around this call cannot end before it does, so it must not be waited for.
        return any(
            account.is_held_by_running_code(name) and not any(map(account.recorded.get, around))
            for account in scope.accounts
        )

    if not must_wait():
        return
    signal = Signal()
    for account in scope.accounts:
        account.waiters.add(signal)
    try:
        with within_deadline(scope.accounts), parked(scope.rank):
            while must_wait():
                await signal.wait()
                signal.clear()
    finally:
        for account in scope.accounts:
            account.waiters.discard(signal)


@contextmanager
def foreign_code(is_whole: bool) -> Iterator[None]:
    """The block in which a user's function or `forward` runs, and may spend what we cannot see.

    If it is a whole attempt or a whole call, and nothing in it was counted, its cost is unknown.
    """
    scope = current()
    name = scope.span.name if scope.span else ""
    for account in scope.accounts:
        account.check_recorded_cost()
    for account in scope.accounts:
        account.count_running(name, 1)
    has_run = True
    try:
        with using(_code_names, (*_code_names.get(), name)):
            yield
    except Error:
        has_run = False
        raise
    except BaseException:
        # A request that was still in the queue has cost nothing.
        has_run = not (scope.span and scope.span.children)
        raise
    finally:
        for account in scope.accounts:
            account.count_running(name, -1)
        if is_whole and has_run and not scope.ledgers[-1]:
            record_elsewhere(Usage(unmetered=1))
    if is_whole and scope.ledgers[-1][-1].usage == Usage(unmetered=1):
        for account in scope.accounts:
            account.warn_of_unseen_cost()


def record_elsewhere(usage: Usage) -> None:
    time = now()
    call = Call(
        model="", messages=[], request={}, status="completed", usage=usage, started=time, ended=time
    )
    for ledger in current().ledgers:
        ledger.append(call)


def is_stopping() -> bool:
    backlog = current().backlog
    return backlog is not None and backlog.stopping


def refuse_if_stopping() -> None:
    """A batch that is stopping waits for the replies that it has paid for, and buys no more."""
    if is_stopping():
        raise Error("The run is stopping, so this request was not sent.", permanent=True)


def usage_of(model: ModelDescription, tokens: Tokens) -> Usage:
    cost = model.cost(tokens)
    return Usage(
        requests=1,
        prompt_tokens=tokens.prompt,
        completion_tokens=tokens.completion,
        cached_tokens=tokens.cached,
        reasoning_tokens=tokens.reasoning,
        cost=cost,
        unpriced=int(cost is None),
    )


def queue_times(span: Span) -> Iterator[float]:
    """How long each request below this span waited to be sent."""
    if span.kind == "request" and span.subject:
        yield max(0.0, span.subject.started - span.started)
    for child in span.children:
        yield from queue_times(child)
