"""A module's result."""

from collections.abc import Iterator
from typing import Any

from typing_extensions import TypeVar

DETAILS = "_manyways_details"
# What people try, coming from DSPy, dicts or pydantic.
_AS_DICT = {"toDict", "to_dict", "as_dict", "dict", "model_dump", "items", "keys", "values", "get"}
_IN_DETAILS = {
    **{name: name for name in ("reward", "passed", "stop_reason", "attempts", "tally", "weights")},
    **{name: name for name in ("trajectory", "history", "calls", "usage")},
    "get_lm_usage": "usage",
    "cost": "usage.cost",
    "completions": "attempts",
}


class Outputs:
    """The base of class signatures, which stand for a typed prediction in a type checker."""


class Prediction:
    """Named output fields, read as `pred.answer` or `pred["answer"]`.

    It has no public attributes, so a field may have any name. Iterating gives (name, value) pairs.

    Args:
        **fields: The outputs by name.
    """

    # The details have a slot so that vars(), and whatever serialises through it, sees only fields.
    __slots__ = ("__dict__", DETAILS)

    def __init__(self, /, **fields: Any) -> None:
        self.__dict__.update(fields)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self.__missing(name))

    def __setattr__(self, name: str, value: Any) -> None:
        # Spelled out so that type checkers allow any field to be assigned.
        object.__setattr__(self, name, value)

    def __getitem__(self, name: str) -> Any:
        if name not in self.__dict__:
            raise KeyError(self.__missing(name))
        return self.__dict__[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value

    def __contains__(self, name: object) -> bool:
        return name in self.__dict__

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.__dict__.items())

    def __eq__(self, other: object) -> bool:
        return self.__dict__ == other.__dict__ if isinstance(other, Prediction) else NotImplemented

    def __repr__(self) -> str:
        return f"Prediction({', '.join(f'{name}={value!r}' for name, value in self)})"

    def __getstate__(self) -> dict[str, Any]:
        # Prompts, and errors that may not pickle, stay behind.
        return self.__dict__

    def __missing(self, name: str) -> str:
        message = f"This prediction has no field {name!r}; it has: {', '.join(self.__dict__)}."
        if name in _AS_DICT:
            return f"{message} For its fields as a dict, write mw.as_dict(pred)."
        if detail := _IN_DETAILS.get(name):
            return f"{message} Write mw.details(pred).{detail}."
        return message


# What a module's call returns, as a type checker sees it.
Out = TypeVar("Out", covariant=True, default=Prediction)
