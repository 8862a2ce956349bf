"""Check the arguments of a call against a signature."""

import inspect
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pydantic

from .._checks import suggestion
from .._errors import InputError
from .._history import History
from .._jsonable import jsonable
from .._text import whole_characters
from .fields import Field, Spec, explain

_OPTIONS = ("lm", "config", "temperature", "demos", "cache", "budget", "retriever")


def name_arguments(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Give positional arguments their names, in order."""
    if len(args) > len(names):
        raise InputError(
            f"Got {len(args)} positional inputs, but the module has names for {len(names)} "
            f"({', '.join(names) or 'pass them by name'}).",
            permanent=True,
        )
    for name in kwargs.keys() & names[: len(args)]:
        raise InputError(f"The input {name!r} was given twice.", permanent=True)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def check_names(given: Collection[str], known: Collection[str], required: Collection[str]) -> None:
    listing = f"The inputs are: {', '.join(known)}."
    for name in given:
        if name not in known:
            advice = suggestion(name, known)
            if name in _OPTIONS:
                advice = " Options go in the module's constructor or in `with mw.context(...)`."
            raise InputError(f"Unknown input {name!r}.{advice} {listing}", permanent=True)
    missing = [name for name in required if name not in given]
    if missing:
        raise InputError(
            f"Missing input {', '.join(map(repr, missing))}. {listing}", permanent=True
        )


def with_defaults(fields: Mapping[str, Field], inputs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {
        name: declared.make_default()
        for name, declared in fields.items()
        if name not in inputs and not declared.required
    }
    return {**inputs, **defaults}


class Inputs(NamedTuple):
    """Validated inputs as JSON types, in the signature's order, less any History."""

    values: dict[str, Any]
    images: list[str]
    history: History | None


def check_inputs(spec: Spec, inputs: Mapping[str, Any]) -> Inputs:
    inputs = with_defaults(spec.input_fields, inputs)
    check_names(inputs, spec.input_fields, spec.input_fields)
    images: list[str] = []
    values = {name: _check(name, f, inputs[name], images) for name, f in spec.input_fields.items()}
    histories = [name for name, value in values.items() if isinstance(value, History)]
    if len(histories) > 1:
        raise InputError(f"{' and '.join(histories)} are each a History; give one.", permanent=True)
    return Inputs(values, images, values.pop(histories[0]) if histories else None)


def _check(name: str, declared: Field, value: Any, images: list[str]) -> Any:
    if inspect.iscoroutine(value):
        value.close()
        raise InputError(f"The input {name!r} is a coroutine: await it first.", permanent=True)
    if isinstance(value, Iterator):
        raise InputError(
            f"The input {name!r} is an iterator, which only one attempt could read. Pass a list.",
            permanent=True,
        )
    if isinstance(value, numbers.Number) and value != value:  # how pandas spells an empty cell
        if declared.required:
            raise InputError(f"Missing input {name!r}: its value is NaN.")
        value = declared.make_default()
    if value is None and declared.default is None:
        return None
    try:
        value = _repair_text(value)
        # With no annotation anything that has a JSON form will do, such as a list of passages.
        if declared.annotation is not ... or declared.constraints or value is None:
            value = declared.adapter.validate_python(value)
        return value if isinstance(value, History) else jsonable(value, images)
    except pydantic.ValidationError as error:
        raise InputError(f"Invalid input {explain(name, error)}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The input {name!r} cannot be shown to a model: {error}.") from None


def _repair_text(value: Any) -> Any:
    if type(value) is str:
        return whole_characters(value)
    if type(value) in (list, tuple, set):
        return type(value)(map(_repair_text, value))
    if type(value) is dict:
        return {_repair_text(key): _repair_text(item) for key, item in value.items()}
    return value
