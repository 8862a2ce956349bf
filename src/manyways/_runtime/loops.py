"""What asyncio and trio both need and anyio leaves open."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar
from typing import Any, Generic, Self, TypeVar

import anyio
import anyio.lowlevel
import sniffio
from anyio.lowlevel import RunVar, current_token

T = TypeVar("T")

_offset: RunVar[float] = RunVar("manyways.clock_offset")


class _LastLoop(threading.local):
    loop: object = None
    offset = 0.0


_last = _LastLoop()


def now() -> float:
    """The loop's clock, shifted so that all loops agree. A virtual clock still drives it."""
    try:
        loop = asyncio.get_running_loop()
        if loop is _last.loop:  # anyio's way is five times slower
            return loop.time() + _last.offset
    except RuntimeError:
        loop = None
    try:
        loop_time = anyio.current_time()
    except RuntimeError:  # no loop on this thread
        return time.monotonic()
    offset = _offset.get(None)
    if offset is None:
        # A binary fraction adds exactly, so durations do not vary with the machine's uptime.
        offset = round((time.monotonic() - loop_time) * 2**20) / 2**20
        _offset.set(offset)
    _last.loop = loop
    _last.offset = offset
    return loop_time + offset


def threadsafe_scheduler() -> Callable[..., Any]:
    """A function with which any thread can have this loop run a callback, without waiting.

    It raises RuntimeError once the loop has closed.
    """
    return _scheduler(current_token().native_token)


def _scheduler(loop: Any) -> Callable[..., Any]:
    schedule: Callable[..., Any] = getattr(loop, "run_sync_soon", None) or loop.call_soon_threadsafe
    return schedule


_background: set[object] = set()


def start_in_background(function: Callable[[], Awaitable[None]]) -> None:
    """Start a task that belongs to the loop and to no call, and is cancelled when the loop ends.

    It must handle its own errors.
    """

    async def run() -> None:
        await function()

    if sniffio.current_async_library() == "trio":
        sys.modules["trio"].lowlevel.spawn_system_task(run)
    else:
        task = asyncio.get_running_loop().create_task(run(), context=Context())
        _background.add(task)  # asyncio holds a task only weakly
        task.add_done_callback(_background.discard)


class Signal:
    """An event that any thread may set, and that one task waits for and clears."""

    __slots__ = ("_is_set", "_waiter")

    def __init__(self) -> None:
        self._is_set = False
        self._waiter: _Waiter | None = None

    def set(self) -> bool:
        """False if the waiter's loop has closed."""
        # We set the flag and then look for a waiter, and `wait` does the reverse. So one of the two
        # always sees the other.
        self._is_set = True
        waiter = self._waiter
        return waiter is None or waiter.wake()

    def clear(self) -> None:
        self._is_set = False

    async def wait(self, until: float = math.inf) -> bool:
        """False if the time came first."""
        waiter = _Waiter()
        self._waiter = waiter
        try:
            if self._is_set:
                await anyio.lowlevel.checkpoint()
            elif until == math.inf:
                await waiter.event.wait()
            else:
                with anyio.move_on_after(until - now()):
                    await waiter.event.wait()
        finally:
            self._waiter = None
        return self._is_set or waiter.event.is_set()


class _Waiter:
    __slots__ = ("_loop", "_thread", "event")

    def __init__(self) -> None:
        self.event = anyio.Event()
        self._loop: Any = current_token().native_token
        self._thread = threading.get_ident()

    def wake(self) -> bool:
        try:
            if threading.get_ident() == self._thread and _is_running(self._loop):
                self.event.set()
            else:
                _scheduler(self._loop)(self.event.set)
        except RuntimeError:
            return False
        return True


def _is_running(loop: object) -> bool:
    try:
        return current_token().native_token is loop
    except RuntimeError:  # A signal handler or a callback is in no task.
        return False


class Items(Generic[T]):
    """An async iterator for users, which shows nothing else of the object that feeds it."""

    def __init__(self, take: Callable[[], Awaitable[T]]) -> None:
        self._take = take

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await self._take()


# The task that we started, and that this code runs in unless it has started tasks of its own.
_own_task: ContextVar[int | None] = ContextVar("manyways.own_task", default=None)


def _asyncio_task() -> "asyncio.Task[Any] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:  # trio
        return None


def cancellation_is_stray() -> bool:
    """Whether asyncio's CancelledError came from some future, though nobody cancelled this task.

    That can be told only in a task that we started, which no one else can call cancel() on.
    """
    task = _asyncio_task()
    if task is None or id(task) != _own_task.get() or task.cancelling():
        return False
    return anyio.current_effective_deadline() > -math.inf


class Group:
    """A task group that raises its first error as itself, not in an ExceptionGroup."""

    async def __aenter__(self) -> Self:
        self._group = anyio.create_task_group()
        self._exit: SystemExit | None = None
        await self._group.__aenter__()
        self.cancel_scope = self._group.cancel_scope
        return self

    async def __aexit__(self, *exc_info: Any) -> bool:
        error: BaseException | None = None
        swallowed = False
        try:
            swallowed = bool(await self._group.__aexit__(*exc_info))
        except BaseExceptionGroup as errors:
            error = errors.exceptions[0]
        error = self._exit or error
        if error is None:
            return swallowed
        # Raising it here would make the block's own error its context.
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context

    def start_soon(self, function: Callable[..., Awaitable[Any]], *args: Any) -> None:
        self._group.start_soon(self._run, function, args, name="manyways")

    async def _run(self, function: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> None:
        _own_task.set(id(_asyncio_task()))
        try:
            await function(*args)
        except SystemExit as error:  # From a child task, asyncio would stop the whole loop.
            self._exit = error
            self.cancel_scope.cancel()


def task_group() -> Group:
    return Group()


async def to_the_end(function: Callable[[], Awaitable[T]]) -> T:
    """Run something that no cancellation may interrupt."""
    results: list[T] = []

    async def run() -> None:
        with anyio.CancelScope(shield=True):
            results.append(await function())

    # A shield alone does not stop asyncio's Task.cancel(); a task of its own does.
    async with task_group() as group:
        group.start_soon(run)
    return results[0]
