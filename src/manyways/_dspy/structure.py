"""What can be told about a DSPy program without running it."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from .._errors import ConfigurationError
from .._modules.module import Module, as_module
from .._signature.fields import Field
from .wire import dspy


def predictors_in(program: Any) -> dict[str, Any]:
    """By path. DSPy's `named_predictors` would leave out those that are already compiled."""
    if not isinstance(program, dspy.Module):
        return {}
    found = program.named_sub_modules(dspy.Predict)
    return {path.removeprefix("self").lstrip(".") or "predict": each for path, each in found}


def entry_point(program: Any) -> Callable[..., Any]:
    """`forward` if it will do, since DSPy's `aforward`s run plain tools on the event loop."""
    if not isinstance(program, dspy.Module):
        return program  # type: ignore[no-any-return]
    tools = program.tools.values() if isinstance(program, dspy.ReAct) else ()
    awaits = any(inspect.iscoroutinefunction(tool.func) for tool in tools)
    for owner in type(program).__mro__:
        for name in ("aforward", "forward") if awaits else ("forward", "aforward"):
            if name in vars(owner):
                return types.MethodType(vars(owner)[name], program)
    raise ConfigurationError(f"{type(program).__name__} needs a forward method.")


def plain_forward(program: Any) -> Module:
    """For a program with no declared inputs: a module with the parameters of its own code."""
    return as_module(entry_point(_innermost(program)))


def signature_inputs(program: Any) -> dict[str, Field] | None:
    """The inputs of one of DSPy's own modules, which its signature names."""
    program = _innermost(program)
    if not getattr(entry_point(program), "__module__", "").startswith("dspy."):
        return None
    holder = program.predict if isinstance(program, dspy.ChainOfThought) else program
    signature = getattr(holder, "signature", None)
    if signature is None:
        return None
    return {name: _input(field) for name, field in signature.input_fields.items()}


def _innermost(program: Any) -> Any:
    return _innermost(program.module) if type(program) in (dspy.BestOfN, dspy.Refine) else program


def _input(theirs: Any) -> Field:
    optional = not theirs.is_required() or type(None) in getattr(theirs.annotation, "__args__", ())
    annotation = ... if theirs.annotation is str else theirs.annotation
    return Field(is_input=True, annotation=annotation, default=None if optional else ...)
