"""Who may use the server, which spends its owner's money, and which files they may name."""

import functools
import hashlib
import ipaddress
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import Request

from .._errors import ConfigurationError
from .._models.providers import provider_at
from .._protocols import Json
from .errors import APIError

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
# The keys under which servers take the address of a picture, a document, a sound or a video.
_ADDRESSES = ("url", "uri", "path", "file_data", "data", "image", "video", "audio")


class Guard:
    def __init__(
        self, keys: Collection[str] | None, hosts: Collection[str], origins: Collection[str]
    ) -> None:
        self.origins = [origin.rstrip("/") for origin in _checked("allowed_origins", origins)]
        self._hosts = {*_LOOPBACK_NAMES, *map(_host_name, _checked("allowed_hosts", hosts))}
        # Only digests are compared, so the time that a check takes says nothing of a key.
        self._tenants: dict[str, str] = {}
        if keys is None:
            if "*" in (*self._hosts, *self.origins):
                raise ConfigurationError(
                    "Allowing every host or origin needs an API key, or any web page could use "
                    "the server."
                )
            return
        if not _checked("api_keys", keys):
            raise ConfigurationError("api_keys is empty. To ask for no key, pass None.")
        # A tenant's name reaches logs and metrics, where even a digest could give a key away.
        for number, key in enumerate(sorted(keys) if isinstance(keys, Set) else keys, 1):
            self._tenants.setdefault(_digest(key), f"key-{number}")

    def admit(self, request: Request) -> str:
        """The request's tenant. Raises APIError if it may not be served."""
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        # A web page can point its own domain at this machine, but it cannot change these headers.
        if "*" not in self._hosts and _host_name(host) not in self._hosts:
            message = "The Host header is not one of the server's allowed hosts."
            raise APIError(403, "host_not_allowed", message)
        if origin is not None and not self._allows_origin(origin, host):
            message = "The Origin header is not one of the server's allowed origins."
            raise APIError(403, "origin_not_allowed", message)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            key = ""
        if not self._tenants:
            if request.client and _is_remote(request.client.host):
                message = "This server has no API keys, so it serves only its own machine."
                raise APIError(403, "address_not_allowed", message)
            return f"local-{hash(key) % 10**6}"  # Python salts this anew in each process.
        tenant = self._tenants.get(_digest(key))
        if tenant is None:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise APIError(401, "invalid_api_key", message)
        return tenant

    def _allows_origin(self, origin: str, host: str) -> bool:
        return "*" in self.origins or origin in (f"http://{host}", f"https://{host}", *self.origins)


def _checked(name: str, given: Collection[str]) -> Collection[str]:
    is_list = isinstance(given, Collection) and not isinstance(given, str | Mapping)
    if not (is_list and all(isinstance(each, str) and each.strip() for each in given)):
        raise ConfigurationError(f"{name} must be a list of strings, none of them blank.")
    return given


def _digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode()).hexdigest()


def _host_name(host: str) -> str:
    name, _, port = host.lower().rpartition(":")
    return name if name and port.isdigit() else host.lower()


@functools.lru_cache(maxsize=256)
def _is_remote(peer: str) -> bool:
    try:
        return not ipaddress.ip_address(peer.removeprefix("::ffff:")).is_loopback
    except ValueError:  # A test client gives a name in place of an address.
        return False


def refuse_references(messages: list[Json], param: str) -> None:
    """Refuse files that a client could have the model read with the owner's rights."""
    for number, message in enumerate(messages, 1):
        content = message.get("content")
        parts = [] if isinstance(content, str) else content
        stored_audio = message.get("audio") is not None
        if stored_audio or any(_is_private(key, text) for key, text in _texts("", parts)):
            raise APIError(
                400,
                "file_reference",
                f"Message {number} refers to a stored or private file, which this server does not "
                "allow. Send the file itself as a data: URL, or give a public https address.",
                param,
            )


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Every string in a value, with the key that it is under."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(name, item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(key, item)


def _is_private(key: str, text: str) -> bool:
    if key.endswith(("file_id", "fileId")):
        return True
    if not key.lower().endswith(_ADDRESSES) or text.startswith("data:"):
        return False
    if key.endswith("data") and not {":", "."} & set(text[:1000]):  # It is bare base64.
        return False
    try:
        url = urlsplit(text)
    except ValueError:
        return True
    return url.scheme not in ("http", "https") or not _is_public(url.hostname or "")


def _is_public(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_global
    except ValueError:
        _, dot, ending = host.rstrip(".").rpartition(".")
    is_name = bool(dot) and ending[:1].isalpha()
    return is_name and ending not in ("localhost", "local", "internal") and not provider_at(host)
