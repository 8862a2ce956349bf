"""One try: send a body through httpx, and read the reply, plain or streamed."""

import contextlib
import json
import math
import ssl
from collections.abc import AsyncIterable, Callable, Mapping
from typing import Any, NamedTuple

import anyio
import httpx

from .._errors import LMError, LMTimeoutError
from .._protocols import Json, Reply
from .._text import shorten, whole_characters
from .._transport.connection import is_out_of_files
from .._transport.http_clients import post
from .._transport.pool import WAS_STALE, ClosingStream
from .._transport.sse import EventReader
from .credentials import Secrets
from .faults import PROXY_ADVICE, Fault, error_inside, sort_fault
from .providers import Endpoint
from .wire import Wire

MAX_BODY_BYTES = 64 * 2**20
_ERROR_BYTES = 64 * 2**10
# How long the end of a stream's body may follow its last event, for the connection to be kept.
_DRAIN_SECONDS = 0.25
# A model may think in silence for as long as it likes, but not stop for this long once it writes.
SILENCE_SECONDS = 60.0
_NO_STREAM = httpx.ByteStream(b"")
_MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


class Unsent(Fault):
    """No connection could be made, so the provider saw nothing."""


class Listeners(NamedTuple):
    on_sent: Callable[[], None]
    on_headers: Callable[[int, Mapping[str, str]], None]
    # The provider has read the prompt.
    on_begun: Callable[[], None]
    on_text: Callable[[str], None] | None
    on_arguments: Callable[[str, str], None] | None
    # Takes the body as it comes, for a caller that passes it on.
    on_bytes: Callable[[bytes], None] | None = None


async def exchange(
    client: httpx.AsyncClient,
    endpoint: Endpoint,
    wire: Wire,
    secrets: Secrets,
    content: bytes,
    seconds: float,
    listeners: Listeners,
) -> tuple[Json, Reply]:
    """Raises Fault. httpx's errors are not chained to it, since they hold the key."""
    sent = {"content-type": "application/json", **wire.HEADERS, **secrets.headers}
    body = _Body(wire, secrets, listeners)
    request = post(client, endpoint.url(wire.PATH), sent, content, body.on_sent)
    fault = None
    try:
        with anyio.move_on_after(seconds) as scope:
            response = await client.send(request, stream=True, follow_redirects=False)
            try:
                headers = dict(response.headers.items())
                listeners.on_headers(response.status_code, headers)
                await body.read(response, headers, scope)
                await response.aclose()
            finally:
                if not response.is_closed:
                    with anyio.CancelScope(shield=True):
                        await response.aclose()
                response.stream = _NO_STREAM  # ends a cycle, which only the collector could free
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        fault = network_fault(endpoint, secrets, error)
        fault.stale = WAS_STALE in request.extensions
    if fault is None or body.whole:  # a stream may close abruptly after its last event
        if body.size > MAX_BODY_BYTES:
            fault = Fault(
                LMError(f"{endpoint} sent over {MAX_BODY_BYTES >> 20} MiB; set max_tokens.")
            )
        elif body.whole:
            received = body.content(response.is_success)
            return interpret(response.status_code, headers, received, endpoint, wire, secrets)
        elif not body.sent:
            fault = network_fault(endpoint, secrets, httpx.ConnectTimeout("it timed out"))
        elif body.silence_ends < body.deadline:
            message = f"The stream from {endpoint} fell silent for {SILENCE_SECONDS:g} s."
            fault = Fault(LMTimeoutError(message), retry=True)
        else:
            message = f"{endpoint} gave no whole reply within {seconds:g} s."
            fault = Fault(LMTimeoutError(f"{message} Raise timeout= if it needs more."), retry=True)
    raise fault


