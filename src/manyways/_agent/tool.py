"""Tool: a function that a model may call."""

import functools
import inspect
import logging
import re
import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any

import anyio
import anyio.lowlevel
from pydantic.fields import FieldInfo

from .._checks import one_of, positive
from .._errors import ConfigurationError
from .._modules.description import ModuleDescription, describe, walk
from .._modules.module import Module, forward_of, is_ours
from .._prompting.coerce import match_keys
from .._prompting.shape import Shape
from .._protocols import Json, ToolSpec
from .._runtime.budget import within_deadline
from .._runtime.invoke import arguments_for, invoke
from .._runtime.loops import now, to_the_end
from .._runtime.scope import current, enter, threads_for
from .._signature.fields import Field, check_type
from .agent_run import current_action, is_isolated

_log = logging.getLogger("manyways")


class Tool:
    """A function that an agent may call, with its options.

    Args:
        func: A plain or async function, or a module. The model sees its type hints.
        name: The name that the model sees. The default is the function's name.
        desc: The description that the model sees. The default is the function's docstring.
        timeout: The seconds after which the model is told that the call timed out.
        side_effects: True if a call changes something. The tool then runs alone, is never
            cancelled once begun, and is refused inside a strategy that makes several attempts.
        approval: True makes the agent raise `Paused` before each call, so that a person can
            decide. It implies `side_effects`.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        name: str | None = None,
        desc: str | None = None,
        timeout: float | None = None,
        side_effects: bool = False,
        *,
        approval: bool = False,
    ) -> None:
        if not callable(func):
            raise ConfigurationError(f"A tool must be a function; got {func!r}.")
        self.func = func
        self.timeout: float | None = None if timeout is None else positive("timeout", timeout)
        one_of("approval", approval, (True, False))
        self.approval = bool(approval)
        self.side_effects = side_effects or self.approval
        # What a partial has bound is hidden from the model, which must not be able to override it.
        inner = func
        self._hidden = set[str]()
        while isinstance(inspect.unwrap(inner), functools.partial):
            part = inspect.unwrap(inner)
            self._hidden |= part.keywords.keys()
            inner = part.func
        if inspect.isasyncgenfunction(inner):
            raise ConfigurationError(
                f"The tool {inner.__name__!r} must return a result, not yield."
            )
        name = name or getattr(type(inner), "_tool_name", None) or getattr(inner, "__name__", None)
        self.name: str = name or type(inner).__name__
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ConfigurationError(
                f"The tool {self.name!r} needs a name of up to 64 letters, digits, _ or -. "
                "Write mw.Tool(func, name='...', desc='...')."
            )
        doc = _purpose(inner) if isinstance(inner, Module) else _docstring(inner)
        self.desc: str = inspect.cleandoc(doc or "") if desc is None else desc
        self._takes_any = False
        self._positional: dict[str, inspect.Parameter] = {}
        fields = (isinstance(inner, Module) and describe(inner).inputs) or self._fields(inner)
        fields = {name: field for name, field in fields.items() if name not in self._hidden}
        for parameter, declared in fields.items():
            check_type(f"The tool {self.name!r}", parameter, declared, schema=True)
        self._shape = Shape(fields)
        self.spec = ToolSpec(self.name, self.desc, self._shape.json_schema)

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    @staticmethod
    def call_id() -> str:
        """The id of the tool call in progress, for the tool to use as an idempotency key.

        Every call has its own, and keeps it however often its state is resumed.
        """
        action = current_action.get()
        if action is None:
            raise ConfigurationError("Tool.call_id() works only while an agent is calling a tool.")
        return action.id

    def __describe__(self) -> ModuleDescription:
        settings = {"name": self.name, "desc": self.desc, "code": self.func}
        return ModuleDescription(
            children={"func": self.func} if isinstance(self.func, Module) else {},
            settings={**settings, "approval": True} if self.approval else settings,
            side_effects=[self.name] if self.side_effects else [],
            runs={},  # a model chooses how often tools run, so forecasts leave them out
        )

    def _fields(self, inner: Any) -> dict[str, Field]:
        target = forward_of(inner) if isinstance(inner, Module) else self.func
        try:
            parameters = inspect.signature(target).parameters
        except (ValueError, TypeError) as error:
            raise ConfigurationError(
                f"The tool {self.name!r} has no readable parameters; wrap it in a function."
            ) from error
        fields = {}
        for p in parameters.values():
            self._takes_any |= p.kind is p.VAR_KEYWORD
            if p.kind is p.POSITIONAL_ONLY:
                self._positional[p.name] = p.replace(default=p.empty, annotation=p.empty)
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in self._hidden:
                fields[p.name] = _field(self._hint(p, inner), p.default)
        return fields

    def _hint(self, parameter: inspect.Parameter, inner: Any) -> Any:
        if parameter.annotation is parameter.empty:
            return Any
        module = sys.modules.get(getattr(inner, "__module__", ""))
        names = getattr(inspect.unwrap(inner), "__globals__", None) or vars(module or object)
        holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
        try:
            return typing.get_type_hints(holder, dict(names), include_extras=True)["hint"]
        except Exception as error:
            raise ConfigurationError(
                f"The tool {self.name!r}: cannot resolve the type of {parameter.name!r}: {error}."
            ) from error

    def load(self, arguments: Json) -> dict[str, Any]:
        """Convert a call's arguments to their hinted types, or raise ValueError.

        Args:
            arguments: The arguments as the model wrote them.
        """
        fields = self._shape.fields
        arguments = match_keys(arguments, fields)
        extra = {k: v for k, v in arguments.items() if k not in fields and k not in self._hidden}
        if extra and not self._takes_any:
            raise ValueError(f"unknown {', '.join(extra)}; it takes {', '.join(fields) or 'none'}")
        return extra | self._shape.load(arguments)

    async def run(self, values: Mapping[str, Any]) -> Any:
        """Call the function, within its timeout and the budget's deadline.

        Args:
            values: The arguments as `load` returned them.
        """
        if not self.side_effects or is_isolated.get():
            with within_deadline(current().accounts), anyio.move_on_after(self.timeout):
                return await self._invoke(values)
            raise TimeoutError(f"{self.name} timed out after {self.timeout:g} s")
        started = now()
        result = await to_the_end(functools.partial(self._invoke, values))
        if self.timeout and now() - started > self.timeout:
            _log.warning("%s has side effects, so it was left to run past its timeout", self.name)
        return result

    async def _invoke(self, values: Mapping[str, Any]) -> Any:
        args, kwargs = arguments_for(self._positional, values)
        # A tool must not show in drafts, and only one in a worker thread can time out.
        steering = replace(current().steering, on_draft=None)
        with enter(steering=steering, threads=threads_for(self.timeout is not None)):
            if isinstance(self.func, Module):
                return await self.func.acall(**values)
            return await invoke(self.func, *args, **kwargs)


def _field(hint: Any, default: Any) -> Field:
    factory = None
    if isinstance(default, FieldInfo):  # `days: int = pydantic.Field(3, ge=1)`
        if not default.is_required():
            factory = functools.partial(default.get_default, call_default_factory=True)
        hint = Annotated[hint, None, *default.metadata]
        return Field(annotation=hint, desc=default.description or "", default_factory=factory)
    if default is not inspect.Parameter.empty:
        factory = functools.partial(_itself, default)  # it may be an object that cannot be copied
    return Field(annotation=hint, default=None if default is None else ..., default_factory=factory)


def _docstring(function: Any) -> str | None:
    """For a callable object, the docstring of `__call__` is preferred to that of its class."""
    call = type(function).__call__
    return (inspect.isfunction(call) and call.__doc__) or function.__doc__


def _purpose(module: Module) -> str | None:
    """A signature's instructions, or the docstring of a user's own module."""
    for _, part, about in walk(module, lambda parent, name, child: isinstance(child, Module)):
        if "instructions" in about.settings:
            return str(about.settings["instructions"])
        if not is_ours(type(part)) or hasattr(part, "_tool_name"):
            return part.__doc__
    return None


def _itself(value: Any) -> Any:
    return value
