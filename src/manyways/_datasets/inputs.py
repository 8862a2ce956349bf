"""The inputs that a module takes from a row."""

import ast
import contextlib
import datetime
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .._errors import InputError
from .._jsonable import jsonable
from .._modules.description import describe
from .._modules.module import Module
from .._runtime.row import Row, copied
from .._signature.fields import Field
from .._text import read_number


def required_inputs(*modules: Module) -> list[str]:
    """The names of the columns that rows must have for all of these modules."""
    fields = [pair for module in modules for pair in (describe(module).inputs or {}).items()]
    return list(dict.fromkeys(name for name, field in fields if field.required))


def inputs_from(row: Row, fields: Mapping[str, Field] | None) -> dict[str, Any]:
    """The columns that the module names, as its types. With no names known, all of them."""
    if fields is None:
        return {name: copied(cell) for name, cell in row.items()}
    inputs: dict[str, Any] = {}
    for name, field in fields.items():
        # A copy, or a module that changes its input would make this another row.
        cell = copied(row.get(name))
        takes_text = field.annotation in (..., str)
        is_empty = cell is None or (isinstance(cell, str) and not cell.strip() and not takes_text)
        if not is_empty:
            inputs[name] = _as_input(name, cell, field)
        elif field.required:
            if not _takes_none(field):
                raise InputError(f"Missing input {name!r}: its cell is empty.")
            inputs[name] = None
    return inputs


def _as_input(name: str, cell: Any, field: Field) -> Any:
    if field.annotation is not ...:
        value = converted(cell, field)
    else:  # text in a signature, and anything at all for a user's own `forward`
        value = _as_written(cell) if field.is_input else cell
    # pydantic would read a spreadsheet's day number, or 20260102, as seconds since 1970.
    if isinstance(value, datetime.date) and re.fullmatch(r"\d{1,8}(\.\d*)?", str(cell)):
        raise InputError(f"Invalid input {name}: write {cell!r} as a date like 2026-01-31.")
    return value


def _takes_none(field: Field) -> bool:
    with contextlib.suppress(Exception):
        field.adapter.validate_python(None)
        return True
    return False


def converted(cell: Any, field: Field) -> Any:
    """A cell that does not fit is left as it is, for the module to name in its error."""
    if isinstance(cell, Iterator):
        return cell
    if hasattr(cell, "tolist") and not hasattr(cell, "iloc"):
        cell = cell.tolist()
    with contextlib.suppress(Exception):
        return field.adapter.validate_python(cell)
    with contextlib.suppress(Exception):
        if isinstance(cell, str):  # a list or a model, written in one cell
            return field.adapter.validate_json(cell)
        plain = jsonable(_as_written(cell))
        if not isinstance(plain, list | dict):
            text = plain if isinstance(plain, str) else json.dumps(plain)
            return field.adapter.validate_python(text)
    with contextlib.suppress(Exception):  # as pandas writes a list, or a person a number
        plain = read_number(cell)
        return field.adapter.validate_python(ast.literal_eval(cell) if plain is None else plain)
    return cell


def _as_written(cell: Any) -> Any:
    """pandas holds whole numbers as floats once a cell is empty, and days as midnights."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    if isinstance(cell, datetime.datetime) and cell.timetz() == datetime.time():
        return cell.date()
    return cell
