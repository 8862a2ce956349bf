"""OpenAI's Decisions API: typed questions, answered with probabilities and no text."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._errors import ConfigurationError
from ..._protocols import REPLY_FORM, Json, Reply, Request
from ..providers import Endpoint
from . import responses
from .common import Marks

PATH = "/decisions"
HEADERS: Mapping[str, str] = {}
KEY_HEADER: str | None = None

# Nothing is sampled, so a temperature, a seed or a limit on tokens has nothing to act on.
_PARAMETERS = ("prompt_cache_key", "prompt_cache_options", "safety_identifier")
_MOST_QUESTIONS = 400
_MOST_CHOICES = 255


def unsupported(params: Json, endpoint: Endpoint) -> Collection[str]:
    return ()  # The body takes only what it needs, and nothing that it leaves out would matter.


def body(request: Request, endpoint: Endpoint, stream: bool, marks: Marks) -> Json:
    if request.tools or not request.schema:
        raise ConfigurationError(
            f"{endpoint} is a decision model, which writes no text and calls no tools. Use it in "
            "mw.Predict, with bool, Literal or Enum outputs."
        )
    allowed = request.schema.allowed_values()
    if len(allowed) > _MOST_QUESTIONS:
        raise ConfigurationError(f"A decision model fills at most {_MOST_QUESTIONS} outputs.")
    fields = request.schema.json["properties"]
    turns = []
    for message, mark in marks.place(request.messages):
        if message.role == "system":  # The questions say what the outputs are.
            message = replace(message, text=message.text.rsplit(f"\n\n{REPLY_FORM}", 1)[0])
        turns += responses.items(message, mark, endpoint)
    return {
        "model": endpoint.model,
        "input": turns,
        "questions": [_question(name, fields[name], allowed[name]) for name in fields],
        **marks.options(),
        **{name: request.params[name] for name in _PARAMETERS if name in request.params},
    }


def _question(name: str, field: Json, members: Sequence[Any]) -> Json:
    about = field.get("description")
    if field.get("type") == "boolean" and len(members) == 2:
        statement = about or f"For the last message, the output {name!r} is true."
        return {"type": "predicate", "name": name, "instructions": statement}
    if not members or None in members:
        raise ConfigurationError(
            f"A decision model fills only bool, Literal and Enum outputs, and {name!r} is none of "
            "them. Change its type, or use a model that writes text."
        )
    # The API has no numbers. The reply's parser takes "3" for the member 3.
    values = [each if isinstance(each, bool) else str(each) for each in members]
    if not 2 <= len(set(values)) == len(values) <= _MOST_CHOICES:
        raise ConfigurationError(
            f"A decision model chooses among 2 to {_MOST_CHOICES} different values, and {name!r} "
            f"has {len(set(values))}."
        )
    question = f"For the last message, what is the output {name!r}? {about or ''}".strip()
    choices = [{"value": value} for value in values]
    return {"type": "choice", "name": name, "instructions": question, "choices": choices}


def reply(data: Json, endpoint: Endpoint) -> Reply:
    values = {}
    confidence = {}
    refused = []
    for answer in data["answers"]:
        name = answer["name"]
        if answer["type"] == "refusal":
            refused.append(repr(name))
        else:
            values[name], confidence[name] = _decided(answer)
    return Reply(
        text=json.dumps(values, ensure_ascii=False),
        refusal=f"it would not decide {', '.join(refused)}" if refused else None,
        tokens=responses.tokens(data.get("usage"), ""),
        finish_reason="stop",
        enforced=True,
        confidence=confidence,
    )


def _decided(answer: Json) -> tuple[Any, float]:
    """An answer's value, and the probability of that value."""
    if answer["type"] == "predicate":
        value = answer["probability"] > 0.5
        probability = max(answer["probability"], 1 - answer["probability"])
    else:
        value = answer["choice"]
        listed = {each["value"]: each["probability"] for each in answer["probabilities"]}
        probability = listed[value]
    if not 0 <= probability <= 1:
        raise ValueError("not a probability")
    return value, float(probability)


# It has no streams, so the rest of a wire format has nothing to do.


def new_text(event: Json) -> str:
    return ""


def new_arguments(event: Json) -> list[tuple[str, str]]:
    return []


def has_begun(event: Json) -> bool:
    return False


def is_last(event: Json) -> bool:
    return False


def assemble(events: Sequence[Json]) -> Json | None:
    return None
