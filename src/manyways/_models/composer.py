"""A request as one model will take it: its wire format, its cache marks and its body."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._errors import ConfigurationError
from .._image import is_pdf
from .._protocols import Json, Request
from .endpoint import Endpoint
from .params import CAPS, finish, merge
from .prompt_cache import SHORTEST_MARKED, Prompt
from .quirks import Quirks
from .wire import WIRES, Wire, decisions, responses
from .wire.marks import NO_MARKS, Marks

# OpenAI's models before 5.6 cache by themselves, and have no breakpoints.
_BEFORE_BREAKPOINTS = re.compile(r"(?:ft:)?(?:o\d|chatgpt|gpt-(?:[34]|5(?:\.[0-5])?(?![.\d])))")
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
        urls = (url for message in request.messages for url in message.images)
        if not self.endpoint.provider.takes_pdfs and any(map(is_pdf, urls)):
            raise ConfigurationError(
                f"{self.endpoint} takes no PDFs. Pass the document's text, or use another provider."
            )
        sent = request if self.api == "decisions" else self.quirks.adapt(request)
        params = finish(merge(self.params, sent.params), sent.rollout)
        extra = params.pop("extra_body", {})
        if params != sent.params:
            sent = replace(sent, params=params)
        api = self.api or self.endpoint.provider.api
        if not self.api and api == "responses" and params.keys() & responses.CHAT_ONLY:
            api = "chat"
        ours = []
        marks = NO_MARKS
        if prompt.size >= SHORTEST_MARKED and not {*params, *extra} & {*_OWN_CACHING}:
            marks = self._marks(api, prompt)
            ours += ["marks"] if marks.style else []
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

    def _marks(self, api: str, prompt: Prompt) -> Marks:
        style = self.endpoint.provider.marks
        if self.prompt_cache is True and style is None:
            style = "cache_control" if api == "anthropic" else "breakpoint"
        elif style == "breakpoint" and _BEFORE_BREAKPOINTS.match(self.endpoint.model):
            style = None
        if not (style and self.prompt_cache and self.quirks.takes("marks")):
            return NO_MARKS
        return Marks(style, [prefix.message for prefix in prompt.prefixes])
