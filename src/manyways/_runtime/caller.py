"""A thread that waits in a blocking call can run that call's plain code meanwhile."""

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from .loops import Signal

T = TypeVar("T")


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
