"""from_dspy. The rest of this package imports DSPy, and so loads on first use."""

from collections.abc import Callable, Mapping
from typing import Any

from .._modules.module import Module
from .._protocols import Model


def from_dspy(program: Callable[..., Any], *, models: Mapping[str, Model] | None = None) -> Module:
    """Wrap a DSPy program as a module whose requests go through an `mw.LM`.

    Its prompts, demos and adapter stay DSPy's, and it is never changed. It needs the `dspy` extra.

    `dspy.Parallel` empties tqdm's shared set of progress bars, which can crash another thread. So
    this replaces that set, for the whole process, with one that is safe to empty.

    Args:
        program: A DSPy module, or a function that calls some.
        models: The model to use for each `dspy.LM` that the program names itself, as in
            `{"openai/gpt-6-luna": mw.LM("gpt-6-luna")}`. Its other calls use the configured model.
    """
    from .program import Program

    return Program(program, models)
