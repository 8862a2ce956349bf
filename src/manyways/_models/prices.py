"""List prices, from the genai-prices package."""

import functools
import operator
import os
import threading
import time
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import anyio.to_thread

from .._protocols import Tokens

# No list raises its rates for a prompt shorter than this.
_FLAT_RATE_TOKENS = 16_000


@functools.cache
def start_loading() -> None:
    thread = threading.Thread(target=_price_list, name="manyways prices")
    thread.start()
    if hasattr(os, "register_at_fork"):  # a child would wait for ever on the import's lock
        os.register_at_fork(before=thread.join)


class ListPrice:
    """One model's price, as a function of a request's tokens."""

    def __init__(self, model: str, provider: str) -> None:
        self._model = model
        self._provider = provider
        self._listed = True

    def __call__(self, tokens: Tokens) -> float | None:
        try:
            return _cost(tokens, self._model, self._provider) if self._listed else None
        except LookupError:
            self._listed = False
        except ValueError:  # The tier is not listed, or the counts contradict each other.
            pass
        return None


def is_loaded() -> bool:
    return bool(_price_list.cache_info().currsize)


async def loaded() -> None:
    if not is_loaded():
        await anyio.to_thread.run_sync(_price_list, abandon_on_cancel=True)


def _cost(tokens: Tokens, model: str, provider: str) -> float:
    """Raises LookupError for an unlisted model, and ValueError if this request has no price."""
    brief_writes = tokens.cache_writes - tokens.hour_writes
    plain = tokens.prompt - tokens.cached - brief_writes
    counts = plain, tokens.cached, brief_writes, tokens.completion
    if tokens.prompt > _FLAT_RATE_TOKENS or min(counts) < 0:
        cost = _look_up(model, provider, tokens.tier, counts).total_price
    else:
        fee, rates = _rates(model, provider, tokens.tier, minute=int(time.time() // 60))
        cost = sum(map(operator.mul, rates, counts), fee)
    if tokens.hour_writes:
        # A lasting write costs twice the input rate, which the list has for Anthropic alone.
        all_plain = _look_up(model, provider, tokens.tier, [tokens.prompt, 0, 0, 0])
        cost += all_plain.input_price * tokens.hour_writes / tokens.prompt
    return float(cost)


@functools.lru_cache(maxsize=256)
def _rates(model: str, provider: str, tier: str, minute: int) -> tuple[Decimal, list[Decimal]]:
    """A look-up adds a sixth to a call's CPU, so rates are kept, but some go by the time of day."""
    fee = _look_up(model, provider, tier, [0] * 4).total_price
    units = ([int(i == kind) for i in range(4)] for kind in range(4))
    return fee, [_look_up(model, provider, tier, unit).total_price - fee for unit in units]


def _look_up(model: str, provider: str, tier: str, counts: Sequence[int]) -> Any:
    plain, cached, written, completion = counts
    usage = _price_list().Usage(
        input_tokens=plain + cached + written,
        output_tokens=completion,
        cache_read_tokens=cached,
        cache_write_tokens=written,
    )
    price = functools.partial(_price_list().calc_price, usage, model, provider_id=provider or None)
    standard = price()
    if not tier:
        return standard
    # What OpenAI calls a tier, Anthropic calls a speed.
    in_tier = price(price_context={"service_tier": tier, "speed": tier})
    if vars(in_tier.model_price) == vars(standard.model_price):
        raise ValueError("the list gives the standard price for any tier that it does not have")
    return in_tier


@functools.cache
def _price_list() -> Any:
    import genai_prices

    genai_prices.data_snapshot.get_snapshot()
    return genai_prices
