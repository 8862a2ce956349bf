"""Our spans as OpenTelemetry's spans and metrics, by release 0.1 of its GenAI conventions."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from opentelemetry import context, metrics, propagate, trace

from .._details import Attempt, Call, Span
from .._models.params import output_cap
from .._prompting.messages import show
from .._protocols import Json, Message, Reply
from .._runtime.scope import current
from .._runtime.tracing import for_logs, settings, tenant_label

Attributes: TypeAlias = Iterator[tuple[str, Any]]

# For each kind of span: its operation, and the attribute that holds its name.
_OPERATIONS = {
    "module": ("invoke_workflow", "gen_ai.agent.name"),
    "agent": ("invoke_agent", "gen_ai.agent.name"),
    "request": ("chat", "gen_ai.request.model"),
    "tool": ("execute_tool", "gen_ai.tool.name"),
}
# The conventions' names for counts of tokens, and ours.
_TOKENS = {
    "input_tokens": "prompt",
    "output_tokens": "completion",
    "cache_read.input_tokens": "cached",
    "cache_write.input_tokens": "cache_writes",
    "reasoning.output_tokens": "reasoning",
}
# From 10 ms to 11 minutes. The SDK's own buckets are meant for milliseconds.
_SECONDS = [0.01 * 2**power for power in range(17)]


class Exporter:
    """Wraps each of our spans. It makes a span of OpenTelemetry's, and records metrics, or both."""

    def __init__(self, tracer_provider: Any, meter_provider: Any, by_tenant: bool) -> None:
        """Each provider may also be True for the global one, or False for none."""
        self._tracer = None
        if tracer_provider:
            given = None if tracer_provider is True else tracer_provider
            self._tracer = trace.get_tracer("manyways", tracer_provider=given)
        self.metrics = None
        if meter_provider:
            given = None if meter_provider is True else meter_provider
            self.metrics = _Metrics(metrics.get_meter("manyways", meter_provider=given), by_tenant)

    @contextlib.contextmanager
    def __call__(self, span: Span) -> Iterator[None]:
        with _traced(self._tracer, span) if self._tracer else contextlib.nullcontext():
            try:
                yield
            finally:
                if self.metrics:
                    self.metrics.record(span)


@contextlib.contextmanager
def continuing(headers: Mapping[str, str]) -> Iterator[None]:
    """Make the block's spans part of the trace that these headers name."""
    # Middleware that has opened a span for this request has continued the trace already.
    if trace.get_current_span().get_span_context().is_valid:
        yield
        return
    token = context.attach(propagate.extract(headers))
    try:
        yield
    finally:
        context.detach(token)


@contextlib.contextmanager
def _traced(tracer: trace.Tracer, span: Span) -> Iterator[None]:
    name = span.name
    if span.kind in _OPERATIONS:
        name = f"{_OPERATIONS[span.kind][0]} {name}"
    owner = {"manyways.call.id": span.call_id, "manyways.tenant": tenant_label()}
    with tracer.start_as_current_span(
        name,
        kind=trace.SpanKind.CLIENT if span.kind == "request" else trace.SpanKind.INTERNAL,
        attributes=_known(*_operation(span), *owner.items()),
        record_exception=False,  # Its message may quote a reply.
        set_status_on_exception=False,
    ) as exported:
        try:
            yield
        finally:
            if exported.is_recording():
                exported.set_attributes(_known(*_outcome(span), *_particulars(span)))
                if span.error:
                    exported.set_status(trace.StatusCode.ERROR, for_logs(span.error))


class _Metrics:
    def __init__(self, meter: metrics.Meter, by_tenant: bool) -> None:
        def seconds(name: str, about: str) -> metrics.Histogram:
            return meter.create_histogram(
                name, "s", about, explicit_bucket_boundaries_advisory=_SECONDS
            )

        self._by_tenant = by_tenant
        self._calls = seconds("gen_ai.invoke_agent.duration", "Outermost calls of modules.")
        self._tools = seconds("gen_ai.execute_tool.duration", "Calls of agents' tools.")
        self._requests = seconds("gen_ai.client.inference.duration", "Requests that were sent.")
        self._queued = seconds("manyways.queue.duration", "Waits for limits and budgets.")
        self._attempts = meter.create_counter("manyways.attempts", "{attempt}", "By outcome.")
        self._cost = meter.create_counter("manyways.cost", "{USD}", "Dollars spent.")
        self._tokens = {
            ours: meter.create_counter(f"gen_ai.client.inference.usage.{name}", "{token}")
            for name, ours in _TOKENS.items()
        }

    def record(self, span: Span) -> None:
        assert span.ended is not None
        labels = self._labels(*_operation(span))
        if span.kind == "request":
            self._request(span, labels | _known(*_server(span)))
        elif span.kind == "tool":
            self._tools.record(span.ended - span.started, labels | _known(*_outcome(span)))
        elif span.kind == "attempt":
            outcome = "passed" if span.subject.passed else span.status
            labels |= _known(("manyways.outcome", outcome), *_first_model(span))
            self._attempts.add(1, labels)
        elif span.kind in ("module", "agent") and current().span is None:
            labels |= _known(*_outcome(span), *_first_model(span))
            self._calls.record(span.ended - span.started, labels)

    def record_cost(self, dollars: float) -> None:
        self._cost.add(dollars, self._labels(("manyways.estimated", False)))

    def _labels(self, *pairs: tuple[str, Any]) -> dict[str, Any]:
        tenant = tenant_label() if self._by_tenant else None
        return _known(*pairs, ("manyways.tenant", tenant))

    def _request(self, span: Span, labels: dict[str, Any]) -> None:
        assert span.ended is not None
        call = span.subject
        ended = labels | _known(*_outcome(span))
        if call is None:  # It was refused or cancelled while it waited.
            self._queued.record(span.ended - span.started, ended)
            return
        if call.cached:
            return
        self._queued.record(call.started - span.started, labels)
        self._requests.record(span.ended - call.started, ended)
        tokens = getattr(span.notes.get("reply"), "tokens", None)
        for name, counter in self._tokens.items():
            if getattr(tokens, name, 0):
                counter.add(getattr(tokens, name), labels | {"gen_ai.token.modality": "unknown"})
        if call.usage.estimated_cost is not None:
            guessed = {"manyways.estimated": bool(call.usage.unmetered)}
            self._cost.add(call.usage.estimated_cost, labels | guessed)


