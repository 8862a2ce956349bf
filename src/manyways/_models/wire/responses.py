"""OpenAI's Responses API."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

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
    logprobs,
    parts,
    response_format,
    tier_of,
    top_logprobs,
    unaccepted,
)

PATH = "/responses"
HEADERS: Mapping[str, str] = {}
KEY_HEADER: str | None = None

CHAT_ONLY = ("seed", "stop", "frequency_penalty", "presence_penalty", "logit_bias")


def unsupported(params: Json, endpoint: Endpoint) -> Collection[str]:
    # Other servers that speak this API, such as vLLM, have added some of them.
    return CHAT_ONLY if endpoint.provider.api == "responses" else ()


def body(request: Request, endpoint: Endpoint, stream: bool, marks: Marks) -> Json:
    params = with_cap_named(request.params, "max_output_tokens")
    placed = list(marks.place(request.messages))
    for index in range(len(placed) - 1, 0, -1):
        message, mark = placed[index]
        if mark and message.role == "assistant":  # its blocks take none, so the turn before does
            placed[index - 1] = placed[index - 1][0], mark
    # `instructions` cannot hold a mark, so a long system prompt goes in as a developer's message.
    apart = not any(mark for message, mark in placed if message.role == "system")
    apart = apart and not any(message.role == "system" for message in request.messages[1:])
    turns = [(m, mark) for m, mark in placed if not (apart and m.role == "system")]
    data: Json = {
        "model": endpoint.model,
        "input": [item for message, mark in turns for item in items(message, mark, endpoint)],
        "store": False,  # as on Chat Completions; the default here is to keep every prompt
        **marks.options(),
        **top_logprobs(request),
    }
    system = "\n\n".join(m.text for m in request.messages if m.role == "system")
    if system and apart:
        data["instructions"] = system
    text = dict(params.pop("text", {}))
    params.pop("response_format", None)
    form = response_format(request)
    if form:
        text["format"] = {"type": form["type"], **form.get("json_schema", {})}
    if text.get("format", {}).get("type") == "json_object":
        # This mode needs the word "JSON" in `input`, and `instructions` does not count.
        data["input"].insert(0, {"role": "developer", "content": "Reply in JSON."})
    choice = params.get("tool_choice")
    if isinstance(choice, dict) and "function" in choice:
        params["tool_choice"] = {"type": "function", **choice["function"]}
    if "verbosity" in params:
        text["verbosity"] = params.pop("verbosity")
    if text:
        data["text"] = text
    if "reasoning_effort" in params:
        effort = params.pop("reasoning_effort")
        params["reasoning"] = {**params.get("reasoning", {}), "effort": effort}
    if request.tools:
        data["tools"] = [_tool(tool) for tool in request.tools]
        data["include"] = ["reasoning.encrypted_content"]
    if params.pop("logprobs", False):
        asked: Any = params.get("include") or data.get("include") or ()
        params["include"] = [*asked, "message.output_text.logprobs"]
    if stream:
        data["stream"] = True
    return data | params


def _tool(tool: ToolSpec) -> Json:
    as_written = (tool.raw or {}).get("function", {})
    return {"type": "function", **tool.as_json(), "strict": False, **as_written}


def items(message: Message, mark: Json, endpoint: Endpoint) -> list[Json]:
    content: Any = message.text
    if message.images or ((mark or message.raw) and message.role != "assistant"):
        content = [_part(part) for part in parts(message)]
        content[-1] |= mark
    if message.role == "tool":
        return [
            {"type": "function_call_output", "call_id": message.tool_call_id, "output": content}
        ]
    calls = [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
        for c in message.tool_calls
    ]
    own = echoed(message, endpoint, PATH)
    if own:
        # Calls keep their places among the reasoning items, but take our ids and arguments.
        kept = [
            item | calls.pop(0) if item["type"] == "function_call" and calls else item
            for item in own
        ]
        return kept + calls
    role = "developer" if message.role == "system" else message.role
    said = [{"role": role, "content": content}] if content or not calls else []
    return [*signed.carried_items(message, endpoint, PATH), *said, *calls]


def _part(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"image_url": {"url": url} as image}:
            detail = image.get("detail") or "auto"
            return {"type": "input_image", "image_url": url, "detail": detail}
        case {"file": {"file_data": str(data)} as file}:
            name = file.get("filename") or UNNAMED_FILE
            return {"type": "input_file", "filename": name, "file_data": data}
        case {"file": {"file_id": str(file_id)}}:
            return {"type": "input_file", "file_id": file_id}
    raise unaccepted(part)


def new_arguments(event: Json) -> list[tuple[str, str]]:
    if event.get("type") == "response.function_call_arguments.delta":
        return [("", event["delta"])]
    is_new = event.get("type") == "response.output_item.added" and "name" in event["item"]
    return [(event["item"]["name"], "")] if is_new else []


def new_text(event: Json) -> str:
    return str(event["delta"]) if event.get("type") == "response.output_text.delta" else ""


def has_begun(event: Json) -> bool:
    # "response.created" and its kin come before the prompt is read.
    return str(event.get("type")).startswith("response.output")


def is_last(event: Json) -> bool:
    return event.get("type") in ("response.completed", "response.incomplete", "response.failed")


def assemble(events: Sequence[Json]) -> Json | None:
    last = next(filter(is_last, events), None)
    if last is None:
        return None
    # Encrypted reasoning is sure to be whole only in these events.
    done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    return {**last["response"], "output": done or last["response"].get("output") or []}


def reply(data: Json, endpoint: Endpoint) -> Reply:
    output = data["output"]
    messages = [item for item in output if item["type"] == "message"]
    answers = [item for item in messages if item.get("phase") != "commentary"] or messages
    said = [part for item in answers for part in item["content"]]
    reason = (data.get("incomplete_details") or {}).get("reason")
    filtered = "the provider's content filter" if reason == "content_filter" else None
    status = data.get("status") or "completed"
    finish = finish_reason(False, any(item["type"] == "function_call" for item in output))
    if status == "incomplete" and reason in (None, "max_output_tokens"):
        finish = "length"
    elif status != "completed":
        finish = str(reason or status)
    written = [part for part in said if part["type"] == "output_text"]
    text = "".join(part["text"] for part in written)
    return Reply(
        logprobs=logprobs([each for part in written for each in part.get("logprobs") or ()], text),
        reasoning="\n\n".join(
            part["text"] for item in output for part in item.get("summary") or ()
        ),
        finish_reason=finish,
        text=text,
        tool_calls=[
            ToolRequest(
                str(item.get("call_id") or ""),
                str(item["name"]),
                arguments_text(item.get("arguments")),
            )
            for item in output
            if item["type"] == "function_call"
        ],
        cut_off=status in ("incomplete", "cancelled"),
        refusal="".join(p["refusal"] for p in said if p["type"] == "refusal") or filtered,
        tokens=tokens(data.get("usage"), tier_of(data, endpoint)),
        echo=echo(output, endpoint, PATH),
    )


def tokens(usage: Any, tier: str) -> Tokens | None:
    if not usage:
        return None
    lasting = "input_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens"
    written = count(usage, "input_tokens_details", "cache_write_tokens")
    return Tokens(
        prompt=count(usage, "input_tokens"),
        completion=count(usage, "output_tokens"),
        cached=count(usage, "input_tokens_details", "cached_tokens"),
        cache_writes=written,
        hour_writes=min(written, count(usage, *lasting)),
        reasoning=count(usage, "output_tokens_details", "reasoning_tokens"),
        tier=tier,
    )
