"""A reply in each of the three wire formats: as one body, and as the events of a stream."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from .._protocols import Json, Tokens, finish_reason

_PIECE = 16


def _pieces(text: str) -> list[str]:
    return [text[i : i + _PIECE] for i in range(0, len(text), _PIECE)]


def _openai_usage(tokens: Tokens, prompt: str, completion: str) -> Json:
    cache = {"cached_tokens": tokens.cached, "cache_write_tokens": tokens.cache_writes}
    return {
        prompt: tokens.prompt,
        completion: tokens.completion,
        "total_tokens": tokens.prompt + tokens.completion,
        f"{prompt}_details": cache,
        f"{completion}_details": {"reasoning_tokens": 0},
    }


def _chat(message: Json, tokens: Tokens, cut_off: bool) -> Json:
    finish = finish_reason(cut_off, message.get("tool_calls"))
    return {
        "object": "chat.completion",
        "created": 0,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": _openai_usage(tokens, "prompt_tokens", "completion_tokens"),
    }


def _chat_events(body: Json) -> Iterator[Json | None]:
    (choice,) = body["choices"]
    head = {**body, "object": "chat.completion.chunk", "usage": None}
    deltas: list[Json] = [{"role": "assistant"}]
    deltas += [{"content": piece} for piece in _pieces(choice["message"]["content"] or "")]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        opening = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        deltas.append({"tool_calls": [opening]})
        for piece in _pieces(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield from (head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas)
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield head | {"choices": [], "usage": body["usage"]}
    yield None


def _responses(message: Json, tokens: Tokens, cut_off: bool) -> Json:
    output: list[Json] = [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls", ())
    ]
    if message["content"] is not None:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        output = [{"type": "message", "role": "assistant", "content": [part]}]
    return {
        "object": "response",
        "created_at": 0,
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "output": [
            {"id": f"item-{i}", "status": "completed", **item} for i, item in enumerate(output)
        ],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _openai_usage(tokens, "input_tokens", "output_tokens"),
    }


def _responses_events(body: Json) -> Iterator[Json | None]:
    begun: Json = body | {"status": "in_progress", "output": [], "usage": None}
    events: list[Json] = [{"type": "created", "response": begun}]
    for index, item in enumerate(body["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            (part,) = item["content"]
            events.append({"type": "output_item.added", **at, "item": item | {"content": []}})
            at |= {"content_index": 0, "logprobs": []}
            events.append({"type": "content_part.added", **at, "part": part | {"text": ""}})
            kind = "output_text.delta"
            text = part["text"]
        else:
            events.append({"type": "output_item.added", **at, "item": item | {"arguments": ""}})
            kind = "function_call_arguments.delta"
            text = item["arguments"]
        events += [{"type": kind, **at, "delta": piece} for piece in _pieces(text)]
        events.append({"type": "output_item.done", **at, "item": item})
    events.append({"type": body["status"], "response": body})
    for number, event in enumerate(events):
        yield event | {"type": f"response.{event['type']}", "sequence_number": number}


def _anthropic(message: Json, tokens: Tokens, cut_off: bool) -> Json:
    blocks: list[Json] = []
    for call in message.get("tool_calls", ()):
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        with contextlib.suppress(ValueError):  # a script may send broken ones on purpose
            arguments = json.loads(arguments)
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    ending = "tool_use" if blocks else "end_turn"
    return {
        "type": "message",
        "role": "assistant",
        "content": blocks or [{"type": "text", "text": message["content"]}],
        "stop_reason": "max_tokens" if cut_off else ending,
        "usage": {
            "input_tokens": tokens.prompt - tokens.cached - tokens.cache_writes,
            "output_tokens": tokens.completion,
            "cache_read_input_tokens": tokens.cached,
            "cache_creation_input_tokens": tokens.cache_writes,
        },
    }


def _anthropic_events(body: Json) -> Iterator[Json | None]:
    usage = body["usage"] | {"output_tokens": 1}
    yield {
        "type": "message_start",
        "message": body | {"content": [], "stop_reason": None, "usage": usage},
    }
    for index, block in enumerate(body["content"]):
        if block["type"] == "text":
            empty: Json = {"text": ""}
            kind = "text_delta"
            key = "text"
            text = block["text"]
        else:
            empty = {"input": {}}
            kind = "input_json_delta"
            key = "partial_json"
            text = block["input"]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for piece in _pieces(text if isinstance(text, str) else json.dumps(text)):
            yield {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": kind, key: piece},
            }
        yield {"type": "content_block_stop", "index": index}
    written = {"output_tokens": body["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": written}
    yield {"type": "message_stop"}


FORMATS: dict[str, tuple[Callable[[Json, Tokens, bool], Json], Callable[[Json], Iterator[Any]]]] = {
    "chat": (_chat, _chat_events),
    "responses": (_responses, _responses_events),
    "anthropic": (_anthropic, _anthropic_events),
}
ROUTES = {"/chat/completions": "chat", "/responses": "responses", "/messages": "anthropic"}


def api_at(path: str) -> str | None:
    return next((api for route, api in ROUTES.items() if path.endswith(route)), None)
