"""A DSPy program as a module."""

import asyncio
import inspect
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import sniffio

from .._checks import instance_of
from .._details import Produced
from .._errors import ConfigurationError, ParseError
from .._modules.description import ModuleDescription, describe
from .._modules.module import Module, as_module
from .._prediction import Prediction
from .._protocols import Model, ToolsRefused
from .._runtime.bridge import THREADS_PER_DEPTH, block, in_thread
from .._runtime.scope import check_lm, current
from .._signature.fields import Field
from .._signature.inputs import check_names, name_arguments
from .._text import shorten
from .bars import make_bars_thread_safe
from .seam import ProgramCall, Stop, model_for
from .step import Step
from .wire import dspy

make_bars_thread_safe()


class Program(Module):
    def __init__(self, program: Callable[..., Any], models: Mapping[str, Model] | None) -> None:
        if isinstance(program, type | Module) or not callable(program):
            raise ConfigurationError(
                "from_dspy takes a DSPy module, such as dspy.Predict('question -> answer'), or a "
                f"function that calls one; got {shorten(repr(program), 60)}."
            )
        instance_of("models", models, Mapping | None, "a dict from DSPy's model names to mw.LM")
        self._program = program
        self._models = dict(models or {})
        for name, lm in self._models.items():
            check_lm(lm, f"models[{name!r}]")
        self._steps = {
            path: Step(predictor, path, model_for(predictor.lm, self._models))
            for path, predictor in predictors_in(program).items()
        }
        self._is_async = inspect.iscoroutinefunction(entry_point(program))

    def __repr__(self) -> str:
        return f"from_dspy({self._span_name()})"

    async def forward(self, /, **inputs: Any) -> Prediction:
        run = ProgramCall(list(self._steps.values()), self._models, threading.get_ident())
        result = None
        failure = None
        try:
            result = await in_thread(
                partial(self._call_it, run, inputs, sniffio.current_async_library())
            )
        except Exception as error:
            failure = _as_ours(error, run)
        # dspy.BestOfN returns None when all of its attempts have failed.
        failure = run.fatal or failure or (run.last_error if result is None else None)
        if failure:
            raise failure
        if current().steering.traces and run.last_lm:
            produced = [
                Produced(run.step_for(predictor), run.last_lm, _shown(given), _fields(pred))
                for predictor, given, pred in run.trace
            ]
            for trace in current().steering.traces:
                trace += produced
        if not isinstance(result, dspy.Example | Prediction):
            raise ConfigurationError(
                f"{self._span_name()} returned a {type(result).__name__}. Return a prediction, "
                "such as dspy.Prediction(answer=...), from it or from a function around it."
            )
        return Prediction(**_fields(result))

    def _call_it(self, run: ProgramCall, inputs: Mapping[str, Any], library: str) -> Any:
        """In a thread, whose bridge carries cancellation to every request that DSPy makes."""
        program = self._program

        async def call() -> Any:
            return await getattr(program, "acall", program)(**inputs)

        try:
            with run.in_settings():
                if not self._is_async:
                    return program(**inputs)
                if library == "asyncio":
                    return block(call)
                with asyncio.Runner() as runner:  # DSPy's async side needs asyncio
                    runner.get_loop().set_default_executor(ThreadPoolExecutor(THREADS_PER_DEPTH))
                    return runner.run(call())
        except Stop as stop:
            if isinstance(stop.error, ToolsRefused):
                run.stop(ConfigurationError(_NO_TOOLS))
            else:
                run.stop(stop.error)
        except BaseExceptionGroup:  # from a task group of the program's own
            if not run.fatal:
                raise
        return None

    def _span_name(self) -> str:
        return getattr(self._program, "__name__", type(self._program).__name__)

    def __describe__(self) -> ModuleDescription:
        fields = signature_inputs(self._program)
        inputs = describe(plain_forward(self._program)).inputs if fields is None else fields
        about = super().__describe__()
        code = entry_point(self._program)
        is_dspys = getattr(code, "__module__", "").startswith("dspy.")
        settings = {**about.settings, "program": None if is_dspys else code}
        return replace(about, inputs=inputs, children=self._steps, settings=settings, runs=None)

    def _bind_any(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        fields = signature_inputs(self._program)
        if fields is None:
            return describe(plain_forward(self._program)).bind(args, kwargs)
        inputs = name_arguments(list(fields), args, kwargs)
        given = inputs.keys() - ({"history", "max_iters", "config", "demos"} - fields.keys())
        # An agent may be continued from its history alone.
        continued = bool(inputs) and inputs.keys() == {"history"} - fields.keys()
        required = [name for name, field in fields.items() if field.required and not continued]
        check_names(given, fields, required)
        return inputs


class BlockingProgram(Program):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Prediction:
        return self.sync(*args, **kwargs)


_NO_TOOLS = (
    "The model takes no native tools, and the program sets an adapter that uses them. Set the "
    "adapter outside the program, or give it use_native_function_calling=False."
)


def _fields(pred: Any) -> dict[str, Any]:
    items = pred if isinstance(pred, Prediction) else pred.items(include_dspy=True)
    return {k: v.content if isinstance(v, dspy.Reasoning) else v for k, v in items}


def _shown(given: Mapping[str, Any]) -> dict[str, Any]:
    # An agent's every turn is given the same tools, and one history that has grown since.
    return {k: v for k, v in given.items() if not isinstance(v, dspy.History) and k != "tools"}


def _as_ours(error: Exception, run: ProgramCall) -> Exception:
    if isinstance(error, dspy.LMError) and run.last_error:
        return run.last_error
    if isinstance(error, dspy.utils.exceptions.AdapterParseError):
        raw = error.lm_response
        return ParseError(
            f"DSPy's {error.adapter_name} could not read the reply: {shorten(raw)!r}", raw=raw
        )
    return error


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
