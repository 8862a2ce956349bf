"""The fields of a JSON reply that is not whole yet."""

import re
from typing import Any

import pydantic_core

from .json_text import repaired, without_thinking

_START = re.compile(r"(?:```\w*\s*)?(?=\{)")
_CLOSED_STRINGS = re.compile(r'(?:[^"]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
# What more text could still change: an escape with the word that it begins, or half an emoji.
_OPEN_ESCAPE = re.compile(r"(?<!\\)(\\\\)*+(\\u[dD][89abAB]\w\w)?(\\\w*)?\Z")
_TAIL = 64


def read_partial(text: str) -> dict[str, Any]:
    """What is sure so far. Text may grow later, but a number shows only once it has ended."""
    text = without_thinking(text + ".")[:-1]  # the stop keeps spaces at the end from being stripped
    start = _START.match(text)
    if start is None:
        return {}
    text = text[start.end() :]
    closed = _CLOSED_STRINGS.match(text)
    in_string = closed is not None and closed.end() < len(text)
    escape = _OPEN_ESCAPE.search(text, max(0, len(text) - _TAIL))
    if not in_string:
        text = text.rstrip("0123456789.eE+-")
    elif escape:
        text = text[: max(escape.start(), escape.end(1))]
    try:
        if "\\" in text:
            text = repaired(text + '"', True)[:-1] if in_string else repaired(text, True)
        data: dict[str, Any] = pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return data
