"""The provider's side of a prompt cache, and its bill. It shares no code with the client's."""

import hashlib
import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from .._models.params import output_cap
from .._protocols import Tokens
from ._render import count_tokens
from ._script import Request, parts_of

SHORTEST_TOKENS = 1024
# Dollars for a million tokens.
_INPUT = 1.0
_OUTPUT = 5.0
_CACHE_READ = 0.1
_CACHE_WRITE = 1.25
_MARKS = ("cache_control", "prompt_cache_breakpoint")
_STEP_CHARACTERS = 128


@dataclass
class Line:
    """One request on the bill. `entries` become readable at its first token."""

    prompt: int
    cached: int = 0
    written: int = 0
    entries: list[bytes] = field(default_factory=list)
    completion: int | None = None
    limit: float = math.inf
    share: float = 1.0

    def tokens(self, completion: int) -> Tokens:
        self.completion = completion
        return Tokens(
            prompt=self.prompt, completion=completion, cached=self.cached, cache_writes=self.written
        )


class Bill:
    def __init__(self, cache: str | None) -> None:
        self.lines: list[Line] = []
        self._cache = cache
        self._entries: set[bytes] = set()

    def open(self, request: Request) -> Line:
        line = Line(count_tokens(request.messages), limit=output_cap(request.body) or math.inf)
        self.lines.append(line)
        if self._cache is None:
            return line
        ends = list(self._ends(request))
        whole = ends[-1][1] or 1
        usable = [(key, line.prompt * size // whole, mark) for key, size, mark in ends]
        usable = [end for end in usable if end[1] >= SHORTEST_TOKENS]
        kept = [(key, tokens) for key, tokens, mark in usable if mark]
        if kept:
            # Anthropic looks for an entry at every block before a mark; OpenAI only at the marks.
            before = [(key, tokens) for key, tokens, _ in usable if tokens <= kept[-1][1]]
            looked = before if request.api == "anthropic" else kept
            line.cached = max((tokens for key, tokens in looked if key in self._entries), default=0)
            line.written = kept[-1][1] - line.cached if self._cache == "marked" else 0
            line.entries = [key for key, _ in kept]
        return line

    def first_token(self, line: Line) -> None:
        self._entries.update(line.entries)
        line.entries = []

    def total(self) -> float:
        known = [line.completion for line in self.lines if line.completion is not None]
        usual = statistics.fmean(known) if known else 0
        dollars = 0.0
        for line in self.lines:
            fresh = line.prompt - line.cached + (_CACHE_WRITE - 1) * line.written
            completion = min(usual, line.limit) if line.completion is None else line.completion
            dollars += line.share * (
                fresh * _INPUT + completion * _OUTPUT + line.cached * _CACHE_READ
            )
        return dollars / 1e6

    def _ends(self, request: Request) -> Iterator[tuple[bytes, int, bool]]:
        """Each place at which an entry could end: a hash, the characters so far, and if it does."""
        digest = hashlib.sha256(json.dumps([request.body.get("tools"), request.schema]).encode())
        size = 0
        automatic = self._cache == "automatic"
        for message in request.messages:
            digest.update(str(message.get("role")).replace("developer", "system").encode())
            output = parts_of({"content": message.get("output")})
            others = message.get("tool_calls") or message.get("arguments") or ""
            for part in [{"text": json.dumps(others)}, *parts_of(message), *output]:
                bare = {key: value for key, value in part.items() if key not in _MARKS}
                text = bare.get("text") or json.dumps(bare)
                step = _STEP_CHARACTERS if automatic else len(text)
                for start in range(0, len(text), step):
                    piece = text[start : start + step]
                    digest.update(piece.encode(errors="replace"))
                    size += len(piece)
                    yield digest.digest(), size, automatic or bare != part
