"""Moved to rows.py."""

from .rows import start_over

__all__ = ["start_over"]
