"""Anthropic's Messages API."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..._errors import InputError
from ..._protocols import (
    Json,
    Message,
    Reply,
    Request,
    Tokens,
    ToolRequest,
    ToolSpec,
    finish_reason,
)
from ..._text import map_subschemas
from ..params import with_cap_named
from ..providers import Endpoint
from . import signed
from .common import (
    UNNAMED_FILE,
    Marks,
    arguments_text,
    count,
    echo,
    echoed,
    parts,
    region_of,
    response_format,
    tier_of,
    unaccepted,
)

PATH = "/messages"
# Later versions refuse a temperature on every model.
HEADERS: Mapping[str, str] = {"anthropic-version": "2023-06-01"}
KEY_HEADER: str | None = "x-api-key"

DEFAULT_MAX_TOKENS = 16_000

# The prompt still states these, and the reply is checked against them locally.
_REFUSED_KEYWORDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)
# The parts of a block that arrive in pieces.
_STREAMED = {"text", "thinking", "signature", "partial_json"}
_WHOLE = (None, "end_turn", "stop_sequence", "tool_use", "refusal")
_ONLY_OPENAIS = (
    *("seed", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"),
    *("user", "safety_identifier", "store", "verbosity", "prediction", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_SAMPLING = ("temperature", "top_p", "top_k")
_UP_TO_4_6 = r"claude-(?:[23]|\w+-4(?:[-.][0-6])?(?:-\d{8})?(?![-.]?\d))"
# Later models refuse every parameter of sampling.
_TAKES_SAMPLING = re.compile(_UP_TO_4_6)
# These refuse a system message in mid-conversation, or accept it and pay it no heed.
_SYSTEM_ONLY_AT_TOP = re.compile(
    rf"{_UP_TO_4_6}|claude-(?:opus-4[-.]7|sonnet-5(?:-\d{{8}})?)(?![-.]?\d)"
)


def unsupported(params: Json, endpoint: Endpoint) -> Collection[str]:
    names = set(_ONLY_OPENAIS)
    if endpoint.provider.always_takes_seed:
        names.remove("seed")
    if endpoint.provider.api == "anthropic" or "claude" in endpoint.model:
        thinking = params.get("thinking")
        is_thinking = isinstance(thinking, dict) and thinking.get("type") != "disabled"
        if is_thinking or not _TAKES_SAMPLING.search(endpoint.model):
            names.update(_SAMPLING)
        elif "temperature" in params:  # It takes one or the other.
            names.add("top_p")
    return names


def body(request: Request, endpoint: Endpoint, stream: bool, marks: Marks) -> Json:
    params = with_cap_named(request.params, "max_tokens")
    system, turns = _conversation(request, endpoint, marks)
    data: Json = {"model": endpoint.model, "messages": turns, "max_tokens": DEFAULT_MAX_TOKENS}
    if any("cache_control" in block for block in system):
        data["system"] = system
    elif system:
        data["system"] = "\n\n".join(block["text"] for block in system)
    output = dict(params.pop("output_config", {}))
    form = response_format(request) or {}
    given = params.pop("response_format", None)
    # This API enforces every schema, so one of ours that is not strict is left to the prompt.
    if "json_schema" in form and (given or form["json_schema"]["strict"]):
        schema = _accepted(form["json_schema"]["schema"])
        output["format"] = {"type": "json_schema", "schema": schema}
    elif given and given.get("type") != "text":
        raise InputError("Anthropic takes a response_format only with a schema.", permanent=True)
    if "reasoning_effort" in params:
        effort = params.pop("reasoning_effort")
        output["effort"] = "low" if effort in ("none", "minimal") else effort
    if isinstance(params.get("temperature"), int | float):  # OpenAI's goes up to 2.
        params["temperature"] = min(params["temperature"], 1)
    if output:
        data["output_config"] = output
    if "stop" in params:
        stop = params.pop("stop")
        data["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    choice = _tool_choice(params.pop("tool_choice", None), params.pop("parallel_tool_calls", True))
    if request.tools:
        data["tools"] = [_tool(tool) for tool in request.tools]
        if choice:
            data["tool_choice"] = choice
    if stream:
        data["stream"] = True
    return data | params


def _conversation(
    request: Request, endpoint: Endpoint, marks: Marks
) -> tuple[list[Json], list[Json]]:
    """The blocks of the system prompt, and the turns."""
    system: list[Json] = []
    turns: list[Json] = []
    # A later system message may stand only after a user's turn, and not before another.
    waiting: list[Json] = []

    def place_waiting() -> None:
        if waiting and turns[-1]["role"] == "user":
            turns.append({"role": "system", "content": waiting.copy()})
        else:
            system.extend(waiting)
        waiting.clear()

    for message, mark in marks.place(request.messages):
        blocks = _blocks(message, endpoint)
        if not blocks:
            continue
        if mark and "thinking" not in blocks[-1]["type"]:  # Thinking takes no mark.
            blocks[-1] = blocks[-1] | mark
        if message.role in ("system", "developer"):
            if turns and not _SYSTEM_ONLY_AT_TOP.search(endpoint.model):
                waiting += blocks
            else:
                system += blocks
            continue
        role = "user"
        if message.role == "assistant":
            role = "assistant"
            place_waiting()
        if turns and turns[-1]["role"] == role:  # The results of one step go in one turn.
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    place_waiting()
    return system, turns


def _tool(tool: ToolSpec) -> Json:
    strict = {"strict": True} if tool.raw and tool.raw["function"].get("strict") else {}
    return tool.as_json(schema_key="input_schema") | strict


def _tool_choice(given: Any, parallel: bool) -> Json | None:
    """It may be given in OpenAI's form."""
    if given is None and parallel:
        return None
    choice: Json = given or {"type": "auto"}
    if isinstance(given, str):
        choice = {"type": "any" if given == "required" else given}
    elif "function" in choice:
        choice = {"type": "tool", "name": choice["function"]["name"]}
    if parallel or choice.get("type") == "none":
        return choice
    return choice | {"disable_parallel_tool_use": True}


