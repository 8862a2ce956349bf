"""What asyncio and trio both need and anyio leaves open."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any, Generic, Self, TypeVar

import anyio
import sniffio
from anyio.abc import TaskGroup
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
    loop: Any = current_token().native_token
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

    def __init__(self) -> None:
        self._schedule = threadsafe_scheduler()
        self._thread = threading.get_ident()
        self._token = current_token()
        self._event = anyio.Event()

    def set(self) -> bool:
        """False if the waiter's loop has closed."""
        with suppress(RuntimeError):  # a signal handler or a callback is in no task
            if threading.get_ident() == self._thread and current_token() == self._token:
                self._event.set()
                return True
        try:
            self._schedule(lambda: self._event.set())
        except RuntimeError:
            return False
        return True

    def clear(self) -> None:
        if self._event.is_set():
            self._event = anyio.Event()

    async def wait(self, until: float = math.inf) -> bool:
        """False if the time came first."""
        if until == math.inf:
            await self._event.wait()
        else:
            with anyio.move_on_after(until - now()):
                await self._event.wait()
        return self._event.is_set()


class Items(Generic[T]):
    """An async iterator for users, which shows nothing else of the object that feeds it."""

    def __init__(self, take: Callable[[], Awaitable[T]]) -> None:
        self._take = take

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await self._take()


_own_task: ContextVar[int | None] = ContextVar("manyways.own_task", default=None)


def cancellation_is_stray() -> bool:
    """Whether asyncio's CancelledError came from some future, though nobody cancelled this task.

    That can be told only in a task that we started, which no one else can call cancel() on.
    """
    if _own_task.get() != anyio.get_current_task().id or sniffio.current_async_library() == "trio":
        return False
    task = asyncio.current_task()
    return not (task and task.cancelling()) and anyio.current_effective_deadline() > -math.inf


class Group:
    def __init__(self, group: TaskGroup) -> None:
        self.cancel_scope = group.cancel_scope
        self.exit: BaseException | None = None
        self._group = group

    def start_soon(self, function: Callable[..., Awaitable[Any]], *args: Any) -> None:
        self._group.start_soon(self._run, function, args)

    async def _run(self, function: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> None:
        _own_task.set(anyio.get_current_task().id)
        try:
            await function(*args)
        except SystemExit as error:  # from a child task, asyncio would stop the whole loop
            self.exit = error
            self.cancel_scope.cancel()


@asynccontextmanager
async def task_group() -> AsyncIterator[Group]:
    """A task group that raises its first error as itself, not in an ExceptionGroup."""
    try:
        async with anyio.create_task_group() as tasks:
            group = Group(tasks)
            yield group
    except BaseExceptionGroup as errors:
        first: BaseException | None = group.exit or errors.exceptions[0]
    else:
        first = group.exit
    if first is not None:
        raise first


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
