"""The settings to try, and each of them as a module, as a line of Python and in words."""

import keyword
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context, Decimal
from itertools import product
from typing import Any, Literal

from .._errors import ConfigurationError
from .._modules.module import Module
from .pool_file import Program

Strategy = Literal["once", "best-of-n", "vote", "weighted-vote", "cascade"]

# The strategies' own defaults.
CONFIDENCE = 0.95
_CONCURRENCY = 8
_EVERY_N_UP_TO = 16
# Where the thresholds lie among the different rewards that were given.
_QUANTILES = (0.5, 0.7, 0.85, 0.95)
# Where the cuts of a cascade lie among the samples' confidences.
_CUTS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


@dataclass(frozen=True)
class Plan:
    """One strategy on one model. With `then`, it is the first stage of a cascade to that model."""

    model: str
    strategy: Strategy = "once"
    N: int = 1
    threshold: float | None = None
    sequential: bool = False
    confidence: float | None = CONFIDENCE
    by_field: bool = False
    then: str | None = None
    # The confidence above which a cascade takes the answer of one call.
    accept: float | None = None

    @property
    def is_vote(self) -> bool:
        return self.strategy in ("vote", "weighted-vote")

    @property
    def is_weighted(self) -> bool:
        return self.strategy == "weighted-vote"


def plans_for(model: str, drawn: int, rewards: Sequence[float], has_fields: bool) -> Iterator[Plan]:
    """`rewards` are the different ones in the pool, in rising order."""
    yield Plan(model)
    for n in sizes(drawn)[1:]:
        yield Plan(model, "vote", n)
        if has_fields:
            yield Plan(model, "vote", n, by_field=True)
        if rewards:
            yield Plan(model, "best-of-n", n)
        if rewards and 0 <= rewards[0] <= rewards[-1] < math.inf:
            yield Plan(model, "weighted-vote", n, confidence=None)
            yield Plan(model, "weighted-vote", n)
        for threshold in thresholds(rewards):
            # These two give the same answers. The first costs less, and the second is faster.
            yield Plan(model, "best-of-n", n, threshold, sequential=True)
            yield Plan(model, "best-of-n", n, threshold)


def cascades(
    model: str, then: str, drawn: int, rewards: Sequence[float], confidences: Sequence[float]
) -> Iterator[Plan]:
    """`confidences` are those of all the first model's samples, in rising order."""
    for accept in _cuts(confidences):
        yield Plan(model, then=then, accept=accept)
    # A vote of 2k is unanimous after k + 1 answers at most, so an odd N would add nothing.
    for n in 2, 4, 6:
        if n <= drawn:
            yield Plan(model, "vote", n, then=then)
    for n, threshold in product((1, 2, 4, 8), thresholds(rewards)):
        if n <= drawn:
            yield Plan(model, "best-of-n", n, threshold, sequential=True, then=then)


def sizes(drawn: int) -> list[int]:
    return [n for n in range(1, drawn + 1) if n <= _EVERY_N_UP_TO or n % 8 == 0 or n == drawn]


def thresholds(rewards: Sequence[float]) -> list[float]:
    chosen = [rewards[round(share * (len(rewards) - 1))] for share in _QUANTILES if rewards]
    # Rounded down, so that each is short to write and its own reward still reaches it.
    short = Context(prec=3, rounding=ROUND_FLOOR)
    rounded = {float(short.create_decimal(repr(reward))) for reward in chosen}
    return sorted((value for value in rounded if rewards[0] < value < math.inf), reverse=True)


def _cuts(confidences: Sequence[float]) -> list[float]:
    below_top = [each for each in confidences if each < confidences[-1]]
    if not below_top:
        return []
    places = [min(int(share * len(confidences)), len(below_top) - 1) for share in _CUTS]
    # Confidences crowd near 1, so it is the doubt that is rounded, to be short to write.
    short = Context(prec=2, rounding=ROUND_FLOOR)
    cuts = set()
    for value in (below_top[place] for place in places):
        cut = float(1 - short.create_decimal(1 - Decimal(repr(value))))
        cuts.add(cut if cut < confidences[-1] else value)
    return sorted(cuts)


