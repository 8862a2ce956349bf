"""The bridge between plain code, which runs in threads, and the event loop."""

import atexit
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
import sniffio
from anyio.lowlevel import RunVar

from .._errors import ConfigurationError
from .loops import Group, Signal, cancellation_is_stray, task_group, threadsafe_scheduler

T = TypeVar("T")

THREADS_PER_DEPTH = 512


class _Inbox(threading.local):
    def __init__(self) -> None:
        self.work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


_inbox = _Inbox()


class Caller:
    """The thread that started one blocking call. It is made on that thread."""

    def __init__(self, outcome: Future[Any]) -> None:
        self._work = _inbox.work
        self._outcome = outcome
        self.busy = 0

    @property
    def is_waiting(self) -> bool:
        return not self._outcome.done()

    async def run(self, function: Callable[[], T]) -> T:
        result = Future[T]()
        done = Signal()
        context = contextvars.copy_context()

        def work() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(context.run(function))
                except KeyboardInterrupt:
                    raise
                except BaseException as error:
                    result.set_exception(error)
                done.set()

        self.busy += 1
        self._work.put(work)
        try:
            await done.wait()
        finally:
            self.busy -= 1
            result.cancel()
        return result.result()


caller: contextvars.ContextVar[Caller | None] = contextvars.ContextVar(
    "manyways.caller", default=None
)


def serve_until(*futures: Future[Any]) -> None:
    """Run the plain code that is sent to this thread, until one of the futures is done."""
    work = _inbox.work
    for future in futures:
        future.add_done_callback(lambda _: work.put(lambda: None))
    while not any(future.done() for future in futures):
        work.get()()


class Cancelled(BaseException):
    """Unwinds plain code whose caller is gone. `except Exception` must not stop it."""


@dataclass(eq=False)
class _Job:
    start: Callable[[], Awaitable[Any]]
    outcome: Future[Any] = field(default_factory=Future)
    scope: anyio.CancelScope | None = None
    abandoned: bool = False


class _Bridge:
    """Runs coroutines for other threads in one task group, so they are cancelled with it."""

    def __init__(self, group: Group, depth: int) -> None:
        self.depth = depth
        self.finished = False
        self._group = group
        self._schedule = threadsafe_scheduler()
        self._library = sniffio.current_async_library()
        self._lock = threading.Lock()
        self._jobs: set[_Job] = set()
        self._closed = False

    def call(self, start: Callable[[], Awaitable[T]]) -> T:
        result: T = self.wait(self.submit(start))
        return result

    def submit(self, start: Callable[[], Awaitable[Any]]) -> _Job:
        job = _Job(start)
        with self._lock:
            if self._closed:
                raise Cancelled
            self._jobs.add(job)
            context = contextvars.copy_context()
            context.run(caller.set, Caller(job.outcome))
            self._schedule(context.run, self._launch, job)
        return job

    def wait(self, job: _Job) -> Any:
        try:
            serve_until(job.outcome)
            return job.outcome.result()
        finally:
            if not job.outcome.done():  # Ctrl-C
                with contextlib.suppress(RuntimeError):
                    self._schedule(self._abandon, job)
                    wait([job.outcome], timeout=5)  # for it to close its files and sockets

    def close(self) -> None:
        with self._lock:
            self._closed = True
            jobs = self._jobs
            self._jobs = set()
        for job in jobs:
            job.outcome.set_exception(Cancelled())
        self._group.cancel_scope.cancel()

    def stop_soon(self) -> None:
        self._schedule(self._group.cancel_scope.cancel)

    def _launch(self, job: _Job) -> None:
        if not self._closed:
            sniffio.current_async_library_cvar.set(self._library)  # the Context is the caller's
            self._group.start_soon(self._serve, job)

    def _abandon(self, job: _Job) -> None:
        job.abandoned = True
        if job.scope:
            job.scope.cancel()

    async def _serve(self, job: _Job) -> None:
        result = None
        error: BaseException | None = Cancelled()
        with anyio.CancelScope() as job.scope:
            try:
                if not job.abandoned:
                    result = await job.start()
                    error = None
            except BaseException as raised:
                # The waiting thread owns whatever is not a cancellation, even a SystemExit.
                cancelled = isinstance(raised, anyio.get_cancelled_exc_class())
                if cancelled and not cancellation_is_stray():
                    raise
                error = raised
            finally:
                self._deliver(job, result, error)

    def _deliver(self, job: _Job, result: Any, error: BaseException | None) -> None:
        with self._lock:
            if job not in self._jobs:
                return
            self._jobs.remove(job)
        if error is None:
            job.outcome.set_result(result)
        else:
            job.outcome.set_exception(error)


