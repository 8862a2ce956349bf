"""Moved to rows.py."""

from .rows import converted, inputs_from, required_inputs

__all__ = ["converted", "inputs_from", "required_inputs"]
