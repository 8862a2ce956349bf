"""Fields -> JSON schema, and its strict form where there is one."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from .._protocols import Json, Schema
from .._signature.fields import Field
from .._text import map_subschemas

_STRICT_KEYWORDS = {
    *("type", "description", "enum", "const", "anyOf", "$ref", "$defs", "properties", "required"),
    *("additionalProperties", "items", "minItems", "maxItems", "minLength", "maxLength", "pattern"),
    *("format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_STRICT_FORMATS = {None, "date-time", "time", "date", "duration", "email", "uuid", "ipv4", "ipv6"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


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
