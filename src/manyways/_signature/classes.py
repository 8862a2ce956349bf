"""Reading a signature, from a class or a string. Nothing in a string is evaluated."""

import ast
import datetime
import decimal
import inspect
import re
import sys
import typing
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias

from pydantic.fields import FieldInfo

from .._checks import is_from_dspy
from .._errors import ConfigurationError
from .._history import History
from .._image import File, Image
from .._prediction import Outputs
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


class Signature(Outputs):
    """Subclass this to declare a task. The docstring holds the instructions.

    ```python
    class QA(mw.Signature):
        "Answer in a few words."

        question: str = mw.InputField()
        answer: str = mw.OutputField(desc="at most five words")
    ```
    """

    _local_names: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        # Annotations in quotes may name classes of the function that defines the signature.
        quoted = any(isinstance(hint, str) for hint in inspect.get_annotations(cls).values())
        if quoted and "<locals>" in cls.__qualname__:
            cls._local_names = {**cls._local_names, **sys._getframe(1).f_locals}

    def __new__(cls, signature: str = "", instructions: str = "", **inputs: object) -> Spec:  # type: ignore[misc]
        """Make a signature from a string, as in `Signature("question -> answer", "Be brief.")`.

        Args:
            signature: The inputs and outputs.
            instructions: What the model should do.
            **inputs: Always an error. Inputs go to a module, not to its signature.
        """
        if cls is not Signature or not (signature and isinstance(signature, str)) or inputs:
            raise ConfigurationError(
                "A Signature is not called. Give the class, or a string, to a module: "
                "mw.Predict('question -> answer', instructions='...')."
            )
        return resolve(signature).with_instructions(instructions or "")

    def __init__(self, *args: object, **kwargs: object) -> None:
        """It is never reached, since `__new__` makes no instance."""

    @classmethod
    def with_instructions(cls, instructions: str) -> Spec:
        """A copy with other instructions.

        Args:
            instructions: What the model should do.
        """
        return resolve(cls).with_instructions(instructions)

    @classmethod
    def append(cls, name: str, field: Any, type_: Any = ...) -> Spec:
        """A copy with one more input or output, after the others.

        Args:
            name: The field's name.
            field: An `InputField()` or an `OutputField()`.
            type_: The field's type. The default is text.
        """
        return resolve(cls).append(name, field, type_)

    @classmethod
    def prepend(cls, name: str, field: Any, type_: Any = ...) -> Spec:
        """A copy with one more input or output, before the others.

        Args:
            name: The field's name.
            field: An `InputField()` or an `OutputField()`.
            type_: The field's type. The default is text.
        """
        return resolve(cls).prepend(name, field, type_)

    @classmethod
    def with_updated_fields(cls, name: str, type_: Any = ..., **changes: Any) -> Spec:
        """A copy in which one field is changed.

        Args:
            name: The field's name.
            type_: Its new type. By default it keeps its type.
            **changes: Its new `desc`, `default` or constraints.
        """
        return resolve(cls).with_updated_fields(name, type_, **changes)


SignatureLike: TypeAlias = str | type[Signature] | Spec
"""A string such as `"question -> answer"`, or a `Signature`."""


def resolve(signature: SignatureLike) -> Spec:
    if isinstance(signature, Spec):
        return signature
    if isinstance(signature, str):
        return parse_signature(signature, _callers_names() if ":" in signature else {})
    if isinstance(signature, type) and issubclass(signature, Signature):
        return _from_class(signature)
    if is_from_dspy(signature):
        name = getattr(signature, "__name__", type(signature).__name__)
        raise ConfigurationError(
            f"{name} is DSPy's. Subclass mw.Signature in its place, or keep it and write "
            f"mw.from_dspy(dspy.Predict({name}))."
        )
    raise ConfigurationError(
        "A signature is a string such as 'question -> answer' or a subclass of mw.Signature; "
        f"got {shorten(repr(signature), 100)}."
    )


def _callers_names() -> dict[str, Any]:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("manyways."):
        frame = frame.f_back
    return {**frame.f_globals, **frame.f_locals}


def _from_class(cls: type[Signature]) -> Spec:
    try:
        hints = typing.get_type_hints(
            cls, localns=dict(cls._local_names) or None, include_extras=True
        )
    except Exception as error:
        raise ConfigurationError(f"{cls.__name__}: cannot resolve a type: {error}.") from error
    members = {name: value for base in cls.__mro__[::-1] for name, value in vars(base).items()}
    fields = {
        name: replace(value, annotation=hints.get(name, ...))
        for name, value in members.items()
        if isinstance(value, Field)
    }
    for name in (*hints, *(n for n, value in members.items() if isinstance(value, FieldInfo))):
        if name not in fields and typing.get_origin(hints.get(name)) is not ClassVar:
            raise ConfigurationError(
                f"{cls.__name__}.{name} must be set to mw.InputField() or mw.OutputField()."
            )
    docs = (b.__doc__ for b in cls.__mro__ if b.__doc__ and Signature in b.__mro__[1:])
    return Spec(
        inspect.cleandoc(next(docs, "")),
        {name: declared for name, declared in fields.items() if declared.is_input},
        {name: declared for name, declared in fields.items() if not declared.is_input},
    )


def parse_signature(text: str, names: Mapping[str, Any]) -> Spec:
    """`names` are the caller's variables, where the classes of custom types are looked up."""
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
        sides = _split(text, "->")
        if len(sides) != 2:
            raise ValueError("it needs exactly one '->'")
        inputs = _fields(sides[0], names, is_input=True)
        outputs = _fields(sides[1], names, is_input=False)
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
        if token[0] in "[({":
            depth += 1
        elif token[0] in "])}":
            depth -= 1
        elif token[0] == separator and depth == 0:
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
