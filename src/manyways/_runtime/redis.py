"""A connection to Redis or Valkey, whose password shows in no repr and no error."""

import re
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from .._checks import import_extra
from .._errors import ConfigurationError

SCHEMES = ("redis://", "rediss://", "unix://")


class Url(str):
    """A string whose repr shows no password."""

    def __repr__(self) -> str:
        return repr(re.sub(r"(?<=://).*@|(?<=password=)[^&]*", _stars, self, flags=re.S))


def _stars(found: re.Match[str]) -> str:
    return "***@" if found.string[: found.start()].endswith("://") else "***"


class Redis:
    """It connects on first use. `own` has the options in its URL that are ours, with defaults."""

    def __init__(self, url: Url, timeout: float, expected: str, own: dict[str, str]) -> None:
        self.own = own
        self._url = url
        import_extra("redis", "redis")
        # Raised outside any `except`, since the first error may quote the password.
        problem = self._set_up(timeout)
        if problem:
            raise ConfigurationError(f"{expected}, but {problem}.")

    def _set_up(self, timeout: float) -> str | None:
        """Make the client, which connects on first use, or say what is wrong with the URL."""
        import redis.backoff
        import redis.retry

        if not self._url.startswith(SCHEMES):
            return "it does not begin with redis://, rediss:// or unix://"
        try:
            parts = urlsplit(self._url)
            options = dict(parse_qsl(parts.query, keep_blank_values=True))
            if "@" in parts.path + parts.query or "#" in self._url:
                return "it has a stray /, ?, # or @. In a password, write %2F, %3F, %23 and %40"
            if parts.scheme != "unix" and not re.fullmatch(r"/?\d*", parts.path):
                return "its path is not the number of a database"
            self.own = {name: options.pop(name, usual) for name, usual in self.own.items()}
            self._secrets = [unquote(parts.password or "")]
            self._secrets += [value for name, value in options.items() if "password" in name]
            self._client: Any = redis.Redis.from_url(
                f"{self._url.partition('?')[0]}?{urlencode(options)}",
                socket_timeout=timeout,
                socket_connect_timeout=timeout,
                retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),  # A script runs once.
                protocol=2,
            )
        except (ValueError, TypeError, redis.RedisError):
            return "its host, its port or the value of an option cannot be read"
        kinds = self._client.connection_pool.connection_class.__mro__
        if set(options).difference(*(signature(kind.__init__).parameters for kind in kinds)):
            return "it has an option that is neither ours nor one of the redis package's"
        return None

    def script(self, source: str) -> Callable[[str, Sequence[Any]], Any]:
        """A function that runs this on a key, with arguments. It raises ConnectionError."""
        registered = self._client.register_script(source)

        def run(key: str, arguments: Sequence[Any]) -> Any:
            try:
                return registered([key], arguments)
            except Exception as error:
                # A server that does not know a command quotes its arguments.
                problem = str(error).partition(", with args")[0] or type(error).__name__
            for secret in filter(None, self._secrets):
                problem = problem.replace(secret, "***")
            raise ConnectionError(problem.rstrip("."))

        return run

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def __str__(self) -> str:
        return repr(self._url)[1:-1]
