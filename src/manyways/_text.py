"""Small helpers for the text and JSON that go to and come from a model."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import pydantic_core

MOST_BYTES_EXAMINED = 64 * 2**20
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NUMBER = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)")
_SURROGATE = re.compile("[\ud800-\udfff]")


def encoding_of(data: bytes) -> str:
    import chardet

    eras = chardet.EncodingEra
    # With DOS's and mainframes' code pages too, an English file with one "£" is often misread.
    in_use = eras.MODERN_WEB | eras.LEGACY_ISO | eras.LEGACY_MAC
    found = chardet.detect(data, encoding_era=in_use, max_bytes=MOST_BYTES_EXAMINED)
    return (found["encoding"] or "ascii").replace("ascii", "utf-8")


def whole_characters(text: str) -> str:
    """Replace half an emoji, which no encoder accepts, with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_json(value: Any) -> str:
    return whole_characters(_ENCODER.encode(value))


def to_json_bytes(value: Any) -> bytes:
    """Compact, and several times faster."""
    try:
        return pydantic_core.to_json(value)
    except ValueError:  # half an emoji, or very deep nesting
        return to_json(value).encode()


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def error_text(error: BaseException, limit: int | None = None) -> str:
    """An error's class and message, the message shortened if there is a limit."""
    message = str(error) if limit is None else shorten(str(error), limit)
    return f"{type(error).__name__}: {message}"


def trim(text: str, limit: int) -> str:
    """Shorten a text for a model, and tell it so."""
    if len(text) <= limit:
        return text
    return f"{text[:limit]}\n[trimmed: {limit:,} of {len(text):,} characters shown]".lstrip()


def printable(text: str) -> str:
    """Text that cannot send commands to a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def read_number(text: str) -> Decimal | None:
    """The number that this whole text is, with or without commas between its thousands."""
    text = text.strip().replace("\u2212", "-")
    return Decimal(text.replace(",", "")) if len(text) < 1000 and _NUMBER.fullmatch(text) else None


def one_line(text: str, limit: int) -> str:
    """A stranger's words, fit for an error message."""
    return printable(shorten(" ".join(whole_characters(text[: 10 * limit]).split()), limit))


def fold_name(name: object) -> str:
    return str(name).strip().casefold().replace(" ", "_").replace("-", "_")


def map_subschemas(schema: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A JSON schema with `change` applied to each schema directly inside it."""
    result = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "patternProperties"):
            result[key] = {name: change(item) for name, item in value.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            result[key] = [change(item) for item in value]
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            result[key] = change(value)
    return result
