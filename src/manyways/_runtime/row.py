"""A dataset's row, as rewards and metrics see it."""

from collections.abc import Collection
from typing import Any

from .._text import fold_name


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
