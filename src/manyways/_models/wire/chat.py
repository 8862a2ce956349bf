"""OpenAI's Chat Completions, which most servers speak."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from ..._protocols import Json, Message, Reply, Request, Tokens, ToolRequest
from ..params import with_cap_named
from ..providers import Endpoint
from . import signed
from .common import (
    Marks,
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

PATH = "/chat/completions"
HEADERS: Mapping[str, str] = {}
KEY_HEADER: str | None = None

_KEPT = ("id", "model", "created", "service_tier", "system_fingerprint")
_OUT_OF_TOKENS = re.compile("length|max_\\w*tokens|token_limit")
# Other endings that are known to leave a reply unfinished.
_BROKEN_OFF = re.compile("max_|resource|abort|cancel|repetit|fail|malformed|timeout")


def unsupported(params: Json, endpoint: Endpoint) -> Collection[str]:
    return ()


def body(request: Request, endpoint: Endpoint, stream: bool, marks: Marks) -> Json:
    data: Json = {
        "model": endpoint.model,
        "messages": [
            _message(message, mark, endpoint, bool(request.tools))
            for message, mark in marks.place(request.messages)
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


def _as_given(message: Message, mark: Json, endpoint: Endpoint, has_tools: bool) -> Json:
    """The user's own turn, with what the provider needs back on it."""
    data = dict(message.raw or {})
    if mark and data.get("content"):
        *earlier, last = parts(message)
        data["content"] = [*earlier, mark | last]
    if message.role != "assistant":
        return data
    own = signed.carried(message, endpoint, PATH)
    return _with_reasoning(data, own if isinstance(own, dict) else {}, endpoint, has_tools)


def _message(message: Message, mark: Json, endpoint: Endpoint, has_tools: bool) -> Json:
    if message.raw:
        return _as_given(message, mark, endpoint, has_tools)
    data: Json = {"role": message.role, "content": message.text}
    if message.images or (mark and message.text):
        data["content"] = parts(message)
        data["content"][-1] |= mark
    if message.role == "tool":
        data["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        data["content"] = data["content"] or None
        data["tool_calls"] = [call.as_json() for call in message.tool_calls]
    if message.role != "assistant":
        return data
    return _with_reasoning(data, echoed(message, endpoint, PATH) or {}, endpoint, has_tools)


def _with_reasoning(turn: Json, own: Json, endpoint: Endpoint, has_tools: bool) -> Json:
    """Add the provider's `own` reasoning to a turn, or what it takes in place of that."""
    provider = endpoint.provider
    stand_in = provider.for_foreign_turn if has_tools else {}
    turn = {**stand_in, **turn, **signed.reasoning_in(own)}
    if turn.get("tool_calls"):
        originals: Iterator[Json] = chain(own.get("tool_calls") or (), repeat({}))
        calls = [call | signed.reasoning_in(next(originals)) for call in turn["tool_calls"]]
        # Gemini signs only the first of several calls, and wants the others back as they were.
        if not any(map(signed.reasoning_in, calls)):
            calls = [{**call, **provider.for_foreign_call} for call in calls]
        turn["tool_calls"] = calls
    return turn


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
            for key in ("content", "refusal", *signed.REASONING):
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
    at_index = [call for call in reversed(calls) if index in (None, call["index"])]
    with_id = [call for call in at_index if call_id and call["id"] == call_id]
    call = next(iter(with_id or at_index), None)
    # Indexes and ids are unreliable. A call begins with its name, once the one before is whole.
    if call is None or (function.get("name") and _is_another(call, function, call_id)):
        call = {"index": index, "id": "", "function": {"name": "", "arguments": []}}
        calls.append(call)
    call.update(signed.reasoning_in(part), id=call["id"] or call_id or "")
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
    # Some servers repeat the name in a last, empty piece.
    is_new = function.get("arguments") or call_id
    return bool(is_new and so_far[-1].rstrip()[-1:] in "}" and _objects("".join(so_far)))


def _objects(text: str) -> list[str]:
    """The JSON objects that are written one after another here. Empty if there is more."""
    found = []
    rest = text.strip()
    while rest.startswith("{"):
        try:
            _, end = json.JSONDecoder().raw_decode(rest)
        except ValueError:
            break
        found.append(rest[:end])
        rest = rest[end:].lstrip(", \t\r\n")
    return [] if rest else found


def _split(arguments: str) -> list[str]:
    objects = _objects(arguments)
    if len(objects) < 2:
        return [arguments]
    # Some servers open a call with {}, or close it by repeating it. Neither is another call.
    distinct = {json.dumps(json.loads(each), sort_keys=True): each for each in objects}
    return [each for value, each in distinct.items() if value != "{}"] or ["{}"]


def _separated(calls: list[Json]) -> list[Json]:
    """Split each call whose arguments are those of several, and give every call its own id."""
    separate: list[Json] = []
    for call in calls:
        function = call["function"]
        for number, arguments in enumerate(_split(arguments_text(function.get("arguments")))):
            call_id = call.get("id")
            if call_id and any(call_id == other.get("id") for other in separate):
                call_id = f"{call_id}_{len(separate)}"
            base = {} if number else call  # Only the first has the signature.
            separate.append(base | {"id": call_id, "function": function | {"arguments": arguments}})
    return separate


def reply(data: Json, endpoint: Endpoint) -> Reply:
    choice = data["choices"][0]
    message = choice["message"]
    calls = _separated([call for call in message.get("tool_calls") or () if "custom" not in call])
    if calls:
        message = message | {"tool_calls": calls}
    finish = str(choice.get("finish_reason") or "")
    if _OUT_OF_TOKENS.search(finish.lower()):
        finish = "length"
    filtered = "the provider's content filter" if finish == "content_filter" else None
    text = _text(message.get("content"))
    return Reply(
        text=text,
        logprobs=logprobs((choice.get("logprobs") or {}).get("content"), text),
        tool_calls=[
            ToolRequest(
                str(call["id"] or ""),
                str(call["function"].get("name") or ""),
                call["function"]["arguments"],
            )
            for call in calls
        ],
        cut_off=finish == "length" or bool(_BROKEN_OFF.search(finish.lower())),
        reasoning=_text(message.get("reasoning_content") or message.get("reasoning")),
        finish_reason=finish,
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
    if "cost" not in usage:
        return None
    shares = [usage["cost"]]
    if usage.get("is_byok"):
        shares.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    known = [part for part in shares if isinstance(part, int | float) and 0 <= part < math.inf]
    return float(sum(known)) if known == shares else None
