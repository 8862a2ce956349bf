"""Keys: where they come from, and keeping them out of everything else."""

import json
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from .._errors import AuthenticationError, ConfigurationError
from .._runtime.invoke import invoke
from .._text import to_json_bytes
from .providers import Endpoint

KeySource: TypeAlias = str | Callable[[], str | Awaitable[str]] | None

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie", re.I)


class Secrets:
    """The headers of one request. It has no repr to leak through a traceback's locals."""

    def __init__(self, headers: dict[str, str]) -> None:
        self.headers = headers
        self._values = [
            value.rpartition(" ")[2]
            for name, value in headers.items()
            if _SECRET_HEADER.search(name)
        ]

    def redact(self, text: str, shortest: int = 6) -> str:
        """Placeholders such as "x" are left alone, or they would garble the text."""
        for value in self._values:
            if len(value) >= shortest:
                for form in (value, json.dumps(value)[1:-1], value.replace("/", "\\/")):
                    text = text.replace(form, "[redacted]")
        return text

    def redact_reply(self, data: Any) -> Any:
        if not self._values:
            return data
        text = to_json_bytes(data).decode()
        clean = self.redact(text, shortest=12)
        return data if clean == text else json.loads(clean)


class Credentials:
    def __init__(self, endpoint: Endpoint, key: KeySource, headers: Mapping[str, str]) -> None:
        self._endpoint = endpoint
        self._key = key if key is None or callable(key) else _header_value("api_key", key)
        self._headers = {_header_name(name): _header_value(name, v) for name, v in headers.items()}

    async def secrets(self, key_header: str) -> Secrets:
        endpoint = self._endpoint
        headers = {}
        if callable(self._key):  # a short-lived token
            key = _header_value("api_key", await invoke(self._key))
            key_header = "authorization"
        elif self._key is None:
            key = _header_value(endpoint.key_variable, os.environ.get(endpoint.key_variable, ""))
        else:
            key = self._key
        if key:
            headers[key_header] = f"Bearer {key}" if key_header == "authorization" else key
        elif endpoint.needs_key and not any(map(_SECRET_HEADER.search, self._headers)):
            raise AuthenticationError(f"There is no key for {endpoint}. {key_advice(endpoint)}")
        return Secrets(headers | self._headers)

    def __getstate__(self) -> dict[str, Any]:
        public = {name: v for name, v in self._headers.items() if not _SECRET_HEADER.search(name)}
        return {"_endpoint": self._endpoint, "_key": None, "_headers": public}


def key_advice(endpoint: Endpoint) -> str:
    if endpoint.key_variable:
        return f"Set {endpoint.key_variable} to a valid key, or pass api_key=."
    return "Pass a valid api_key=; keys from the environment go only to their own provider."


def _header_name(name: Any) -> str:
    if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
        raise ConfigurationError(
            "extra_headers takes names such as 'x-team', with no colon or space."
        )
    if name.lower() in ("content-length", "transfer-encoding"):
        raise ConfigurationError(f"extra_headers cannot set {name}, which depends on the request.")
    return name.lower()


def _header_value(name: str, value: Any) -> str:
    if hasattr(value, "get_secret_value"):  # pydantic's SecretStr
        value = value.get_secret_value()
    if not isinstance(value, str) or not (value.isascii() and value.strip().isprintable()):
        raise ConfigurationError(f"{name} must be one line of ASCII text; check how it was pasted.")
    return value.strip()