class _Body:
    """A reply as it arrives: text, or the events of a stream."""

    def __init__(self, wire: Wire, secrets: Secrets, listeners: Listeners) -> None:
        self.size = 0
        self.sent = False
        self.whole = False
        self.deadline = math.inf
        self.silence_ends = math.inf
        self._wire = wire
        self._secrets = secrets
        self._listeners = listeners
        self._begun = False
        self._writing = False
        self._reader: EventReader | None = None
        self._parts: list[Any] = []

    def on_sent(self) -> None:
        self.sent = True
        self._listeners.on_sent()

    async def read(
        self, response: httpx.Response, headers: Mapping[str, str], scope: anyio.CancelScope
    ) -> None:
        """To stop early it cancels the scope, which unlike `break` unwinds httpx's generators."""
        if "event-stream" in headers.get("content-type", "") and response.is_success:
            self._reader = EventReader()
            self.deadline = scope.deadline
        # httpx's decoding costs as much CPU as all of this, and most replies need none.
        chunks: AsyncIterable[bytes]
        if isinstance(response.stream, ClosingStream) and "content-encoding" not in headers:
            chunks = response.stream
        else:
            chunks = response.aiter_bytes()
        async for chunk in chunks:
            if self._listeners.on_bytes:
                self._listeners.on_bytes(chunk)
            self.size += len(chunk)
            if self.size > MAX_BODY_BYTES:
                scope.cancel()
                if self.size > 2 * MAX_BODY_BYTES:  # a transport that never waits
                    break
            elif not response.is_success:
                self._parts.append(chunk[: max(0, _ERROR_BYTES - self.size + len(chunk))])
                if self.size > _ERROR_BYTES:
                    self.whole = True
                    scope.cancel()
            elif not self._reader:
                self._parts.append(chunk)
            else:
                new = self._reader.feed(chunk)
                self._parts += new
                if not self._begun and any(map(self._wire.has_begun, new)):
                    self._begun = True
                    self._listeners.on_begun()
                # Once it is writing, only a listener needs the text before the reply is whole.
                wanted = self._listeners.on_text or not self._writing
                text = _new_text(new, self._wire) if wanted else ""
                if text and self._listeners.on_text:
                    self._listeners.on_text(self._secrets.redact(text, shortest=12))
                if self._listeners.on_arguments:
                    self._show_arguments(new, self._listeners.on_arguments)
                self._writing = self._writing or bool(text)
                if self._writing and not self.whole:
                    self._allow_silence(scope)
                if any(self._wire.is_last(event) or event.get("error") for event in new):
                    self.whole = True
                    scope.deadline = min(scope.deadline, anyio.current_time() + _DRAIN_SECONDS)
        self.whole = True

    def _show_arguments(self, events: list[Json], show: Callable[[str, str], None]) -> None:
        with contextlib.suppress(*_MISSHAPEN):
            for event in events:
                for name, piece in self._wire.new_arguments(event):
                    show(name, self._secrets.redact(piece, shortest=12))

    def _allow_silence(self, scope: anyio.CancelScope) -> None:
        # Moving a deadline costs as much as reading an event, so it is done once a second.
        until = anyio.current_time() + SILENCE_SECONDS
        if abs(until - self.silence_ends) >= 1:
            self.silence_ends = until
            scope.deadline = min(until, self.deadline)

    def content(self, success: bool) -> str | list[Json]:
        if self._reader:
            return self._parts + self._reader.end()
        body = b"".join(self._parts)
        if success and body.lstrip().startswith((b"data:", b"event:", b":")):
            reader = EventReader()  # a stream under another content type
            return reader.feed(body) + reader.end()
        return body.decode("utf-8-sig", "replace")


def _new_text(events: list[Json], wire: Wire) -> str:
    with contextlib.suppress(*_MISSHAPEN):  # reported once the whole reply is in
        return whole_characters("".join(map(wire.new_text, events)))
    return ""


def interpret(
    status: int,
    headers: Mapping[str, str],
    received: str | list[Json],
    endpoint: Endpoint,
    wire: Wire,
    secrets: Secrets,
) -> tuple[Json, Reply]:
    if status >= 300:
        raise sort_fault(endpoint, status, headers, secrets.redact(str(received)))
    data: Any = received
    try:
        if isinstance(received, str):
            data = json.loads(received)
        else:
            bad_events = (e for e in received if error_inside(e) or "unreadable" in e)
            data = next(bad_events, None) or wire.assemble(received)
            if data is None:
                raise Fault(LMError(f"The stream from {endpoint} broke off early."), retry=True)
        if error_inside(data):
            raise sort_fault(endpoint, status, headers, secrets.redact(json.dumps(data)))
        data = secrets.redact_reply(data)
        return data, wire.reply(data, endpoint)
    except _MISSHAPEN:
        text = received if isinstance(received, str) else "a stream with an unreadable event"
    message = (
        f"{endpoint} sent something that is not a model's reply: "
        f"{shorten(secrets.redact(text).strip(), 200)!r}. Check base_url and api."
    )
    raise Fault(LMError(message, status=status), retry=True)


def network_fault(endpoint: Endpoint, secrets: Secrets, error: BaseException) -> Fault:
    causes: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in causes:
        causes.append(link)
        link = link.__cause__ or link.__context__
    reason = secrets.redact(next(filter(None, map(str, causes)), type(error).__name__)).rstrip(".")
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        advice = "If it uses your own authority, point SSL_CERT_FILE at its certificate."
        return Unsent(LMError(f"Cannot trust {endpoint}: {reason}. {advice}", permanent=True))
    if isinstance(error, httpx.ProxyError) and "407" in reason:
        message = f"Cannot connect to {endpoint}: {reason}. {PROXY_ADVICE}"
        return Unsent(LMError(message, status=407, permanent=True))
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
        advice = "Check that the server is running and that base_url is right."
        advice = f"{advice} {endpoint.provider.connection_advice}".strip()
        if is_out_of_files(error):
            advice = "This process may open no more sockets; raise `ulimit -n`."
        return Unsent(LMError(f"Cannot connect to {endpoint}: {reason}. {advice}"), retry=True)
    kind = LMTimeoutError if isinstance(error, httpx.TimeoutException) else LMError
    return Fault(kind(f"The connection to {endpoint} failed: {reason}."), retry=True)
