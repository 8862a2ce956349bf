"""To and from the OpenAI SDK, which only this module imports.

The client that `LM.openai_client` returns has our HTTP client. That turns a request for Chat
Completions or Responses into a `Request`, and sends it as a module does: through the scope's
wrappers and a `Sender`, which retries, limits, meters and records it. Two parts are replaced. The
body is the SDK's and is not composed, and a `_Relay` hands the provider's response back to the SDK.
"""

import contextvars
import json
import re
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

import anyio
import httpx
import openai

from .._errors import ConfigurationError, Error, LMTimeoutError, NotSent
from .._limits.headers import retry_after
from .._limits.limits import limiter_of
from .._limits.quota import Load
from .._protocols import Json, Message, ModelDescription, Reply, Request, Tokens, ToolRequest
from .._runtime.bridge import call_in_progress
from .._runtime.loops import now, start_in_background
from .._runtime.records import outer_entry, record_elsewhere
from .._runtime.scope import current
from .._transport.pool import ClosingStream
from .._usage import Usage
from .ask import complete, hinted, send
from .composer import Composed, Composer
from .credentials import Secrets
from .exchange import Listeners, exchange
from .faults import LONGEST_WAIT, Fault
from .meter import Room
from .prices import ListPrice
from .prompt_cache import Prompt
from .quirks import Quirks
from .sender import DEFAULT_PAUSE, Sender, Try
from .wire import Wire, chat, responses

T = TypeVar("T")

_SDK_HEADERS = ("accept", "content-type", "user-agent", "authorization", "api-key")
# Headers about one connection or one encoding of the body, and the SDK's stand-in for a key.
_NOT_PASSED_ON = {
    *("host", "connection", "content-length", "transfer-encoding", "content-encoding"),
    *("accept-encoding", "authorization"),
}
# A stream cannot be taken back. So if a budget gives it fewer tokens than this, it is held until
# it is known to be whole, and can be asked for again with more room.
_AMPLE_ROOM = 16_384
# A stream is passed on as bytes, since reading each event again would add a third to the SDK's CPU.
# A model's text cannot match these, because its quotes are escaped.
_ENDING = re.compile(
    rb'"finish_reason": ?"[^"]|"error": ?[{"]|data: ?\[DONE]'
    rb'|"type": ?"(?:error|response\.(?:completed|incomplete|failed))"'
)
_USAGE_CHUNK = re.compile(rb'^data:(?=.*"usage": ?{)(?!.*"choices": ?\[ ?{).*', re.M)


def settings_of(client: Any, model: str) -> tuple[str, dict[str, Any]]:
    """The model name and LM options that match an SDK client."""
    if not isinstance(client, openai.OpenAI | openai.AsyncOpenAI):
        raise ConfigurationError(
            f"from_openai takes an OpenAI SDK client, not a {type(client).__name__}."
        )
    base_url = str(client.base_url).rstrip("/")
    headers = {
        name: value
        for name, value in client.default_headers.items()
        if isinstance(value, str)
        and not name.lower().startswith("x-stainless")
        and (name.lower() not in _SDK_HEADERS or name in client._custom_headers)
    }
    settings: dict[str, Any] = {
        "api_key": getattr(client, "_api_key_provider", None) or client.api_key,
        "max_retries": client.max_retries,
        "timeout": getattr(client.timeout, "read", client.timeout),
        "extra_headers": headers,
    }
    name = model
    if isinstance(client, openai.AzureOpenAI | openai.AsyncAzureOpenAI):
        name = f"azure/{model}"
        token = client._azure_ad_token
        if client._azure_ad_token_provider or token:
            settings["api_key"] = client._azure_ad_token_provider or (lambda: str(token))
        if not base_url.endswith("/v1"):  # the older routes name the deployment in the path
            settings["api"] = "chat"
            base_url += "" if "/deployments/" in base_url else f"/deployments/{model}"
    query = urlencode({k: v for k, v in client.default_query.items() if isinstance(v, str | int)})
    settings["base_url"] = f"{base_url}?{query}" if query else base_url
    return name, settings


