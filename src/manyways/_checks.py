"""Checks of constructor arguments, so that a mistake is named before any request."""

import difflib
import importlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from ._errors import ConfigurationError


def whole_number(name: str, value: object, *, least: int = 1) -> int:
    """Return an argument as an int, or raise `ConfigurationError` if it is not a whole number.

    Args:
        name: The argument's name, for the error message.
        value: The argument's value.
        least: The lowest value allowed.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigurationError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)


def number(name: str, value: object, *, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= least:
        bound = f", {least:g} or more" if least > -math.inf else ""
        raise ConfigurationError(f"{name} must be a number{bound}; got {value!r}.")
    return value if isinstance(value, float) else float(value)


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not number(name, value) > 0:
        raise ConfigurationError(f"{name} must be a number above 0; got {value!r}.")
    return number(name, value)


def one_of(name: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise ConfigurationError(
            f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}."
        )


def instance_of(name: str, value: object, kinds: Any, wanted: str) -> None:
    if not isinstance(value, kinds):
        raise ConfigurationError(f"{name} must be {wanted}, not a {type(value).__name__}.")


def accepts(function: Callable[..., object], arguments: int) -> bool:
    """Whether it can be called with this many positional arguments, as far as one can tell."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:  # compiled code
        pass
    return True


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"This needs the `{extra}` extra ({error.name} is missing). In a clone of manyways, "
            f'run: pip install ".[{extra}]"'
        ) from None


def is_from_dspy(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return any(base.__module__.partition(".")[0] == "dspy" for base in kind.__mro__)
