"""A dataset's row, as rewards and metrics see it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from .._text import fold_name
from .scope import using

# Among the names of the columns that were read, it stands for all of them.
EVERY_COLUMN = "*"

# The row that is being run, and the names of its columns that rewards have asked for.
_running: ContextVar[tuple[Mapping[str, Any], set[str] | None]] = ContextVar(
    "manyways.row", default=(MappingProxyType({}), None)
)


class Row(dict[str, Any]):
    """A dict that also finds a column by another case, or with spaces for underscores."""

    __slots__ = ()

    def get(self, name: str, default: Any = None) -> Any:
        key = find_column(name, self)
        return default if key is None else self[key]

    def __getattr__(self, name: str) -> Any:
        """As on a `dspy.Example`, so that metrics written for DSPy work."""
        key = None if name.startswith("_") else find_column(name, self)
        if key is None:
            raise AttributeError(
                f"The row has no column {name!r}; it has: {', '.join(map(str, self))}."
            )
        return self[key]

    def __missing__(self, name: str) -> Any:
        key = find_column(name, self)
        if key is None:
            raise KeyError(name)
        return self[key]


class WatchedRow(Row):
    """A row that notes which columns are read, so that a change in any other costs nothing."""

    __slots__ = ("_read",)

    def __init__(self, cells: Mapping[str, Any], read: set[str] | None) -> None:
        super().__init__(cells)
        self._read = set() if read is None else read

    def unwatched(self) -> Row:
        return Row(dict.items(self))

    def __getitem__(self, name: str) -> Any:
        self._read.add(fold_name(name))
        return self.unwatched()[name]

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(fold_name(name))
        return self.unwatched().get(name, default)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            self._read.add(fold_name(name))
        return getattr(self.unwatched(), name)

    def __contains__(self, name: object) -> bool:
        self._read.add(fold_name(name))
        return super().__contains__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Row, (self.copy(),)


def _reading_every_column(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(row: WatchedRow, *args: Any) -> Any:
        row._read.add(EVERY_COLUMN)  # noqa: SLF001
        return method(row, *args)

    return noted


for _name in (
    *("__iter__", "__reversed__", "__repr__", "__eq__", "__ne__", "__or__", "__ror__"),
    *("keys", "values", "items", "copy", "pop", "popitem", "setdefault"),
):
    setattr(WatchedRow, _name, _reading_every_column(getattr(dict, _name)))


def using_row(row: Mapping[str, Any], read: set[str] | None = None) -> AbstractContextManager[None]:
    """A block in which rewards see this row, and the columns that they ask for go into `read`."""
    return using(_running, (row, read))


def current_row() -> Mapping[str, Any]:
    """A batch's whole row, which rewards see and models do not. Outside a batch it is empty."""
    return _running.get()[0]


def reward_args(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """What a reward is given: a copy of the call's inputs, with the row's other columns."""
    row, read = _running.get()
    args: dict[str, Any] = copied({**row, **inputs})
    return WatchedRow(args, read) if row else args


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The one column that is this name, however it is spelled."""
    if name in columns:
        return name
    fits = [column for column in columns if fold_name(column) == fold_name(name)]
    return fits[0] if len(fits) == 1 else None


def copied(value: Any) -> Any:
    """Containers are copied, so that a reward or module cannot change them. Objects are shared."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) is list:
        return [copied(item) for item in value]
    return set(value) if type(value) is set else value
