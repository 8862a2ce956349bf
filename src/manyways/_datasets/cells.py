"""Moved to saved_rows.py."""

from .saved_rows import changed_columns, identity, record

__all__ = ["changed_columns", "identity", "record"]