def limited_client(sender: Sender) -> openai.AsyncOpenAI:
    http_client: Any = _HttpClient(sender)
    return openai.AsyncOpenAI(
        base_url=sender.endpoint.base_url,
        api_key="set-when-sent",  # Or the SDK would take OPENAI_API_KEY to any address.
        default_query=dict(parse_qsl(sender.endpoint.query)),
        max_retries=sender.max_retries,
        timeout=sender.timeout if sender.timeout < float("inf") else None,
        http_client=http_client,
    )


class _HttpClient(httpx.AsyncClient):
    """It replaces all of `send`, so no redirect is followed and no cookie is kept for a tenant."""

    def __init__(self, sender: Sender) -> None:
        super().__init__(transport=httpx.AsyncBaseTransport(), trust_env=False)
        self._sender = sender
        self._base = httpx.URL(sender.endpoint.base_url)
        wires: list[Wire] = [chat, responses]
        self._wires = {self._base.path.rstrip("/") + wire.PATH: wire for wire in wires}
        self._by_model: dict[str, _RelayingSender] = {}

    async def send(
        self, request: httpx.Request, *, stream: bool = False, **options: Any
    ) -> httpx.Response:
        started = now()
        response = await self._response(request)
        response.request = request
        response.elapsed = timedelta(seconds=now() - started)
        if not stream:
            try:
                await response.aread()
            finally:
                await response.aclose()
        return response

    async def _response(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        if (url.scheme, url.netloc) != (self._base.scheme, self._base.netloc):
            raise ConfigurationError(f"This client reaches only {self._base}.")
        wire = self._wires.get(url.path)
        if wire is None or request.method != "POST":
            return await self._within_limits(request)
        body = json.loads(request.content)
        _check_scope(body)
        relay = _Relay(request, wire, body)
        return await relay.response(self._sender_for(body.get("model")))

    def _sender_for(self, model: str | None) -> "_RelayingSender":
        """An agent names its model itself, and each model has its own price and lengths."""
        own = self._sender
        name = str(model or own.endpoint.model)
        if name not in self._by_model:
            endpoint = replace(own.endpoint, model=name)
            price = own.description.price
            if name != own.endpoint.model:
                listed = endpoint.provider.prices
                price = None if listed is None else ListPrice(name, listed)
            about = ModelDescription(
                name=name, price=price, address=own.description.address, metered=True
            )
            composer = _copy(
                own.composer,
                _AsWritten,
                endpoint=endpoint,
                prompt_cache=False,
                quirks=Quirks(endpoint, native_tools=True),
            )
            self._by_model[name] = _copy(
                own, _RelayingSender, endpoint=endpoint, description=about, composer=composer
            )
        sender = self._by_model[name]
        sender.limits = own.limits  # `LM.update` may have changed them.
        return sender

    async def _within_limits(self, request: httpx.Request) -> httpx.Response:
        """Any other route, such as embeddings, shares the limits. The SDK retries it."""
        sender = self._sender
        if request.method == "POST":
            await _count_unmetered(sender, request.url.path)
        secrets = await sender.credentials.secrets(sender.endpoint.provider.key_header)
        request.headers.pop("authorization", None)
        request.headers.update(secrets.headers)
        is_json = "json" in request.headers.get("content-type", "")
        size = int(request.headers.get("content-length", 0)) if is_json else 0
        load = Load(1, sender.meter.prompt(Request(messages=[]), size), 0)
        permit = await limiter_of(sender.limits).acquire(load, current().rank)
        permit.sent()

        async def release(whole: bool, cancelled: bool) -> None:
            permit.release()

        try:
            client = await sender.client()
            response = await client.send(request, stream=True, follow_redirects=False)
        except BaseException:
            permit.release()
            raise
        headers: Mapping[str, str] = dict(response.headers.items())
        permit.saw(response.status_code, headers)
        wait = retry_after(headers) or DEFAULT_PAUSE
        if response.status_code == 429 and wait <= LONGEST_WAIT:
            permit.refused(wait)
        stream = ClosingStream(response, release)
        return httpx.Response(response.status_code, headers=response.headers, stream=stream)


async def _count_unmetered(sender: Sender, route: str) -> None:
    """Enter a request whose cost we cannot read, so that it does not pass for free."""
    if current().offline:
        raise NotSent({"model": route})
    blank = Request(messages=[])
    nothing = partial(Tokens, prompt=0, completion=0)
    charge = await sender.meter.reserve(sender.description, blank, b"", nothing, Room(), 1)
    if charge:
        await charge.commit_when_sure()
        charge.settle(Usage(requests=1))
    record_elsewhere(Usage(requests=1, unmetered=1))


def _copy(original: Any, kind: type[T], **changes: Any) -> T:
    return kind(**{each.name: getattr(original, each.name) for each in fields(original)} | changes)


def _check_scope(body: Json) -> None:
    scope = current()
    # An agent with a thread or a task of its own does not notice that its attempt has lost.
    if scope.span and scope.span.ended is not None and scope.span.status == "cancelled":
        raise Error("The call was cancelled, so this request was not sent.", permanent=True)
    if any(account.sized for account in scope.accounts):
        for name, plain in ("n", 1), ("background", False):
            if body.get(name) not in (None, plain):
                raise ConfigurationError(
                    f"A budget of cost or tokens cannot cap a request with {name}={body[name]}."
                )


@dataclass(frozen=True, slots=True, kw_only=True)
class _Written(Request):
    """A request whose body the SDK wrote. Its messages are only for estimates and records."""

    body: Json
    relay: "_Relay"


class _AsWritten(Composer):
    def compose(self, request: Request, prompt: Prompt, stream: bool | None) -> Composed:
        assert isinstance(request, _Written)
        relay = request.relay
        sent = self.quirks.adapt(request)
        body = dict(request.body)
        if sent.params.get("temperature") is not None:
            body["temperature"] = sent.params["temperature"]
        if relay.hides_usage and self.quirks.takes("stream_options"):
            body["stream_options"] = {**(body.get("stream_options") or {}), "include_usage": True}
        if relay.done:
            # A batch is repeating it to learn if the provider is down, which must change nothing.
            body.pop("conversation", None)
            if body.get("tools"):
                body["tool_choice"] = "none"
        return Composed(relay.wire, sent, body, [])


class _RelayingSender(Sender):
    async def exchange(
        self, this: Try, secrets: Secrets, listeners: Listeners
    ) -> tuple[Json, Reply]:
        assert isinstance(this.request, _Written)
        relay = this.request.relay
        if relay.done:
            return await super().exchange(this, secrets, listeners)
        endpoint = self.endpoint
        if relay.request.url.query:
            endpoint = replace(endpoint, query=relay.request.url.query.decode())
        secrets = Secrets(_passed_on(relay.request.headers) | secrets.headers)
        # The SDK's timeout is for each read, so it does not bound a whole stream.
        seconds = relay.request.extensions["timeout"]["read"] or float("inf")
        if relay.streamed:
            seconds = max(seconds, self.timeout)
        listeners = relay.listen(listeners, may_flow=not this.limit or this.limit >= _AMPLE_ROOM)
        client = await self.client()
        try:
            return await exchange(
                client, endpoint, relay.wire, secrets, this.content, seconds, listeners
            )
        except Fault as fault:
            relay.failed(fault, secrets)
            raise

    async def prepare(self, request: Request, *more: Any, **options: Any) -> Try:
        assert isinstance(request, _Written)
        request.relay.check_repeatable()
        return await super().prepare(request, *more, **options)


class _Relay(httpx.AsyncByteStream):
    """Takes the response to a request's last try to the SDK.

    A stream is read by a task of its own. So its place in the limits and its share of a budget are
    given back, and its cost is counted, even if the caller drops it without closing it.
    """

    def __init__(self, request: httpx.Request, wire: Wire, body: Json) -> None:
        self.request = request
        self.wire = wire
        self.streamed = bool(body.get("stream"))
        # A Chat stream tells its usage only if asked, and then in a chunk that callers trip on.
        asks = (body.get("stream_options") or {}).get("include_usage")
        self.hides_usage = self.streamed and wire is chat and not asks
        # Whether some of the reply has gone to the SDK.
        self.flowing = False
        self.done = False
        self._body = body
        self._status = 0
        self._headers: Mapping[str, str] = {}
        self._may_flow = False
        self._held = bytearray()
        self._ready: deque[bytes] = deque()
        self._fault: Fault | None = None
        self._error: BaseException | None = None

    async def response(self, sender: Sender) -> httpx.Response:
        if self.streamed:
            await self._start_stream(sender)
        else:
            await self._send(sender)
        if self._error and not self.flowing:
            raise self._error
        # The sender has made the retries that could help.
        headers = _passed_on(self._headers) | {"x-should-retry": "false"}
        if self.streamed:
            return httpx.Response(self._status, headers=headers, stream=self)
        return httpx.Response(self._status, headers=headers, content=b"".join(self._ready))

    def listen(self, listeners: Listeners, may_flow: bool) -> Listeners:
        """Forget any earlier try, and take the next."""
        self._held.clear()
        self._fault = None
        self._may_flow = may_flow and self.streamed

        def on_headers(status: int, headers: Mapping[str, str]) -> None:
            self._status = status
            self._headers = headers
            listeners.on_headers(status, headers)

        def on_begun() -> None:  # Until the model begins, a try that fails can still be repeated.
            listeners.on_begun()
            self._flow()

        return listeners._replace(on_headers=on_headers, on_begun=on_begun, on_bytes=self._take)

    def failed(self, fault: Fault, secrets: Secrets) -> None:
        self._fault = fault
        self._held = bytearray(secrets.redact(self._held.decode(errors="replace")).encode())
        if self.flowing:
            fault.retry = False
            fault.error.permanent = True

    def check_repeatable(self) -> None:
        """A stream that the caller has begun to read cannot be asked for again."""
        if self.done or not self.flowing:
            return
        if self._fault:
            raise self._fault.error
        # With no fault, it was a budget's limit that cut it short.
        account = next(each for each in reversed(current().accounts) if each.sized)
        raise account.exceeded(account.sized[0])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._ready or not self.done:
            if self._ready:
                yield self._ready.popleft()
            else:
                await self._news()
        if self._error:
            raise self._error

    async def aclose(self) -> None:
        if not self.done:
            self._reading.cancel()
            with anyio.CancelScope(shield=True):  # Its cost must be counted before the call ends.
                while not self.done:
                    await self._news()

    async def _start_stream(self, sender: Sender) -> None:
        self._changed = anyio.Event()
        self._reading = anyio.CancelScope()
        context = contextvars.copy_context()

        async def read() -> None:
            for variable, value in context.items():
                variable.set(value)
            try:
                with self._reading:
                    await self._send(sender)
            finally:
                self._changed.set()

        start_in_background(read)
        try:
            while not (self.flowing or self.done):
                await self._news()
        except BaseException:
            await self.aclose()
            raise

    async def _news(self) -> None:
        self._changed = anyio.Event()
        await self._changed.wait()

    async def _send(self, sender: Sender) -> None:
        try:
            with call_in_progress():
                # A user's own model that uses this client has been steered and wrapped already.
                if outer_entry.get():
                    await complete(sender, self._as_request(self._body, {}))
                else:
                    body = _with_hints(self._body)
                    await send(sender, self._as_request(body, current().steering.params))
        except Exception as error:
            self._error = self._for_the_sdk(error)
        finally:
            self.done = True
        if not self._error:
            self._pass_on(len(self._held))

    def _as_request(self, body: Json, steered: Mapping[str, Any]) -> _Written:
        params = {name: value for name, value in body.items() if name not in ("messages", "input")}
        if params.get("temperature") is None:
            params["temperature"] = steered.get("temperature")
        if self.hides_usage:
            params.pop("stream_options", None)  # It is then ours, and is dropped if it is refused.
        messages = list(_messages(body))
        rollout = current().steering.rollout
        return _Written(messages=messages, params=params, rollout=rollout, body=body, relay=self)

    def _for_the_sdk(self, error: Exception) -> Exception | None:
        """Our errors stay ours. The provider's become the SDK's, which frameworks know."""
        if not (self._fault and error is self._fault.error):
            return error
        if self._fault.said:  # The SDK makes its error from the response.
            return None
        request: Any = self.request
        lost = openai.APIConnectionError(message=str(error), request=request)
        if isinstance(error, LMTimeoutError):
            lost = openai.APITimeoutError(request)
        lost.__cause__ = error
        return lost

    def _take(self, chunk: bytes) -> None:
        self._held += chunk
        if self.flowing:
            self._flow()

    def _flow(self) -> None:
        """Pass on a stream's whole lines, up to its end."""
        if not self._may_flow:
            return
        lines = self._held[: self._held.rfind(b"\n") + 1]
        # The end waits until the request is counted, since the caller may leave at that event.
        if _ENDING.search(lines):
            self._may_flow = False
            return
        self.flowing = True
        self._pass_on(len(lines))
        self._changed.set()

    def _pass_on(self, size: int) -> None:
        lines = bytes(self._held[:size])
        del self._held[:size]
        self._ready.append(_USAGE_CHUNK.sub(b"", lines) if self.hides_usage else lines)


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in _NOT_PASSED_ON}


