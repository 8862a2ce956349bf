"""Where a model name points, and which key may go there."""

import os
import re
from dataclasses import dataclass
from urllib.parse import SplitResult, urlsplit

from .._checks import suggestion
from .._errors import ConfigurationError
from .providers import ALIASES, FOUNDRY, PROVIDERS, UNKNOWN, Provider, provider_at


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    model: str
    provider: Provider
    base_url: str
    query: str
    # The variable whose key belongs to this address, if any.
    key_variable: str
    needs_key: bool

    def url(self, path: str) -> str:
        return f"{self.base_url}{path}{self.query and '?'}{self.query}"

    def __str__(self) -> str:
        return f"{self.model} at {self.base_url}"


def find_endpoint(name: str, base_url: str | None) -> Endpoint:
    if not isinstance(name, str) or not name.strip():
        raise ConfigurationError(f"The model must be a name such as 'gpt-6-luna'; got {name!r}.")
    prefix, slash, rest = name.partition("/")
    named = PROVIDERS.get(ALIASES.get(prefix, prefix)) if rest else None
    gateway = base_url or os.environ.get(PROVIDERS["openai"].url_variable, "").strip()
    if named and named.is_also_a_name and gateway:
        named = named if _split(gateway).netloc == _split(named.base_url).netloc else None
    default = named or PROVIDERS["openai"]
    from_environment = os.environ.get(default.url_variable, "").strip()
    address = (from_environment or default.base_url) if base_url is None else base_url
    if base_url is None and not from_environment:
        if not address:
            raise ConfigurationError(f"{name!r} needs base_url= or {default.url_variable}.")
        if slash and not named:
            raise ConfigurationError(
                f"{prefix!r} is not a known provider.{suggestion(prefix, PROVIDERS)} Use one of "
                f"{', '.join(filter(str.isalpha, PROVIDERS))}, or pass base_url=."
            )
    url = _split(address)
    owner = provider_at(url.hostname or "")
    if named and owner and owner is not named and owner.api == "chat":
        named = None  # "openai/gpt-oss-120b" at Groq's address is the model's whole name
    # "openai/..." at another address only says that the server is compatible.
    provider = owner or (named if named is not PROVIDERS["openai"] else None) or UNKNOWN
    if from_environment and url[:2] == urlsplit(from_environment)[:2]:
        key_variable = default.key_variable  # the two variables are set as a pair
    else:
        key_variable = owner.key_variable if owner and url.scheme == "https" else ""
    path = url.path.rstrip("/") or provider.path
    if base_url is None and provider.api == "anthropic" and not path.endswith("/v1"):
        path += "/v1"  # as Anthropic's SDK reads its variable
    model = rest if named else name
    is_claude = "claude" in model.lower() or default.api == "anthropic"
    if owner is PROVIDERS["azure"] and (is_claude or path.startswith("/anthropic")):
        provider = FOUNDRY
        path = FOUNDRY.path
        if key_variable and os.environ.get(FOUNDRY.key_variable):
            key_variable = FOUNDRY.key_variable
    return Endpoint(
        model=model,
        provider=provider,
        base_url=f"{url.scheme}://{url.netloc}{path}",
        query=url.query,
        key_variable=key_variable,
        needs_key=owner is not None,
    )


def _split(address: object) -> SplitResult:
    # These messages leave the address out, since it may hold a secret.
    try:
        url = urlsplit(str(address).strip())
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", url.netloc):
        raise ConfigurationError("base_url must be an address such as 'http://localhost:8000/v1'.")
    if "@" in url.netloc or re.search(r"(?:key|token|secret)=", url.query, re.I):
        raise ConfigurationError(
            "base_url holds a secret, which would show in logs. Pass it as api_key= or in "
            "extra_headers=."
        )
    if url.path.rstrip("/").endswith(
        ("/chat/completions", "/responses", "/messages", "/decisions")
    ):
        raise ConfigurationError("base_url must stop before the route, as in 'https://host/v1'.")
    return url
