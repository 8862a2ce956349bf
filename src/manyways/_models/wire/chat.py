"""OpenAI's Chat Completions, which most servers speak."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..._protocols import Json, Message, Reply, Request, Tokens, ToolRequest
from ..endpoint import Endpoint
from ..params import with_cap_named
from .common import (
    arguments_text,
    count,
    echo,
    echoed,
    logprobs,
    parts,
    response_format,
    tier_of,
    top_logprobs,
)
from .marks import Marks

PATH = "/chat/completions"
HEADERS: Mapping[str, str] = {}
KEY_HEADER: str | None = None

# What a provider needs to see again. The rest of its message may be refused as input.
_REASONING = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
_KEPT = ("id", "model", "created", "service_tier", "system_fingerprint")
# Servers have many words for a reply that ended well, so it is the bad endings that are known.
_CUT_OFF = re.compile(
    "length|max_|token_limit|resource|abort|cancel|repetit|fail|malformed|timeout"
)


def body(request: Request, endpoint: Endpoint, stream: bool, marks: Marks) -> Json:
    data: Json = {
        "model": endpoint.model,
        "messages": [
            _as_given(m.raw, mark) if m.raw else _message(m, mark, endpoint, bool(request.tools))
            for m, mark in marks.place(request.messages)
        ],
        **marks.options(),
        **top_logprobs(request),
    }
    if request.schema or request.any_json:
        data["response_format"] = response_format(request)
    if request.tools:
        data["tools"] = [
            t.raw or {"type": "function", "function": t.as_json()} for t in request.tools
        ]
    if endpoint.provider.api == "responses":  # OpenAI's own, where an account may keep prompts
        data["store"] = False
    if stream:
        data.update(stream=True, stream_options={"include_usage": True})
    return data | with_cap_named(request.params, endpoint.provider.cap)


def _as_given(raw: Json, mark: Json) -> Json:
    content = raw.get("content")
    if not (mark and content):
        return raw
    *earlier, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**raw, "content": [*earlier, mark | last]}


def _part(kind: str, value: str) -> Json:
    if kind == "pdf":
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": value}}
    if kind == "image":
        return {"type": "image_url", "image_url": {"url": value}}
    return {"type": "text", "text": value}


def _message(message: Message, mark: Json, endpoint: Endpoint, has_tools: bool) -> Json:
    data: Json = {"role": message.role, "content": message.text}
    if message.images or (mark and message.text):
        data["content"] = [_part(*part) for part in parts(message, endpoint)]
        data["content"][-1] |= mark
    if message.role == "tool":
        data["tool_call_id"] = message.tool_call_id
    own = echoed(message, endpoint, PATH) or {}
    if message.role == "assistant":
        data.update(endpoint.provider.for_foreign_turn if has_tools else {}, **_reasoning(own))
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
    return _text((_first_choice(event).get("delta") or {}).get("content"))


def new_arguments(event: Json) -> list[tuple[str, str]]:
    calls = (_first_choice(event).get("delta") or {}).get("tool_calls") or ()
    functions = [call.get("function") or {} for call in calls]
    return [(f.get("name") or "", arguments_text(f.get("arguments") or "")) for f in functions]


def _first_choice(event: Json) -> Json:
    return next((choice for choice in event.get("choices") or () if not choice.get("index")), {})


def has_begun(event: Json) -> bool:
    return bool(event.get("choices"))


def is_last(event: Json) -> bool:
    return event.get("done") is True


def assemble(events: Sequence[Json]) -> Json | None:
    pieces: dict[str, list[Any]] = {}
    calls: list[Json] = []
    head: Json = {}
    tokens: list[Json] = []
    finish = None
    usage = None
    for event in events:
        head.update({key: event[key] for key in _KEPT if event.get(key)})
        usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or usage
        error = (event.get("x_groq") or {}).get("error")
        if error:
            return {"error": error}
        choice = _first_choice(event)
        if choice:
            tokens += (choice.get("logprobs") or {}).get("content") or ()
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
    message = {key: _join(key, each) for key, each in pieces.items()}
    for call in calls:
        call.pop("index")
        call["function"]["arguments"] = "".join(call["function"]["arguments"])
    message.update(role="assistant", tool_calls=calls)
    whole: Json = {"message": message, "finish_reason": finish}
    if tokens:
        whole["logprobs"] = {"content": tokens}
    return {**head, "choices": [whole], "usage": usage}


def _join(key: str, pieces: list[Any]) -> Any:
    if key == "reasoning_details":
        return _merged([item for piece in pieces for item in piece])
    return pieces[-1] if key == "extra_content" else "".join(map(_text, pieces))


def _merged(fragments: list[Json]) -> list[Json]:
    """OpenRouter streams each block of reasoning in fragments, and takes only whole ones back."""
    groups: dict[Any, list[Json]] = {}
    for number, fragment in enumerate(fragments):
        key = (fragment["index"], fragment.get("type")) if "index" in fragment else number
        groups.setdefault(key, []).append(fragment)
    blocks = []
    for group in groups.values():
        block = group[0] | {key: value for each in group for key, value in each.items() if value}
        for name in block.keys() & {"text", "summary", "data"}:
            block[name] = "".join(each.get(name) or "" for each in group)
        blocks.append(block)
    return blocks


def _add_to_call(calls: list[Json], part: Json) -> None:
    function = part.get("function") or {}
    index = part.get("index")
    call_id = part.get("id")
    call = next((c for c in reversed(calls) if index in (None, c["index"])), None)
    # Indexes and ids are unreliable. A call begins with its name, once the one before is whole.
    if call is None or (function.get("name") and _is_another(call, function, call_id)):
        call = {"index": index, "id": "", "function": {"name": "", "arguments": []}}
        calls.append(call)
    call.update(_reasoning(part), id=call["id"] or call_id or "")
    call["function"]["name"] = function.get("name") or call["function"]["name"]
    if function.get("arguments"):
        call["function"]["arguments"].append(arguments_text(function["arguments"]))


def _is_another(call: Json, function: Json, call_id: str | None) -> bool:
    if call["function"]["name"] != function["name"]:
        return bool(call["function"]["name"])
    if call_id and call_id == call["id"]:
        return False
    so_far = call["function"]["arguments"]
    if not so_far:
        return bool(call_id and call["id"] and not function.get("arguments"))
    try:
        return so_far[-1].rstrip().endswith("}") and isinstance(json.loads("".join(so_far)), dict)
    except ValueError:
        return False


def reply(data: Json, endpoint: Endpoint) -> Reply:
    choice = data["choices"][0]
    message = choice["message"]
    finish = choice.get("finish_reason")
    filtered = "the provider's content filter" if finish == "content_filter" else None
    text = _text(message.get("content"))
    return Reply(
        text=text,
        logprobs=logprobs((choice.get("logprobs") or {}).get("content"), text),
        tool_calls=[
            ToolRequest(
                str(call.get("id") or ""),
                str(call["function"].get("name") or ""),
                arguments_text(call["function"].get("arguments")),
            )
            for call in message.get("tool_calls") or ()
            if "custom" not in call
        ],
        cut_off=bool(_CUT_OFF.search(str(finish).lower())),
        reasoning=_text(message.get("reasoning_content") or message.get("reasoning")),
        finish_reason=str(finish or ""),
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
        billed_cost=_charge(usage),
    )


def _charge(usage: Json) -> float | None:
    """OpenRouter's own figure. With the user's own key, the upstream provider bills its part."""
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost")
    shares = [usage.get("cost"), *([upstream] if usage.get("is_byok") else [])]
    known = [part for part in shares if isinstance(part, int | float) and 0 <= part < math.inf]
    return float(sum(known)) if known == shares else None
