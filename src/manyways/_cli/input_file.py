"""Moved to rows.py."""

from .rows import InputFile

__all__ = ["InputFile"]
