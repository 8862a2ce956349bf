"""Our httpx clients: one for each route and event loop, closed when that loop ends."""

import functools
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import httpx
from anyio.lowlevel import RunVar

from .connection import CONNECT_SECONDS, ON_SENT, Route, is_patched
from .pool import ConnectionPool


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        pass


class _Client(httpx.AsyncClient):
    # Tenants share the client, so it must not carry cookies from one to the next.
    cookies: Any = _NoCookies()

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        if ON_SENT not in request.extensions or is_patched(httpx.AsyncClient.send):
            return await super().send(request, **options)
        # A request from `post` needs no authentication flow, redirects or cookies.
        response = await self._transport.handle_async_request(request)
        response.request = request
        return response


def post(
    client: httpx.AsyncClient,
    url: str,
    headers: Mapping[str, str],
    content: bytes,
    on_sent: Callable[[], None],
) -> httpx.Request:
    """A request with no read timeout: any byte restarts httpx's, so callers set a deadline."""
    if not isinstance(client, _Client):
        on_sent()  # a user's client does not tell us when
        limit = httpx.Timeout(None, connect=CONNECT_SECONDS)
        return client.build_request("POST", url, content=content, headers=headers, timeout=limit)
    # Our own client has no settings to merge in, which would cost more than all the rest.
    address, usual = _usual(url)
    request = httpx.Request(
        "POST",
        address,
        headers={**usual, "content-length": str(len(content)), **headers},
        stream=httpx.ByteStream(content),
        extensions={"timeout": {}, ON_SENT: on_sent},
    )
    request.read()
    return request


@functools.lru_cache(maxsize=256)
def _usual(url: str) -> tuple[httpx.URL, dict[str, str]]:
    address = httpx.URL(url)
    agent = f"python-httpx/{httpx.__version__}"
    return address, {
        "host": address.netloc.decode(),
        "accept": "*/*",
        "accept-encoding": "gzip",
        "user-agent": agent,
    }


@dataclass
class _Clients:
    by_route: dict[Route, tuple[httpx.AsyncClient, ConnectionPool]]
    closer: AsyncGenerator[None, None]


_clients: RunVar[_Clients | None] = RunVar("manyways.clients", default=None)


async def client_for(route: Route) -> httpx.AsyncClient:
    clients = _clients.get()
    if clients is None:
        clients = _Clients({}, _close_with_the_loop())
        _clients.set(clients)
        await anext(clients.closer)
    if route not in clients.by_route:
        pool = ConnectionPool(route)
        clients.by_route[route] = _Client(transport=pool, trust_env=False), pool
    return clients.by_route[route][0]


async def close_route(route: Route) -> None:
    """Close the idle connections now, and the busy ones as their requests end."""
    clients = _clients.get()
    if clients and route in clients.by_route:
        await clients.by_route.pop(route)[1].aclose()


async def _close_with_the_loop() -> AsyncGenerator[None, None]:
    # asyncio and trio finalise suspended generators as they shut down; neither has another hook.
    try:
        yield
    finally:
        clients = _clients.get()
        if clients:
            _clients.set(None)
            for _, pool in clients.by_route.values():
                await pool.aclose()
