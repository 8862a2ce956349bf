"""What a comparison says before it starts."""

from collections.abc import Mapping, Sequence
from typing import Any

import anyio.to_thread

from .._datasets.forecast import ASSUMED_CAP, first_request, most_spent, size_of, wording
from .._datasets.program import all_models
from .._datasets.row_call import fails_every_row
from .._models.params import output_cap
from .._modules.module import Module
from .._protocols import Json, Tokens
from .._usage import Usage, add_up

# Rows on which to try for a first request, since some may be faulty or need no model.
_TRIES = 3


async def worst_case(
    inputs: Mapping[Module, Sequence[Mapping[str, Any]]], repeats: int, judged: bool
) -> tuple[str, set[str]]:
    """The most that these modules could spend, each on its inputs, and the models asked first."""
    spends = list[Usage]()
    capped = True
    asked = set[str]()
    for module, rows in inputs.items():
        for lm in all_models(module):  # or loading the price list would slow the first variant
            await anyio.to_thread.run_sync(lm.description.cost, Tokens(prompt=0, completion=0))
        if found := await _first(module, rows):
            asked.add(found[0]["model"])
            count = repeats * len(rows)
            size = repeats * sum(map(size_of, rows))
            spends.append(most_spent(module, *found, count, size, judged))
            capped = capped and bool(output_cap(found[0]))
    if not spends:
        return "The first rows make no request, so the cost cannot be told.", asked
    most = add_up(spends)
    priced = all(spend.cost is not None for spend in spends)
    cost = f"${most.cost:,.2f}" if priced else "an unknown cost (the model has no price)"
    length = "as long as allowed" if capped else f"{ASSUMED_CAP:,} tokens long (set max_tokens)"
    opening, left_out = wording(*inputs)
    return (
        f"{opening} {most.requests:,} requests, {most.prompt_tokens + most.completion_tokens:,} "
        f"tokens and {cost},\nif every attempt is made, asked for twice, and {length}.\n{left_out}"
    ), asked


async def _first(
    module: Module, rows: Sequence[Mapping[str, Any]]
) -> tuple[Json, Mapping[str, Any]] | None:
    for inputs in rows[:_TRIES]:
        try:
            if request := await first_request(module, inputs):
                return request.body, inputs
        except Exception as error:
            if fails_every_row(error):
                raise
    return None
