"""Anthropic's Messages API."""

import json
import re
from collections.abc import Mapping, Sequence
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
from ..endpoint import Endpoint
from ..params import with_cap_named
from .common import arguments_text, count, echo, echoed, parts, response_format
from .marks import Marks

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


def body(request: Request, endpoint: Endpoint, stream: bool, marks: Marks) -> Json:
    params = with_cap_named(request.params, "max_tokens")
    params.pop("logprobs", None)
    turns: list[Json] = []
    system: list[Json] = []
    for message, mark in marks.place(request.messages):
        role = "assistant" if message.role == "assistant" else "user"
        blocks = _blocks(message, endpoint)
        if mark and blocks and "thinking" not in blocks[-1]["type"]:  # which takes no mark
            blocks[-1] = blocks[-1] | mark
        if message.role in ("system", "developer"):
            system += blocks
        elif turns and turns[-1]["role"] == role:  # the results of one step go in one turn
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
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
        output["effort"] = params.pop("reasoning_effort")
    if output:
        data["output_config"] = output
    if "stop" in params:
        stop = params.pop("stop")
        data["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if "tool_choice" in params:
        params["tool_choice"] = _tool_choice(params["tool_choice"])
    if params.pop("parallel_tool_calls", True) is False:
        choice = params.get("tool_choice", {"type": "auto"})
        params["tool_choice"] = {**choice, "disable_parallel_tool_use": True}
    if request.tools:
        data["tools"] = [_tool(tool) for tool in request.tools]
    if stream:
        data["stream"] = True
    return data | params


def _tool(tool: ToolSpec) -> Json:
    strict = {"strict": True} if tool.raw and tool.raw["function"].get("strict") else {}
    return tool.as_json(schema_key="input_schema") | strict


def _tool_choice(choice: Any) -> Any:
    """It may be in OpenAI's form."""
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice}
    return {"type": "tool", "name": choice["function"]["name"]} if "function" in choice else choice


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
        return [
            {
                "type": "tool_result",
                "tool_use_id": _id(message.tool_call_id),
                "content": message.text,
            }
        ]
    calls = [
        {"type": "tool_use", "id": _id(call.id), "name": call.name, "input": _input(call)}
        for call in message.tool_calls
    ]
    own = echoed(message, endpoint, PATH) or [_part(*part) for part in parts(message, endpoint)]
    blocks = [
        block | calls.pop(0) if block["type"] == "tool_use" and calls else block
        for block in own
        if block["type"] != "text" or block["text"].strip()  # an empty text block is refused
    ]
    return [*blocks, *calls]


def _id(call_id: str) -> str:
    """After a fallback, an id may be another provider's, with characters that are refused here."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)


def _part(kind: str, url: str) -> Json:
    if kind == "text":
        return {"type": "text", "text": url}
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
        source = {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "document" if kind == "pdf" else "image", "source": source}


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
    return Reply(
        text=text,
        reasoning="".join(block.get("thinking") or "" for block in blocks),
        finish_reason=finish_reason(stop not in _WHOLE, stop == "tool_use"),
        tool_calls=[
            ToolRequest(
                str(block.get("id") or ""), str(block["name"]), arguments_text(block["input"])
            )
            for block in blocks
            if block["type"] == "tool_use"
        ],
        cut_off=stop not in _WHOLE,
        refusal=(why or "no reason was given") if stop == "refusal" else None,
        tokens=_tokens(data.get("usage")),
        echo=echo(blocks, endpoint, PATH),
    )


def refuses_reasoning(reply: Reply) -> bool:
    """The category is part of the refusal's text, so that a replay still has it."""
    return (reply.refusal or "").startswith("[reasoning_extraction]")


def _tokens(usage: Any) -> Tokens | None:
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
    )
