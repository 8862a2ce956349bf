"""A model's signed reasoning, on its way through a conversation that the caller keeps.

Providers refuse the second turn of tool use without it. `Chat` has no state, so it puts the
reasoning on the first tool call, which the caller sends back in any case. The caller may be a
stranger, so it names no address, and nothing but reasoning is ever taken from it.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from ..._protocols import Echo, Json, Message
from ..providers import Endpoint

KEY = "signed"

# In Chat Completions. The rest of a provider's message may be refused as input.
REASONING = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
# In the other APIs, the kinds of item that hold reasoning, and the keys that each must have.
_ITEMS = {
    "thinking": ("thinking", "signature"),
    "redacted_thinking": ("data",),
    "reasoning": ("id", "summary", "encrypted_content"),
}


def pack(echo: Echo | None) -> Json:
    """The keys to add to a reply's first tool call."""
    content = echo and _signed_part(echo.content)
    return {KEY: {"origin": _hashed(echo.origin), "content": content}} if echo and content else {}


def unpack(call: Json) -> Echo | None:
    match call.get(KEY):
        case {"origin": str(origin), "content": content}:
            return Echo(origin, _signed_part(content))
    return None


def without(call: Json) -> Json:
    return {key: value for key, value in call.items() if key != KEY}


def carried(message: Message, endpoint: Endpoint, path: str) -> Any:
    """The reasoning that came back with a turn, if this very endpoint wrote it."""
    if message.echo and message.echo.origin == _hashed(f"{endpoint}{path}"):
        return message.echo.content
    return None


def carried_items(message: Message, endpoint: Endpoint, path: str) -> list[Json]:
    content = carried(message, endpoint, path)
    return content if isinstance(content, list) else []


def reasoning_in(data: Mapping[str, Any]) -> Json:
    return {key: data[key] for key in REASONING if data.get(key) is not None}


def _signed_part(content: Any) -> Any:
    if isinstance(content, list):
        return list(filter(None, map(_item, content)))
    if not isinstance(content, dict):
        return None
    kept = {key: value for key, value in reasoning_in(content).items() if value}
    calls = [reasoning_in(call) for call in content.get("tool_calls") or ()]
    return kept | {"tool_calls": calls} if any(calls) else kept


def _item(item: Any) -> Json | None:
    keys = _ITEMS.get(str(item.get("type")), ()) if isinstance(item, dict) else ()
    # With no encrypted content, an item's id would refer to something in the owner's account.
    if not keys or not item.get(keys[-1]):
        return None
    return {key: item[key] for key in ("type", *keys) if key in item}


def _hashed(origin: str) -> str:
    return hashlib.sha256(origin.encode()).hexdigest()[:12]
