"""Parse "question, context: list[str] -> answer: int". Nothing in the string is evaluated."""

import ast
import datetime
import decimal
import inspect
import re
import typing
import uuid
from collections.abc import Mapping
from typing import Any

from .._errors import ConfigurationError
from .._history import History
from .._image import File, Image
from .._text import shorten
from .fields import Field, Spec

MAX_LENGTH = 100_000

_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (str, int, float, bool, bytes, list, dict, set, frozenset)},
    **{kind.__name__: kind for kind in (tuple, decimal.Decimal, uuid.UUID)},
    **{name: getattr(datetime, name) for name in ("date", "datetime", "time", "timedelta")},
    **{name: getattr(typing, name) for name in ("Any", "Literal", "Optional", "Union", "Sequence")},
    **{"List": list, "Dict": dict, "Set": set, "Tuple": tuple, "Mapping": typing.Mapping},
    **{kind.__name__: kind for kind in (Image, File, History)},
}
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|->|.""", re.DOTALL)


def parse_signature(text: str, names: Mapping[str, Any]) -> Spec:
    """`names` are the caller's variables, where the classes of custom types are looked up."""
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
        sides = _split(text, "->")
        if len(sides) != 2:
            raise ValueError("it needs exactly one '->'")
        inputs, outputs = _fields(sides[0], names, True), _fields(sides[1], names, False)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ConfigurationError(
            f"Cannot read the signature {shorten(text)!r}: {reason}. "
            "Write it like 'question, context: list[str] -> answer: int'."
        ) from None
    return Spec("", inputs, outputs)


def _split(text: str, separator: str) -> list[str]:
    """Split outside brackets and quotes."""
    parts = []
    start = 0
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "[({") - (token[0] in "])}")
        if token[0] == separator and depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    if depth:
        raise ValueError("its brackets do not match")
    return [*parts, text[start:].strip()]


def _fields(side: str, names: Mapping[str, Any], is_input: bool) -> dict[str, Field]:
    if not side:
        raise ValueError(f"it names no {'input' if is_input else 'output'}")
    fields = {}
    for item in _split(side, ","):
        declaration, *default = _split(item, "=")
        name, *annotation = _split(declaration, ":")
        if not name.isidentifier() or name.startswith("__") or default[1:] or annotation[1:]:
            raise ValueError(f"{shorten(item)!r} is not a field name, with or without a type")
        if name in fields:
            raise ValueError(f"{name!r} is named twice")
        fields[name] = Field(
            is_input=is_input,
            annotation=_type(_expression(annotation[0]), names) if annotation else ...,
            default=_literal(_expression(default[0])) if default else ...,
        )
    return fields


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"{ast.unparse(node)} is not a plain value") from None


def _type(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=None):
            return type(None)
        case ast.BinOp(op=ast.BitOr()):
            return _type(node.left, names) | _type(node.right, names)
        case ast.Subscript():
            generic = _type(node.value, names)
            items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            arguments = tuple(
                _literal(item)
                if generic is typing.Literal or ast.unparse(item) == "..."
                else _type(item, names)
                for item in items
            )
            return generic[arguments[0] if len(arguments) == 1 else arguments]
        case ast.Name() | ast.Attribute():
            found = _lookup(node, names)
            if isinstance(found, type) or type(found).__module__ in ("typing", "typing_extensions"):
                return found
            if typing.get_origin(found):
                return found
            name = ast.unparse(node).removeprefix("typing.")
            if name in _TYPES:
                return _TYPES[name]
    raise ValueError(f"{shorten(ast.unparse(node))} is not a known type")


def _lookup(node: ast.expr, names: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute) and not node.attr.startswith("_"):
        owner = _lookup(node.value, names)
        if inspect.ismodule(owner) or isinstance(owner, type):
            return getattr(owner, node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None
