"""Keep a call and its client's connection together: each ends when the other does."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
)
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import Any

import anyio
import sniffio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from .._details import as_dict, details
from .._prediction import Prediction
from .._protocols import Json
from .._runtime.loops import task_group
from .._runtime.scope import current, enter
from .._text import to_json_bytes
from ..events import Event
from .errors import APIError, as_api_error

KEEP_ALIVE_SECONDS = 2.0
# A client that takes nothing for this long counts as gone, or it would keep its place for ever.
WRITE_SECONDS = 60


class HungUp(HTTPException):
    """Starlette turns this into a response that nobody reads, and logs no traceback."""

    def __init__(self) -> None:
        super().__init__(499, "The client closed the connection.")


@asynccontextmanager
async def cancel_on_disconnect(request: Request) -> AsyncIterator[None]:
    """Cancel the block if the client hangs up, which a web server does not do by itself.

    The block then raises an `HTTPException` with status 499, so the handler ends there.

    Args:
        request: The handler's request.
    """
    try:
        # Watching the connection would discard a body that is still unread.
        with suppress(RuntimeError):  # It has been read as a stream or a form.
            await request.body()
    except ClientDisconnect:
        raise HungUp from None
    async with while_connected(request.receive):
        yield


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block and raise HungUp if the client hangs up."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    with anyio.CancelScope() as scope:
        if sniffio.current_async_library() == "asyncio":
            # A task group would take a tenth of a call's CPU.
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
        else:
            async with task_group() as group:
                group.start_soon(watch)
                yield
                group.cancel_scope.cancel()
    if scope.cancelled_caught:
        raise HungUp


class EventStream(StreamingResponse):
    """A response that sends a call's events or drafts as server-sent events.

    The call runs while the response is sent, with the `mw.context` settings under which the
    response was made. It is cancelled if the client hangs up. An error ends the stream with an
    "error" event, or gets its own status if nothing has been sent yet.

    Args:
        source: `mw.stream(...)` or `mw.partials(...)`, not yet entered.
        types: The types of event to send, such as `["new_best", "result"]`. None sends them all.
    """

    def __init__(
        self,
        source: AbstractAsyncContextManager[AsyncIterable[Any]],
        *,
        types: Collection[str] | None = None,
    ) -> None:
        # The second header stops nginx from holding the events back.
        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        super().__init__((), media_type="text/event-stream", headers=headers)
        self._source = source
        self._types = types
        self._settings = current()
        self._begun = False
        self._failure: Callable[[APIError], Iterable[Json]] = APIError.events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(HungUp):
            await self._respond(scope, receive, send)
        if self.background:
            await self.background()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        # This is not a generator, since one must not hold a task group across a `yield`.
        try:
            async with while_connected(receive):
                await self._relay(send)
        except HungUp:
            if not self._begun:
                await self._write(send, b"", more=False)
        except Exception as error:
            api_error = as_api_error(error)
            if self._begun:
                ending = b"".join(map(_frame, self._failure(api_error)))
                await self._write(send, ending, more=False)
            else:
                await api_error.response()(scope, receive, send)
        else:
            await self._write(send, b"", more=False)

    async def _relay(self, send: Send) -> None:
        lock = anyio.Lock()

        async def keep_alive() -> None:
            while True:
                await anyio.sleep(KEEP_ALIVE_SECONDS)
                async with lock:
                    await self._write(send, b": working\n\n")

        async with task_group() as group:
            group.start_soon(keep_alive)
            with enter(**self._settings._asdict()):
                async with self._source as items:
                    async for item in items:
                        data = _data(item)
                        if self._types is None or data["type"] in self._types:
                            async with lock:
                                await self._write(send, _frame(data))
            group.cancel_scope.cancel()

    async def _write(self, send: Send, body: bytes, more: bool = True) -> None:
        # The status waits for the first bytes, so that an early error can still have its own.
        # Some servers raise OSError once the client has gone.
        with anyio.move_on_after(WRITE_SECONDS) as waiting, suppress(OSError):
            if not self._begun:
                self._begun = True
                start = {"status": self.status_code, "headers": self.raw_headers}
                await send({"type": "http.response.start", **start})
            await send({"type": "http.response.body", "body": body, "more_body": more})
        if waiting.cancelled_caught:
            raise HungUp


class CallStream(EventStream):
    """The stream of one of OpenAI's APIs, each of which has its own events for an error."""

    def __init__(
        self, events: AsyncGenerator[Json | str], failure: Callable[[APIError], Iterable[Json]]
    ) -> None:
        super().__init__(aclosing(events))
        self._failure = failure


def _data(item: Any) -> Any:
    if isinstance(item, Event):
        # The text of an attempt's error may name the provider.
        return item.as_dict(content=getattr(item, "error", None) is None)
    if isinstance(item, Prediction):
        kind = "result" if details(item).stop_reason else "draft"
        return {"type": kind, "prediction": as_dict(item, mode="json")}
    return item


def _frame(data: Any) -> bytes:
    if isinstance(data, str):
        return f"data: {data}\n\n".encode()
    name = f"event: {data['type']}\n" if "type" in data else ""
    return b"%sdata: %s\n\n" % (name.encode(), to_json_bytes(data))
