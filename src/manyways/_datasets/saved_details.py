"""Moved to lines.py."""

from .lines import error_from, usage_from, usage_to

__all__ = ["error_from", "usage_from", "usage_to"]
