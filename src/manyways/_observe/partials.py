"""Moved to `stream`."""

from .stream import partials

__all__ = ["partials"]
