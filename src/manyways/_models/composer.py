"""A request as one model will take it: its wire format, its cache marks and its body."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._errors import ConfigurationError, InputError
from .._image import is_pdf
from .._protocols import Default, Json, Request, Tokens
from .params import CAPS, finish, merge
from .prompt_cache import SHORTEST_MARKED, Prompt
from .providers import Endpoint
from .quirks import Quirks
from .wire import WIRES, Wire, decisions, responses
from .wire.common import NO_MARKS, Marks, parts, region_of, tier_of

# OpenAI's models before 5.6 cache by themselves, and have no breakpoints.
_BEFORE_5_6 = re.compile(r"(?:ft:)?(?:o\d|chatgpt|gpt-(?:[34]|5(?:\.[0-5])?(?![.\d])))")
# Any other parameter does nothing if it is 0, False or empty.
_ZERO_MATTERS = ("seed", "temperature", "top_p")
# A user who sets one of these is managing the provider's cache.
_OWN_CACHING = ("cache_control", "prompt_cache_options")


class Composed(NamedTuple):
    wire: Wire
    # The request with its final parameters, less what the model has refused.
    sent: Request
    body: Json
    # What it does only by our choice, and may stop doing if that is refused.
    ours: list[str]


@dataclass(kw_only=True)
class Composer:
    endpoint: Endpoint
    params: Mapping[str, Any]
    api: str | None
    stream: bool | None
    prompt_cache: bool | str
    quirks: Quirks

    def compose(self, request: Request, prompt: Prompt, stream: bool | None) -> Composed:
        """`stream` says whether a stream would be of use. None rules one out."""
        if not self.endpoint.provider.takes_pdfs:
            self._refuse_pdfs(request)
        sent = request if self.api == "decisions" else self.quirks.adapt(request)
        params = finish(merge(self.params, sent.params), sent.rollout)
        extra = params.pop("extra_body", {})
        api = self.api or self._api_for(sent, params)
        for name in params.keys() & WIRES[api].unsupported(params, self.endpoint):
            value = params.pop(name)
            if (value or name in _ZERO_MATTERS) and not isinstance(value, Default):
                self.quirks.report_left_out(name)
        if params != sent.params:
            sent = replace(sent, params=params)
        ours = []
        marks = NO_MARKS
        if prompt.size >= SHORTEST_MARKED and not {*params, *extra} & {*_OWN_CACHING}:
            marks = self._marks(api, sent, prompt)
            if marks.style:
                ours.append("marks")
        if stream is not None and self.stream is not None:
            stream = self.stream
        elif stream and not self.quirks.takes("streaming"):
            stream = False
        elif stream:
            ours.append("streaming")
        body = WIRES[api].body(sent, self.endpoint, bool(stream), marks)
        return Composed(WIRES[api], sent, self.quirks.trim(body, params) | extra, ours)

    def with_limit(self, composed: Composed, tokens: int) -> Json:
        """Its body, with a budget's limit on the length of the reply."""
        if composed.wire is decisions:  # It writes no tokens.
            return composed.body
        names = [name for name in CAPS if name in composed.body]
        if composed.wire is responses:
            names = ["max_output_tokens"]
        return composed.body | dict.fromkeys(names or [self.quirks.limit_name], tokens)

    @property
    def may_stream(self) -> bool:
        return self.quirks.takes("streaming") if self.stream is None else self.stream

    def priced(self, tokens: Tokens, body: Json, response: Json | None = None) -> Tokens:
        """Tokens at the tier and in the region that a body asks for, unless its response says."""
        tier = tier_of(body, self.endpoint)
        region = region_of(body)
        if not (tier or region):
            return tokens
        stated = {*(response or ()), *((response or {}).get("usage") or ())}
        if stated.isdisjoint(("service_tier", "speed")):
            tokens = replace(tokens, tier=tier)
        return tokens if "inference_geo" in stated else replace(tokens, region=region)

    def _refuse_pdfs(self, request: Request) -> None:
        advice = "takes no PDFs. Pass the document's text, or use another provider."
        for message in request.messages:
            if any(map(is_pdf, message.images)):
                if message.raw:  # It may be from a server's client, who must not see the address.
                    raise InputError(f"The model {advice}", permanent=True)
                raise ConfigurationError(f"{self.endpoint} {advice}")

    def _api_for(self, request: Request, params: Json) -> str:
        """The provider's usual API, or Chat Completions for what the Responses API lacks."""
        usual = self.endpoint.provider.api
        if usual != "responses":
            return usual
        given = [part for message in request.messages if message.raw for part in parts(message)]
        if "audio" in params or any("input_audio" in part for part in given):
            return "chat"
        # Chat Completions refuses tools from these models, and tools matter more than a seed.
        if request.tools and not _BEFORE_5_6.match(self.endpoint.model):
            return usual
        wanted = "seed" in params or any(params.get(name) for name in responses.CHAT_ONLY)
        return "chat" if wanted else usual

    def _marks(self, api: str, request: Request, prompt: Prompt) -> Marks:
        style = self.endpoint.provider.marks
        if self.prompt_cache is True and style is None:
            style = "cache_control" if api == "anthropic" else "breakpoint"
        elif style == "breakpoint" and _BEFORE_5_6.match(self.endpoint.model):
            style = None
        if not (style and self.prompt_cache and self.quirks.takes("marks")):
            return NO_MARKS
        indexes = [prefix.message for prefix in prompt.prefixes]
        if self.endpoint.model.removeprefix("~").startswith("google/"):
            indexes = [index for index in indexes if _gemini_takes_mark(request, index)]
        return Marks(style, indexes)


def _gemini_takes_mark(request: Request, index: int) -> bool:
    """Through OpenRouter, a mark on the last part bills twice, and one on a result is unused."""
    message = request.messages[index]
    is_last = index == len(request.messages) - 1 and not message.text[message.cache_at :].strip()
    return not is_last and message.role != "tool"
