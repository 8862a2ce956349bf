"""A request that the OpenAI SDK wrote, sent as a module's request is.

It goes through the scope's wrappers and a `Sender`, which retries, limits, meters and records it.
Two parts are replaced. The body is the SDK's and is not composed, and a `Relay` hands the
provider's response back to the SDK.
"""

import contextvars
import re
from collections import deque
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import anyio
import httpx
import openai

from .._errors import PROVIDER_ERROR, LMTimeoutError
from .._protocols import Json, Message, Reply, Request, ToolRequest
from .._runtime.bridge import call_in_progress
from .._runtime.loops import start_in_background
from .._runtime.records import messages_in, outer_entry
from .._runtime.scope import current
from .ask import complete, hinted, send
from .composer import Composed, Composer
from .credentials import Secrets
from .exchange import Listeners, exchange
from .faults import Fault
from .prompt_cache import Prompt
from .sender import Sender, Try
from .wire import Wire, chat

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


@dataclass(frozen=True, slots=True, kw_only=True)
class _Written(Request):
    """A request whose body the SDK wrote. `as_read` is its messages before any wrapper's change."""

    body: Json
    as_read: list[Message]
    relay: "Relay"


class AsWritten(Composer):
    def compose(self, request: Request, prompt: Prompt, stream: bool | None) -> Composed:
        assert isinstance(request, _Written)
        relay = request.relay
        sent = self.quirks.adapt(request)
        body = dict(request.body)
        if list(request.messages) != request.as_read:
            turns = [m.raw or {"role": m.role, "content": m.text} for m in request.messages]
            if body.get("system") or body.get("instructions"):  # That stays under its own key.
                del turns[0]
            body[relay.turns_key] = turns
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


@dataclass(kw_only=True)
class RelayingSender(Sender):
    # The `LM` whose client this is. A wrapper finds it here, as it must to apply `--rpm`.
    lm: Any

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
        self.limits = self.lm.limits  # `LM.update` may have changed them.
        return await super().prepare(request, *more, **options)


class Relay(httpx.AsyncByteStream):
    """Takes the response to a request's last try to the SDK.

    A stream is read by a task of its own. So its place in the limits and its share of a budget are
    given back, and its cost is counted, even if the caller drops it without closing it.
    """

    def __init__(self, request: httpx.Request, wire: Wire, body: Json) -> None:
        self.request = request
        self.wire = wire
        self.turns_key = "messages" if wire is chat else "input"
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
            fault.error.permanent = True  # Or a batch would wait, and then send it again.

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
                    await complete(sender, self._as_request({}))
                else:
                    await send(sender, self._with_hint(self._as_request(current().steering.params)))
        except Exception as error:
            self._error = self._for_the_sdk(error)
        finally:
            self.done = True
        if not self._error:
            self._pass_on(len(self._held))

    def _as_request(self, steered: Mapping[str, Any]) -> _Written:
        params = {name: value for name, value in self._body.items() if name != self.turns_key}
        if params.get("temperature") is None:
            params["temperature"] = steered.get("temperature")
        if self.hides_usage:
            params.pop("stream_options", None)  # It is then ours, and is dropped if it is refused.
        messages = [_message(turn) for turn in messages_in(self._body)]
        return _Written(
            messages=messages,
            params=params,
            rollout=current().steering.rollout,
            body=self._body,
            as_read=list(messages),
            relay=self,
        )

    def _with_hint(self, request: _Written) -> _Written:
        """A hint follows the user's last turn, which keeps its place through tool calls."""
        messages = list(request.messages)
        users = [index for index, turn in enumerate(messages) if turn.role == "user"]
        if not (users and (hint := hinted(""))):
            return request
        turn = messages[users[-1]]
        raw = turn.raw
        if raw:
            content = raw["content"]
            kind = "text" if self.wire is chat else "input_text"
            more = hint if isinstance(content, str) else [{"type": kind, "text": hint.strip()}]
            raw = raw | {"content": content + more}
        messages[users[-1]] = replace(turn, text=turn.text + hint, raw=raw)
        return replace(request, messages=messages)

    def _for_the_sdk(self, error: Exception) -> Exception | None:
        """Our errors stay ours. The provider's become the SDK's, which frameworks know."""
        if not (self._fault and error is self._fault.error):
            return error
        if self.flowing:  # Only this stream cannot be repeated. Another call may well work.
            self._fault.error.permanent = False
        self.request.extensions[PROVIDER_ERROR] = error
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


def _message(turn: Json) -> Message:
    """A turn of either API, as far as a message can hold it. All but plain text keep `raw`."""
    match turn:
        case {"role": role, "content": str(text), **rest} if not rest:
            return Message(role, text)
        case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
            return Message("assistant", "", tool_calls=[ToolRequest(id, name, arguments)], raw=turn)
        case {"call_id": id, "output": output}:
            text, urls = _text_and_urls(output)
            return Message("tool", text, images=urls, tool_call_id=id, raw=turn)
    text, urls = _text_and_urls(turn.get("content"))
    calls = [
        ToolRequest(call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in turn.get("tool_calls") or ()
        if "function" in call
    ]
    role = turn.get("role", "assistant")  # Reasoning, and a hosted tool's call, have no role.
    answers = turn.get("tool_call_id", "")
    return Message(role, text, images=urls, tool_calls=calls, tool_call_id=answers, raw=turn)


def _text_and_urls(content: Any) -> tuple[str, list[str]]:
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
    return "\n".join(texts), urls
