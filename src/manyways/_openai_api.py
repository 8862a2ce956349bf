"""A server's side of OpenAI's two APIs, for `manyways serve` and the simulator.

Both think in Chat Completions. So a Responses request is read into that form, and a reply of either
API is written from a message in that form.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ._errors import InputError
from ._protocols import Json, Tokens, finish_reason

# What a Responses request calls the parameters that Chat Completions names otherwise.
RESPONSES_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text",
}
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")

# Cuts a text into the deltas of a stream.
Split = Callable[[str], list[str]]


class InvalidParameter(InputError):
    """A request that cannot be served because of one parameter."""

    permanent = True

    def __init__(self, message: str, param: str = "") -> None:
        super().__init__(message)
        self.param = param


def as_chat_request(body: Json) -> Json:
    """A Responses request as the Chat Completions request that asks for the same."""
    for name in _STATEFUL:
        if body.get(name):
            raise InvalidParameter(
                f"This server stores nothing, so it does not support `{name}`. Send the whole "
                "conversation in `input` each time.",
                name,
            )
    readers: dict[str, Callable[[Json], Any]] = {
        "messages": _messages,
        "tools": _tools,
        "tool_choice": _tool_choice,
        "response_format": _response_format,
    }
    request = {**body, "max_tokens": body.get("max_output_tokens")}
    for name, read in readers.items():
        try:
            request[name] = read(body)
        except (LookupError, TypeError, AttributeError):
            param = RESPONSES_NAMES.get(name, name)
            message = f"`{param}` is missing, or is not in the form of the Responses API."
            raise InvalidParameter(message, param) from None
    return request


def input_items(body: Json) -> list[Json]:
    """A Responses request's conversation, with its instructions first."""
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if body.get("instructions"):
        return [{"role": "system", "content": body["instructions"]}, *items]
    return list(items)


def _messages(body: Json) -> list[Json]:
    messages: list[Json] = []
    for item in input_items(body):
        kind = item.get("type", "message")
        if kind == "message":
            _add(messages, {"role": item["role"], "content": _content(item["content"])})
        elif kind == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            _add(messages, {"role": "assistant", "content": None, "tool_calls": [call]})
        elif kind == "function_call_output":
            result = _content(item["output"])
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": result})
        elif kind != "reasoning":  # That is only a summary, which no model needs back.
            raise InvalidParameter(
                f"`input` has an item of type {kind!r}. This server stores nothing and runs no "
                "tools, so it takes only messages, function calls and their outputs.",
                "input",
            )
    return messages


