"""What the wire formats share, such as the marks for a provider's prompt cache."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..._errors import InputError
from ..._image import is_pdf
from ..._protocols import Echo, Json, Logprob, Message, Request
from ..._text import to_json
from ..providers import Endpoint

# The most that OpenAI and vLLM allow.
_TOP_LOGPROBS = 20
# The Batch API's discount is not taken from the reply, which does not always state it.
_STANDARD_TIERS = ("auto", "default", "standard", "standard_only", "on_demand", "batch")
# OpenAI demands a name for every file.
UNNAMED_FILE = "document.pdf"

_FORMS: dict[str, Json] = {
    "cache_control": {"cache_control": {"type": "ephemeral"}},
    "breakpoint": {"prompt_cache_breakpoint": {"mode": "explicit"}},
}
# Anthropic takes four and finds earlier entries by itself. OpenAI reads only where it sees a mark.
_MOST = {"cache_control": 4, "breakpoint": 80}


def echo(content: Any, endpoint: Endpoint, path: str) -> Echo:
    return Echo(f"{endpoint}{path}", content)


def echoed(message: Message, endpoint: Endpoint, path: str) -> Any:
    """The turn in the provider's own form, if this very endpoint wrote it."""
    if message.echo and message.echo.origin == f"{endpoint}{path}":
        return message.echo.content
    return None


def response_format(request: Request) -> Json | None:
    """The form that the reply should have, as Chat Completions writes it. Others translate that."""
    if request.schema:
        form = {"name": "output", "schema": request.schema.json, "strict": request.schema.strict}
        return {"type": "json_schema", "json_schema": form}
    return {"type": "json_object"} if request.any_json else request.params.get("response_format")


def top_logprobs(request: Request) -> Json:
    """Ask for the runners-up of each token, where they can show an output's other values."""
    if request.params.get("logprobs") is not True or not request.schema:
        return {}
    return {"top_logprobs": _TOP_LOGPROBS} if any(request.schema.allowed_values().values()) else {}


def logprobs(entries: Any, text: str) -> list[Logprob]:
    """A reply's tokens. There are none if they are unreadable, or do not spell its text."""
    if not entries:
        return []
    try:
        tokens = [
            Logprob(*_token(entry), [_token(other) for other in entry.get("top_logprobs") or ()])
            for entry in entries
        ]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return []
    # Some servers garble a token that is half a character, so only the ASCII is compared.
    spelled = b"".join(each.token for each in tokens).decode("ascii", "ignore")
    return tokens if text.strip().encode("ascii", "ignore").decode() in spelled else []


def _token(entry: Json) -> tuple[bytes, float]:
    logprob = float(entry["logprob"])
    if math.isnan(logprob):
        raise ValueError("not a probability")
    if entry.get("bytes"):
        return bytes(list(entry["bytes"])), min(logprob, 0.0)
    return entry["token"].encode(errors="replace"), min(logprob, 0.0)


def count(usage: Any, *path: str) -> int:
    """A token count from a usage object that may lack it or hold null."""
    for key in path:
        if not isinstance(usage, dict) or key not in usage:
            return 0
        usage = usage[key]
    return int(usage) if type(usage) in (int, float) and 0 < usage < 2**53 else 0


def arguments_text(arguments: Any) -> str:
    """Some servers send a call's arguments as a ready object, or as null."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {})


def tier_of(data: Json, endpoint: Endpoint) -> str:
    """The service tier in a request or a reply, where it is one that changes the price."""
    tier = data.get("service_tier") if endpoint.provider.prices_tiers else None
    tier = tier or data.get("speed")  # It is Anthropic's word.
    return tier if isinstance(tier, str) and tier not in _STANDARD_TIERS else ""


def region_of(data: Json) -> str:
    """Where Anthropic processes a request, if that changes the price."""
    region = data.get("inference_geo")
    return region if isinstance(region, str) and region not in ("global", "not_available") else ""


def parts(message: Message) -> list[Json]:
    """A turn's content in order, as Chat Completions writes it. Other APIs translate that."""
    content = message.raw and message.raw.get("content")
    if isinstance(content, list):
        return content
    return [*map(_attachment, message.images), {"type": "text", "text": message.text}]


def _attachment(url: str) -> Json:
    if is_pdf(url):
        return {"type": "file", "file": {"filename": UNNAMED_FILE, "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


def unaccepted(part: Json) -> InputError:
    # A server's client may read this, so it does not say where the model is.
    return InputError(f"The model does not accept this {part.get('type')!r} part.", permanent=True)


class Marks(NamedTuple):
    """A provider's style of mark, and the messages whose `cache_at` ends a long enough prefix."""

    style: str = ""
    indexes: Sequence[int] = ()

    def place(self, messages: Sequence[Message]) -> Iterator[tuple[Message, Json]]:
        """Each message, with the keys to add to its last block."""
        kept = list(self.indexes)
        if self.style:  # Of too many marks, the first and the latest are kept.
            del kept[1 : 1 - _MOST[self.style]]
        for index, message in enumerate(messages):
            mark = _FORMS[self.style] if index in kept else {}
            rest = message.text[message.cache_at :].strip() if index in self.indexes else ""
            if rest:  # text added inside a marked message would lose the hit
                yield replace(message, text=message.text[: message.cache_at]), mark
                yield Message(message.role, rest), {}
            else:
                yield message, mark

    def options(self) -> Json:
        """OpenAI would otherwise write every whole prompt to its cache, at a surcharge."""
        return {"prompt_cache_options": {"mode": "explicit"}} if self.style == "breakpoint" else {}


NO_MARKS = Marks()


def has_marks(body: Json) -> bool:
    text = to_json(body)
    return any(f'"{key}": ' in text for form in _FORMS.values() for key in form)
