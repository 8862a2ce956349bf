"""A reply in each of the three wire formats: as one body, and as the events of a stream."""

import contextlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .._openai_api import completion, response, response_events
from .._protocols import Json, Tokens

_PIECE = 16


def _pieces(text: str) -> list[str]:
    return [text[i : i + _PIECE] for i in range(0, len(text), _PIECE)]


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
    ending = {name: value for name, value in choice.items() if name != "message"}
    yield head | {"choices": [{**ending, "delta": {}}]}
    yield head | {"choices": [], "usage": body["usage"]}
    yield None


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
    so_far = {"content": [], "stop_reason": None, "usage": body["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": body | so_far}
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
            delta = {"type": kind, key: piece}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    written = {"output_tokens": body["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": written}
    yield {"type": "message_stop"}


FORMATS: dict[str, tuple[Callable[[Json, Tokens, bool], Json], Callable[[Json], Iterator[Any]]]] = {
    "chat": (completion, _chat_events),
    "responses": (response, partial(response_events, split=_pieces)),
    "anthropic": (_anthropic, _anthropic_events),
}
ROUTES = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "anthropic",
    "/decisions": "decisions",
}


def api_at(path: str) -> str | None:
    return next((api for route, api in ROUTES.items() if path.endswith(route)), None)
