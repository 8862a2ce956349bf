"""To and from the OpenAI SDK, which only this module imports."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

import httpx
import openai

from .._errors import ConfigurationError
from .._limits.headers import retry_after
from .._limits.limits import limiter_of
from .._limits.quota import Load
from .._protocols import Request
from .._transport.pool import ClosingStream
from .faults import LONGEST_WAIT
from .sender import DEFAULT_PAUSE, Sender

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
            base_url += "" if "/deployments/" in base_url else f"/deployments/{model}"
    query = urlencode({k: v for k, v in client.default_query.items() if isinstance(v, str | int)})
    settings["base_url"] = f"{base_url}?{query}" if query else base_url
    return name, settings


def limited_client(sender: Sender) -> openai.AsyncOpenAI:
    http_client: Any = httpx.AsyncClient(transport=_Limited(sender), trust_env=False)
    return openai.AsyncOpenAI(
        base_url=sender.endpoint.base_url,
        api_key="set-when-sent",  # or the SDK would take OPENAI_API_KEY to any address
        default_query=dict(parse_qsl(sender.endpoint.query)),
        max_retries=sender.max_retries,
        timeout=sender.timeout if sender.timeout < float("inf") else None,
        http_client=http_client,
    )


class _Limited(httpx.AsyncBaseTransport):
    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        sender = self._sender
        if request.url.join("/") != httpx.URL(sender.endpoint.base_url).join("/"):
            raise ConfigurationError(f"This client reaches only {sender.endpoint.base_url}.")
        secrets = await sender.credentials.secrets(sender.endpoint.provider.key_header)
        request.headers.pop("authorization", None)
        request.headers.update(secrets.headers)
        is_json = "json" in request.headers.get("content-type", "")
        size = int(request.headers.get("content-length", 0)) if is_json else 0
        meter = sender.meter
        blank = Request(messages=[])
        load = Load(1, meter.prompt(blank, size), meter.completion(blank, longest=False))
        permit = await limiter_of(sender.limits).acquire(load)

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