def label(plan: Plan, several_models: bool) -> str:
    words = {
        "once": "one call",
        "best-of-n": f"best of {plan.N}",
        "vote": f"vote of {plan.N}",
        "weighted-vote": f"weighted vote of {'up to ' if plan.confidence else ''}{plan.N}",
    }[plan.strategy]
    if plan.by_field:
        words += " by field"
    if plan.threshold is not None:
        words += f" until reward {plan.threshold:g}"
        if not plan.sequential:
            words += ", parallel"
    if several_models:
        words = f"{plan.model}: {words}"
    if plan.accept is not None:
        return f"{words} above confidence {plan.accept}, else {plan.then}"
    return f"{words}, then {plan.then}" if plan.then else words


def module_for(plan: Plan, programs: Mapping[str, Program], key: Any) -> Module:
    program = programs[plan.model]
    if program.module is None:
        raise ConfigurationError(
            "A pool that was loaded from a file, or kept from an earlier program, has no modules. "
            "Use the setting's `code`, or call mw.sample with the module that drew it and the same "
            "checkpoint, which draws nothing again."
        )
    # A strategy around a blocking module blocks too.
    kinds: Any = sys.modules.get("manyways.blocking")
    if kinds is None or not isinstance(program.module, kinds.Module):
        kinds = sys.modules["manyways"]
    first = program.module
    if plan.strategy != "once" or program.options:
        reward_fn = _any_answer if plan.strategy == "once" else program.reward_fn
        options = _options(plan, program, reward_fn, key)
        first = getattr(kinds, _class_name(plan))(first, plan.N, **options)
    if plan.then:
        then = module_for(Plan(plan.then), programs, key)
        first = kinds.Cascade([first, then], accept=plan.accept)
    return first


def _class_name(plan: Plan) -> str:
    # One call on another model or temperature is a best of 1, which keeps the call's confidence.
    return "Vote" if plan.is_vote else "BestOfN"


async def _any_answer(args: Any, pred: Any) -> float:
    return 1


def code_for(plan: Plan, programs: Mapping[str, Program], key: Any) -> str:
    program = programs[plan.model]
    if plan.strategy == "once" and not (program.options or program.lm_code):
        first = program.code
    else:
        key_code = key and name_in_code(getattr(key, "__name__", ""), "key")
        reward = "lambda args, pred: 1" if plan.strategy == "once" else program.reward_code
        options = _options(plan, program, reward, key_code)
        if plan.by_field:
            options["by"] = repr("field")
        if program.lm_code:
            options["lm"] = program.lm_code
        arguments = [program.code, f"N={plan.N}", *(f"{k}={v}" for k, v in options.items())]
        first = f"mw.{_class_name(plan)}({', '.join(arguments)})"
    if plan.then is None:
        return first
    stages = f"[{first}, {code_for(Plan(plan.then), programs, key)}]"
    if plan.accept is None:
        return f"mw.Cascade({stages})"
    return f"mw.Cascade({stages}, accept={plan.accept})"


def _options(plan: Plan, program: Program, reward_fn: Any, key: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if plan.by_field:
        options["by"] = "field"
    if plan.strategy != "vote":
        options["reward_fn"] = reward_fn
    if key and plan.is_vote:
        options["key"] = key
    if plan.confidence != CONFIDENCE:
        options["confidence"] = plan.confidence
    if plan.threshold is not None:
        options["threshold"] = plan.threshold
    if plan.sequential and plan.N > 1:
        options["concurrency"] = 1
    elif plan.N > _CONCURRENCY:
        options["concurrency"] = plan.N
    if plan.threshold is not None and not plan.sequential:
        options["ordered"] = True
    return options | program.options


def name_in_code(name: str, otherwise: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else otherwise