def _known(*pairs: tuple[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in pairs if value is not None}


def _operation(span: Span) -> Attributes:
    if span.kind in _OPERATIONS:
        operation, key = _OPERATIONS[span.kind]
        yield "gen_ai.operation.name", operation
        yield key, span.name


def _outcome(span: Span) -> Attributes:
    yield "manyways.status", span.status
    if span.error:
        yield "error.type", type(span.error).__name__


def _first_model(span: Span) -> Attributes:
    models = (below.name for below in span.below() if below.kind == "request")
    yield "gen_ai.request.model", next(models, None)


def _server(span: Span) -> Attributes:
    endpoint = span.notes.get("endpoint")
    if endpoint:  # A user's own model has none.
        url = urlsplit(endpoint.base_url)
        yield "gen_ai.provider.name", endpoint.provider.telemetry_name
        yield "server.address", url.hostname
        yield "server.port", url.port or (443 if url.scheme == "https" else 80)


def _particulars(span: Span) -> Attributes:
    if isinstance(span.subject, Attempt):
        yield "manyways.attempt.index", span.subject.index
        yield "manyways.attempt.reward", span.subject.reward
    if span.kind == "request":
        yield from _server(span)
    if isinstance(span.subject, Call):
        yield from _request(span, span.subject)
    if span.kind == "request" and "reply" in span.notes:
        yield from _reply(span.notes["reply"], span.subject)
    if span.kind == "tool":
        yield "gen_ai.tool.type", "function"
        yield "gen_ai.tool.call.id", span.notes.get("id")
        if settings.content:
            yield "gen_ai.tool.call.arguments", show(span.subject.get("args"))
            yield "gen_ai.tool.call.result", show(span.subject.get("observation"))


def _request(span: Span, call: Call) -> Attributes:
    yield "manyways.queued", call.started - span.started
    yield "manyways.cached", call.cached
    yield "manyways.cost", call.usage.cost
    if call.usage.unmetered:
        yield "manyways.estimated_cost", call.usage.estimated_cost
    yield "gen_ai.request.max_tokens", output_cap(call.request)
    for name in "temperature", "top_p", "seed":
        value = call.request.get(name)
        if isinstance(value, float):
            value = float(value)  # Our defaults are a subclass, which an exporter may refuse.
        yield f"gen_ai.request.{name}", value
    response = call.response or {}
    yield "gen_ai.response.id", response.get("id")
    yield "gen_ai.response.model", response.get("model")
    if settings.content:
        yield "gen_ai.input.messages", json.dumps(list(map(_message, span.notes["messages"])))


def _reply(reply: Reply, call: Call) -> Attributes:
    finish = _finish_reason(reply)
    yield "gen_ai.response.finish_reasons", [finish]
    if reply.tokens and not call.cached:
        for name, ours in _TOKENS.items():
            yield f"gen_ai.usage.{name}", getattr(reply.tokens, ours)
    if settings.content:
        said = _message(Message("assistant", reply.text, tool_calls=reply.tool_calls))
        yield "gen_ai.output.messages", json.dumps([said | {"finish_reason": finish}])


def _finish_reason(reply: Reply) -> str:
    if reply.refusal:
        return "content_filter"
    if reply.cut_off:
        return "length"
    return "tool_call" if reply.tool_calls else "stop"


def _message(message: Message) -> Json:
    parts: list[Json] = []
    if message.role == "tool":
        answer = {"id": message.tool_call_id, "response": message.text}
        parts.append({"type": "tool_call_response", **answer})
    elif message.text:
        parts.append({"type": "text", "content": message.text})
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]
    return {"role": message.role, "parts": parts}
