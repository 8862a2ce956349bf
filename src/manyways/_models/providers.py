"""The providers that we know, and the address at which a model is reached."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import SplitResult, urlsplit

from .._checks import suggestion
from .._errors import ConfigurationError


@dataclass(frozen=True, kw_only=True)
class Provider:
    base_url: str = ""
    # The hosts that may be sent the key in `key_variable`; a leading dot allows subdomains.
    hosts: tuple[str, ...] = ()
    key_variable: str = ""
    key_header: str = "authorization"
    url_variable: str = ""
    # Added to an address that has no path.
    path: str = ""
    api: str = "chat"
    # The name of the output cap on Chat Completions. None leaves it as the user wrote it.
    cap: str | None = "max_tokens"
    takes_schemas: bool = True
    takes_pdfs: bool = True
    # Whether its name is also the start of models' names at gateways.
    is_also_a_name: bool = False
    connection_advice: str = ""
    # Whether closing a stream stops the work, though closing a plain request does not.
    stream_to_cancel: bool = False
    # How its prompt cache is told what to keep: "cache_control" or "breakpoint". Others need no
    # marks. It keeps no prompt shorter than `shortest_cached` tokens.
    marks: str | None = None
    shortest_cached: int = 1024
    # Whether tokens read from that cache are left out of its rate limits.
    exempts_cache_reads: bool = False
    # Its name, if its Batch API is neither OpenAI's nor Anthropic's.
    lacks_batches: str = ""
    # Whether it takes a seed through every API.
    always_takes_seed: bool = False
    # Whether a service tier changes the price.
    prices_tiers: bool = True
    # What it demands on an assistant's turn, and on a tool call, that it did not write itself.
    for_foreign_turn: Mapping[str, Any] = field(default_factory=dict)
    for_foreign_call: Mapping[str, Any] = field(default_factory=dict)
    # Its id in genai-prices. "" looks the model up by name; None has no list price.
    prices: str | None = None
    # For OpenTelemetry, which names any other server after the API that it speaks.
    telemetry_name: str = "openai"


UNKNOWN = Provider(cap=None, prices="")

PROVIDERS = {
    "openai": Provider(
        base_url="https://api.openai.com/v1",
        hosts=("api.openai.com", ".api.openai.com"),
        key_variable="OPENAI_API_KEY",
        url_variable="OPENAI_BASE_URL",
        api="responses",
        cap="max_completion_tokens",
        stream_to_cancel=True,
        marks="breakpoint",
        prices="openai",
        telemetry_name="openai",
    ),
    "azure": Provider(
        hosts=(".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com"),
        key_variable="AZURE_OPENAI_API_KEY",
        key_header="api-key",
        url_variable="AZURE_OPENAI_ENDPOINT",
        path="/openai/v1",
        api="responses",
        cap="max_completion_tokens",
        stream_to_cancel=True,
        marks="breakpoint",
        prices="azure",
        telemetry_name="azure.ai.openai",
    ),
    "anthropic": Provider(
        base_url="https://api.anthropic.com/v1",
        hosts=("api.anthropic.com",),
        key_variable="ANTHROPIC_API_KEY",
        url_variable="ANTHROPIC_BASE_URL",
        path="/v1",
        api="anthropic",
        stream_to_cancel=True,
        marks="cache_control",
        exempts_cache_reads=True,
        prices_tiers=False,
        prices="anthropic",
        telemetry_name="anthropic",
    ),
    "gemini": Provider(
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        hosts=("generativelanguage.googleapis.com",),
        key_variable="GEMINI_API_KEY",
        shortest_cached=4096,
        lacks_batches="Gemini",
        for_foreign_call={
            "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
        },
        prices="google",
        telemetry_name="gcp.gemini",
    ),
    "openrouter": Provider(
        base_url="https://openrouter.ai/api/v1",
        hosts=("openrouter.ai",),
        key_variable="OPENROUTER_API_KEY",
        stream_to_cancel=True,
        marks="cache_control",
        prices="openrouter",
        telemetry_name="openrouter",
    ),
    "groq": Provider(
        base_url="https://api.groq.com/openai/v1",
        hosts=("api.groq.com",),
        key_variable="GROQ_API_KEY",
        takes_pdfs=False,
        exempts_cache_reads=True,
        prices_tiers=False,
        prices="groq",
        telemetry_name="groq",
    ),
    "deepseek": Provider(
        base_url="https://api.deepseek.com",
        hosts=("api.deepseek.com",),
        key_variable="DEEPSEEK_API_KEY",
        takes_schemas=False,
        for_foreign_turn={"reasoning_content": ""},
        stream_to_cancel=True,
        prices="deepseek",
        telemetry_name="deepseek",
    ),
    "together": Provider(
        base_url="https://api.together.ai/v1",
        hosts=("api.together.ai", "api.together.xyz"),
        key_variable="TOGETHER_API_KEY",
        takes_pdfs=False,
        cap="max_completion_tokens",
        stream_to_cancel=True,
        lacks_batches="Together",
        prices="together",
        telemetry_name="together",
    ),
    "mistral": Provider(
        base_url="https://api.mistral.ai/v1",
        hosts=("api.mistral.ai",),
        key_variable="MISTRAL_API_KEY",
        is_also_a_name=True,
        lacks_batches="Mistral",
        prices="mistral",
        telemetry_name="mistral_ai",
    ),
    "ollama": Provider(base_url="http://localhost:11434/v1", path="/v1", takes_pdfs=False),
    "vllm": Provider(base_url="http://localhost:8000/v1", path="/v1", takes_pdfs=False),
    # FakeLM and the simulator, whose scripts tell attempts apart by their seeds.
    "manyways.testing": Provider(always_takes_seed=True),
    "sglang": Provider(
        base_url="http://localhost:30000/v1", path="/v1", takes_pdfs=False, is_also_a_name=True
    ),
    "llamacpp": Provider(
        base_url="http://localhost:8080/v1",
        path="/v1",
        stream_to_cancel=True,
        takes_pdfs=False,
        connection_advice="The newest builds of llama.cpp listen on port 9931.",
    ),
}

# Claude on Microsoft Foundry is at Azure's hosts, but speaks Anthropic's API.
FOUNDRY = replace(
    PROVIDERS["anthropic"],
    key_variable="ANTHROPIC_FOUNDRY_API_KEY",
    path="/anthropic/v1",
    lacks_batches="Claude on Microsoft Foundry",
)

ALIASES = {
    "llama.cpp": "llamacpp",
    "llama_cpp": "llamacpp",
    "ollama_chat": "ollama",
    "hosted_vllm": "vllm",
    "together_ai": "together",
}


def provider_at(host: str) -> Provider | None:
    for provider in PROVIDERS.values():
        if any(host.endswith(own) if own[0] == "." else host == own for own in provider.hosts):
            return provider
    return None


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
        address = self.base_url + path
        return f"{address}?{self.query}" if self.query else address

    def __str__(self) -> str:
        return f"{self.model} at {self.base_url}"


def find_endpoint(name: str, base_url: str | None) -> Endpoint:
    if not isinstance(name, str) or not name.strip():
        raise ConfigurationError(f"The model must be a name such as 'gpt-6-luna'; got {name!r}.")
    prefix, slash, rest = name.partition("/")
    named = PROVIDERS.get(ALIASES.get(prefix, prefix)) if rest else None
    gateway = base_url or os.environ.get(PROVIDERS["openai"].url_variable, "").strip()
    if named and named.is_also_a_name and gateway:
        at_home = _split(gateway).netloc == _split(named.base_url).netloc
        if not at_home:
            named = None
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
    routes = ("/chat/completions", "/responses", "/messages", "/decisions")
    if url.path.rstrip("/").endswith(routes):
        raise ConfigurationError("base_url must stop before the route, as in 'https://host/v1'.")
    return url
