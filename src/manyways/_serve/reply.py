"""A prediction as a chat completion, whole or in chunks."""

import time
import uuid
from collections.abc import Iterator

from .._details import details
from .._jsonable import json_or_repr
from .._prediction import Prediction
from .._prompting.messages import is_chat, show
from .._protocols import Json


def completion(model: str, pred: Prediction) -> Json:
    found = details(pred)
    usage = found.usage
    message, ending = _message(pred)
    extracted = pred.answer if is_chat(pred) and pred.answer != pred.text else None
    extra = {
        "answer": extracted,
        **{name: getattr(found, name) for name in ("reward", "confidence", "stop_reason")},
        **{name: getattr(usage, name) for name in ("requests", "cost", "estimated_cost")},
    }
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": ending, "logprobs": None}],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        },
        "manyways": json_or_repr(extra),
    }


def _message(pred: Prediction) -> tuple[Json, str]:
    fields = dict(vars(pred))
    reasoning = fields.pop("reasoning", None) if len(fields) > 1 else None
    message: Json = {"role": "assistant"}
    if reasoning:
        message["reasoning_content"] = show(reasoning)
    if not is_chat(pred):
        message["content"] = show(*fields.values()) if len(fields) == 1 else show(fields)
        return message, "stop"
    message["content"] = (pred.text or None) if pred.tool_calls else pred.text
    if pred.tool_calls:
        # Some providers give a call no id, and the client needs one to answer it.
        message["tool_calls"] = [
            {**call, "id": call["id"] or f"call_{uuid.uuid4().hex[:24]}"}
            for call in pred.tool_calls
        ]
    is_calling = pred.tool_calls and pred.finish_reason == "stop"
    return message, "tool_calls" if is_calling else pred.finish_reason


def chunks(whole: Json, include_usage: bool) -> Iterator[Json | str]:
    head = {name: whole[name] for name in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    (choice,) = whole["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(delta["tool_calls"])]
    yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    ending = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    yield {**head, "choices": [ending], "manyways": whole["manyways"]}
    if include_usage:
        yield {**head, "choices": [], "usage": whole["usage"]}
    yield "[DONE]"