def _with_hints(body: Json) -> Json:
    """Hints follow the user's last turn, which keeps its place through an agent's tool calls."""
    if not current().steering.hints:
        return body
    key = "messages" if "messages" in body else "input"
    if isinstance(body.get(key), str):
        return body | {key: hinted(body[key])}
    turns = list(body.get(key) or ())
    users = [index for index, turn in enumerate(turns) if turn.get("role") == "user"]
    if not users:
        return body
    turn = turns[users[-1]]
    content = turn["content"]
    if isinstance(content, str):
        content = hinted(content)
    elif hint := hinted("").strip():
        content = [*content, {"type": "text" if key == "messages" else "input_text", "text": hint}]
    turns[users[-1]] = turn | {"content": content}
    return body | {key: turns}


def _messages(body: Json) -> Iterator[Message]:
    """The conversation in either format, as far as our messages can hold it."""
    if body.get("instructions"):
        yield Message("system", body["instructions"])
    turns = body.get("messages") or body.get("input") or []
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    for turn in turns:
        match turn:
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                yield Message("assistant", "", tool_calls=[ToolRequest(id, name, arguments)])
            case {"call_id": id, "output": output}:
                yield _message("tool", output, tool_call_id=id)
            case {"role": role}:
                calls = [
                    ToolRequest(call["id"], call["function"]["name"], call["function"]["arguments"])
                    for call in turn.get("tool_calls") or ()
                    if "function" in call
                ]
                answers = turn.get("tool_call_id", "")
                yield _message(role, turn.get("content"), tool_calls=calls, tool_call_id=answers)


def _message(role: str, content: Any, **more: Any) -> Message:
    texts = []
    urls = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case {"image_url": str(url) | {"url": str(url)}}:
                urls.append(url)
            case {"file_data": str(url)} | {"file": {"file_data": str(url)}}:
                urls.append(url)
    return Message(role, "\n".join(texts), images=urls, **more)
