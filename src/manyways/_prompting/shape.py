"""A JSON object of typed fields, and its schema: a signature's outputs, or a tool's arguments."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import pydantic
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from .._errors import ParseError
from .._protocols import Json, Reply, Schema
from .._signature.fields import Field, explain
from .._text import map_subschemas, shorten, to_json_bytes, whole_characters
from . import confidence
from .coerce import coerce, match_keys
from .json_text import find_json, read_if_plain, read_json

MAX_CHARACTERS = 4_000_000

_ENDINGS = {
    "length": "The model ran out of tokens; raise max_tokens.",
    "model_context_window_exceeded": "The model's context is full; shorten the inputs.",
    "schema_enforcement_failed": (
        "The provider could not hold the model to the schema; try again, or simplify the outputs."
    ),
}

_STRICT_KEYWORDS = {
    *("type", "description", "enum", "const", "anyOf", "$ref", "$defs", "properties", "required"),
    *("additionalProperties", "items", "minItems", "maxItems", "minLength", "maxLength", "pattern"),
    *("format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_STRICT_FORMATS = {None, "date-time", "time", "date", "duration", "email", "uuid", "ipv4", "ipv6"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


class Parsed(dict[str, Any]):
    """The values in a reply. `confidence` has how sure the model was of each, if that is known."""

    confidence: Mapping[str, float] | None = None


class Shape:
    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = fields
        self._guide = object_schema(fields)
        self.json_schema = for_wire(self._guide)
        self.response_schema = response_schema(self.json_schema)
        # Most outputs are plain text, which needs neither coercion nor validation.
        self._texts = {
            name
            for name, declared in fields.items()
            if declared.annotation in (str, ...) and not declared.constraints
        }

    def load(self, data: Json) -> dict[str, Any]:
        """Validate an object. Unknown keys are ignored. Raises ValueError."""
        data = match_keys(data, self.fields)
        values = {}
        problems = []
        for name, declared in self.fields.items():
            if name in self._texts and isinstance(data.get(name), str):
                values[name] = whole_characters(data[name])
                continue
            try:
                values[name] = self._value(name, declared, data)
            except pydantic.ValidationError as error:
                problems.append(explain(name, error))
            except (ValueError, ArithmeticError) as error:
                problems.append(f"{name}: {error}")
        if problems:
            raise ValueError("; ".join(problems))
        return values

    def load_answer(self, data: Json) -> dict[str, Any]:
        """As `load`, but an object with none of the fields is refused, defaults or not."""
        if not self._is_answer(data):
            raise ValueError(f"it needs {', '.join(self.fields)}")
        return self.load(data)

    def parse(self, reply: Reply) -> Parsed:
        """The one answer that a reply holds."""
        try:
            parsed = Parsed(self._answer(reply))
        except ValueError as error:
            raise Unreadable(str(error), reply.text, _ending(reply)) from None
        parsed.confidence = reply.confidence
        if reply.logprobs:
            parsed.confidence = confidence.of_fields(reply, self.response_schema.allowed_values())
        return parsed

    def _value(self, name: str, declared: Field, data: Json) -> Any:
        schema = self._guide["properties"][name]
        if name not in data or (data[name] is None and declared.default is None):
            if not declared.required:
                return declared.make_default()
            if {"type": "null"} not in schema.get("anyOf", ()):
                raise ValueError("the field is missing")
        if declared.annotation is Verbatim:
            return data[name]
        value = coerce(data.get(name), [schema], self._guide.get("$defs", {}))
        # JSON mode, in which a strict model still takes a date as text.
        value = declared.adapter.validate_json(to_json_bytes(value))
        if not declared.constraints.get("allow_inf_nan") and not _is_finite(value):
            raise ValueError("it holds a number that is not finite")
        return value

    def _answer(self, reply: Reply) -> dict[str, Any]:
        if not reply.text.strip() and reply.reasoning.lstrip().startswith("{"):
            # A server that holds a thinking model to a schema may take the answer for thinking.
            reply = dataclasses.replace(reply, text=reply.reasoning)
        if len(reply.text) > MAX_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_CHARACTERS:,} characters")
        data = read_if_plain(reply.text)
        if self._is_answer(data):
            return self.load(data)
        texts = find_json(reply.text)
        if not reply.ended_normally and texts != [reply.text.strip()]:
            raise ValueError("it is cut off")
        answers: list[dict[str, Any]] = []
        malformed = None
        for text in texts:
            try:
                data = read_json(text, reply.enforced)
            except ValueError as error:
                if any(
                    re.search(rf"""["'{{,\s]{name}["']?\s*:""", text, re.I) for name in self.fields
                ):
                    raise
                malformed = error  # no field of ours in it, so it may be mere prose
            else:
                answers += [self.load(data)] if self._is_answer(data) else self._enveloped(data)
        if not answers:
            keys = ", ".join(f'"{name}"' for name in self.fields)
            raise malformed or ValueError(f"it has no JSON object with the keys {keys}")
        if any(answer != answers[0] for answer in answers[1:]):
            raise ValueError("it gives two different answers")
        return answers[0]

    def _is_answer(self, data: Any) -> bool:
        return (
            isinstance(data, dict)
            and not _is_schema(data)
            and not match_keys(data, self.fields).keys().isdisjoint(self.fields)
        )

    def _enveloped(self, envelope: Any) -> list[dict[str, Any]]:
        if isinstance(envelope, dict) and _is_schema(envelope):
            return []
        answers = []
        for inner in envelope.values() if isinstance(envelope, dict) else envelope:
            if isinstance(inner, str) and inner.lstrip().startswith("{"):
                inner = read_json(inner)
            if self._is_answer(inner):
                answers.append(self.load(inner))
        return answers


