"""The most that a module could spend on some rows, found with nothing sent."""

import math
from collections.abc import Mapping
from typing import Any

from .._details import Usage
from .._errors import Rehearsed
from .._lm.params import output_cap
from .._modules.module import Module
from .._modules.predictor import Predictor
from .._prompting.messages import show
from .._runtime.protocols import Json, Tokens
from .._runtime.scope import enter
from .._strategies.multi_chain_comparison import MultiChainComparison
from .._strategies.react import ReAct
from .._strategies.refine import Refine
from .._strategies.strategy import Strategy
from .._strategies.toolbox import OBSERVATION_CHARACTERS
from .program import all_models

ASSUMED_CAP = 4096
UNCOUNTED = "Retries, requests by a program's rewards and tools, and its own loops are not counted."
# Fewer characters to a token than is usual in English, to err on the dear side.
_BYTES_A_TOKEN = 3


async def first_request(module: Module, inputs: Mapping[str, Any]) -> Rehearsed | None:
    """Run the module up to its first request, if it makes one."""
    try:
        with enter(rehearsal=True):
            await module.acall(**inputs)
    except Rehearsed as stop:
        return stop
    return None


def size_of(value: Any) -> int:
    return len(show(value).encode())


def most_spent(
    module: Module, body: Json, inputs: Mapping[str, Any], count: int, size: int, judged: bool
) -> Usage:
    """For `count` rows whose inputs have `size` in all, given one's inputs and first request."""
    cap = output_cap(body) or ASSUMED_CAP
    requests, carried = _most(module, cap, judged)
    frame = max(0, size_of(body) - size_of(inputs))
    prompt = math.ceil(requests * (count * frame + size) / _BYTES_A_TOKEN) + count * carried
    tokens = Tokens(prompt=prompt, completion=count * requests * cap)
    lms = all_models(module)
    costs = [lm._sender.meter.cost(tokens, requests=count * requests) for lm in lms]
    if body["model"] not in (lm.model for lm in lms):  # one that its own code names
        costs.append(None)
    return Usage(
        requests=count * requests,
        prompt_tokens=tokens.prompt,
        completion_tokens=tokens.completion,
        cost=max(filter(None, costs), default=0.0) if costs and None not in costs else None,
    )


def _most(module: Module, cap: int, judged: bool = False) -> tuple[int, int]:
    """A row's requests, and the tokens of earlier replies and observations in their prompts."""
    if isinstance(module, ReAct):
        steps, step = module.max_iters + 2, cap + OBSERVATION_CHARACTERS // _BYTES_A_TOKEN
        return steps, step * steps * (steps - 1) // 2
    if isinstance(module, Predictor):
        return 2, cap
    if isinstance(module, MultiChainComparison):
        requests, carried = _most(module.inner_module, cap)
        return module.M * requests + 2, module.M * (carried + 2 * cap) + cap
    if isinstance(module, Strategy):
        requests, carried = _most(module.module, cap)
        if judged:
            requests, carried = requests + 2, carried + 3 * cap
        critics = module.N - 1 if isinstance(module, Refine) else 0
        shown_to_critics = critics * (2 * requests + 1) * cap
        return module.N * requests + 2 * critics, module.N * carried + shown_to_critics
    # A user's own module: each part once, fed by a reply of the one before.
    parts = [_most(held, cap) for held in module._held().values() if isinstance(held, Module)]
    requests = sum(part[0] for part in parts) or 2
    return requests, sum(part[1] for part in parts) + requests * cap