def _input(call: ToolRequest) -> Any:
    try:
        return json.loads(call.arguments or "{}")
    except ValueError:
        raise InputError(f"The arguments of the call of {call.name!r} are not JSON.") from None


def _accepted(schema: Json) -> Json:
    kept = {key: value for key, value in schema.items() if key not in _REFUSED_KEYWORDS}
    return map_subschemas(kept, _accepted)


def _blocks(message: Message, endpoint: Endpoint) -> list[Json]:
    if message.role == "tool":
        content = _said(message) if message.images else message.text
        call_id = _id(message.tool_call_id)
        return [{"type": "tool_result", "tool_use_id": call_id, "content": content}]
    calls = [
        {"type": "tool_use", "id": _id(call.id), "name": call.name, "input": _input(call)}
        for call in message.tool_calls
    ]
    own = echoed(message, endpoint, PATH)
    if not own:
        return [*signed.carried_items(message, endpoint, PATH), *_said(message), *calls]
    # Calls keep their places among the thinking, but take our ids and arguments.
    blocks = [
        block | calls.pop(0) if block["type"] == "tool_use" and calls else block
        for block in filter(_is_not_blank, own)
    ]
    return [*blocks, *calls]


def _said(message: Message) -> list[Json]:
    return list(filter(_is_not_blank, map(_part, parts(message))))


def _is_not_blank(block: Json) -> bool:
    """An empty block of text is refused."""
    return block["type"] != "text" or bool(block["text"].strip())


