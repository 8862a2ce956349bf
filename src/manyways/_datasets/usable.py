"""Moved to rows.py."""

from .rows import usable_rows

__all__ = ["usable_rows"]
