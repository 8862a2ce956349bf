"""Requests through OpenAI's or Anthropic's Batch API."""

from .wrapper import Batched

__all__ = ["Batched"]
