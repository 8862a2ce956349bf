"""LM: the public model client."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from .._checks import instance_of, one_of, positive, whole_number
from .._errors import ConfigurationError
from .._limits.limits import Limits
from .._protocols import Model, ModelDescription, Reply, Request
from .._runtime.bridge import call_in_progress
from .._runtime.records import withdraw_outer_entry
from .._runtime.scope import check_lm, current
from .cache import Cached, open_store
from .composer import Composer
from .credentials import Credentials, KeySource
from .fallback import Fallback, Health
from .params import check_params, without_budget_limit
from .prices import ListPrice
from .providers import find_endpoint
from .quirks import Quirks
from .wire import WIRES

if TYPE_CHECKING:
    import httpx
    import openai


class LM:
    """A model, such as `LM("gpt-6-luna")`, `LM("groq/...")` or `LM("name", base_url=...)`.

    It needs no set-up or tear-down, and one instance serves any number of event loops and threads.

    Args:
        model: The model's name, with a prefix such as `anthropic/` for a provider other than
            OpenAI.
        base_url: The server's address, such as `http://localhost:8000/v1`. The default is the
            provider's. `api_base` is another name for it.
        api_key: The key, or a function that returns a short-lived token. By default it is read from
            the provider's environment variable, and is sent only to that provider.
        api: The API to use: Chat Completions, Responses or Anthropic's Messages. The default
            depends on the provider. "decisions" is for a decision model, which fills `bool`,
            `Literal` and `Enum` outputs and gives the probability of each.
        limits: Limits on concurrent requests and on rates. Models that are given the same object
            share them.
        cache: Keep replies, and reuse them for identical requests. True keeps them in memory, and a
            path keeps them in a SQLite file.
        cache_bytes: The size at which the cache drops its least recently used replies. The default
            is 128 MiB in memory and 1 GiB on disk.
        replay: Send nothing, and repeat the run that was recorded in the `cache` file. A request
            that was never recorded is an error.
        max_retries: How many times to retry a request after a 429, a server error or a lost
            connection. A request that timed out is retried at most once.
        timeout: The seconds allowed for one try, not counting its wait for the limits. None means
            no limit.
        tool_calling: "native" uses the API's tool calls. "text" describes the tools in the prompt,
            for models that have no tool calls.
        stream: True streams every reply, and False none. By default a reply is streamed only where
            that helps: to show its text, to fill the prompt cache, or to make cancelling it
            cheaper.
        price: Dollars for a million tokens, as (input, output) or (input, output, cached input).
            The default is the provider's list price, if it is known.
        prompt_cache: "auto" uses the provider's prompt cache: it marks the parts of a prompt that
            will be sent again, and sends one request ahead of others that start the same way. True
            also sends the marks to servers that we do not know. False does neither.
        batch_api: Send requests through the provider's Batch API, which costs half as much and can
            take a day. A path names the folder in which pending jobs are recorded.
        fallback: Another model, which answers while this one is failing.
        http_client: Your own `httpx.AsyncClient`, in place of our connection pool. httpx's own
            pool is slow with many concurrent requests.
        extra_headers: HTTP headers to send with every request.
        **params: Model parameters for every request, such as `max_tokens` or `temperature`.
            With `logprobs=True`, a prediction's details have the confidence of each output.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: KeySource = None,
        api: Literal["chat", "responses", "anthropic", "decisions"] | None = None,
        limits: Limits | None = None,
        cache: bool | str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        replay: bool = False,
        max_retries: int = 4,
        timeout: float | None = 600,
        tool_calling: Literal["native", "text"] = "native",
        stream: bool | None = None,
        price: tuple[float, float] | tuple[float, float, float] | None = None,
        prompt_cache: Literal["auto"] | bool = "auto",
        batch_api: bool | str | os.PathLike[str] = False,
        fallback: Model | None = None,
        http_client: "httpx.AsyncClient | None" = None,
        extra_headers: Mapping[str, str] | None = None,
        **params: Any,
    ) -> None:
        # These are slow to import. Here that delays neither `import manyways` nor a request.
        import httpx

        from .sender import Sender

        if "api_base" in params:  # DSPy's name
            if base_url is not None:
                raise ConfigurationError("Give base_url or api_base, not both.")
            base_url = params.pop("api_base")
        params = check_params(params)
        one_of("api", api, (None, *WIRES))
        one_of("tool_calling", tool_calling, ("native", "text"))
        one_of("stream", stream, (None, True, False))
        one_of("prompt_cache", prompt_cache, ("auto", True, False))
        one_of("replay", replay, (True, False))
        instance_of("http_client", http_client, httpx.AsyncClient | None, "an httpx.AsyncClient")
        instance_of("extra_headers", extra_headers, Mapping | None, "a dict")
        endpoint = find_endpoint(model, base_url)
        decides = api == "decisions"
        listed = endpoint.provider.prices
        if decides and listed == "openai":
            listed = "openai-decisions"
        list_price = None if listed is None else ListPrice(endpoint.model, listed)
        description = ModelDescription(
            name=endpoint.model,
            params=params,
            price=list_price if price is None else price,
            # A model that both writes and decides must not share cached replies with itself.
            address=endpoint.url("/decisions" if decides else ""),
            metered=True,
            decides=decides,
            list_price=list_price,
        )
        if replay and fallback and not getattr(fallback, "_replay", False):
            raise ConfigurationError("With replay=True, the fallback must be a replay too.")
        self._cache_bytes = cache_bytes
        self._replay = replay
        self._fallback = check_lm(fallback, "fallback")
        self._health = Health()
        self._sender = Sender(
            endpoint=endpoint,
            credentials=Credentials(endpoint, api_key, extra_headers or {}),
            composer=Composer(
                endpoint=endpoint,
                params=params,
                api=api,
                stream=False if decides else stream,
                prompt_cache=prompt_cache,
                quirks=Quirks(endpoint, native_tools=tool_calling == "native"),
            ),
            description=description,
            limits=Limits(),
            max_retries=whole_number("max_retries", max_retries, least=0),
            timeout=math.inf if timeout is None else positive("timeout", timeout),
            http_client=http_client,
        )
        self.update(
            limits=limits,
            cache=False if cache is None else cache,
            batch_api=False if batch_api is None else batch_api,
        )

    @property
    def description(self) -> ModelDescription:
        """Its name, parameters and price."""
        return self._sender.description

    @property
    def model(self) -> str:
        """The model's name at its provider, without our prefix."""
        return self._sender.endpoint.model

    @property
    def base_url(self) -> str:
        """The address to which requests go."""
        return self._sender.endpoint.base_url

    @property
    def limits(self) -> Limits:
        """Its quota. Give this to another model, and the two share it."""
        return self._sender.limits

    @classmethod
    def from_openai(
        cls, client: "openai.OpenAI | openai.AsyncOpenAI", model: str, **options: Any
    ) -> Self:
        """A model with the address, key, headers, timeout and retries of an OpenAI SDK client.

        Args:
            client: The client to copy from. It is not used afterwards, and nor is its HTTP client.
            model: The model's name, or on Azure the deployment's.
            **options: Any other arguments of `LM`. They override the client's settings.
        """
        from .openai_bridge import settings_of

        name, settings = settings_of(client, model)
        return cls(name, **settings | options)

    def openai_client(self) -> "openai.AsyncOpenAI":
        """An OpenAI SDK client through which another framework's agent uses this model.

        Its Chat Completions and Responses requests count in details, budgets, limits and traces,
        and take an attempt's temperature and hint. They do not use the model's parameters, cache,
        fallback or Batch API. One client serves every call.
        """
        from .openai_bridge import limited_client

        if self._replay:
            raise ConfigurationError("replay=True sends nothing, and an SDK client would.")
        return limited_client(self._sender, self)

    async def aclose(self) -> None:
        """Close this loop's idle connections to the server. The model stays usable."""
        await self._sender.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, base_url={self.base_url!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copied module must keep its key and its quota

    def update(
        self,
        *,
        limits: Limits | None = None,
        cache: bool | str | os.PathLike[str] | None = None,
        batch_api: bool | str | os.PathLike[str] | None = None,
    ) -> None:
        """Change these options of a model that is already built. None keeps the current value.

        Args:
            limits: The limits for later requests.
            cache: True, False or a path, as for `LM`.
            batch_api: True, False or a path, as for `LM`.
        """
        instance_of("limits", limits, Limits | None, "mw.Limits(...)")
        instance_of("batch_api", batch_api, bool | str | os.PathLike | None, "True or a path")
        sender = self._sender
        # The description is changed in place, because wrappers hold the same object.
        if cache is not None:
            self._store = open_store(cache, self._cache_bytes, self._replay)
            vars(sender.description)["cached"] = self._store is not None
        sender.limits = limits or self.limits
        # True leaves a model that already uses the Batch API with the folder that it has.
        if batch_api is not None and (batch_api is not True or not self.description.batched):
            outlet: Model = sender
            if batch_api:
                from .batch_api import Batched

                outlet = Batched(sender, batch_api)
            self._outlet = outlet
            vars(sender.description)["batched"] = bool(batch_api)

    async def complete(self, request: Request) -> Reply:
        """Answer one request. Modules and wrappers call this; see `manyways.lowlevel.Model`.

        Args:
            request: The messages, and what the reply should look like.
        """
        sender = self._sender
        if withdraw_outer_entry():
            request = replace(request, params=without_budget_limit(request.params))
        model = self._outlet
        if self._store:
            model = Cached(model, self._store, sender.record_cached, self._replay)
        if self._fallback and current().steering.fallback:
            model = Fallback(model, self._fallback, self._health)
        with call_in_progress():
            return await model.complete(request)
