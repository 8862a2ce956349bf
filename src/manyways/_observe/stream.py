"""mw.stream: a call's events, as they happen."""

import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import anyio.lowlevel

from .._modules.module import Module, ModuleLike
from .._runtime.loops import Items, Signal, now
from .._runtime.scope import current, enter
from ..events import AnyEvent, Dropped, Result, TextDelta
from .watching import watching

BUFFERED_EVENTS = 1000


class Events:
    """The run never waits for its reader. Unread text is joined, and then the oldest events go."""

    def __init__(self) -> None:
        # Each event, with the text that has come since.
        self._buffer: deque[tuple[AnyEvent, list[str]]] = deque()
        self._open_text: dict[tuple[str, ...], list[str]] = {}
        self._dropped = 0
        self._lock = threading.Lock()
        self._arrived = Signal()
        self._end: Exception | None = None

    async def next(self) -> AnyEvent:
        await anyio.lowlevel.checkpoint()
        while True:
            with self._lock:
                self._arrived.clear()
                if self._dropped:
                    count = self._dropped
                    self._dropped = 0
                    return Dropped(path=(), time=now(), count=count)
                if self._buffer:
                    return self._take()
                if self._end:
                    end = self._end
                    self._end = StopAsyncIteration()
                    raise end
            await self._arrived.wait()

    def _take(self) -> AnyEvent:
        event, more = self._buffer.popleft()
        if isinstance(event, TextDelta):
            del self._open_text[event.path]
            return replace(event, text="".join([event.text, *more]))
        return event

    def _put(self, event: AnyEvent) -> None:
        with self._lock:
            if self._end:  # from plain code that outlived the call
                return
            if isinstance(event, TextDelta) and event.path in self._open_text:
                self._open_text[event.path].append(event.text)
                return
            self._buffer.append((event, []))
            if isinstance(event, TextDelta):
                self._open_text[event.path] = self._buffer[-1][1]
            if len(self._buffer) > BUFFERED_EVENTS:
                self._take()
                self._dropped += 1
        self._arrived.set()

    async def run(self, module: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> None:
        try:
            with enter(listeners=(*current().listeners, self._put)):
                pred = await module.acall(*args, **inputs)
            self._put(Result(path=(), time=now(), prediction=pred))
            self._end = StopAsyncIteration()
        except Exception as error:
            self._end = error
        finally:
            self.close()

    def close(self) -> None:
        self._end = self._end or StopAsyncIteration()
        self._arrived.set()


@asynccontextmanager
async def stream(
    module: ModuleLike, /, *args: Any, **inputs: Any
) -> AsyncIterator[Items[AnyEvent]]:
    """Call a module, and iterate over its events. Leaving the block cancels the call.

    The last event has the type "result" and a `prediction`; if the call fails, iterating raises.

    Args:
        module: What to call.
        *args: Its inputs, in order.
        **inputs: Its inputs by name.
    """
    async with watching(Events(), module, args, inputs) as events:
        yield events
