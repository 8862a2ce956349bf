"""Module: something that is called with inputs and returns a Prediction."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeAlias

from .._checks import is_from_dspy
from .._details import Call, Span, add_details, details, with_details
from .._errors import ConfigurationError, is_permanent, provider_error_behind
from .._prediction import Out, Prediction
from .._protocols import is_model
from .._runtime.bridge import block, call_in_progress
from .._runtime.budget import cut_short
from .._runtime.invoke import arguments_for, invoke, watched
from .._runtime.records import Work, foreign_code, wait_for_running_code
from .._runtime.scope import current
from .._runtime.tracing import span
from .._signature.fields import Field
from .._signature.inputs import check_names, name_arguments, with_defaults
from .description import ModuleDescription, Part, attributes, describe, is_part

_FIXED = ("demos", "config", "instructions", "reward_fn", "fail_count", "concurrency", "lm")
# As they are written under `from __future__ import annotations`.
_BUILT_IN = {kind.__name__: kind for kind in (str, int, float, bool)}


class Module(Generic[Out]):
    """Subclass this, and define `forward` (async or plain) or `aforward`, to compose modules.

    A module keeps no state from a call, so one instance serves any number of concurrent calls.
    """

    _span_kind = "module"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Out]:
        return self.acall(*args, **kwargs)

    def acall(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Out]:
        """Call the module. `await module(...)` does the same.

        Args:
            *args: Its inputs, in order.
            **kwargs: Its inputs by name. Options such as `lm` go in `mw.context`, not here.
        """
        return watched(self._call(args, kwargs))

    def sync(self, /, *args: Any, **kwargs: Any) -> Out:
        """Call the module and wait, from a script, a notebook or plain code inside a strategy.

        Args:
            *args: Its inputs, in order.
            **kwargs: Its inputs by name.
        """
        pred: Out = block(functools.partial(self._call, args, kwargs))
        return pred

    def __describe__(self) -> ModuleDescription:
        """Its description. By default that comes from `forward`'s parameters and its attributes.

        To say more, return `dataclasses.replace(super().__describe__(), ...)`.
        """
        forward = forward_of(self)
        held = list(attributes(self))
        named, takes_any = _parameters(forward)
        children = {name: value for name, value in held if is_part(value)}
        helpers = _helpers(children)
        return ModuleDescription(
            inputs=None
            if takes_any and not named
            else {name: _as_field(p) for name, p in named.items()},
            children=children,
            models=[value for _, value in held if is_model(value)],
            settings={"code": None if is_ours(forward) else forward},
            # Only the author of a `forward` knows whether it loops.
            runs=dict.fromkeys(children, 1) if is_ours(forward) else None,
            attempts=next((helper.attempts for helper in helpers if helper.attempts), None),
            paces=[pace for helper in helpers for pace in helper.paces],
            bind=self._bind,
        )

    if not TYPE_CHECKING:  # or a type checker would allow any attribute

        def __setattr__(self, name, value):
            built_in = is_ours(type(self))
            if built_in and name in _FIXED and not (name == "lm" and hasattr(self, "_params")):
                raise ConfigurationError(
                    f"Setting .{name} would have no effect. Pass it when you build the module."
                )
            super().__setattr__(name, value)

    async def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        calls: list[Call] = []
        outer = current()
        with (
            call_in_progress(),
            Work() as work,
            span(self._span_kind, self._span_name(), ledgers=(*outer.ledgers, calls)) as opened,
        ):
            try:
                forward = forward_of(self)
                args, kwargs = arguments_for(_parameters(forward).named, self._bind(args, kwargs))
                if is_ours(forward):
                    result = await invoke(forward, *args, **kwargs)
                else:
                    await wait_for_running_code(opened.name)
                    with foreign_code(self._is_whole(outer.span)), _unwrapping():
                        result = await invoke(forward, *args, **kwargs)
                result = self._as_prediction(result)
            except Exception as error:
                add_details(error, **_recorded(calls, opened))
                # After a permanent error the user may fix the cause and run the call again, so the
                # records of its batch jobs must stay.
                if not is_permanent(error):
                    work.finish()
                raise
            except BaseException as cancellation:  # What it had sent may still be billed.
                add_details(cancellation, **_recorded(calls, opened))
                raise
        work.finish()
        stop_reason = details(result).stop_reason
        recorded = _recorded(calls, opened)
        if stop_reason is None:  # The module built the prediction itself.
            stop_reason = "budget" if cut_short(current().accounts, opened) else "finished"
        opened.notes = {"stop_reason": stop_reason} if stop_reason == "budget" else {}
        return with_details(result, stop_reason=stop_reason, **recorded)

    def _is_whole(self, caller: Span | None) -> bool:
        """Whether this call is all of an attempt, and not just one step of a program."""
        return caller is not None and caller.kind == "attempt"

    def _as_prediction(self, result: object) -> Prediction:
        if isinstance(result, Prediction):
            return result
        raise ConfigurationError(
            f"{type(self).__name__}.forward returned a {type(result).__name__}. "
            "Return a prediction, such as mw.Prediction(answer=...)."
        )

    def _span_name(self) -> str:
        return type(self).__name__.lstrip("_")

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with defaults filled in."""
        forward = forward_of(self)
        named, takes_any = _parameters(forward)
        if takes_any and not named:
            return self._bind_any(args, kwargs)
        positional = [name for name, p in named.items() if p.kind < p.KEYWORD_ONLY]
        inputs = name_arguments(positional, args, kwargs)
        for name, parameter in named.items():
            if parameter.default is not parameter.empty:
                inputs.setdefault(name, parameter.default)
        names = list(named)
        decorated = hasattr(forward, "__wrapped__")  # a decorator may supply some
        check_names(inputs, {*names, *inputs} if takes_any else names, () if decorated else names)
        return inputs

    def _bind_any(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The same for `forward(**inputs)`, where only the description can give the names."""
        about = describe(self)
        if about.inputs is not None:
            return with_defaults(about.inputs, name_arguments(list(about.inputs), args, kwargs))
        # A module that only hands its inputs to an Attempts names them as the module in that does.
        helpers = _helpers(about.children) if args else []
        names = next((list(helper.inputs) for helper in helpers if helper.inputs), [])
        return name_arguments(names, args, kwargs)


def _recorded(calls: list[Call], opened: Span) -> dict[str, Any]:
    """A call's details have the attempts of all its runs; with none, they keep an inner call's."""
    attempts = opened.notes.get("attempts")
    return {"calls": calls, "span": opened} | ({"attempts": attempts} if attempts else {})


def forward_of(module: Module[Any]) -> Callable[..., Any]:
    for owner in module, *type(module).__mro__:  # a subclass's choice beats its parent's
        for name in "aforward", "forward":
            if name in vars(owner):
                forward: Callable[..., Any] = getattr(module, name)
                return forward
    raise ConfigurationError(f"{type(module).__name__} needs a forward method.")


def is_ours(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("manyways.")


@contextmanager
def _unwrapping() -> Iterator[None]:
    """A bad key must stop a strategy or a batch, whichever framework's error it comes in."""
    try:
        yield
    except Exception as error:
        found = provider_error_behind(error)
        if found and found.permanent:
            raise found from error
        raise


def _helpers(children: Mapping[str, Part]) -> list[ModuleDescription]:
    return [describe(child) for child in children.values() if not isinstance(child, Module)]


class _AnyFunction(Protocol):
    """A module has no `__name__`, so it does not match this and lose the type of its outputs."""

    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> object: ...


ModuleLike: TypeAlias = (
    Module[Out]
    | Callable[..., Prediction | Awaitable[Prediction]]
    | _AnyFunction
    | functools.partial[Any]
)
"""A module, or a plain or async function. What is not a `Prediction` becomes `pred.answer`."""


class _Function(Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.forward = function

    def _is_whole(self, caller: Span | None) -> bool:
        return caller is None or super()._is_whole(caller)

    def _as_prediction(self, result: object) -> Prediction:
        return result if isinstance(result, Prediction) else Prediction(answer=result)

    def _span_name(self) -> str:
        return getattr(self.forward, "__name__", type(self.forward).__name__)

    def __repr__(self) -> str:
        return getattr(self.forward, "__name__", None) or repr(self.forward)


def as_module(module: ModuleLike[Any], name: str = "module") -> Module:
    """Return a module unchanged, or wrap a function as a module.

    Args:
        module: A module, or a plain or async function.
        name: What to call the argument in the error, if it is neither.
    """
    if isinstance(module, Module):
        forward_of(module)
        if not is_ours(type(module).__call__):
            raise ConfigurationError(
                f"{type(module).__name__} overrides __call__, which a strategy does not go "
                "through. Move that code into forward."
            )
        return module
    if is_from_dspy(module):
        advice = (
            "DSPy's own modules bypass our limits, and its cache would give every attempt the "
            "same reply. Wrap it: mw.from_dspy(program)."
        )
    elif isinstance(module, type) and issubclass(module, Module):
        advice = f"Pass an instance: {module.__name__}(...)."
    elif isinstance(module, str | type):
        advice = "Wrap a signature in mw.Predict(...) or mw.ChainOfThought(...)."
    elif callable(module):
        return _Function(module)
    else:
        advice = f"Got a {type(module).__name__}."
    raise ConfigurationError(f"{name} must be a mw.Module or a function. {advice}")


def _as_field(parameter: inspect.Parameter) -> Field:
    hint = parameter.annotation
    default = parameter.default
    return Field(
        annotation=... if hint is parameter.empty else _BUILT_IN.get(str(hint), hint),
        default=... if default is parameter.empty else default,
    )


class _Parameters(NamedTuple):
    named: Mapping[str, inspect.Parameter]
    # Whether it also takes `**inputs`.
    takes_any: bool


def _parameters(forward: Callable[..., Any]) -> _Parameters:
    if inspect.ismethod(forward) and inspect.isfunction(forward.__func__):
        return _method_parameters(forward.__func__)
    return _read_parameters(forward)


@functools.lru_cache(maxsize=1024)
def _method_parameters(function: Callable[..., Any]) -> _Parameters:
    return _read_parameters(function.__get__(object()))


def _read_parameters(function: Callable[..., Any]) -> _Parameters:
    everything = inspect.signature(function).parameters.values()
    named = {p.name: p for p in everything if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return _Parameters(named, any(p.kind is p.VAR_KEYWORD for p in everything))
