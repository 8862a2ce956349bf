"""Moved to rows.py."""

from .rows import Source, missing_column

__all__ = ["Source", "missing_column"]
