"""Moved to runner.py."""

from .runner import as_completed, batch, collect

__all__ = ["as_completed", "batch", "collect"]