class Verbatim(dict[str, Any]):
    """The annotation of an object that is handed on unread, for another Shape to load."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return handler(dict[str, Any])


class Unreadable(Exception):
    """A reply that does not parse, with the reason in words that suit the model."""

    def __init__(self, reason: str, raw: str, advice: str) -> None:
        self.reason = reason
        self.raw = raw
        self.advice = advice

    def as_error(self) -> ParseError:
        return ParseError(
            f"Cannot read the model's reply: {self.reason}.{self.advice} "
            f"The reply was: {shorten(self.raw)!r}",
            raw=self.raw,
        )


def _ending(reply: Reply) -> str:
    """A sentence on how the reply ended, if that may be why it cannot be read."""
    if reply.ended_normally:
        return ""
    reason = reply.finish_reason or "length"
    return " " + _ENDINGS.get(reason, f"The provider ended it with {shorten(reason, 60)!r}.")


def _is_finite(value: Any) -> bool:
    if isinstance(value, str | int):
        return True
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", {})
    if isinstance(value, dict):
        value = list(value.values())
    return not isinstance(value, list | tuple | set | frozenset) or all(map(_is_finite, value))


def _is_schema(data: Json) -> bool:
    """Whether the model echoed the schema in place of an answer."""
    properties = data.get("properties")
    return (
        isinstance(properties, dict)
        and data.keys() <= {"type", "properties", "required", "additionalProperties", "$defs"}
        and (data.get("type") == "object" or len(data) == 1)
        and bool(properties)
        and all(
            isinstance(item, dict) and not item.keys().isdisjoint(("type", "anyOf", "$ref"))
            for item in properties.values()
        )
    )


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        # pydantic's own form has a pattern that servers refuse. The mark tells the parser to keep
        # the digits; `for_wire` drops it.
        number = super().decimal_schema(schema).get("anyOf", [{"type": "number"}])[0]
        return {**number, "format": "decimal"}


def object_schema(fields: Mapping[str, Field]) -> Json:
    schemas, definitions = TypeAdapter.json_schemas(
        [(name, "validation", declared.adapter) for name, declared in fields.items()],
        schema_generator=_Generator,
    )
    properties = {
        name: schemas[name, "validation"] | ({"description": f.desc} if f.desc else {})
        for name, f in fields.items()
    }
    for name, declared in fields.items():
        if declared.default is None:
            properties[name]["default"] = None
    required = [name for name, declared in fields.items() if declared.required]
    return {"type": "object", "properties": properties, "required": required, **definitions}


def for_wire(schema: Json) -> Json:
    """The schema without what only costs tokens."""
    lean = {key: value for key, value in schema.items() if key != "title"}
    if lean.get("format") == "decimal":
        del lean["format"]
    return map_subschemas(lean, for_wire)


def response_schema(schema: Json) -> Schema:
    try:
        form = _strict(schema)
        strict = True
    except _NotStrict:
        form = schema
        strict = False
    return Schema(form, strict, json.dumps(form, default=str))


class _NotStrict(Exception):
    pass


def _strict(schema: Json) -> Json:
    """Every property required and no others allowed. Raises where that would change the meaning."""
    node = {key: value for key, value in schema.items() if key not in ("default", "examples")}
    if (
        not node.keys() <= _STRICT_KEYWORDS
        or node.keys().isdisjoint(("type", "anyOf", "$ref"))  # Any
        or node.get("format") not in _STRICT_FORMATS
        or _LOOKAROUND.search(node.get("pattern", ""))
    ):
        raise _NotStrict
    if "$ref" in node and len(node) > 1:  # a strict $ref may have no siblings
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    if node.get("type") == "object":
        if "properties" not in node or node.get("additionalProperties"):  # a dict
            raise _NotStrict
        for name, item in node["properties"].items():
            # Null stands for "left out" only where None is both allowed and the default.
            nullable = {"type": "null"} in item.get("anyOf", ()) and item.get("default", 0) is None
            if name not in node.get("required", ()) and not nullable and "const" not in item:
                raise _NotStrict
        node.update(required=list(node["properties"]), additionalProperties=False)
    return map_subschemas(node, _strict)
