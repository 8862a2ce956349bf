"""DSPy's requests as ours, and our replies and errors as DSPy's."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from .._checks import import_extra
from .._errors import ConfigurationError, ContextWindowError, LMTimeoutError, RateLimitError
from .._protocols import Echo, Json, Message, Reply, Request, Schema, ToolRequest, ToolSpec

dspy = import_extra("dspy", "dspy")
lm15 = import_extra("dspy.lm15", "dspy")
_as_openai = import_extra("dspy.clients.lm15_boundary", "dspy").request_kwargs


def our_request(request: Any, echoes: Mapping[str, Echo | None]) -> Request:
    """`echoes` has, by tool call, the reasoning that a provider must be shown again."""
    params: Json = _as_openai(request, "chat")
    if params.get("logprobs"):
        raise _unsupported("logprobs")
    if "max_completion_tokens" in params:  # our client knows each provider's name for it
        params["max_tokens"] = params.pop("max_completion_tokens")
    messages = [_message(message, echoes) for message in params.pop("messages")]
    tools = [_tool(tool) for tool in params.pop("tools", ())]
    # Some models refuse a forced call, so the one tool that is wanted is the only one offered.
    choice = params.pop("tool_choice", None)
    if isinstance(choice, dict) and "function" in choice:
        tools = [tool for tool in tools if tool.name == choice["function"]["name"]]
    form = params.pop("response_format", {})
    shape = form.get("json_schema")
    return Request(
        messages=messages,
        schema=shape and Schema(shape["schema"], bool(shape.get("strict")), json.dumps(shape)),
        any_json=form.get("type") == "json_object",
        tools=tools,
        params=params,
    )


def their_response(reply: Reply, model: str) -> Any:
    calls = [
        lm15.ToolCallPart(
            id=call.id or f"call_{uuid.uuid4().hex[:9]}", name=call.name, input=_loaded(call)
        )
        for call in reply.tool_calls
    ]
    counts = reply.tokens and {
        "input_tokens": reply.tokens.prompt,
        "output_tokens": reply.tokens.completion,
        "total_tokens": reply.tokens.prompt + reply.tokens.completion,
    }
    ending = "tool_call" if calls else "stop"
    return lm15.Response(
        id=None,
        model=model,
        message=lm15.Message.assistant([lm15.TextPart(reply.text), *calls]),
        finish_reason="length" if reply.cut_off else ending,
        usage=lm15.Usage(**counts or {}),
    )


def their_error(error: Exception) -> Exception:
    """So that a program's own `except dspy.ContextWindowExceededError` still works."""
    kinds: dict[type, Any] = {
        ContextWindowError: lm15.ContextLengthError,
        RateLimitError: lm15.RateLimitError,
        LMTimeoutError: lm15.TimeoutError,
    }
    theirs: Exception = kinds.get(type(error), lm15.ProviderError)(str(error))
    return theirs


def _message(message: Json, echoes: Mapping[str, Echo | None]) -> Message:
    content = message.get("content") or ""
    parts: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    texts = []
    images = list[str]()
    for part in parts:
        if part["type"] == "image_url":
            images.append(part["image_url"]["url"])
        elif part["type"] != "text":
            raise _unsupported(f"content of type {part['type']!r}")
        texts.append(part.get("text", f"[image {len(images)}]"))
    calls = [
        ToolRequest(call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls") or ()
    ]
    return Message(
        "system" if message["role"] == "developer" else message["role"],
        "".join(texts),
        images=images,
        tool_calls=calls,
        tool_call_id=message.get("tool_call_id", ""),
        echo=echoes.get(calls[0].id) if calls else None,
    )


def _tool(tool: Json) -> ToolSpec:
    if "function" not in tool:
        raise _unsupported(f"the provider's built-in tool {tool.get('type')!r}")
    spec = tool["function"]
    return ToolSpec(spec["name"], spec.get("description") or "", spec["parameters"])


def _loaded(call: ToolRequest) -> Json:
    try:
        arguments = json.loads(call.arguments or "{}")
    except ValueError:
        arguments = None
    # DSPy's own mark for unreadable arguments. The tool refuses it, and the model is told.
    return arguments if isinstance(arguments, dict) else {"partial_json": call.arguments}


def _unsupported(what: str) -> ConfigurationError:
    return ConfigurationError(f"This DSPy program uses {what}, which manyways does not support.")
