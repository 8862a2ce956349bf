"""A request's tokens before it is sent: how many it will use, and how many a budget must allow."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import anyio.lowlevel

from .._errors import ConfigurationError
from .._image import is_pdf
from .._protocols import ModelDescription, Reply, Request, Tokens
from .._runtime.budget import Charge, Quote
from .._runtime.scope import current, is_racing
from .params import output_cap

_FIRST_TOKENS_PER_CHARACTER = 0.25
_FIRST_COMPLETION = 256
_IMAGE_CHARACTERS = 4000
_MOST_PDF_TOKENS = 200_000
# Models write no more than this unless they are asked to, so a budget that can spare it sets no
# limit.
_LONGEST_REPLY = 2**17
# The least room that a reply gets while nothing is known of the model, which may think at length.
_FIRST_ROOM = 4096
# OpenAI refuses a lower limit.
_LEAST_ROOM = 16
# Requests that race are often cancelled, and then keep all that they reserved.
_RACING_CAUTION = 4
# OpenAI counts a request's whole limit against its rate of tokens, so there must be room in that
# rate for this many.
_REQUESTS_A_MINUTE = 1000
# Each job of a Batch API may take a day, so none is sent for the last few cents of a cap.
_BATCH_REMAINDER = 0.05


@dataclass(slots=True)
class Room:
    """What the earlier tries of one request have shown about a limit on its reply."""

    # The limit that cut its last reply short.
    too_low: int = 0
    # A limit that the model refused. It cannot write so much, and is given none in its place.
    too_high: int = _LONGEST_REPLY

    def was_too_small(self, limit: int | None, reply: Reply) -> bool:
        """Whether only a budget's limit cut this reply short. The next try then gets more room."""
        if not (limit and reply.cut_off):
            return False
        if reply.tokens and reply.tokens.completion < limit / 2:  # A filter stopped it.
            return False
        self.too_low = limit
        return True


class Meter:
    """What one model's replies have shown. It guesses until the first, and then keeps means."""

    def __init__(self) -> None:
        self._tokens_per_character = _FIRST_TOKENS_PER_CHARACTER
        self._completion: float = _FIRST_COMPLETION
        self._longest = 0
        self._replies = 0
        # The most that the model has said that it can write.
        self.most = _LONGEST_REPLY
        self.tokens_per_minute = math.inf

    def prompt(self, request: Request, size: int) -> int:
        """`size` is the length of the request's body."""
        return math.ceil(_characters(request, size) * self._tokens_per_character)

    def completion(self, request: Request, *, longest: bool) -> int:
        """The usual length of a reply; or with `longest`, the request's cap if it has one."""
        cap = output_cap(request.params)
        if cap and longest:
            return cap
        return min(cap or _LONGEST_REPLY, math.ceil(self._completion))

    def learn(self, request: Request, size: int, tokens: Tokens) -> None:
        self._replies += 1
        weight = max(1 / self._replies, 0.1)
        ratio = tokens.prompt / _characters(request, size)
        self._tokens_per_character += weight * (ratio - self._tokens_per_character)
        self._completion += weight * (tokens.completion - self._completion)
        self._longest = max(self._longest, tokens.completion)

    async def reserve(
        self,
        model: ModelDescription,
        request: Request,
        content: bytes,
        expected: Callable[[], Tokens],
        room: Room,
        most: int | None,
    ) -> Charge | None:
        """Wait until the budgets have room for a try. None if no budget counts it.

        `content` is its body, and `most` is the limit on the reply that the body already has.
        """
        scope = current()
        if not any(account.caps for account in scope.accounts):
            return None
        if any(account.sized for account in scope.accounts):
            # Requests that were started together get to be counted before any takes its share.
            await anyio.lowlevel.checkpoint()
        most = min(most or self.most, room.too_high)

        def quote() -> Quote:
            return self._quote(model, request, content, expected(), room.too_low, most)

        charge = Charge(scope.accounts, scope.rank, quote)
        await charge.wait_for_room()
        return charge

    def _quote(
        self,
        model: ModelDescription,
        request: Request,
        content: bytes,
        expected: Tokens,
        too_low: int,
        most: int,
    ) -> Quote:
        usual = min(most, math.ceil(self._completion))
        # Anthropic refuses a limit that leaves nothing beyond the model's allowance for thinking.
        thinking = request.params.get("thinking")
        thinking_tokens = thinking.get("budget_tokens", 0) if isinstance(thinking, dict) else 0
        least = max(_LEAST_ROOM + thinking_tokens, math.ceil(1.25 * too_low))
        # The first replies to arrive are the shortest, so the first guess fades only slowly.
        enough = max(least, 4 * too_low, 2 * self._longest, _FIRST_ROOM // (1 + self._replies))
        prompt = replace(expected, completion=0)
        at_most = self._prompt_at_most(request, content)
        # The provider's prompt cache may miss, and then charges more for writing to it.
        written = at_most if expected.cached or expected.cache_writes else 0
        dearest = replace(prompt, prompt=at_most, cached=0, cache_writes=written)
        prompt_at_most = _amounts(model, dearest)
        with_reply = _amounts(model, replace(dearest, completion=1000))
        return Quote(
            prompt=_amounts(model, prompt),
            prompt_at_most=prompt_at_most,
            reply_token={n: (with_reply[n] - prompt_at_most[n]) / 1000 for n in with_reply},
            least=min(most, least),
            usual=usual,
            enough=min(most, enough),
            most=most,
            chosen=output_cap(request.params) is not None,
            generous=self.tokens_per_minute / _REQUESTS_A_MINUTE,
            caution=_RACING_CAUTION if is_racing() else 1,
            remainder=_BATCH_REMAINDER if model.batched else 0.0,
        )

    def _prompt_at_most(self, request: Request, content: bytes) -> int:
        urls = [url for message in request.messages for url in message.images]
        pages = sum(min(len(url), _MOST_PDF_TOKENS) for url in urls if is_pdf(url))
        if not self._replies:
            return _characters(request, len(content)) + pages  # No token is shorter than a byte.
        # Text in another script may have several times the tokens of what has been seen so far.
        not_ascii = len(content) - len(content.decode("ascii", "ignore"))
        return 2 * self.prompt(request, len(content)) + not_ascii + pages


def price_for_budget(model: ModelDescription, tokens: Tokens) -> float:
    cost = model.cost(tokens)
    if cost is None:
        if model.cost(replace(tokens, tier="", region="")) is not None:
            raise ConfigurationError(
                f"The budget caps cost, but the price of {model} with "
                f"{tokens.tier or tokens.region!r} is not known. Leave that out, or cap tokens."
            )
        raise ConfigurationError(
            f"The budget caps cost, but the price of {model} is not known. Give the model "
            "price=(input, output) in Python, or --price IN OUT, in dollars for a million tokens."
        )
    return cost


def caps_cost() -> bool:
    return any("cost" in account.caps for account in current().accounts)


def tokens_in(reply: Reply) -> int:
    """A high estimate, for a reply whose server reported no usage."""
    texts = [reply.text, reply.reasoning, *(call.arguments for call in reply.tool_calls)]
    return math.ceil(sum(len(text.encode(errors="replace")) for text in texts) / 3)


def _amounts(model: ModelDescription, tokens: Tokens) -> dict[str, float]:
    cost = price_for_budget(model, tokens) if caps_cost() else 0.0
    return {"tokens": tokens.prompt + tokens.completion, "cost": cost}


def _characters(request: Request, size: int) -> int:
    images = [url for message in request.messages for url in message.images]
    return max(1, size + sum(_IMAGE_CHARACTERS - len(url) for url in images))