def _add(messages: list[Json], message: Json) -> None:
    """The text and the calls of one turn are separate items here, but one message in a chat."""
    last = messages[-1] if messages else {}
    is_one_turn = last.get("role") == message["role"] == "assistant"
    if not is_one_turn or (last["content"] and message["content"]):
        messages.append(message)
        return
    last["content"] = last["content"] or message["content"]
    for call in message.get("tool_calls", ()):
        last.setdefault("tool_calls", []).append(call)


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = [_part(part) for part in content]
    if all(part["type"] == "text" for part in parts):
        # Many servers take nothing but a string from an assistant or a tool.
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(part: Json) -> Json:
    kind = part["type"]
    given = {name: value for name, value in part.items() if value is not None}
    if kind in ("input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    if kind == "refusal":
        return {"type": "text", "text": part["refusal"]}
    if kind == "input_audio":
        return {"type": kind, kind: part[kind]}
    if kind == "input_image" and "image_url" in given:
        image = {"url": part["image_url"], "detail": given.get("detail", "auto")}
        return {"type": "image_url", "image_url": image}
    if kind in ("input_image", "input_file"):
        file: Json = {name: given[name] for name in ("filename", "file_id") if name in given}
        if "file_id" not in given:
            file["file_data"] = given.get("file_data") or given["file_url"]
        return {"type": "file", "file": file}
    raise InvalidParameter(f"`input` has a part of the unknown type {kind!r}.", "input")


def _tools(body: Json) -> list[Json]:
    return [_function(tool, "tools") for tool in body.get("tools") or ()]


def _tool_choice(body: Json) -> Any:
    choice = body.get("tool_choice")
    return _function(choice, "tool_choice") if isinstance(choice, dict) else choice


def _function(tool: Json, param: str) -> Json:
    if tool["type"] != "function":
        raise InvalidParameter(
            f'`{param}` has the type {tool["type"]!r}, and this server takes only "function". '
            "A hosted tool would run in every attempt, at the owner's expense.",
            param,
        )
    names = ("name", "description", "parameters", "strict")
    function = {name: tool[name] for name in names if tool.get(name) is not None}
    return {"type": "function", "function": function}


def _response_format(body: Json) -> Json | None:
    form: Json | None = (body.get("text") or {}).get("format")
    if not form or form["type"] != "json_schema":
        return form
    schema = {name: value for name, value in form.items() if name != "type"}
    return {"type": "json_schema", "json_schema": schema}


def _usage(tokens: Tokens, prompt: str, completion: str) -> Json:
    """Token counts, under the two names that the API has for them."""
    cache = {"cached_tokens": tokens.cached, "cache_write_tokens": tokens.cache_writes}
    return {
        prompt: tokens.prompt,
        completion: tokens.completion,
        "total_tokens": tokens.prompt + tokens.completion,
        f"{prompt}_details": cache,
        f"{completion}_details": {"reasoning_tokens": tokens.reasoning},
    }


def completion(message: Json, tokens: Tokens, cut_off: bool) -> Json:
    """A chat completion, less its id and model."""
    ending = finish_reason(cut_off, message.get("tool_calls"))
    return {
        "object": "chat.completion",
        "created": 0,
        "choices": [{"index": 0, "message": message, "finish_reason": ending, "logprobs": None}],
        "usage": _usage(tokens, "prompt_tokens", "completion_tokens"),
    }


def response(message: Json, tokens: Tokens, cut_off: bool, name: str = "0") -> Json:
    """A response, less its id and model. `name` keeps its items' ids apart from other replies'."""
    status = "incomplete" if cut_off else "completed"
    output = []
    for index, (prefix, item) in enumerate(_output(message)):
        output.append({"id": f"{prefix}_{name}{index}", "status": status, **item})
    return {
        "object": "response",
        "created_at": 0,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _usage(tokens, "input_tokens", "output_tokens"),
    }


def _output(message: Json) -> Iterator[tuple[str, Json]]:
    """Each item, with the prefix that OpenAI gives to the ids of its kind."""
    if message.get("reasoning_content"):
        summary = {"type": "summary_text", "text": message["reasoning_content"]}
        yield "rs", {"type": "reasoning", "summary": [summary]}
    said = {"type": "message", "role": "assistant"}
    if message.get("refusal"):
        yield "msg", {**said, "content": [{"type": "refusal", "refusal": message["refusal"]}]}
    elif message["content"] is not None:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        yield "msg", {**said, "content": [part]}
    for call in message.get("tool_calls", ()):
        yield "fc", {"type": "function_call", "call_id": call["id"], **call["function"]}


def response_events(whole: Json, split: Split = lambda text: [text]) -> Iterator[Json]:
    """A response as the events of a stream."""
    begun = {**whole, "status": "in_progress", "incomplete_details": None, "usage": None}
    begun["output"] = []
    events: list[tuple[str, Json]] = [("created", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        for kind, fields in _item_events(item, split):
            events.append((kind, {"output_index": index, "item_id": item["id"], **fields}))
    events.append((whole["status"], {"response": whole}))
    for number, (kind, fields) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _item_events(item: Json, split: Split) -> Iterator[tuple[str, Json]]:
    def text_events(kind: str, key: str, text: str, **at: Any) -> Iterator[tuple[str, Json]]:
        for piece in split(text):
            yield f"{kind}.delta", {**at, "delta": piece}
        yield f"{kind}.done", {**at, key: text}

    begun = {**item, "status": "in_progress"}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": {**begun, "arguments": ""}}
        yield from text_events("function_call_arguments", "arguments", item["arguments"])
    elif item["type"] == "reasoning":
        (part,) = item["summary"]
        yield "output_item.added", {"item": {**begun, "summary": []}}
        yield "reasoning_summary_part.added", {"summary_index": 0, "part": {**part, "text": ""}}
        yield from text_events("reasoning_summary_text", "text", part["text"], summary_index=0)
        yield "reasoning_summary_part.done", {"summary_index": 0, "part": part}
    else:
        (part,) = item["content"]
        key = "refusal" if "refusal" in part else "text"
        yield "output_item.added", {"item": {**begun, "content": []}}
        yield "content_part.added", {"content_index": 0, "part": {**part, key: "", "logprobs": []}}
        yield from text_events(part["type"], key, part[key], content_index=0, logprobs=[])
        yield "content_part.done", {"content_index": 0, "part": part}
    yield "output_item.done", {"item": item}
