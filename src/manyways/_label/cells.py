"""A value as a cell of the review sheet, and what a person or a spreadsheet has made of it."""

import datetime
import enum
import math
import re
import types
import typing
import unicodedata
from typing import Any

import pydantic

from .._datasets.rows import converted
from .._datasets.summary import first_few
from .._prompting.messages import show
from .._signature.fields import Field
from .._text import one_line, read_number

# A spreadsheet's cell holds a little more than this, counted in UTF-16.
_MOST_BYTES = 2 * 32_000
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_YEAR_FIRST = re.compile(r"(\d{4})[./](\d\d?)[./](\d\d?)")
_LOCAL_DATE = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4})")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(E[-+]\d+)?")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_THOUSANDS_POINT = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_ROUNDED = re.compile(r"-?\d([.,]\d+)?E\+\d+")
_CHOICES_SHOWN = 30


def to_cell(value: Any) -> str:
    if value is None:
        return ""
    text = show(value)
    encoded = text.encode("utf-16-le")
    if len(encoded) <= _MOST_BYTES:
        return text
    return f"{encoded[:_MOST_BYTES].decode('utf-16-le', 'ignore')} [cut short]"


def from_cell(cell: str, field: Field, proposed: Any) -> Any:
    """An output's value. `proposed` is the model's, or `...` if it gave none.

    Raises ValueError with the rest of a sentence that begins with the output's name.
    """
    text = cell.strip()
    written = "" if proposed is ... else to_cell(proposed).strip()
    allowed = choices(field.annotation)
    if text in allowed:
        return allowed[text]
    fitting = [name for name in allowed if is_same(_folded(text), _folded(name))]
    if len(fitting) == 1:
        return allowed[fitting[0]]
    if _ISO_DATE.fullmatch(written) or isinstance(proposed, datetime.date):
        text = _iso_date(text)
    if proposed is not ... and is_same(text, written) and not fitting:
        return proposed
    if text and not text.strip("? "):
        raise ValueError(f"is {text!r}. If letters were lost, retype it and save it as UTF-8.")
    if _takes(field, 0.5):
        text = _decimal_point(text)
    elif _takes(field, 1) and _THOUSANDS_POINT.fullmatch(text):
        raise ValueError(f"is {text!r}. Write a whole number with digits alone.")
    if not text and _takes(field, None):
        return None
    try:
        if text or proposed is not ...:
            return field.adapter.validate_python(converted(text, field))
        problem = "Fill it in."
    except pydantic.ValidationError as error:
        problem = f"{error.errors()[0]['msg']}."
        if written.startswith(("[", "{")):
            problem += f" Write it as JSON, like {one_line(written, 60)}"
        elif isinstance(proposed, datetime.date):
            problem = f"Write it like {written}."
    if allowed:
        names = first_few(list(allowed), _CHOICES_SHOWN)
        problem = f"It must be one of: {', '.join(names)}."
    found = repr(one_line(text, 60)) if text else "empty"
    raise ValueError(f"is {found}. {problem}")


def choices(kind: Any) -> dict[str, Any]:
    """The values of a `bool`, `Literal` or `Enum`, by their cells. Other types have none."""
    origin = typing.get_origin(kind)
    if origin is typing.Annotated:
        return choices(typing.get_args(kind)[0])
    if origin in (typing.Union, types.UnionType):
        parts = [choices(part) for part in typing.get_args(kind) if part is not type(None)]
        return {cell: value for part in parts for cell, value in part.items()} if all(parts) else {}
    values: tuple[Any, ...] = ()
    if origin is typing.Literal:
        values = typing.get_args(kind)
    elif kind is bool:
        values = True, False
    elif isinstance(kind, enum.EnumMeta):
        values = tuple(kind)
    return {to_cell(value): value for value in values if value is not None}


def is_same(text: str, written: str) -> bool:
    """Whether a cell is what we wrote, or what a spreadsheet program makes of that by itself."""
    if text.split() == written.split():
        return True
    if "?" in text and re.search("[a-zA-Z]", text) and len(text) == len(written):
        # It was saved in a code page that lacks some of its characters.
        pairs = zip(text, written, strict=True)
        return all(a == b or (a == "?" and not b.isascii()) for a, b in pairs)
    if written.lower() in ("true", "false"):
        return text.lower() == written.lower()
    number = read_number(written)
    if number is None:
        return False
    if _ROUNDED.fullmatch(text):
        return math.isclose(float(text.replace(",", ".")), number, rel_tol=1e-5)
    shortest = f"{number.normalize():f}"
    return text in (shortest, shortest.replace(".", ","))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _takes(field: Field, value: float | None) -> bool:
    """Whether it is of the field's type, though it may be out of its bounds."""
    try:
        field.adapter.validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        return error.errors()[0]["type"].startswith(("greater", "less", "multiple"))
    return True


def _decimal_point(text: str) -> str:
    if text.lower() == "nan":
        raise ValueError(f"is {text!r}, which is not a number.")
    if _THOUSANDS_COMMA.fullmatch(text):
        raise ValueError(
            f"is {text!r}, which may be {text.replace(',', '')} or {text.replace(',', '.')}. "
            "Write it with no comma."
        )
    return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text


def _iso_date(text: str) -> str:
    """A spreadsheet program saves a CSV file's dates in the local order."""
    if found := _YEAR_FIRST.fullmatch(text):
        return f"{found[1]}-{found[2]:0>2}-{found[3]:0>2}"
    found = _LOCAL_DATE.fullmatch(text)
    if not found:
        return text
    day = int(found[1])
    month = int(found[3])
    if month > 12:
        return f"{found[4]}-{day:02}-{month:02}"
    if day <= 12 and day != month and found[2] != ".":
        raise ValueError(
            f"is {text!r}, where the day or the month may come first. Write it like 2026-01-31. "
            "An .xlsx sheet keeps dates as they are typed."
        )
    return f"{found[4]}-{month:02}-{day:02}"
