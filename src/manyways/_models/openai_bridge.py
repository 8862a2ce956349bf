"""To and from the OpenAI SDK: an `LM` from a client's settings, and a client that uses an `LM`.

The client that `LM.openai_client` returns has our HTTP client. That gives requests for Chat
Completions and Responses to a `Relay`, and sends all others as they are, within the `LM`'s limits.
"""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

import httpx
import openai

from .._errors import ConfigurationError, Error, NotSent
from .._limits.headers import retry_after
from .._limits.limits import limiter_of
from .._limits.quota import Load
from .._protocols import Json, ModelDescription, Request, Tokens
from .._runtime.loops import now
from .._runtime.records import record_elsewhere
from .._runtime.scope import current
from .._transport.pool import ClosingStream
from .._usage import Usage
from .faults import LONGEST_WAIT
from .meter import Room
from .openai_relay import AsWritten, Relay, RelayingSender
from .prices import ListPrice
from .quirks import Quirks
from .sender import DEFAULT_PAUSE, Sender
from .wire import Wire, chat, responses

T = TypeVar("T")

_SDK_HEADERS = ("accept", "content-type", "user-agent", "authorization", "api-key")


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
            if "/deployments/" not in base_url:
                base_url += f"/deployments/{model}"
    query = urlencode({k: v for k, v in client.default_query.items() if isinstance(v, str | int)})
    settings["base_url"] = f"{base_url}?{query}".removesuffix("?")
    return name, settings


def limited_client(sender: Sender, lm: Any) -> openai.AsyncOpenAI:
    http_client: Any = _HttpClient(sender, lm)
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

    def __init__(self, sender: Sender, lm: Any) -> None:
        super().__init__(transport=httpx.AsyncBaseTransport(), trust_env=False)
        self._sender = sender
        self._lm = lm
        self._base = httpx.URL(sender.endpoint.base_url)
        wires: list[Wire] = [chat, responses]
        self._wires = {self._base.path.rstrip("/") + wire.PATH: wire for wire in wires}
        self._by_model: dict[str, RelayingSender] = {}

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
        relay = Relay(request, wire, body)
        return await relay.response(self._sender_for(body.get("model")))

    def _sender_for(self, model: str | None) -> RelayingSender:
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
                AsWritten,
                endpoint=endpoint,
                prompt_cache=False,
                quirks=Quirks(endpoint, native_tools=True),
            )
            parts = {"endpoint": endpoint, "description": about, "composer": composer}
            self._by_model[name] = _copy(own, RelayingSender, lm=self._lm, **parts)
        return self._by_model[name]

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
        for name, plain in {"n": 1, "background": False}.items():
            if body.get(name) not in (None, plain):
                raise ConfigurationError(
                    f"A budget of cost or tokens cannot cap a request with {name}={body[name]}."
                )
