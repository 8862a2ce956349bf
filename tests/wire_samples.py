"""Replies in each wire format, each checked against its SDK's own types as it is built."""

import functools
import json
from collections.abc import Iterator

import httpx
from anthropic import types as anthropic
from anthropic.types.message_create_params import MessageCreateParams
from openai.types import chat, responses
from openai.types.chat.completion_create_params import CompletionCreateParams
from openai.types.responses.response_create_params import (
    ResponseCreateParams,
    ResponseCreateParamsBase,
)
from pydantic import TypeAdapter

import manyways as mw

ADAPTERS = {}
# The oldest OpenAI SDK that we allow is older than this parameter. Newer ones check it.
UNKNOWN_TO_SDK = {"prompt_cache_options"} - ResponseCreateParamsBase.__annotations__.keys()


def checked(kind, data):
    if kind not in ADAPTERS:
        ADAPTERS[kind] = TypeAdapter(kind)
    return _unrolled(ADAPTERS[kind].validate_python(data))


def _unrolled(value):
    """The SDKs' Iterable fields are validated only as they are read."""
    if isinstance(value, dict):
        return {key: _unrolled(item) for key, item in value.items()}
    return [_unrolled(item) for item in value] if isinstance(value, list | Iterator) else value


def check_request(api, body):
    kinds = {
        "chat": CompletionCreateParams,
        "responses": ResponseCreateParams,
        "anthropic": MessageCreateParams,
    }
    assert checked(kinds[api], body).keys() == body.keys() - UNKNOWN_TO_SDK


def event_stream(events):
    texts = [e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in events]
    body = ": keep-alive\n\n" + "".join(f"data: {text}\n\n" for text in texts)
    return httpx.Response(200, text=body, headers={"content-type": "text/event-stream"})


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def chat_reply(text, call, cut_off):
    head = {"id": "c", "created": 0, "model": "m"}
    usage = {
        "prompt_tokens": 1000,
        "completion_tokens": 50,
        "total_tokens": 1050,
        "prompt_tokens_details": {"cached_tokens": 600},
        "completion_tokens_details": {"reasoning_tokens": 30},
    }
    message = {"role": "assistant", "content": text, "reasoning_content": "OPAQUE"}
    deltas = [{"reasoning_content": half} for half in halves("OPAQUE")]
    deltas += [{"content": half} for half in halves(text or "")]
    if call:
        part = {"id": "id1", "type": "function", "extra_content": {"signature": "SIGNED"}}
        message["tool_calls"] = [part | {"function": {"name": call[0], "arguments": call[1]}}]
        deltas.append({"tool_calls": [part | {"index": 0, "function": {"name": call[0]}}]})
        for half in halves(call[1]):
            deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": half}}]})
    finish = {"index": 0, "finish_reason": "length" if cut_off else "stop"}
    plain = head | {"object": "chat.completion", "usage": usage}
    plain["choices"] = [finish | {"message": message}]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [finish | {"delta": {}}]}, {"choices": [], "usage": usage}]
    events = [head | {"object": "chat.completion.chunk"} | event for event in events]
    checked(chat.ChatCompletion, plain)
    checked(list[chat.ChatCompletionChunk], events)
    return plain, [*events, "[DONE]"]


def responses_reply(text, call, cut_off):
    output = [{"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "OPAQUE"}]
    for words, phase in ("Let me see. SIGNED", "commentary"), (text, "final_answer"):
        if words:
            content = [{"type": "output_text", "text": words, "annotations": []}]
            message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
            output.append(message | {"content": content, "phase": phase})
    if call:
        function = {"name": call[0], "arguments": call[1]}
        output.append({"type": "function_call", "id": "f", "call_id": "id1", **function})
    plain = {
        **{"id": "r", "created_at": 0, "model": "m", "object": "response", "output": output},
        **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None},
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "usage": {
            **{"input_tokens": 1000, "output_tokens": 50, "total_tokens": 1050},
            "input_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 30},
        },
    }
    events = [
        {"type": "response.output_item.done", "item": item, "output_index": i}
        for i, item in enumerate(output)
    ]
    events.append({"type": f"response.{plain['status']}", "response": plain | {"output": []}})
    events = [event | {"sequence_number": i} for i, event in enumerate(events)]
    checked(responses.Response, plain)
    checked(list[responses.ResponseStreamEvent], events)
    return plain, events


def anthropic_reply(text, call, cut_off):
    thinking = [{"type": "thinking_delta", "thinking": half} for half in halves("OPAQUE")]
    signature = {"type": "signature_delta", "signature": "SIGNED"}
    parts = [
        (
            {"type": "thinking"},
            {"thinking": "OPAQUE", "signature": "SIGNED"},
            [*thinking, signature],
        )
    ]
    if text:
        deltas = [{"type": "text_delta", "text": half} for half in halves(text)]
        parts.append(({"type": "text"}, {"text": text}, deltas))
    if call:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(call[1])]
        start = {"type": "tool_use", "id": "id1", "name": call[0]}
        parts.append((start, {"input": json.loads(call[1])}, deltas))
    usage = {"input_tokens": 400, "cache_read_input_tokens": 600, "output_tokens": 1}
    final = {"output_tokens": 50, "output_tokens_details": {"thinking_tokens": 30}}
    stop = {"stop_reason": "max_tokens" if cut_off else "end_turn"}
    head = {"id": "m", "type": "message", "role": "assistant", "model": "m"}
    plain = head | stop | {"content": [a | b for a, b, _ in parts], "usage": usage | final}
    events = [{"type": "message_start", "message": head | {"content": [], "usage": usage}}]
    for i, (start, rest, deltas) in enumerate(parts):
        empty = start | {key: type(value)() for key, value in rest.items()}
        events.append({"type": "content_block_start", "index": i, "content_block": empty})
        events += [{"type": "content_block_delta", "index": i, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": i})
    events += [{"type": "message_delta", "delta": stop, "usage": final}, {"type": "message_stop"}]
    checked(anthropic.Message, plain)
    checked(list[anthropic.RawMessageStreamEvent], events)
    return plain, events


@functools.cache
def sample(api, text=None, call=None, cut_off=False):
    """The plain body, and the events of the same reply streamed. Copy them to change them."""
    build = {"chat": chat_reply, "responses": responses_reply, "anthropic": anthropic_reply}[api]
    return build(text, call, cut_off)


def response(api, stream, **reply):
    plain, events = sample(api, **reply)
    return event_stream(events) if stream else httpx.Response(200, json=plain)


def served(*responses, model="m", **options):
    """A model that gives these responses in turn, and then the last again."""
    bodies = []

    def answer(request):
        bodies.append(json.loads(request.content))
        response = responses[min(len(bodies), len(responses)) - 1]
        return response(request) if callable(response) else response

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    options = {"base_url": "http://fake.invalid/v1", "api_key": "k", "price": (1, 1), **options}
    mw.configure(lm=mw.LM(model, http_client=client, **options))
    return bodies


def streamed(*deltas, last=None):
    events = [delta if "choices" in delta else {"choices": [{"delta": delta}]} for delta in deltas]
    events.append(last or {"choices": [{"delta": {}, "finish_reason": "stop"}]})
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return httpx.Response(200, text=text, headers={"content-type": "text/event-stream"})


def claude(text, stop="end_turn", **more):
    return httpx.Response(
        200, json={"content": [{"type": "text", "text": text}], "stop_reason": stop, **more}
    )
