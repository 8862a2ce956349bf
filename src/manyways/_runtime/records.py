"""A request's entries: in the tree of spans, in the details of calls, and in budgets."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._details import Call, Span
from .._errors import ConfigurationError, Error
from .._protocols import Json, ModelDescription, Request, Tokens
from .._usage import Usage
from ..events import RequestFinished
from .budget import Charge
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
    system = body.get("system") or body.get("instructions")
    messages = [{"role": "system", "content": system}] if system else []
    messages += body.get("messages") or body.get("input") or []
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


def is_stopping() -> bool:
    backlog = current().backlog
    return backlog is not None and backlog.stopping


def refuse_if_stopping() -> None:
    """A batch that is stopping waits for the replies that it has paid for, and buys no more."""
    if is_stopping():
        raise Error("The run is stopping, so this request was not sent.", permanent=True)


def caps_cost() -> bool:
    return any("cost" in account.caps for account in current().accounts)


def price_for_budget(model: ModelDescription, tokens: Tokens) -> float:
    cost = model.cost(tokens)
    if cost is None:
        raise ConfigurationError(
            f"The budget caps cost, but the price of {model} is not known. Give the model "
            "price=(input, output) in Python, or --price IN OUT, in dollars for a million tokens."
        )
    return cost


async def reserve(model: ModelDescription, estimate: Tokens) -> Charge | None:
    """Wait until the budgets have room for a request. None if no budget counts it."""
    scope = current()
    if not any(account.caps for account in scope.accounts):
        return None
    cost = price_for_budget(model, estimate) if caps_cost() else 0.0
    charge = Charge(scope.accounts, scope.rank, estimate.prompt + estimate.completion, cost)
    await charge.wait_for_room()
    return charge


def usage_of(model: ModelDescription, tokens: Tokens) -> Usage:
    return Usage(
        requests=1,
        prompt_tokens=tokens.prompt,
        completion_tokens=tokens.completion,
        cached_tokens=tokens.cached,
        reasoning_tokens=tokens.reasoning,
        cost=model.cost(tokens),
    )


def queue_times(span: Span) -> Iterator[float]:
    """How long each request below this span waited to be sent."""
    if span.kind == "request" and span.subject:
        yield max(0.0, span.subject.started - span.started)
    for child in span.children:
        yield from queue_times(child)
