"""A request's entries: in the tree of spans, and in the details of calls."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._details import Call, Span
from .._errors import Error
from .._protocols import Json, ModelDescription, Request, Tokens
from .._usage import Usage
from ..events import RequestFinished
from .loops import now
from .scope import current
from .tracing import emit, settings, span


@contextmanager
def request_span(model: ModelDescription, request: Request) -> Iterator[Span]:
    """A request's span, from when it joins the queue."""
    withdraw = current().withdraw
    if withdraw:
        withdraw()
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
    messages = messages_in(body)
    scope = current()
    if scope.steering.shared is not None:
        if scope.steering.made.get(None, (None,))[0] != body:
            scope.steering.made[None] = body, messages
        body, messages = scope.steering.made[None]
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
    return messages + (body.get("messages") or body.get("input") or [])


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