_bridge: contextvars.ContextVar[_Bridge | None] = contextvars.ContextVar(
    "manyways.bridge", default=None
)
_thread_limiters: RunVar[dict[int, anyio.CapacityLimiter]] = RunVar("manyways.thread_limiters")


async def in_thread(function: Callable[[], T], threads: bool | None = True) -> T:
    """Run plain code in a thread. If cancelled, cancel its model calls and leave it to run out.

    Unless `threads` is true, that is the thread of a blocked caller, where there is one.
    """
    host = caller.get()
    if threads or not (host and host.is_waiting) or (threads is None and host.busy):
        host = None
    if host is None and threads is False:
        return function()
    outer = _bridge.get()
    depth = outer.depth + 1 if outer else 0

    def run() -> T:
        _bridge.set(bridge)
        return function()

    async with task_group() as group:
        bridge = _Bridge(group, depth)
        try:
            if host:
                result = await host.run(run)
            else:
                result = await anyio.to_thread.run_sync(
                    run, abandon_on_cancel=True, limiter=_thread_limiter(depth)
                )
            bridge.finished = True
        except (Exception, Cancelled):
            await anyio.lowlevel.checkpoint_if_cancelled()
            raise
        finally:
            bridge.close()
    # On asyncio, the thread's calls may meet a cancellation before this task does. Whatever the
    # thread then returns or raises is only a result of that.
    await anyio.lowlevel.checkpoint_if_cancelled()
    return result


def _thread_limiter(depth: int) -> anyio.CapacityLimiter:
    # One pool for all depths would deadlock: rewards fill it, then wait for judges that need it.
    limiters = _thread_limiters.get(None)
    if limiters is None:
        limiters = {}
        _thread_limiters.set(limiters)
    if depth not in limiters:
        limiters[depth] = anyio.CapacityLimiter(THREADS_PER_DEPTH)
    return limiters[depth]


class _ThisThread(threading.local):
    calls = 0


_this_thread = _ThisThread()


class call_in_progress:
    __slots__ = ("_counts",)

    def __enter__(self) -> None:
        self._counts = vars(_this_thread)  # a dropped coroutine may be finalised on another thread
        self._counts["calls"] = _this_thread.calls + 1

    def __exit__(self, *exc_info: object) -> None:
        self._counts["calls"] -= 1


def would_deadlock() -> bool:
    """Whether this thread's loop has calls in progress, whose slots a blocking call may need."""
    return _this_thread.calls > 0


def block(start: Callable[[], Awaitable[T]]) -> T:
    """Run a coroutine to its end from plain code, with the caller's ContextVars."""
    return _nearest_bridge().call(start)


@contextlib.contextmanager
def blocking_context(start: Callable[[], contextlib.AbstractAsyncContextManager[T]]) -> Iterator[T]:
    """An `async with`, from plain code. One task holds the block open."""
    bridge = _nearest_bridge()
    entered = Future[Any]()

    async def hold() -> None:
        async with start() as value:
            leave = Signal()
            entered.set_result((value, leave))
            await leave.wait()

    job = bridge.submit(hold)
    try:
        serve_until(entered, job.outcome)
        if not entered.done():
            job.outcome.result()
        yield entered.result()[0]
    finally:
        entered.add_done_callback(lambda done: done.result()[1].set())
        bridge.wait(job)


@contextlib.contextmanager
def blocking_iterator(
    start: Callable[[], contextlib.AbstractAsyncContextManager[AsyncIterator[T]]],
) -> Iterator[Iterator[T]]:
    """The same around an `async for`."""
    end: Any = object()
    with blocking_context(start) as items:
        yield iter(lambda: block(lambda: anext(items, end)), end)


def _nearest_bridge() -> _Bridge:
    if would_deadlock():
        raise ConfigurationError(
            "A blocking call here would stall the event loop while other manyways calls are in "
            "progress on it, and could deadlock. Write `await module.acall(...)` instead."
        )
    bridge = _bridge.get()
    return bridge if bridge and not bridge.finished else _background.bridge()


class _Background:
    """The loop for blocking calls from scripts and notebooks. It keeps their connections open."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._started: Future[_Bridge] = Future()
        self._thread: threading.Thread | None = None

    def bridge(self) -> _Bridge:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=anyio.run, args=(self._host,), name="manyways", daemon=True
                )
                self._thread.start()
            started = self._started
        return started.result()

    def stop(self) -> None:
        thread = self._thread
        if thread:
            self._started.result().stop_soon()
            thread.join(timeout=5)

    async def _host(self) -> None:
        async with task_group() as group:
            bridge = _Bridge(group, depth=0)
            self._started.set_result(bridge)
            try:
                await anyio.sleep_forever()
            finally:  # at exit, or if a user's own task brings the loop down
                self.forget()
                bridge.close()


_background = _Background()
atexit.register(_background.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background.forget)
