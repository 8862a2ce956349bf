"""Who may use the server, which spends its owner's money."""

import hashlib
import ipaddress
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from starlette.requests import Request

from .._errors import ConfigurationError
from .errors import Refusal

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


@dataclass
class Guard:
    keys: Collection[str] | None
    hosts: Collection[str]
    origins: Collection[str]

    def __post_init__(self) -> None:
        self.hosts = {*_LOOPBACK_NAMES, *map(_host_name, _texts("allowed_hosts", self.hosts))}
        self.origins = [origin.rstrip("/") for origin in _texts("allowed_origins", self.origins)]
        if self.keys is not None:
            # Only digests are compared, so the time that a check takes says nothing of a key.
            self.keys = set(map(_digest, _texts("api_keys", self.keys)))
            if not self.keys:
                raise ConfigurationError("api_keys is empty. To ask for no key, pass None.")
        elif "*" in (*self.hosts, *self.origins):
            raise ConfigurationError(
                "Allowing every host or origin needs an API key, or any web page could use the "
                "server."
            )

    def admit(self, request: Request) -> str:
        """The request's tenant. Raises Refusal if it may not be served."""
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        # A web page can point its own domain at this machine, but it cannot change these headers.
        if "*" not in self.hosts and _host_name(host) not in self.hosts:
            message = "The Host header is not one of the server's allowed hosts."
            raise Refusal(403, "host_not_allowed", message)
        allowed = (None, f"http://{host}", f"https://{host}", *self.origins)
        if "*" not in self.origins and origin not in allowed:
            message = "The Origin header is not one of the server's allowed origins."
            raise Refusal(403, "origin_not_allowed", message)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        tenant = _digest(key if scheme.lower() == "bearer" else "")
        if self.keys is None:
            if request.client and _is_remote(request.client.host):
                message = "This server has no API keys, so it serves only its own machine."
                raise Refusal(403, "address_not_allowed", message)
        elif tenant not in self.keys:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise Refusal(401, "invalid_api_key", message)
        return tenant


def _texts(name: str, given: Collection[str]) -> Collection[str]:
    is_list = isinstance(given, Collection) and not isinstance(given, str | Mapping)
    if not (is_list and all(isinstance(each, str) and each.strip() for each in given)):
        raise ConfigurationError(f"{name} must be a list of strings, none of them blank.")
    return given


def _digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode()).hexdigest()


def _host_name(host: str) -> str:
    name, _, port = host.lower().rpartition(":")
    return name if name and port.isdigit() else host.lower()


def _is_remote(peer: str) -> bool:
    try:
        return not ipaddress.ip_address(peer.removeprefix("::ffff:")).is_loopback
    except ValueError:  # A test client gives a name in place of an address.
        return False
