"""References to files that a client could have the model read with the owner's rights."""

import ipaddress
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from .._models.providers import provider_at
from .._protocols import Json
from .errors import Refusal

# The keys under which servers take the address of a picture, a document, a sound or a video.
_ADDRESSES = ("url", "uri", "path", "file_data", "data", "image", "video", "audio")


def refuse_references(messages: list[Json]) -> None:
    for number, message in enumerate(messages, 1):
        content = message.get("content")
        parts = [] if isinstance(content, str) else content
        stored_audio = message.get("audio") is not None
        if stored_audio or any(_is_private(key, text) for key, text in _texts("", parts)):
            raise Refusal(
                400,
                "file_reference",
                f"Message {number} refers to a stored or private file, which this server does not "
                "allow. Send the file itself as a data: URL, or give a public https address.",
                "messages",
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