def _id(call_id: str) -> str:
    """After a fallback, an id may be another provider's, with characters that are refused here."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)


def _part(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"image_url": {"url": url}}:
            return {"type": "image", "source": _source(url)}
        case {"file": {"file_data": str(data)} as file}:
            if ":" not in data[:100]:
                data = f"data:application/pdf;base64,{data}"
            document = {"type": "document", "source": _source(data)}
            if file.get("filename") not in (None, UNNAMED_FILE):
                document["title"] = file["filename"]
            return document
        case {"file": {"file_id": str(file_id)}}:
            return {"type": "document", "source": {"type": "file", "file_id": file_id}}
    raise unaccepted(part)


def _source(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "base64", "media_type": media_type, "data": data}


def new_text(event: Json) -> str:
    return str(event["delta"].get("text", "")) if event.get("type") == "content_block_delta" else ""


def new_arguments(event: Json) -> list[tuple[str, str]]:
    name = (event.get("content_block") or {}).get("name", "")
    piece = (event.get("delta") or {}).get("partial_json", "")
    return [(name, piece)] if name or piece else []


def has_begun(event: Json) -> bool:
    return event.get("type") == "message_start"


def is_last(event: Json) -> bool:
    return event.get("type") == "message_stop"


def assemble(events: Sequence[Json]) -> Json | None:
    if not any(map(is_last, events)):
        return None
    message: Json = {}
    usage: Json = {}
    blocks: dict[int, Json] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    for event in events:
        match event.get("type"):
            case "message_start":
                message.update(event["message"])
                usage.update(event["message"].get("usage") or {})
            case "content_block_start":
                blocks[event["index"]] = dict(event["content_block"])
            case "content_block_delta":
                for key in event["delta"].keys() & _STREAMED:
                    pieces.setdefault((event["index"], key), []).append(event["delta"][key])
            case "message_delta":
                message.update(event["delta"])
                usage.update({k: v for k, v in (event.get("usage") or {}).items() if v is not None})
    for (index, key), written in pieces.items():
        text = "".join(written)
        if key != "partial_json":
            blocks[index][key] = (blocks[index].get(key) or "") + text
        elif text:
            blocks[index]["input"] = text  # left as text, since it may be cut off
    return {**message, "content": list(blocks.values()), "usage": usage}


def reply(data: Json, endpoint: Endpoint) -> Reply:
    blocks = data["content"]
    stop = data.get("stop_reason")
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    about = data.get("stop_details") or {}
    why = text or about.get("explanation") or ""
    if about.get("category"):
        why = f"[{about['category']}] {why}".strip()
    finish = str(stop)
    if stop in _WHOLE or stop == "max_tokens":
        finish = finish_reason(stop == "max_tokens", stop == "tool_use")
    if stop == "schema_enforcement_failed":  # Anthropic says that its calls must not be run.
        blocks = [block for block in blocks if block["type"] != "tool_use"]
    return Reply(
        text=text,
        reasoning="".join(block.get("thinking") or "" for block in blocks),
        finish_reason=finish,
        tool_calls=[
            ToolRequest(
                str(block.get("id") or ""), str(block["name"]), arguments_text(block["input"])
            )
            for block in blocks
            if block["type"] == "tool_use"
        ],
        cut_off=stop not in _WHOLE,
        refusal=(why or "no reason was given") if stop == "refusal" else None,
        tokens=_tokens(data.get("usage"), endpoint),
        echo=echo(blocks, endpoint, PATH),
    )


def refuses_reasoning(reply: Reply) -> bool:
    """The category is part of the refusal's text, so that a replay still has it."""
    return (reply.refusal or "").startswith("[reasoning_extraction]")


def _tokens(usage: Any, endpoint: Endpoint) -> Tokens | None:
    if not usage:
        return None
    cached = count(usage, "cache_read_input_tokens")
    written = count(usage, "cache_creation_input_tokens")
    return Tokens(
        prompt=count(usage, "input_tokens") + cached + written,
        completion=count(usage, "output_tokens"),
        cached=cached,
        cache_writes=written,
        hour_writes=min(written, count(usage, "cache_creation", "ephemeral_1h_input_tokens")),
        reasoning=count(usage, "output_tokens_details", "thinking_tokens"),
        tier=tier_of({"speed": usage.get("speed")}, endpoint),
        region=region_of(usage),
    )
