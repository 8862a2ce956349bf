"""What a job would spend, found with nothing sent: at the most, and going by its saved rows."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import anyio.to_thread

from .._errors import InputError, NotSent
from .._models.params import output_cap
from .._models.wire.common import has_marks
from .._modules.description import describe, workload
from .._modules.module import Module
from .._prompting.messages import show
from .._protocols import Json, Model, Tokens
from .._result import Result
from .._runtime.rank import Backlog
from .._runtime.row import Row
from .._runtime.scope import current, enter
from .._usage import Usage, add_up
from .program import reachable_models
from .row_call import call_row, fails_every_row
from .rows import inputs_from
from .summary import t_interval

_ASSUMED_CAP = 4096
# Fewer characters to a token than is usual in English, to err on the dear side.
_BYTES_A_TOKEN = 3
_STANDARD_TIERS = ("", "auto", "default", "standard", "standard_only")
# So many rows are tried, until one of them makes a request.
_ROWS_TRIED = 5
# With fewer saved rows, how the cost grows with a row's length is mostly noise.
_LEAST_FOR_A_SLOPE = 10


@dataclass(kw_only=True)
class Forecast:
    """What running a module on some rows would send.

    Attributes:
        module: The module.
        rows: How many calls would be made.
        cached: How many rows the models' caches answer. They are not among `rows`.
        size: The bytes of all the calls' inputs.
        request: The first request, or None if the first rows make none.
        most: The most that the calls could spend, if there is a request to go by.
        error: What the first rows raised before any request.
        asked: The models that the first rows asked, which may be ones that only their code knows.
    """

    module: Module
    rows: int = 0
    cached: int = 0
    size: int = 0
    request: NotSent | None = None
    most: Usage | None = None
    error: Exception | None = None
    asked: list[Model] = field(default_factory=list)

    def words(self, *others: "Forecast") -> str:
        """The most that this and the other jobs could spend, and then a line for each caveat."""
        known = [each for each in (self, *others) if each.most]
        if not known:
            return "The first rows make no request, so the cost cannot be told."
        spends = [each.most for each in known if each.most]
        most = add_up(spends)
        cost = "an unknown cost (give the model's price)"
        if all(spend.cost is not None for spend in spends):
            cost = f"${most.cost:,.2f}"
        length = f"{_ASSUMED_CAP:,} tokens long (assumed; bound it with max_tokens)"
        if all(each.request and output_cap(each.request.body) for each in known):
            length = "as long as allowed"
        opening, left_out = _wording(*(each.module for each in known))
        tokens = most.prompt_tokens + most.completion_tokens
        return (
            f"{opening} {most.requests:,} requests, {tokens:,} tokens and {cost}.\n"
            f"That is if every attempt is made, and every reply is asked for twice and is {length}."
            f"\n{left_out}"
        )


async def forecast(
    module: Module, rows: Iterable[Row], repeats: int = 1, judged: bool = False
) -> Forecast:
    """For `repeats` calls on each row. If `judged`, a hidden judge reads each attempt."""
    found = Forecast(module=module)
    fields = describe(module).inputs
    has_cache = uses_cache(module)
    first: list[Mapping[str, Any]] = []
    for row in rows:
        try:
            inputs = inputs_from(row, fields)
        except InputError:
            continue
        if has_cache and await from_cache(module, 0, row):
            found.cached += 1
            continue
        found.rows += repeats
        found.size += repeats * _size_of(inputs)
        if len(first) < _ROWS_TRIED:
            first.append(inputs)
    for each in first:
        try:
            found.request = await _first_request(module, each, found.asked)
        except Exception as error:
            if fails_every_row(error):
                raise
            found.error = error
        if found.request:
            # It reads the program's source, and may load the price list.
            found.most = await anyio.to_thread.run_sync(
                _most_spent, found, found.request.body, each, judged
            )
            break
    return found


class Estimate(NamedTuple):
    """An expected total, and its 95% interval."""

    value: float
    low: float
    high: float


class SavedSpend:
    """What a job's saved rows spent, from which to tell what its other rows will."""

    def __init__(self, module: Module) -> None:
        self._fields = describe(module).inputs
        self._sizes: list[int] = []
        self._usages: list[Usage] = []

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, row: Row, usage: Usage) -> None:
        if usage.prompt_tokens or usage.estimated_cost:  # A cache's answer says nothing of costs.
            self._sizes.append(_size_of(inputs_from(row, self._fields)))
            self._usages.append(usage)

    def cost(self, rest: Forecast) -> Estimate | None:
        """None if some of the saved rows' requests have no price."""
        if any(usage.unpriced or usage.estimated_cost is None for usage in self._usages):
            return None
        return self._total([usage.estimated_cost or 0.0 for usage in self._usages], rest)

    def tokens(self, rest: Forecast) -> Estimate:
        tokens = [usage.prompt_tokens + usage.completion_tokens for usage in self._usages]
        return self._total(tokens, rest)

    def are_like(self, rest: Forecast) -> bool:
        """Whether the other rows are about as long as some of the saved ones."""
        return min(self._sizes) / 2 <= rest.size / rest.rows <= 2 * max(self._sizes)

    def _total(self, values: Sequence[float], rest: Forecast) -> Estimate:
        """A regression on the rows' length, since a file's first rows are no random sample."""
        count = len(values)
        mean = statistics.fmean(values)
        usual_size = statistics.fmean(self._sizes)
        offsets = [size - usual_size for size in self._sizes]
        spread = sum(offset**2 for offset in offsets)
        shift = rest.size / rest.rows - usual_size
        slope = 0.0
        # The variance of the other rows' mean, in units of one row's.
        variance = 1 / count + 1 / rest.rows
        if spread and count >= _LEAST_FOR_A_SLOPE:
            slope = max(0.0, statistics.linear_regression(offsets, values).slope)
            variance += shift**2 / spread
        low, high = t_interval([v - slope * x for v, x in zip(values, offsets, strict=True)])
        half = (high - low) / 2 * math.sqrt(count * variance) * rest.rows
        total = max(0.0, mean + slope * shift) * rest.rows
        return Estimate(total, max(0.0, total - half), total + half)


