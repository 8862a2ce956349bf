"""A small HTTP/1.1 server on loopback, in a thread, that notices when a client hangs up."""

import asyncio
import ssl
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import NamedTuple

import h11

from ._render import Rendered


class Received(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


# Sends a response, with its chunks spread over that many seconds. It calls back before the last.
Send = Callable[[Rendered, float, Callable[[], None] | None], Awaitable[None]]
Handler = Callable[[Received, Send], Awaitable[None]]


class Server:
    """The handler is cancelled when its client disconnects."""

    def __init__(
        self, handler: Handler, on_change: Callable[[], None], tls: ssl.SSLContext | None
    ) -> None:
        self.connections: set[_Connection] = set()
        self.handler = handler
        self.on_change = on_change
        self._started: Future[tuple[int, Callable[[], object]]] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(tls)), name="manyways simulator", daemon=True
        )
        self._thread.start()
        self.port, self._stop = self._started.result()

    def close(self) -> None:
        self._stop()
        self._thread.join()

    async def _serve(self, tls: ssl.SSLContext | None) -> None:
        loop = asyncio.get_running_loop()
        stopped = asyncio.Event()
        try:
            server = await loop.create_server(
                lambda: _Connection(self, tls), "127.0.0.1", 0, backlog=4096
            )
        except OSError as error:
            self._started.set_exception(error)
            return
        port = server.sockets[0].getsockname()[1]
        self._started.set_result((port, lambda: loop.call_soon_threadsafe(stopped.set)))
        await stopped.wait()
        # Connections that were just accepted need a few turns to appear, and close() drops them.
        loop.remove_reader(server.sockets[0].fileno())
        while True:
            for connection in list(self.connections):
                connection.abort()
            for _ in range(5):
                await asyncio.sleep(0)
            if not self.connections:
                break
        server.close()


class _Connection(asyncio.Protocol):
    """It does TLS itself, so that a connection is seen from its first byte to its last."""

    def __init__(self, server: Server, tls: ssl.SSLContext | None) -> None:
        self._server = server
        self._http = h11.Connection(h11.SERVER)
        self._body = bytearray()
        self._task: asyncio.Task[None] | None = None
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = tls and tls.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._server.connections.add(self)
        self._server.on_change()

    def connection_lost(self, error: Exception | None) -> None:
        if self._task:
            self._task.cancel()
        self._server.connections.discard(self)
        self._server.on_change()

    def abort(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        try:
            data = self._decrypt(data)
            if data:
                self._http.receive_data(data)
            for event in iter(self._http.next_event, h11.NEED_DATA):
                if event is h11.PAUSED:
                    break
                if isinstance(event, h11.Request):
                    self._head = event
                    self._body = bytearray()
                elif isinstance(event, h11.Data):
                    self._body += event.data
                elif isinstance(event, h11.EndOfMessage):
                    self._task = asyncio.create_task(self._respond())
        except (h11.ProtocolError, ssl.SSLError):
            self.abort()

    async def _respond(self) -> None:
        head = self._head
        headers = {name.decode(): value.decode() for name, value in head.headers}
        path = head.target.decode().partition("?")[0]
        received = Received(head.method.decode(), path, headers, bytes(self._body))
        await self._server.handler(received, self._send)

    async def _send(
        self, rendered: Rendered, seconds: float, ending: Callable[[], None] | None
    ) -> None:
        ending = ending or (lambda: None)
        if not rendered.status:
            ending()
            return self.abort()
        headers = list(rendered.headers.items())
        chunks = rendered.chunks
        events: list[h11.Event] = []
        if len(chunks) == 1:
            headers.append(("content-length", str(len(chunks[0]))))
        events.append(h11.Response(status_code=rendered.status, headers=headers))
        loop = asyncio.get_running_loop()
        started = loop.time()
        for position, chunk in enumerate(chunks):
            if seconds and position:
                self._write(events)
                events = []
                await asyncio.sleep(started + seconds * position / (len(chunks) - 1) - loop.time())
            events.append(h11.Data(data=chunk))
        ending()
        self._write([*events, h11.EndOfMessage()])
        if self._http.our_state is h11.MUST_CLOSE:
            return self._transport.close()
        return self._http.start_next_cycle()

    def _write(self, events: list[h11.Event]) -> None:
        data = b"".join(self._http.send(event) or b"" for event in events)
        if self._tls:
            self._tls.write(data)
            data = self._outgoing.read()
        self._transport.write(data)

    def _decrypt(self, data: bytes) -> bytes:
        if not self._tls:
            return data
        self._incoming.write(data)
        plain = b""
        try:
            while chunk := self._tls.read(65536):
                plain += chunk
        except ssl.SSLWantReadError:
            pass
        finally:
            self._transport.write(self._outgoing.read())
        return plain
