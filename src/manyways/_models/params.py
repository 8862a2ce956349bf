"""Model parameters: checked when they are given, merged from far to near, and finished."""

import difflib
import json
import re
from collections.abc import Mapping
from typing import Any

from .._errors import ConfigurationError

CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

CLIENT_OPTIONS = (
    *("base_url", "api_key", "api", "limits", "cache", "cache_bytes", "max_retries", "timeout"),
    *("tool_calling", "stream", "price", "http_client", "extra_headers"),
    *("prompt_cache", "batch_api", "fallback", "replay"),
)
_ALSO_KNOWN_AS = {
    **dict.fromkeys(("api_base", "url", "host", "endpoint", "api_url", "base"), "base_url="),
    **dict.fromkeys(("azure_endpoint", "openai_api_base", "server_url", "server"), "base_url="),
    **dict.fromkeys(("key", "token", "api_token", "auth_token", "openai_api_key"), "api_key="),
    **dict.fromkeys(("num_retries", "retries"), "max_retries="),
    **dict.fromkeys(("headers", "default_headers", "organization"), "extra_headers="),
    **dict.fromkeys(("concurrency", "max_concurrency", "rpm", "tpm"), "limits=mw.Limits(...)"),
    **dict.fromkeys(("requests_per_minute", "tokens_per_minute"), "limits=mw.Limits(...)"),
    "api_version": "base_url='...?api-version=...'",
    "client": "http_client=",
    "model_type": "api=",
    "request_timeout": "timeout=",
    "streaming": "stream=",
}
_ELSEWHERE = {
    "config": "Pass its items as keyword arguments.",
    **dict.fromkeys(("instruction", "instructions"), "Write mw.Predict(..., instructions=...)."),
    **dict.fromkeys(("demo", "demos"), "Write mw.Predict(..., demos=[...])."),
    **dict.fromkeys(("llm", "lm"), "Write mw.Predict(..., lm=...)."),
    **dict.fromkeys(("budget", "retriever"), "It goes in `with mw.context(...)`."),
    **dict.fromkeys(("callbacks", "adapter"), "manyways has none; see mw.details(pred)."),
}
_OURS = ("model", "messages", "input", "response_format", "tools", "tool_choice", "n", "rollout_id")
# Real parameters that are spelled much like a client option.
_GENUINE = (
    *("stream_options", "cache_salt", "cache_prompt", "cache_control", "prompt_cache_key"),
    *("prompt_cache_options", "prompt_cache_retention"),
)
_ADDRESS = re.compile("(?:^|_)(?:url|uri|endpoint|host|address|base)(?:$|_)")
_SECRET = re.compile("(?:^|_)(?:key|token|secret|password)$")


class BudgetLimit(int):
    """A `max_tokens` that a budget set for a user's model, in place of the request's `own`."""

    own: int | None = None


def without_budget_limit(params: Mapping[str, Any]) -> Mapping[str, Any]:
    limit = params.get("max_tokens")
    if not isinstance(limit, BudgetLimit):
        return params
    others = {name: value for name, value in params.items() if name != "max_tokens"}
    return others if limit.own is None else {**others, "max_tokens": limit.own}


def merge(far: Mapping[str, Any], near: Mapping[str, Any]) -> dict[str, Any]:
    """Nearer parameters win, however the cap is spelled; `extra_body` merges key by key."""
    if not near.keys().isdisjoint(CAPS):
        far = {name: value for name, value in far.items() if name not in CAPS}
    merged = {**far, **near}
    if "extra_body" in far and "extra_body" in near:
        merged["extra_body"] = {**far["extra_body"], **near["extra_body"]}
    return merged


def finish(params: Mapping[str, Any], rollout: tuple[int, ...]) -> dict[str, Any]:
    """Leave out what is None, and shift the seed so that seeded attempts still differ."""
    finished = {name: value for name, value in params.items() if value is not None}
    shift = 0
    for index in rollout:
        shift = shift * 100_003 + index
    if shift and isinstance(finished.get("seed"), int):
        finished["seed"] = (finished["seed"] + shift) % 2**31
    return finished


def output_cap(params: Mapping[str, Any]) -> int | None:
    return next((params[name] for name in CAPS if isinstance(params.get(name), int)), None)


def with_cap_named(params: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    return {(name if name and key in CAPS else key): value for key, value in params.items()}


def check_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse what would go into the request body by mistake."""
    for name, value in params.items():
        advice = _client_option(name, value)
        if advice:
            raise ConfigurationError(
                f"{name}= is not a model parameter. Did you mean mw.LM(..., {advice})? "
                f"If the provider does take it, write extra_body={{{name!r}: ...}}."
            )
        if name in _ELSEWHERE:
            raise ConfigurationError(f"{name}= is not a model parameter. {_ELSEWHERE[name]}")
        if name in _OURS:
            raise ConfigurationError(
                f"{name}= is set by manyways itself. For several answers use a strategy; to send "
                f"it regardless, write extra_body={{{name!r}: ...}}."
            )
        if name == "extra_body" and not isinstance(value, Mapping):
            raise ConfigurationError("extra_body must be a dict.")
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ConfigurationError(f"The parameter {name}= is not JSON: {error}.") from None
    return dict(params)


def _client_option(name: str, value: Any) -> str | None:
    spelling = name.lower()
    if spelling in _ALSO_KNOWN_AS:
        return _ALSO_KNOWN_AS[spelling]
    if _ADDRESS.search(spelling) or (isinstance(value, str) and re.match("https?://", value)):
        return "base_url="
    if _SECRET.search(spelling) and spelling not in _GENUINE:
        return "api_key="
    close = difflib.get_close_matches(spelling, (*CLIENT_OPTIONS, "api_base"), n=1, cutoff=0.8)
    if close and spelling not in _GENUINE:
        return _ALSO_KNOWN_AS.get(close[0], f"{close[0]}=")
    return None
