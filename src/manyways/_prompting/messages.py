"""Signature and inputs -> the text that a model reads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._jsonable import jsonable
from .._models.wire import signed
from .._prediction import Prediction
from .._protocols import REPLY_FORM, Json, Message
from .._signature.fields import Spec
from .._text import to_json, whole_characters
from .shape import Shape

# JSON leaves these as they are.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


def describe_task(spec: Spec) -> str:
    lines = [
        spec.instructions
        or f"Given {', '.join(spec.input_fields)}, produce {', '.join(spec.output_fields)}."
    ]
    described = [f"- {name}: {f.desc}" for name, f in spec.input_fields.items() if f.desc]
    if described:
        lines += ["", "Inputs:", *described]
    return "\n".join(lines)


def describe_reply(shape: Shape) -> str:
    """Some servers enforce a schema without showing it to the model, so the prompt has it too."""
    return f"{REPLY_FORM}\n{describe_fields(shape.json_schema)}"


def describe_fields(schema: Json) -> str:
    lines = []
    for name, written in schema["properties"].items():
        item = written if isinstance(written, dict) else {}  # a server's schema may say just `true`
        kind = {key: value for key, value in item.items() if key not in ("description", "default")}
        if kind.get("type") == "object" and "anyOf" in kind:  # a ReAct step's, listed by tool
            kind = {"type": "object"}
        if not kind:
            text = "any"
        elif kind.keys() == {"type"}:
            text = str(kind["type"])
        else:
            text = to_json(kind)
        optional = "" if name in schema.get("required", ()) else ", optional"
        description = f": {item['description']}" if "description" in item else ""
        lines.append(f"- {name} ({text}{optional}){description}")
    if "$defs" in schema:
        lines.append(f"$defs: {to_json(schema['$defs'])}")
    return "\n".join(lines)


def show_fields(values: Mapping[str, Any]) -> str:
    texts = {name: show(value) for name, value in values.items()}
    if any("\n" in text for text in texts.values()):
        # Tags show where a long text ends, even if one of its lines looks like "name: value".
        return "\n\n".join(f"<{name}>\n{text}\n</{name}>" for name, text in texts.items())
    return "\n".join(f"{name}: {text}" for name, text in texts.items())


def show(value: Any) -> str:
    """Any value as readable text."""
    try:
        value = jsonable(value, images=[])
    except (ValueError, TypeError):
        value = str(value)
    return whole_characters(value) if isinstance(value, str) else to_json(value)


def as_text(pred: Prediction | None) -> str:
    """A prediction as another model should read it. For `Chat`, that is what the model wrote.

    Args:
        pred: The prediction. None gives an empty string.
    """
    if pred is None:
        return ""
    if not is_chat(pred):
        return show_fields(vars(pred))
    calls = [signed.without(call) for call in pred.tool_calls]
    return "\n\n".join(show(part) for part in (pred.text, calls) if part)


def is_chat(pred: Prediction) -> bool:
    return vars(pred).keys() >= {"text", "tool_calls", "finish_reason", "answer"}


def quoted(value: Any) -> str:
    """A value as one line of JSON, so that its text cannot pose as another part of a prompt.

    Args:
        value: Text, or anything that has a JSON form.
    """
    return to_json(show(value)).replace("</", "<\\/").translate(_LINE_BREAKS)


def ask_again(reason: str) -> str:
    return f"That reply could not be used: {reason}. Reply again, with the JSON object only."


def show_sent(message: Json) -> str:
    """A message from a request's body: as its text if it has nothing else, or else as JSON."""
    content = message.get("content")
    parts = [{"text": content}] if isinstance(content, str) else content or [{}]
    if message.keys() == {"role", "content"} and all("text" in part for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return to_json(message)


def reused(message: Message) -> Message:
    """The message, marked as the end of a prompt that is likely to be sent again."""
    return message if message.cache_at is not None else replace(message, cache_at=len(message.text))
