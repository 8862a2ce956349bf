"""Watch a call while it runs: its events with `stream`, or its drafts with `partials`."""

import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import anyio.lowlevel

from .._models.ask import Writing
from .._modules.module import Module, ModuleLike, as_module
from .._prediction import Prediction
from .._prompting.coerce import match_keys
from .._prompting.json_text import read_partial, without_thinking
from .._runtime.loops import Items, Signal, now, task_group
from .._runtime.scope import current, enter
from ..events import AnyEvent, Dropped, Result, TextDelta

BUFFERED_EVENTS = 1000
# A reply is read again once it has grown by this share, which keeps the work linear in its length.
_GROWTH = 1 / 64


class _Events:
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
    async with _watching(_Events(), module, args, inputs) as events:
        yield events


class _Drafts:
    """The call never waits for its reader, who gets the newest draft each time."""

    def __init__(self) -> None:
        self._leader: Writing | None = None
        self._read_at = 0.0
        self._shown: dict[str, Any] = {}
        self._changed = Signal()
        self._outcome: Prediction | Exception | None = None

    async def next(self) -> Prediction:
        await anyio.lowlevel.checkpoint()
        while self._outcome is None:
            self._changed.clear()
            if self._leader and self._leader.size > self._read_at:
                self._read_at = self._leader.size * (1 + _GROWTH)
                fields = _fields(self._leader)
                if fields != self._shown and any(each is not None for each in fields.values()):
                    self._shown = fields
                    return Prediction(**fields)
            await self._changed.wait()
        outcome = self._outcome
        self._outcome = StopAsyncIteration()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def run(self, module: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> None:
        try:
            with enter(steering=replace(current().steering, on_draft=self._grown)):
                self._outcome = await module.acall(*args, **inputs)
        except Exception as error:
            self._outcome = error
        finally:
            self.close()

    def close(self) -> None:
        if self._outcome is None:
            self._outcome = StopAsyncIteration()
        self._changed.set()

    def _grown(self, writing: Writing) -> None:
        # The reply that is shown keeps its place until it ends, or attempts would flicker.
        held = self._leader and self._leader.span
        if writing is not self._leader and (not held or held.ended or held is writing.span):
            self._leader = writing
            self._read_at = 0
        if writing is self._leader and writing.size > self._read_at:
            self._changed.set()


def _fields(writing: Writing) -> dict[str, Any]:
    names, prose, tool = writing.drafted
    writing.pieces[:] = ["".join(writing.pieces)]
    if prose:
        return dict.fromkeys(names) | {prose: without_thinking(writing.pieces[0]) or None}
    data = read_partial(writing.pieces[0])
    if tool and not writing.tool and data.get("tool") == tool:  # a call that is written as text
        data = data["args"] if isinstance(data.get("args"), dict) else {}
    try:
        data = match_keys(data, names)
    except ValueError:
        data = {}
    return {name: data.get(name) for name in names}


@asynccontextmanager
async def partials(
    module: ModuleLike, /, *args: Any, **inputs: Any
) -> AsyncIterator[Items[Prediction]]:
    """Call a module, and iterate over predictions that grow as the model writes.

    Each draft replaces the one before, and its fields that have not begun are None. The last is
    the real result. Leaving the block cancels the call.

    Args:
        module: The module to call. To watch a resumed run, pass `agent.resume`.
        *args: Its inputs, in order.
        **inputs: Its inputs, by name.
    """
    async with _watching(_Drafts(), module, args, inputs) as drafts:
        yield drafts


@asynccontextmanager
async def _watching(
    feed: _Events | _Drafts, module: ModuleLike, args: tuple[Any, ...], inputs: dict[str, Any]
) -> AsyncIterator[Items[Any]]:
    """The block in which a call runs while its caller reads what comes of it."""
    called = as_module(module)
    async with task_group() as group:
        group.start_soon(feed.run, called, args, inputs)
        try:
            yield Items(feed.next)
        finally:
            feed.close()  # the call may be cancelled before it has begun
        group.cancel_scope.cancel()
