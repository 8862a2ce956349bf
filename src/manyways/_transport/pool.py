"""A connection pool that holds up under fan-out and cancellation.

httpx's own pool scans every connection for every request, and a cancellation at the wrong moment
takes one of its slots for good. This one keeps to simpler rules:

1. A connection is either idle or owned by one request, which ends in one call of `_take_back`.
2. It becomes idle again only if its reply was read to the end. After an error or a cancellation it
   is closed, since unread bytes would be taken for the next request's reply. Closing is also the
   only way in which HTTP/1.1 can tell the server to stop.
3. There is no cap on connections. The limiter is the only queue, so the order that it chose is
   kept, and the pool has no slots to lose.
4. A pool belongs to one event loop, so it needs no lock.

Over TLS a new connection costs several round trips. So while requests are being cancelled, the pool
opens spare connections in the background.
"""

import contextlib
import functools
import math
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import cast

import anyio
import httpx

from .._runtime.loops import start_in_background
from .connection import Direct, Route, Stock, kind_for

IDLE_SECONDS = 60.0
MOST_SPARES = 32
# Set among a request's extensions if it failed on a connection that had been idle.
WAS_STALE = "manyways.was_stale"


class ClosingStream(httpx.AsyncByteStream):
    """A response body that reports, when it is closed, if it was read whole or else cancelled."""

    def __init__(self, response: httpx.Response, on_close: Callable[[bool, bool], Awaitable[None]]):
        self._stream = cast(httpx.AsyncByteStream, response.stream)
        self._on_close = on_close
        self._whole = False
        self._failed = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except Exception:
            self._failed = True
            raise
        self._whole = True

    async def aclose(self) -> None:
        clean = False
        try:
            await self._stream.aclose()
            clean = self._whole
        finally:
            await self._on_close(clean, not self._failed)


class ConnectionPool(httpx.AsyncBaseTransport):
    def __init__(self, route: Route) -> None:
        self._route = route
        # For each kind of connection: (idle since, connection), the newest last.
        self._idle = defaultdict[type, deque[tuple[float, httpx.AsyncBaseTransport]]](deque)
        self._closed = False
        self._busy = 0
        self._widest = 0
        # Once our parser has refused a reply, requests go through httpx's, which forgives more.
        self._needs_stock = False
        # Spare connections on their way, and the time until which spares are kept.
        self._opening: dict[anyio.CancelScope, anyio.Event] = {}
        self._spares_until = -math.inf

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        kind = Stock if self._needs_stock else kind_for(request, self._route)
        idle = self._idle[kind]
        while idle and time.monotonic() - idle[0][0] > IDLE_SECONDS:
            await _close(idle.popleft()[1])
        was_idle = bool(idle)
        # The newest is the least likely to have been dropped, and taking it lets the rest expire.
        connection = idle.pop()[1] if idle else kind(self._route)
        # Spares are kept for as many requests as have run together since the pool was last idle.
        self._widest = max(self._widest, self._busy + 1) if self._busy else 1
        self._busy += 1
        if kind is Direct and time.monotonic() < self._spares_until:
            self._open_spare(request.url)
        try:
            response = await connection.handle_async_request(request)
        except BaseException as error:
            cancelled = not isinstance(error, Exception)
            await self._take_back(connection, request.url, clean=False, cancelled=cancelled)
            if was_idle and isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError):
                # Whatever dropped this connection has probably dropped the other idle ones.
                request.extensions[WAS_STALE] = True
                while idle:
                    await _close(idle.pop()[1])
            raise
        response.stream = ClosingStream(
            response, functools.partial(self._take_back, connection, request.url)
        )
        return response

    async def _take_back(
        self, connection: httpx.AsyncBaseTransport, url: httpx.URL, clean: bool, cancelled: bool
    ) -> None:
        self._busy -= 1
        if isinstance(connection, Direct) and connection.could_not_parse:
            self._needs_stock = True
        if clean and not self._closed:
            self._idle[type(connection)].append((time.monotonic(), connection))
            return
        if cancelled and isinstance(connection, Direct) and url.scheme == "https":
            # Where requests are being cancelled, a spare is also opened as each one leaves, so
            # that it is ready for a call that follows with no pause.
            self._spares_until = time.monotonic() + IDLE_SECONDS
            self._open_spare(url)
        await _close(connection)

    async def aclose(self) -> None:
        self._closed = True
        for scope, ended in list(self._opening.items()):
            scope.cancel()
            with anyio.move_on_after(1, shield=True):
                await ended.wait()
        for idle in list(self._idle.values()):
            while idle:
                await _close(idle.pop()[1])

    def _open_spare(self, url: httpx.URL) -> None:
        spares = len(self._idle[Direct]) + len(self._opening)
        if not self._closed and spares < min(self._widest, MOST_SPARES):
            scope = anyio.CancelScope()
            self._opening[scope] = anyio.Event()
            start_in_background(functools.partial(self._connect, url, scope))

    async def _connect(self, url: httpx.URL, scope: anyio.CancelScope) -> None:
        connection = Direct(self._route)
        ready = False
        try:
            # If it fails, the next request connects by itself and reports what is wrong.
            with scope, contextlib.suppress(Exception):
                await connection.connect(url)
                ready = not self._closed
        finally:
            if ready:
                self._idle[Direct].append((time.monotonic(), connection))
            else:
                await _close(connection)
            self._opening.pop(scope).set()


async def _close(connection: httpx.AsyncBaseTransport) -> None:
    # A socket closes before its first await, so even a second cancellation cannot leave it open.
    with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
        await connection.aclose()
