"""One HTTP/1.1 connection as an httpx transport, our own or the stock one, and its route."""

import contextlib
import errno
import functools
import importlib
import ipaddress
import logging
import os
import select
import socket
import ssl
import sys
import urllib.request
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import anyio
import httptools
import httpx
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.tls import TLSStream

from .._errors import ConfigurationError

_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)
_FRAMING = (b"content-length", b"transfer-encoding")
_MAX_HEADER_BYTES = 100 * 1024
_SOCKET_WAIT_SECONDS = 120
_SOCKET_POLL_SECONDS = 0.1
CONNECT_SECONDS = 10.0
# Probes keep a NAT from forgetting a quiet connection. If one has forgotten it all the same, data
# that goes unanswered for 8 s ends the connection, where Linux would try for a quarter of an hour.
_TCP = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 4, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 8000}
_SOCKET_OPTIONS = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, k), v) for k, v in _TCP.items() if hasattr(socket, k)),
]
# The key, among a request's extensions, of a function to call as the request goes on the wire.
ON_SENT = "manyways.on_sent"


@dataclass(frozen=True)
class Route:
    """How to reach one origin. Models with the same route share connections."""

    origin: str
    proxy: str | None = field(repr=False)
    tls: ssl.SSLContext


def route_to(base_url: str) -> Route:
    """Reads the proxy and certificate variables, which httpx ignores with a custom transport."""
    try:
        url = httpx.URL(base_url)
    except httpx.InvalidURL as error:
        raise ConfigurationError(f"base_url is not a valid address: {error}.") from None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if proxy and (_is_loopback(url.host) or urllib.request.proxy_bypass(url.netloc.decode())):
        proxy = None
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    if proxy:
        importlib.import_module("httpcore")  # or httpx would, on the loop, during the first request
    trust = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    tls = _tls(trust if url.scheme == "https" else None)
    return Route(f"{url.scheme}://{url.netloc.decode()}", proxy, tls)


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@functools.cache
def _tls(trust: tuple[str | None, str | None] | None) -> ssl.SSLContext:
    # Loading the certificates is slow, so it is done once, and never for plain HTTP.
    try:
        return httpx.create_ssl_context() if trust else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    except OSError as error:
        raise ConfigurationError(f"Cannot load SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None


def kind_for(request: httpx.Request, route: Route) -> "type[Direct | Stock]":
    """Direct takes far less CPU, and does only what a request of our own needs."""
    is_ours = isinstance(request.stream, httpx.ByteStream) and not request.extensions["timeout"]
    if is_ours and not route.proxy and not _stock_is_patched():
        return Direct
    return Stock


def _stock_is_patched() -> bool:
    pool = getattr(sys.modules.get("httpcore"), "AsyncConnectionPool", httpx.AsyncHTTPTransport)
    transport = httpx.AsyncHTTPTransport
    return is_patched(transport.handle_async_request) or is_patched(pool.handle_async_request)


def is_patched(method: object) -> bool:
    """Mocks such as respx, and tracers, patch httpx's methods, and must not miss our requests."""
    if type(method) is not FunctionType:
        return True
    return not method.__globals__.get("__name__", "").startswith(("httpx.", "httpcore."))


def _report_sent(request: httpx.Request) -> None:
    on_sent = request.extensions.get(ON_SENT)
    if on_sent:
        on_sent()


class Direct(httpx.AsyncBaseTransport):
    """A socket and a parser. It is fit for another request only if its reply was read whole."""

    _incoming: "_Incoming | None" = None
    _stream: ByteStream | None = None
    _socket: socket.socket
    _used = False

    def __init__(self, route: Route) -> None:
        self._route = route

    @property
    def could_not_parse(self) -> bool:
        return self._incoming is not None and self._incoming.could_not_parse

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        incoming = self._incoming
        if not (incoming and incoming.is_idle) or _is_given_up(self._socket.fileno(), self._used):
            incoming = await self.connect(request.url)
        self._used = True
        _report_sent(request)
        # Safe to join: httpx has quoted the path, and Credentials has checked the headers.
        first = b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)
        lines = first, *map(b": ".join, request.headers.raw), b"", request.content
        with contextlib.suppress(*_BROKEN):  # a server that hangs up early may have said why
            await incoming.stream.send(b"\r\n".join(lines))
        status, headers = await incoming.next_part()
        return httpx.Response(status, headers=headers, stream=incoming)

    async def aclose(self) -> None:
        stream = self._stream
        self._stream = None
        self._incoming = None
        if stream:
            await stream.aclose()

    async def connect(self, url: httpx.URL) -> "_Incoming":
        await self.aclose()
        host = url.raw_host.decode()
        secure = url.scheme == "https"
        try:
            self._stream = await _open_socket(host, url.port or (443 if secure else 80))
            with anyio.fail_after(CONNECT_SECONDS):
                self._socket = self._stream.extra(SocketAttribute.raw_socket)
                for option in _SOCKET_OPTIONS:
                    self._socket.setsockopt(*option)
                if secure:
                    self._stream = await TLSStream.wrap(
                        self._stream,
                        hostname=host,
                        ssl_context=self._route.tls,
                        standard_compatible=False,
                    )
        except TimeoutError:
            raise httpx.ConnectTimeout(f"it did not answer within {CONNECT_SECONDS:g} s") from None
        except _BROKEN as error:
            raise httpx.ConnectError(str(error)) from error
        self._incoming = _Incoming(self._stream)
        return self._incoming


