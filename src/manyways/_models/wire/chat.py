"""OpenAI's Chat Completions, which most servers speak."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..._protocols import Json, Message, Reply, Request, Tokens, ToolCall
from ..endpoint import Endpoint
from ..params import with_cap_named
from .common import arguments_text, count, echo, echoed, tier_of
from .marks import Marks

PATH = "/chat/completions"
HEADERS: Mapping[str, str] = {}
KEY_HEADER: str | None = None

# What a provider needs to see again. The rest of its message may be refused as input.
_REASONING = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
_KEPT = ("id", "model", "created", "service_tier", "system_fingerprint")
_CUT_OFF = ("length", "insufficient_system_resource", "model_length", "abort")


def body(request: Request, endpoint: Endpoint, stream: bool, marks: Marks) -> Json:
    data: Json = {
        "model": endpoint.model,
        "messages": [_message(m, mark, endpoint) for m, mark in marks.place(request.messages)],
        **marks.options(),
    }
    if schema := request.schema:
        form = {"name": "output", "schema": schema.json, "strict": schema.strict}
        data["response_format"] = {"type": "json_schema", "json_schema": form}
    elif request.any_json:
        data["response_format"] = {"type": "json_object"}
    if request.tools:
        data["tools"] = [{"type": "function", "function": t.as_json()} for t in request.tools]
    if stream:
        data.update(stream=True, stream_options={"include_usage": True})
    return data | with_cap_named(request.params, endpoint.provider.cap)


def _message(message: Message, mark: Json, endpoint: Endpoint) -> Json:
    data: Json = {"role": message.role, "content": message.text}
    if message.images or (mark and message.text):
        images = [{"type": "image_url", "image_url": {"url": url}} for url in message.images]
        data["content"] = [*images, {"type": "text", "text": message.text, **mark}]
    if message.role == "tool":
        data["tool_call_id"] = message.answers
    own = echoed(message, endpoint, PATH) or {}
    if message.role == "assistant":
        data.update(endpoint.provider.for_foreign_turn, **_reasoning(own))
    if message.tool_calls:
        originals = own.get("tool_calls") or []
        data["content"] = data["content"] or None
        data["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
                **_reasoning(
                    originals[i] if i < len(originals) else endpoint.provider.for_foreign_call
                ),
            }
            for i, call in enumerate(message.tool_calls)
        ]
    return data


def _reasoning(data: Mapping[str, Any]) -> Json:
    return {key: data[key] for key in _REASONING if data.get(key) is not None}


def new_text(event: Json) -> str:
    return "".join(
        _text(c["delta"].get("content")) for c in (event.get("choices") or ())[:1] if c.get("delta")
    )


def has_begun(event: Json) -> bool:
    return bool(event.get("choices"))


def is_last(event: Json) -> bool:
    return event.get("done") is True


def assemble(events: Sequence[Json]) -> Json | None:
    pieces: dict[str, list[Any]] = {}
    calls: list[Json] = []
    head: Json = {}
    finish, usage = None, None
    for event in events:
        head.update({key: event[key] for key in _KEPT if event.get(key)})
        usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or usage
        for choice in (event.get("choices") or [])[:1]:
            if choice.get("error"):
                return {"choices": [choice]}
            finish = choice.get("finish_reason") or finish
            delta = choice.get("delta") or {}
            for key in ("content", "refusal", *_REASONING):
                if delta.get(key) is not None:
                    pieces.setdefault(key, []).append(delta[key])
            for part in delta.get("tool_calls") or ():
                _add_to_call(calls, part)
    if not finish and not any(map(is_last, events)):
        return None
    message = {key: _join(key, parts) for key, parts in pieces.items()}
    for call in calls:
        call.pop("index")
        call["function"]["arguments"] = "".join(call["function"]["arguments"])
    message.update(role="assistant", tool_calls=calls)
    return {**head, "choices": [{"message": message, "finish_reason": finish}], "usage": usage}


def _join(key: str, parts: list[Any]) -> Any:
    if key == "reasoning_details":
        return [item for part in parts for item in part]
    return parts[-1] if key == "extra_content" else "".join(map(_text, parts))


def _add_to_call(calls: list[Json], part: Json) -> None:
    function, index, call_id = part.get("function") or {}, part.get("index"), part.get("id")
    call = next((c for c in reversed(calls) if index in (None, c["index"])), None)
    # Gemini gives no index, or 0 for every call; a new id or name then starts the next one.
    if call is None or (
        call_id != call["id"] if call_id and call["id"] else index is None and function.get("name")
    ):
        call = {"index": index, "id": "", "function": {"name": "", "arguments": []}}
        calls.append(call)
    call.update(_reasoning(part), id=call_id or call["id"])
    call["function"]["name"] = function.get("name") or call["function"]["name"]
    if function.get("arguments"):
        call["function"]["arguments"].append(arguments_text(function["arguments"]))


def reply(data: Json, endpoint: Endpoint) -> Reply:
    choice = data["choices"][0]
    message, finish = choice["message"], choice.get("finish_reason")
    filtered = "the provider's content filter" if finish == "content_filter" else None
    return Reply(
        text=_text(message.get("content")),
        tool_calls=[
            ToolCall(
                str(call.get("id") or ""),
                str(call["function"].get("name") or ""),
                arguments_text(call["function"].get("arguments")),
            )
            for call in message.get("tool_calls") or ()
        ],
        cut_off=finish in _CUT_OFF,
        refusal=_text(message.get("refusal")) or filtered,
        tokens=_tokens(data.get("usage"), tier_of(data, endpoint)),
        echo=echo(message, endpoint, PATH),
    )


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content or () if part.get("type", "text") == "text")


def _tokens(usage: Any, tier: str) -> Tokens | None:
    if not usage:
        return None
    prompt = count(usage, "prompt_tokens")
    # Gemini may leave thinking out of completion_tokens, but not out of the total.
    completion = max(count(usage, "completion_tokens"), count(usage, "total_tokens") - prompt)
    return Tokens(
        prompt=prompt,
        completion=completion,
        cached=count(usage, "prompt_tokens_details", "cached_tokens")
        or count(usage, "prompt_cache_hit_tokens")
        or count(usage, "cached_tokens"),
        cache_writes=count(usage, "prompt_tokens_details", "cache_write_tokens"),
        reasoning=count(usage, "completion_tokens_details", "reasoning_tokens"),
        tier=tier,
        charge=_charge(usage),
    )


def _charge(usage: Json) -> float | None:
    """OpenRouter's own figure. With the user's own key, the upstream provider bills its part."""
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost")
    parts = [usage.get("cost"), *([upstream] if usage.get("is_byok") else [])]
    known = [part for part in parts if isinstance(part, int | float) and 0 <= part < math.inf]
    return float(sum(known)) if known == parts else None
