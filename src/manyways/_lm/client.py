"""LM: the public model client."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from .._checks import one_of, positive, whole_number
from .._errors import ConfigurationError, Rehearsed
from .._runtime.bridge import call_in_progress
from .._runtime.protocols import Reply, Request
from .._runtime.scope import current
from .cache import Store, cache_key, dump_reply, load_reply, open_store
from .credentials import Credentials, KeySource
from .endpoint import find_endpoint
from .limits import Limits
from .meter import Meter
from .param_checks import check_params
from .quirks import Quirks
from .wire import WIRES

if TYPE_CHECKING:
    import httpx
    import openai

T = TypeVar("T")


class LM:
    """A model, such as `LM("gpt-6-luna")`, `LM("groq/...")` or `LM("name", base_url=...)`.

    It needs no set-up or tear-down, and one instance serves any number of loops and threads.
    `params` go into every request.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: KeySource = None,
        api: Literal["chat", "responses", "anthropic"] | None = None,
        limits: Limits | None = None,
        cache: bool | str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        max_retries: int = 4,
        timeout: float | None = 120,
        tool_calling: Literal["native", "text"] = "native",
        stream: bool | None = None,
        price: tuple[float, float] | None = None,
        http_client: "httpx.AsyncClient | None" = None,
        extra_headers: Mapping[str, str] | None = None,
        **params: Any,
    ) -> None:
        # Imported here, where a program sets up, and neither on import nor on its loop.
        _load_httpx()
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
        for name, value, kind, example in (
            ("limits", limits, Limits, "mw.Limits(...)"),
            ("http_client", http_client, httpx.AsyncClient, "an httpx.AsyncClient"),
            ("extra_headers", extra_headers, Mapping, "a dict"),
        ):
            if value is not None and not isinstance(value, kind):
                raise ConfigurationError(f"{name} must be {example}, not a {type(value).__name__}.")
        endpoint = find_endpoint(model, base_url)
        self._store = open_store(cache, cache_bytes)
        self._sender = Sender(
            endpoint=endpoint,
            credentials=Credentials(endpoint, api_key, extra_headers or {}),
            api=api,
            params=params,
            limits=limits or Limits(),
            max_retries=whole_number("max_retries", max_retries, least=0),
            timeout=math.inf if timeout is None else positive("timeout", timeout),
            stream=stream,
            quirks=Quirks(endpoint, native_tools=tool_calling == "native"),
            meter=Meter(endpoint, price),
            http_client=http_client,
        )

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
        """A model with the address, key, headers, timeout and retries of an OpenAI SDK client."""
        from .openai_bridge import settings_of

        name, settings = settings_of(client, model)
        return cls(name, **settings | options)

    def openai_client(self) -> "openai.AsyncOpenAI":
        """An OpenAI SDK client for this model's address, whose requests share its limits."""
        from .openai_bridge import limited_client

        return limited_client(self._sender)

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

    def _override(self, limits: Limits | None, store: Store | None) -> None:
        """For a command's options, which come after the program has built its models."""
        self._sender.limits, self._store = limits or self.limits, store or self._store

    async def _complete(self, request: Request, parse: Callable[[Reply], T]) -> T:
        if current().rehearsal:
            call = self._sender.record_unsent(request)
            raise Rehearsed(call.request, call.messages)
        with call_in_progress():
            if self._store and current().cache:
                return await self._through_cache(self._store, request, parse)
            return parse(await self._sender.send(request))

    async def _through_cache(
        self, store: Store, request: Request, parse: Callable[[Reply], T]
    ) -> T:
        sender, asked = self._sender, request.second_try_of or request
        sender.quirks.check_tools(request)
        key = cache_key(sender.endpoint.url(""), self.model, asked, sender.params_for(asked))
        if asked is request and (stored := await store.get(key)):
            # A reply that no longer parses, as after a validator was tightened, is a miss.
            with contextlib.suppress(Exception):
                result = parse(reply := load_reply(stored))
                sender.record_unsent(request, cached=reply)
                return result
        result = parse(reply := await sender.send(request))
        if not reply.cut_off:
            await store.put(key, dump_reply(reply))
        return result


def _load_httpx() -> None:
    """Without its command line, which loads rich, click and pygments and triples the time."""
    if "httpx" not in sys.modules:
        sys.modules["httpx._main"] = None  # type: ignore[assignment]
        try:
            import httpx  # noqa: F401
        finally:
            sys.modules.pop("httpx._main", None)
