"""A scripted reply as an HTTP response, in the format in which it was asked for."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import ConfigurationError
from .._jsonable import jsonable
from .._models.params import output_cap
from .._protocols import Json, Tokens
from ._confidence import add_logprobs, decision
from ._formats import FORMATS
from ._script import FAULTS, Confident, Fault, Request, ToolCall


@dataclass
class Rendered:
    """An HTTP response. Status 0 stands for a dropped connection."""

    status: int
    headers: dict[str, str]
    chunks: list[bytes]


def count_tokens(value: Any) -> int:
    return math.ceil(len(json.dumps(value)) / 4)


def as_json(data: Any, status: int = 200) -> Rendered:
    return Rendered(status, _content("application/json"), [json.dumps(data).encode()])


def render(reply: Any, request: Request, count: Callable[[int], Tokens] | None = None) -> Rendered:
    """`count` gives the request's tokens from its reply's, where the server has a prompt cache."""
    scripted = reply if isinstance(reply, Confident) else Confident(reply)
    reply = scripted.reply
    if isinstance(reply, Exception):
        raise reply
    if isinstance(reply, Fault):
        return _render_fault(reply)
    if request.api == "decisions":
        tokens = _tokens(request, 0, count)
        return as_json(decision(scripted, request, tokens))
    message = _message(reply, request)
    limit = output_cap(request.body)
    cut = limit and _cut(message, limit)
    written = count_tokens(message)
    tokens = _tokens(request, min(written, limit or written), count)
    whole, as_events = FORMATS[request.api]
    body = {"id": f"reply-{request.index}", "model": request.body.get("model")}
    body |= whole(cut or message, tokens, bool(cut))
    if not cut:
        add_logprobs(body, scripted, request)
    if not request.body.get("stream"):
        return as_json(body)
    return Rendered(200, _content("text/event-stream"), list(map(_event, as_events(body))))


def _tokens(request: Request, written: int, count: Callable[[int], Tokens] | None) -> Tokens:
    if count:
        tokens = count(written)
    else:
        tokens = Tokens(prompt=count_tokens(request.messages), completion=written)
    request.tokens = tokens.prompt + tokens.completion
    return tokens


def _event(event: Json | None) -> bytes:
    if event is None:
        return b"data: [DONE]\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _message(reply: Any, request: Request) -> Json:
    if isinstance(reply, str | Mapping):
        text = reply if isinstance(reply, str) else json.dumps(jsonable(reply))
        return {"role": "assistant", "content": text}
    calls = reply if isinstance(reply, list | tuple) else [reply]
    if not all(isinstance(call, ToolCall) for call in calls):
        raise ConfigurationError(
            f"A scripted reply is a str, dict, ToolCall, Fault or exception; got {reply!r}."
        )
    tool_calls = [_call(call, f"call-{request.index}-{i}") for i, call in enumerate(calls)]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls}


def _cut(message: Json, limit: int) -> Json | None:
    """What a model would have written before it reached the limit, or None if it all fits."""
    text = message["content"] or ""
    arguments = "".join(call["function"]["arguments"] for call in message.get("tool_calls", ()))
    if len(text + arguments) <= 4 * limit:
        return None
    return {"role": "assistant", "content": text[: 4 * limit]}


def _call(call: ToolCall, default_id: str) -> Json:
    given = call.arguments
    arguments = given if isinstance(given, str) else json.dumps(jsonable(given or {}))
    return {
        "id": default_id if call.id is None else call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _render_fault(fault: Fault) -> Rendered:
    status, code, message = FAULTS[fault.kind]
    headers = _content("application/json")
    body = json.dumps({"error": {"message": fault.message or message, "code": code}})
    if fault.kind == "html_gateway":
        headers = _content("text/html")
        body = f"<html><title>{fault.message or message}</title>"
    if fault.retry_after is not None:
        headers["retry-after"] = str(math.ceil(fault.retry_after))
        headers["retry-after-ms"] = str(math.ceil(fault.retry_after * 1000))
    return Rendered(status, headers, [body.encode()])


def _content(kind: str) -> dict[str, str]:
    return {"content-type": kind}
