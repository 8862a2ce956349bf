"""Moved to program.py."""

from .program import Inventory

__all__ = ["Inventory"]
