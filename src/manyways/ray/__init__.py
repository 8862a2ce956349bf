"""Run a module over a dataset on Ray, under one quota. It needs the `ray` extra."""

from typing import TYPE_CHECKING, Any

from .._checks import import_extra

import_extra("ray", "ray")

from ._cluster import connect  # noqa: E402

__all__ = ["connect", "map_rows"]

if TYPE_CHECKING:
    from ._data import map_rows
else:
    # Ray Data is slow to import, and neither the command nor its actors need it.
    def __getattr__(name: str) -> Any:
        if name != "map_rows":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_extra("ray.data", "ray")
        from ._data import map_rows

        return map_rows
