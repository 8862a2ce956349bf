"""A store on Redis or Valkey: one key for each quota, and one script that updates it."""

import json
import re
from importlib import resources
from inspect import signature
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from ..._checks import import_extra
from ..._errors import ConfigurationError
from .. import quota
from ..quota import Load
from . import ledger
from .store import Answer, Report
from .worker import PATIENCE_SECONDS

# The number changes with the layout of the state, so that two releases never misread each other.
_KEY = "manyways:quota:1:{}"
# The script takes its constants from the Python that it mirrors.
SCRIPT = "".join(
    f"local {name} = {value}\n"
    for name, value in (vars(quota) | vars(ledger)).items()
    if name.endswith("_SECONDS")
) + resources.files(__package__).joinpath("ledger.lua").read_text("utf-8")


class Url(str):
    """A string whose repr shows no password."""

    def __repr__(self) -> str:
        return repr(re.sub(r"(?<=://).*@|(?<=password=)[^&]*", _stars, self, flags=re.S))


def _stars(found: re.Match[str]) -> str:
    return "***@" if found.string[: found.start()].endswith("://") else "***"


class RedisStore:
    def __init__(self, url: Url) -> None:
        self._url = url
        import_extra("redis", "redis")
        # Raised outside any `except`, since the first error may quote the password.
        problem = self._set_up()
        if problem:
            raise ConfigurationError(
                "shared must be a URL such as 'redis://:PASSWORD@HOST:6379/0?quota=NAME', but "
                f"{problem}."
            )

    def _set_up(self) -> str | None:
        """Make the client, which connects on first use, or say what is wrong with the URL."""
        import redis.backoff
        import redis.retry

        if not self._url.startswith(("redis://", "rediss://", "unix://")):
            return "it does not begin with redis://, rediss:// or unix://"
        try:
            parts = urlsplit(self._url)
            options = dict(parse_qsl(parts.query, keep_blank_values=True))
            if "@" in parts.path + parts.query or "#" in self._url:
                return "it has a stray /, ?, # or @. In a password, write %2F, %3F, %23 and %40"
            if parts.scheme != "unix" and not re.fullmatch(r"/?\d*", parts.path):
                return "its path is not the number of a database"
            self._key = _KEY.format(options.pop("quota", "default"))
            self._secrets = [unquote(parts.password or "")]
            self._secrets += [value for name, value in options.items() if "password" in name]
            self._client: Any = redis.Redis.from_url(
                f"{self._url.partition('?')[0]}?{urlencode(options)}",
                socket_timeout=PATIENCE_SECONDS,
                socket_connect_timeout=PATIENCE_SECONDS,
                retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),  # a report counts once
                protocol=2,
            )
        except (ValueError, TypeError, redis.RedisError):
            return "its host, its port or the value of an option cannot be read"
        kinds = self._client.connection_pool.connection_class.__mro__
        if set(options).difference(*(signature(kind.__init__).parameters for kind in kinds)):
            return "it has an option that is neither `quota` nor one of the redis package's"
        self._run = self._client.register_script(SCRIPT)
        return None

    def exchange(self, report: Report) -> Answer:
        try:
            return read_answer(self._run([self._key], [json.dumps(vars(report))]))
        except Exception as error:
            # A server that does not know a command quotes its arguments.
            problem = str(error).partition(", with args")[0] or type(error).__name__
        for secret in filter(None, self._secrets):
            problem = problem.replace(secret, "***")
        raise ConnectionError(problem.rstrip("."))

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def __str__(self) -> str:
        return repr(self._url)[1:-1]


def read_answer(text: bytes) -> Answer:
    fields = json.loads(text)
    return Answer([(wait, Load(*totals)) for wait, totals in fields.pop("grants")], **fields)
