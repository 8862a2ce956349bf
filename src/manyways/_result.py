"""What became of one row."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from ._prediction import Prediction
from ._usage import Usage


class _Deferred:
    """A dataclass whose unset fields are built when one of them is first read."""

    __slots__ = ("_build",)

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name):
            if name not in self.__dataclass_fields__:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            built = self._build()
            for each in fields(built):
                object.__setattr__(self, each.name, getattr(built, each.name))
            return getattr(built, name)


@dataclass(frozen=True, slots=True, kw_only=True)
class Result(_Deferred):
    """What became of one row.

    Attributes:
        index: The row's position in the input, counting from 0.
        inputs: The whole row.
        prediction: What the module returned, or None if it failed.
        error: What the module or the metric raised, if anything.
        usage: What the row spent.
        seconds: How long the row took.
        restored: True if it came from the checkpoint. Its usage and time are then the earlier
            run's.
        score: The metric's value. Only `evaluate` sets it.
        program: With a checkpoint, the name of the program that made it. It differs between rows
            only after `on_change="keep"`.
        throttled: How many of its requests got a 429.
        columns_read: The columns that rewards asked for, in lower case. "*" stands for all.
    """

    index: int
    inputs: dict[str, Any]
    prediction: Prediction | None = None
    error: Exception | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    restored: bool = False
    score: float | None = None
    program: str | None = field(default=None, repr=False, compare=False)
    throttled: int = field(default=0, repr=False, compare=False)
    columns_read: Collection[str] = field(default=(), repr=False, compare=False)


def restored_result(index: int, build: Callable[[], Result]) -> Result:
    """The result of a saved row that is done. Most are never read, so it is built only if it is."""
    result = object.__new__(Result)
    set_field = object.__setattr__
    set_field(result, "_build", build)
    set_field(result, "index", index)
    set_field(result, "error", None)
    set_field(result, "restored", True)
    return result
