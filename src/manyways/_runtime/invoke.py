"""Call a user's function, plain or async, without stalling the loop."""

import asyncio
import functools
import inspect
import math
import re
import textwrap
import weakref
from collections.abc import Callable, Coroutine, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio.lowlevel

from .._errors import ConfigurationError, Error
from .bridge import in_thread
from .loops import cancellation_is_stray
from .scope import current, threads_for

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=Coroutine[Any, Any, Any])

_made: ContextVar[list[Coroutine[Any, Any, Any]] | None] = ContextVar(
    "manyways.coroutines", default=None
)


def async_on_loop(function: F) -> F:
    """Mark a plain function that, called on the loop, immediately returns a coroutine."""
    vars(function)["_async_on_loop"] = True
    return function


def watched(coroutine: C) -> C:
    """Note a module's coroutine, so that `invoke` can tell if it is never awaited."""
    made = _made.get()
    if made is not None:
        if made and not _unstarted(made[-1]):
            del made[-1]
        made.append(coroutine)
    return coroutine


async def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function: await an async one, and run a plain one in a thread.

    Args:
        function: What to call.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.
    """
    made: list[Coroutine[Any, Any, Any]] = []
    outer = _made.get()
    _made.set(made)
    try:
        call = functools.partial(function, *args, **kwargs)
        result = call() if is_async(function) else await _call_plain(call)
        if inspect.isawaitable(result):
            result = await result
    except (AttributeError, TypeError) as error:
        if "coroutine" in str(error) and any(map(_unstarted, made)):
            raise _forgot_await(function, made) from error
        raise
    except SystemExit as error:
        raise Error(f"{_name(function)} tried to end the process, with {error!r}.") from error
    except asyncio.CancelledError as error:
        if not cancellation_is_stray():
            raise
        # Nobody cancelled us. Let through, it would silently end the whole task group.
        raise Error(f"{_name(function)} awaited something that was cancelled elsewhere.") from error
    finally:
        _made.set(outer)
    if any(map(_unstarted, made)):
        await anyio.lowlevel.checkpoint()  # a task that was handed one gets to start it
        if any(map(_unstarted, made)):
            raise _forgot_await(function, made)
    return result


async def _call_plain(call: Callable[[], Any]) -> Any:
    # Only code in a worker thread can be left behind at a deadline.
    threads = threads_for(any(account.deadline < math.inf for account in current().accounts))

    def hold() -> "_Held":
        try:
            return _Held(call())
        except SystemExit as error:  # which would bring a task group down
            return _Held(error, raised=True)

    try:
        return (await in_thread(hold, threads)).take()
    except Exception as error:
        if re.search("(?:main|same) thread", str(error)) and not hasattr(error, "__notes__"):
            error.add_note("To run it on your own thread, use `with mw.context(threads=False):`.")
        raise


class _Held:
    """A thread's result. If nobody is left to take it, a coroutine is closed and does not warn."""

    def __init__(self, value: Any, raised: bool = False) -> None:
        self._value = value
        self._raised = raised
        # Unlike `__del__`, this runs before the coroutine's own finaliser even in a garbage cycle.
        self._closer = weakref.finalize(self, value.close) if inspect.iscoroutine(value) else None

    def take(self) -> Any:
        if self._closer:
            self._closer.detach()
        if self._raised:
            raise self._value
        return self._value


def arguments_for(
    parameters: Mapping[str, inspect.Parameter], values: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Split named values into the positional-only arguments and the rest."""
    kwargs = dict(values)
    args = [kwargs.pop(p.name) for p in parameters.values() if p.kind is p.POSITIONAL_ONLY]
    return args, kwargs


def routine_of(function: Any) -> Any:
    """The function behind a partial, or behind an object that can be called."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function).__call__


def source_of(function: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(routine_of(function))).strip()
    except (OSError, TypeError, SyntaxError, AttributeError):  # a REPL, or compiled code
        return ""


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return (
        inspect.iscoroutinefunction(function)
        or inspect.iscoroutinefunction(type(function).__call__)
        or getattr(function, "_async_on_loop", False) is True
    )


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _unstarted(coroutine: Coroutine[Any, Any, Any]) -> bool:
    return inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED


def _forgot_await(function: Any, made: list[Coroutine[Any, Any, Any]]) -> ConfigurationError:
    for coroutine in filter(_unstarted, made):
        coroutine.close()
    return ConfigurationError(
        f"{_name(function)} called a module and did not await it. Write `await module(...)` in an "
        "async function, or `module.sync(...)` in a plain one."
    )