class _Incoming(httpx.AsyncByteStream):
    """A connection's replies. Each comes in parts: (status, headers), the body's pieces, None."""

    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream
        self._parser = httptools.HttpResponseParser(self)
        # What httpx forgives too. The danger is for proxies, which pass such a message on.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        self._parts: deque[Any] = deque()
        self._headers: list[tuple[bytes, bytes]] = []
        self._in_body = False
        self._keep_alive = True
        self.could_not_parse = False

    @property
    def is_idle(self) -> bool:
        return self._keep_alive and not self._parts

    async def next_part(self) -> Any:
        size = 0
        while not self._parts:
            if size > _MAX_HEADER_BYTES:
                raise httpx.RemoteProtocolError("the reply's headers do not end")
            try:
                data = await self.stream.receive()
                size += len(data)
                self._parser.feed_data(data)
            except anyio.EndOfStream:
                framed = any(name.lower() in _FRAMING for name, _ in self._headers)
                if framed or not self._in_body:
                    raise httpx.ReadError("the server hung up before the reply's end") from None
                self._parts.append(None)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self._keep_alive = False
                if None not in self._parts:  # what follows a whole reply does not spoil it
                    self.could_not_parse = True
                    raise httpx.RemoteProtocolError(f"its reply is not HTTP ({error})") from None
            except _BROKEN as error:
                raise httpx.ReadError(str(error)) from error
        return self._parts.popleft()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        piece: bytes | None = await self.next_part()
        if piece is None:
            raise StopAsyncIteration
        return piece

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._headers = []
        self._keep_alive = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:  # not "100 Continue" or its kin
            self._in_body = True
            self._parts.append((status, self._headers))

    def on_body(self, piece: bytes) -> None:
        if self._in_body:
            self._parts.append(piece)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            self._keep_alive = self._parser.should_keep_alive()
            self._parts.append(None)


def _is_given_up(descriptor: int, used: bool) -> bool:
    """Anything to read on an idle connection means so, except a new one's TLS session tickets."""
    if descriptor < 0:
        return True
    if not hasattr(select, "poll"):  # Windows
        return used and bool(select.select([descriptor], [], [], 0)[0])
    poll = select.poll()
    poll.register(descriptor, select.POLLIN if used else getattr(select, "POLLRDHUP", 0))
    return bool(poll.poll(0))


class Stock(httpx.AsyncBaseTransport):
    """httpx's own transport with a pool of one: for proxies, mocks and the OpenAI SDK."""

    def __init__(self, route: Route) -> None:
        limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
        self._transport = httpx.AsyncHTTPTransport(
            verify=route.tls, proxy=route.proxy, limits=limits, socket_options=_SOCKET_OPTIONS
        )
        self._socket: Any = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request.extensions["trace"] = self._trace
        if not request.extensions["timeout"]:
            request.extensions["timeout"] = {"connect": CONNECT_SECONDS}
        _report_sent(request)  # as near to the moment as can be told
        if isinstance(request.stream, httpx.ByteStream):
            request.stream = _Outgoing(request.content)
        return await self._transport.handle_async_request(request)

    async def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            self._socket = info["return_value"]

    async def aclose(self) -> None:
        # The socket first: httpcore forgets it when a TLS handshake is cancelled.
        if self._socket is not None:
            await self._socket.aclose()
        await self._transport.aclose()


class _Outgoing(httpx.AsyncByteStream):
    """Not a generator as httpx's is, which trio warns about if a cancellation strands it."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._left = [self._content]
        return self

    async def __anext__(self) -> bytes:
        if not self._left:
            raise StopAsyncIteration
        return self._left.pop()


async def _open_socket(host: str, port: int) -> anyio.abc.SocketStream:
    """If the process has all the files open that it may, wait for one to be closed."""
    give_up = anyio.current_time() + _SOCKET_WAIT_SECONDS
    while True:
        try:
            with anyio.fail_after(CONNECT_SECONDS):
                return await anyio.connect_tcp(host, port)
        except OSError as error:
            if not is_out_of_files(error) or anyio.current_time() > give_up:
                raise
            _explain_the_wait()
        await anyio.sleep(_SOCKET_POLL_SECONDS)


@functools.cache
def _explain_the_wait() -> None:
    logging.getLogger("manyways").warning(
        "Too many open files, so requests are waiting for a socket. Raise `ulimit -n`."
    )


def is_out_of_files(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_out_of_files, error.exceptions))
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return True
    return error is not None and is_out_of_files(error.__cause__)
