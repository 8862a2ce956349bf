"""A connection pool that holds up under fan-out and cancellation.

httpx's own pool scans every connection for every request, and a cancellation at the wrong moment
takes one of its slots for good. Here a connection is used again only if its request ended cleanly.
There is no cap: the limiter is the only queue.
"""

import contextlib
import functools
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import cast

import anyio
import httpx

from .connection import kind_for
from .route import Route

IDLE_SECONDS = 60.0


class ClosingStream(httpx.AsyncByteStream):
    """A response body that reports, when it is closed, whether it was read to its end."""

    def __init__(self, response: httpx.Response, on_close: Callable[[bool], Awaitable[None]]):
        self._stream = cast(httpx.AsyncByteStream, response.stream)
        self._on_close = on_close
        self._whole = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            yield chunk
        self._whole = True

    async def aclose(self) -> None:
        clean = False
        try:
            await self._stream.aclose()
            clean = self._whole
        finally:
            await self._on_close(clean)


class Pool(httpx.AsyncBaseTransport):
    def __init__(self, route: Route) -> None:
        self._route = route
        # For each kind of connection: (idle since, connection), the newest last.
        self._idle = defaultdict[type, deque[tuple[float, httpx.AsyncBaseTransport]]](deque)
        self._closed = False

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        idle = self._idle[kind := kind_for(request, self._route)]
        while idle and time.monotonic() - idle[0][0] > IDLE_SECONDS:
            await _close(idle.popleft()[1])
        connection = idle.pop()[1] if idle else kind(self._route)
        try:
            response = await connection.handle_async_request(request)
        except BaseException:
            await _close(connection)
            raise
        response.stream = ClosingStream(response, functools.partial(self._take_back, connection))
        return response

    async def _take_back(self, connection: httpx.AsyncBaseTransport, clean: bool) -> None:
        if clean and not self._closed:
            self._idle[type(connection)].append((time.monotonic(), connection))
        else:
            await _close(connection)

    async def aclose(self) -> None:
        self._closed = True
        for idle in list(self._idle.values()):
            while idle:
                await _close(idle.pop()[1])


async def _close(connection: httpx.AsyncBaseTransport) -> None:
    # A socket closes before its first await, so even a second cancellation cannot leave it open.
    with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
        await connection.aclose()
