"""Our spans as OpenTelemetry's, by the GenAI semantic conventions."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace

from .._details import Attempt, Call, Span
from .._models.params import output_cap
from .._prompting.messages import show
from .._protocols import Json, Message
from .._runtime.tracing import for_logs, settings

_OPERATIONS = {
    "module": "invoke_workflow",
    "agent": "invoke_agent",
    "request": "chat",
    "tool": "execute_tool",
}
_NAME_KEYS = {
    "module": "gen_ai.workflow.name",
    "agent": "gen_ai.agent.name",
    "request": "gen_ai.request.model",
    "tool": "gen_ai.tool.name",
}


class Tracer:
    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("manyways", tracer_provider=provider)

    @contextlib.contextmanager
    def __call__(self, span: Span) -> Iterator[None]:
        name = span.name
        attributes = {}
        operation = _OPERATIONS.get(span.kind)
        if operation:
            name = f"{operation} {span.name}"
            attributes = {"gen_ai.operation.name": operation, _NAME_KEYS[span.kind]: span.name}
        with self._tracer.start_as_current_span(
            name,
            kind=trace.SpanKind.CLIENT if span.kind == "request" else trace.SpanKind.INTERNAL,
            attributes=attributes,
            record_exception=False,  # its message may quote a reply
            set_status_on_exception=False,
        ) as exported:
            try:
                yield
            finally:
                if exported.is_recording():
                    exported.set_attributes({k: v for k, v in _outcome(span) if v is not None})
                    if span.error:
                        exported.set_status(trace.StatusCode.ERROR, for_logs(span.error))


def _outcome(span: Span) -> Iterator[tuple[str, Any]]:
    yield "manyways.status", span.status
    yield "error.type", type(span.error).__name__ if span.error else None
    attempt = span.subject
    if isinstance(attempt, Attempt):
        yield "manyways.attempt.index", attempt.index
        yield "manyways.attempt.reward", attempt.reward
    if span.kind == "request":
        yield from _request(span)
    if span.kind == "tool":
        yield "gen_ai.tool.type", "function"
        yield "gen_ai.tool.call.id", span.notes.get("id")
        if settings.content:
            yield "gen_ai.tool.call.arguments", show(span.subject.get("args"))
            yield "gen_ai.tool.call.result", show(span.subject.get("observation"))


def _request(span: Span) -> Iterator[tuple[str, Any]]:
    endpoint = span.notes.get("endpoint")
    if endpoint:  # a user's own model has none
        url = urlsplit(endpoint.base_url)
        yield "gen_ai.provider.name", endpoint.provider.telemetry_name
        yield "server.address", url.hostname
        yield "server.port", url.port or (443 if url.scheme == "https" else 80)
    call = span.subject
    if not isinstance(call, Call):  # it never left the queue
        return
    yield "manyways.queued", call.started - span.started
    yield "manyways.cached", call.cached
    yield "manyways.cost", call.usage.cost
    yield "gen_ai.request.max_tokens", output_cap(call.request)
    for name in "temperature", "top_p", "seed":
        value = call.request.get(name)
        yield f"gen_ai.request.{name}", float(value) if isinstance(value, float) else value
    response = call.response or {}
    yield "gen_ai.response.id", response.get("id")
    yield "gen_ai.response.model", response.get("model")
    reply = span.notes.get("reply")
    if reply:
        finish = "length" if reply.cut_off else "tool_call" if reply.tool_calls else "stop"
        yield "gen_ai.response.finish_reasons", [finish]
        if settings.content:
            said = _message(Message("assistant", reply.text, tool_calls=reply.tool_calls))
            yield "gen_ai.output.messages", json.dumps([said | {"finish_reason": finish}])
    if call.status == "completed" and not call.usage.unmetered:
        yield "gen_ai.usage.input_tokens", call.usage.prompt_tokens
        yield "gen_ai.usage.output_tokens", call.usage.completion_tokens
        yield "gen_ai.usage.cache_read.input_tokens", call.usage.cached_tokens
        yield "gen_ai.usage.reasoning.output_tokens", call.usage.reasoning_tokens
    if settings.content:
        yield "gen_ai.input.messages", json.dumps(list(map(_message, span.notes["messages"])))


def _message(message: Message) -> Json:
    if message.role == "tool":
        parts = [
            {"type": "tool_call_response", "id": message.tool_call_id, "response": message.text}
        ]
    else:
        parts = [{"type": "text", "content": message.text}] if message.text else []
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]
    return {"role": message.role, "parts": parts}
