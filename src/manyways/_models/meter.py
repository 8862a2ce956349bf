"""A request's tokens, estimated before it is sent or where no usage is reported."""

import math

from .._protocols import Request, Tokens
from .params import output_cap

FIRST_TOKENS_PER_CHARACTER, FIRST_COMPLETION = 0.25, 256
_IMAGE_CHARACTERS = 4000


class Meter:
    def __init__(self) -> None:
        # Guesses until the first reply, then running means.
        self._tokens_per_character = FIRST_TOKENS_PER_CHARACTER
        self._completion: float = FIRST_COMPLETION
        self._replies = 0

    def prompt(self, request: Request, size: int) -> int:
        """`size` is the length of the request's body."""
        return math.ceil(_characters(request, size) * self._tokens_per_character)

    def completion(self, request: Request, *, longest: bool) -> int:
        """The usual length of a reply; or with `longest`, the request's cap if it has one."""
        cap, usual = output_cap(request.params), math.ceil(self._completion)
        return usual if not cap else cap if longest else min(cap, usual)

    def learn(self, request: Request, size: int, tokens: Tokens) -> None:
        self._replies += 1
        weight = max(1 / self._replies, 0.1)
        ratio = tokens.prompt / _characters(request, size)
        self._tokens_per_character += weight * (ratio - self._tokens_per_character)
        self._completion += weight * (tokens.completion - self._completion)


def _characters(request: Request, size: int) -> int:
    images = [url for message in request.messages for url in message.images]
    return max(1, size + sum(_IMAGE_CHARACTERS - len(url) for url in images))
