"""from_dspy. The rest of this package imports DSPy, and so loads on first use."""

from collections.abc import Callable, Mapping
from typing import Any

from .._modules.module import Module
from .._protocols import Model


def from_dspy(program: Callable[..., Any], *, models: Mapping[str, Model] | None = None) -> Module:
    """A DSPy module, or a function that calls some, as a module whose requests are ours.

    Its prompts, demos and adapter stay DSPy's, and it is never changed. The model is the nearest
    `mw.LM`. Where the program names a `dspy.LM` of its own, `models` says what serves that name:
    `models={"openai/gpt-6-luna": mw.LM("gpt-6-luna")}`. It needs the `dspy` extra.
    """
    from .program import Program

    return Program(program, models)
