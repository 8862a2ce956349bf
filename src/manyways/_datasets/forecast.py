"""The most that a module could spend on some rows, found with nothing sent."""

import math
from collections.abc import Mapping
from typing import Any

from .._errors import NotSent
from .._models.params import output_cap
from .._models.wire.marks import has_marks
from .._modules.description import describe, workload
from .._modules.module import Module
from .._prompting.messages import show
from .._protocols import Json, Tokens
from .._result import Result
from .._runtime.rank import Backlog
from .._runtime.row import Row
from .._runtime.scope import current, enter
from .._usage import Usage
from .program import all_models
from .row_call import call_row

ASSUMED_CAP = 4096
# Fewer characters to a token than is usual in English, to err on the dear side.
_BYTES_A_TOKEN = 3


async def first_request(module: Module, inputs: Mapping[str, Any]) -> NotSent | None:
    """Run the module up to its first request, if it makes one."""
    try:
        with enter(offline=True, cache=False):
            await module.acall(**inputs)
    except NotSent as stop:
        return stop
    return None


def uses_cache(module: Module) -> bool:
    return current().cache and any(lm.description.cached for lm in all_models(module))


async def from_cache(module: Module, index: int, row: Row) -> Result | None:
    """A row's result, if the models' caches hold every reply that it needs."""
    # As in a batch, no attempt is made that a sequential run would not make.
    with enter(offline=True, backlog=Backlog()):
        result = await call_row(module, describe(module).inputs, index, row)
    return result if result.error is None else None


def size_of(value: Any) -> int:
    return len(show(value).encode())


def most_spent(
    module: Module, body: Json, inputs: Mapping[str, Any], count: int, size: int, judges: int
) -> Usage:
    """For `count` rows whose inputs have `size` in all, given one's inputs and first request."""
    cap = output_cap(body) or ASSUMED_CAP
    about = describe(module)
    each, replies, characters, _ = workload(about)
    each = each or 2  # a function's modules cannot be seen
    # Each judge reads each attempt, and may be asked twice.
    verdicts = judges * (about.attempts or 0)
    each += 2 * verdicts
    replies += 3 * verdicts
    frame = max(0, size_of(body) - size_of(inputs))
    requests = count * each
    prompt = math.ceil((each * (count * frame + size) + count * characters) / _BYTES_A_TOKEN)
    prompt += count * replies * cap
    # List prices rise for a long prompt, and not for many short ones.
    length = math.ceil(prompt / requests)
    marked = has_marks(body)
    tier = str(body.get("service_tier") or "")
    mean = Tokens(prompt=length, completion=cap, cache_writes=length * marked, tier=tier)
    models = [lm.description for lm in all_models(module)]
    costs = [model.cost(mean) for model in models]
    if body["model"] not in (model.name for model in models):  # one that its own code names
        costs.append(None)
    return Usage(
        requests=requests,
        prompt_tokens=prompt,
        completion_tokens=requests * cap,
        cost=None if None in costs else requests * max(filter(None, costs), default=0.0),
    )


def wording(*modules: Module) -> tuple[str, str]:
    """How a forecast opens, and what it leaves out."""
    left_out = "Retries, and requests by a program's rewards and tools, are not counted."
    if all(describe(module).max_requests is not None for module in modules):
        return "At most", left_out
    return "If each part of the program runs once:", (
        "The program has code of its own, which may loop, so it could spend far more. To get an "
        f"upper bound, build it on mw.Strategy(module, attempts=N). {left_out}"
    )
