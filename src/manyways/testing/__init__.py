"""Models for tests: a scripted fake, a provider simulator, and a small real model."""

from ._fake import FakeLM
from ._local import local_model
from ._script import Confident, Fault, Request, ToolCall
from ._simulator import Simulator

__all__ = ["Confident", "FakeLM", "Fault", "Request", "Simulator", "ToolCall", "local_model"]