async def _first_request(
    module: Module, inputs: Mapping[str, Any], asked: list[Model]
) -> NotSent | None:
    """Run the module up to its first request, if it makes one, and note the models it asks."""

    def note(model: Model) -> Model:
        asked.append(model)
        return model

    try:
        with enter(offline=True, cache=False, wrappers=(*current().wrappers, note)):
            await module.acall(**inputs)
    except NotSent as stop:
        return stop if stop.body else None  # A Workspace stops a dry run with no request to show.
    return None


def uses_cache(module: Module) -> bool:
    return current().cache and any(lm.description.cached for lm in reachable_models(module))


async def from_cache(module: Module, index: int, row: Row) -> Result | None:
    """A row's result, if the models' caches hold every reply that it needs."""
    # As in a batch, no attempt is made that a sequential run would not make.
    with enter(offline=True, backlog=Backlog()):
        result = await call_row(module, describe(module).inputs, index, row)
    return result if result.error is None else None


def _size_of(value: Any) -> int:
    return len(show(value).encode())


def _most_spent(found: Forecast, body: Json, inputs: Mapping[str, Any], judged: bool) -> Usage:
    """For all of a forecast's rows, given one's inputs and first request."""
    module = found.module
    count = found.rows
    cap = output_cap(body) or _ASSUMED_CAP
    about = describe(module)
    each, replies, characters, _ = workload(about)
    each = each or 2 * (about.attempts or 1)  # A function's modules cannot be seen.
    if judged and about.attempts:  # The judge reads each attempt, and may be asked twice.
        each += 2 * about.attempts
        replies += 3 * about.attempts
    frame = max(0, _size_of(body) - _size_of(inputs))
    requests = count * each
    prompt = math.ceil((each * (count * frame + found.size) + count * characters) / _BYTES_A_TOKEN)
    prompt += count * replies * cap
    # List prices rise for a long prompt, and not for many short ones.
    length = math.ceil(prompt / requests)
    written = length if has_marks(body) else 0
    tiers = [str(body.get(name) or "") for name in ("speed", "service_tier")]
    tier = next((name for name in tiers if name not in _STANDARD_TIERS), "")
    mean = Tokens(prompt=length, completion=cap, cache_writes=written, tier=tier)
    models = [lm.description for lm in (*reachable_models(module), *found.asked)]
    costs = [model.cost(mean) for model in models]
    if body["model"] not in (model.name for model in models):  # one that its own code names
        costs.append(None)
    return Usage(
        requests=requests,
        prompt_tokens=prompt,
        completion_tokens=requests * cap,
        cost=None if None in costs else requests * max(filter(None, costs), default=0.0),
    )


def _wording(*modules: Module) -> tuple[str, str]:
    """How a forecast opens, and what it leaves out."""
    left_out = "Retries, and requests by a program's rewards and tools, are not counted."
    if all(describe(module).max_requests is not None for module in modules):
        return "At most", left_out
    return "If each part of the program runs once:", (
        "The program has code of its own, which may loop, so it could spend far more. Only a "
        f"budget can bound that. {left_out}"
    )
