"""How to reach a server: through which proxy, and trusting which certificates."""

import contextlib
import functools
import importlib
import ipaddress
import os
import ssl
import urllib.request
from dataclasses import dataclass, field

import httpx

from .._errors import ConfigurationError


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
