"""Bring a JSON value to the form that its schema expects, where only one reading is possible."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from .._protocols import Json
from .._text import fold_name, shorten, whole_characters
from .json_text import MAX_DEPTH, Written, read_json

_NUMBER = re.compile(r"\s*[+-]?[\d.]+\s*")
_TIMES = ("date", "date-time", "time")


def coerce(value: Any, schemas: list[Any], definitions: Json, depth: int = 0) -> Any:
    """`schemas` are alternatives. pydantic validates next; this refuses what it would let by."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, str) and all(map(_is_just_text, schemas)):  # most are: a short cut
        return whole_characters(value)
    options = _flatten(schemas, definitions)
    types = {option.get("type") for option in options if not _members(option)}
    wants_structure = types & {"object", "array"} and not types & {"string", None}
    if wants_structure and isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        value = read_json(value)
    if isinstance(value, list):
        arrays = [option for option in options if option.get("type") in ("array", None)]
        return [
            coerce(item, [_item_schema(array, i) for array in arrays], definitions, depth + 1)
            for i, item in enumerate(value)
        ]
    if isinstance(value, dict):
        objects = [option for option in options if option.get("type") in ("object", None)]
        objects = [option for option in objects if _tags_fit(option, value)] or objects
        closed = all("properties" in option for option in objects)
        names = [name for option in objects for name in option.get("properties", ()) if closed]
        value = match_keys(value, names)
        open_ended = any(option.get("additionalProperties") for option in objects)
        if value and names and not open_ended and value.keys().isdisjoint(names):
            raise ValueError(f"it has an object with none of the keys {', '.join(names)}")
        return {
            key: coerce(item, [_property_schema(o, key) for o in objects], definitions, depth + 1)
            for key, item in value.items()
        }
    return _scalar(value, options, types)


def match_keys(value: Json, names: Iterable[str]) -> Json:
    """Respell a key that differs from exactly one name only in case, spaces or dashes."""
    known = set(names)
    if not known or known.issuperset(value):
        return value
    matched: Json = {}
    for key, item in value.items():
        fits = [] if key in known else [name for name in known if fold_name(name) == fold_name(key)]
        name = fits[0] if len(fits) == 1 else key
        if matched.setdefault(name, item) != item:
            raise ValueError(f"it gives two different values for {name!r}")
    return matched


def _scalar(value: Any, options: list[Json], types: set[Any]) -> Any:
    if isinstance(value, str):
        value = whole_characters(value)
    if isinstance(value, float) and not math.isfinite(value) and "string" not in types:
        raise ValueError("the number is too large")
    if value is None or None in types or not options:
        return value
    members = [member for option in options for member in _members(option)]
    if any(member == value and _kind(member) == _kind(value) for member in members):
        return value
    text = value.text if isinstance(value, Written) else str(value)
    accepted = _kind(value) in types or (_kind(value) == "number" and "integer" in types)
    fits = [m for m in members if m is not None and str(m).casefold() == text.strip().casefold()]
    if len(fits) == 1 and not accepted:
        return fits[0]
    if isinstance(value, bool):
        if not accepted:
            raise ValueError(f"{text.lower()} is not allowed here")
    elif _NUMBER.fullmatch(text) and all(
        option.get("format") in _TIMES or option.get("type") == "null" for option in options
    ):  # pydantic would take it for seconds since 1970
        raise ValueError(f"{shorten(text, 40)} is not a date or time in ISO form")
    elif isinstance(value, str):
        return value
    elif any(option.get("format") == "decimal" for option in options) or (
        not accepted and any(o.get("type") == "string" and "format" not in o for o in options)
    ):
        return text
    elif isinstance(value, float) and "integer" in types and "number" not in types:
        exact = Decimal(text)
        if exact != exact.to_integral_value():
            return value if "string" not in types and value % 1 else text
        return int(exact)
    return value


def _is_just_text(schema: Any) -> bool:
    plain = isinstance(schema, dict) and schema.keys() <= {"type", "description"}
    return plain and schema.get("type") == "string"


def _kind(value: Any) -> str:
    if isinstance(value, bool):
        return "boolean"
    return "string" if isinstance(value, str) else "number"


def _members(option: Json) -> list[Any]:
    return [option["const"]] if "const" in option else list(option.get("enum", ()))


def _flatten(schemas: list[Any], definitions: Json) -> list[Json]:
    options: list[Json] = []
    seen: set[int] = set()
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        if not isinstance(schema, dict):
            options.extend([{}] if schema else [])
        elif "$ref" in schema:
            pending.append(definitions.get(schema["$ref"].rpartition("/")[2], True))
        elif schema.get("anyOf") or schema.get("oneOf"):
            pending.extend(schema.get("anyOf") or schema["oneOf"])
        else:
            options.append(schema if isinstance(schema.get("type", ""), str) else {})
    return options


def _tags_fit(option: Json, value: Json) -> bool:
    """Whether an object may be this member of a union, going by its literal fields."""
    tags = ((value.get(key), _members(item)) for key, item in option.get("properties", {}).items())
    return all(tag is None or not members or tag in members for tag, members in tags)


def _item_schema(array: Json, index: int) -> Any:
    fixed = array.get("prefixItems", ())
    return fixed[index] if index < len(fixed) else array.get("items", True)


def _property_schema(option: Json, key: str) -> Any:
    properties = option.get("properties")
    if properties is None:
        patterns = list(option.get("patternProperties", {}).values())
        return {"anyOf": patterns} if patterns else option.get("additionalProperties", True)
    return properties.get(key, option.get("additionalProperties", False))
