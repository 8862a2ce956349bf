"""compare: the variants run in turn over the same rows, and timed."""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import anyio.to_thread

from .._checks import one_of, whole_number
from .._datasets.forecast import ASSUMED_CAP, first_request, most_spent, size_of, wording
from .._datasets.program import all_models, has_answering_model, program_name
from .._datasets.progress import Progress
from .._datasets.row_call import (
    call_row,
    details_of,
    fails_every_row,
    gave_no_verdict,
    is_unreachable,
    score_row,
)
from .._datasets.rows import inputs_from, usable_rows
from .._details import Attempt, Call, details
from .._engine.outcomes import highest
from .._engine.reward import RewardFn, check_function
from .._errors import BudgetExceeded, ConfigurationError
from .._models.params import output_cap
from .._modules.description import describe, refuse_side_effects, walk
from .._modules.module import Module, ModuleLike, as_module
from .._prediction import Prediction
from .._protocols import Json, Tokens
from .._result import Result
from .._runtime.bridge import call_in_progress
from .._runtime.budget import spent
from .._runtime.loops import now, task_group
from .._runtime.records import queue_times
from .._runtime.row import Row
from .._runtime.scope import context, current, enter
from .._text import error_text
from .._usage import Usage, add_up
from .comparison import Comparison, Sample, caveats, summarize
from .report import score_name


async def compare(
    variants: Mapping[str, ModuleLike] | ModuleLike,
    rows: Any,
    metric: RewardFn | None = None,
    *,
    concurrency: int = 4,
    repeats: int = 1,
    progress: bool | None = None,
) -> Comparison:
    """Run each named variant on every row, and set latency, spend and reward side by side.

    The variants take turns, with the cache off. With no model configured, the simulator answers.
    An error that ends the run early has the figures so far, or None, as its `comparison`.

    Args:
        variants: A dict from names to modules, of which the first is the baseline. One module in
            place of the dict is run as sequential, concurrent and hedged.
        rows: As for `batch`. They are held in memory.
        metric: `metric(row, pred)` scores the results. Without it, a strategy's own reward does.
        concurrency: How many rows a variant runs concurrently.
        repeats: The calls to make for each row.
        progress: False prints nothing. Otherwise it first prints the most that it may cost.
    """
    one_of("progress", progress, (None, True, False))
    bench = Bench(named_variants(variants), metric, concurrency, repeats)
    with bench.model():
        notice = await bench.prepare(rows)
        if progress is not False:
            print(notice, file=sys.stderr, flush=True)
        try:
            await bench.run(progress)
        except Exception as error:
            vars(error)["comparison"] = bench.result() if bench.calls else None
            raise
    return bench.result()


class Paced(dict[str, Module]):
    """One program, under the name of each pace at which it is to run."""


def named_variants(given: Mapping[str, ModuleLike] | ModuleLike) -> dict[str, Module]:
    if isinstance(given, list | tuple | set):
        raise ConfigurationError('Name the variants: mw.compare({"a": first, "b": second}, rows).')
    if not isinstance(given, Mapping):
        return _at_each_pace(as_module(given, "The program"))
    if not given or not all(isinstance(name, str) and name.strip() for name in given):
        raise ConfigurationError("variants must be a dict from names to modules, and not empty.")
    return {name: as_module(module, f"The variant {name!r}") for name, module in given.items()}


def _at_each_pace(module: Module) -> Paced:
    modules = (found for found in walk(module) if isinstance(found.part, Module))
    paces = {pace for found in modules for pace in found.description.paces}
    if not paces:
        raise ConfigurationError(
            "This program has no concurrent attempts: neither it nor its attributes is a "
            "strategy that makes them. Name the variants to compare: "
            'mw.compare({"a": first, "b": second}, rows), or two programs after `manyways bench`.'
        )
    return Paced({pace: module for pace in ("sequential", "concurrent", "hedged") if pace in paces})


_SIMULATOR = "simulated"
_LATENCY = 0.25
_PASS_RATE = 0.3
_BUSY = 0.3
SIMULATED = (
    f"No model is configured, so the simulator stands in. Its median latency is {_LATENCY} s, its "
    f'price is made up, and it answers "pass" (or true, or 1) {_PASS_RATE:.0%} of the time and '
    'else "fail". The figures say nothing of a real model.'
)


@dataclass
class Trial:
    """One variant on one row."""

    module: Module
    index: int
    row: Row
    result: Result = field(init=False)
    sample: Sample = field(init=False)
    # The error of the metric's own model, if that gave no verdict.
    unjudged: Exception | None = None

    async def run(self) -> None:
        result = await call_row(self.module, describe(self.module).inputs, self.index, self.row)
        if result.error is not None:
            _raise_if_fatal(result.error)
        found = details_of(result)
        if found.stop_reason == "budget" and (cut := spent(current().accounts)):
            raise cut  # its latency and reward are the budget's, not the variant's
        self.result = result
        self.sample = Sample(
            row=self.index,
            seconds=result.seconds,
            usage=result.usage,
            queued=next(queue_times(found.span), 0.0) if found.span else 0.0,
            error=None if result.error is None else error_text(result.error),
        )

    async def judge(self, metric: RewardFn | None) -> None:
        if self.result.prediction is None:
            return
        found = details_of(self.result)
        leaders = _leaders(self.module, self.result.prediction)
        reward = found.reward
        rewards = {each.index: each.reward for each in leaders if each}
        try:
            if metric:
                reward = await self._score(metric, self.result.prediction)
                rewards = dict.fromkeys(rewards, reward)
                for index in list(rewards)[:-1]:  # the last leader is the result
                    if pred := found.attempts[index].prediction:
                        rewards[index] = await self._score(metric, pred)
        except Exception as error:
            _raise_if_fatal(error)
            self.unjudged = error if gave_no_verdict(error) else None
            self.sample = replace(self.sample, error=f"the metric's {error_text(error)}")
        else:
            by_n = [rewards[each.index] if each else None for each in leaders]
            self.sample = replace(self.sample, reward=reward, reward_by_n=by_n)

    async def _score(self, metric: RewardFn, pred: Prediction) -> float:
        with enter(judged=self.module):  # A `Judge` shows its model that module's inputs.
            return await score_row(metric, self.row, pred)


@dataclass
class Bench:
    variants: Mapping[str, Module]
    metric: RewardFn | None
    concurrency: int
    repeats: int
    # Whether each attempt's reward is one request to a judge.
    judged: bool = False
    # The calls that every variant has finished.
    calls: int = 0
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        whole_number("concurrency", self.concurrency)
        whole_number("repeats", self.repeats)
        if self.metric is not None:
            check_function("metric", self.metric, "row, pred")
        if len(self.variants) * self.repeats > 1:  # Each row is then run several times.
            for module in self.variants.values():
                refuse_side_effects(module)
        self.simulated = self._stand_in = not has_answering_model(*self.variants.values())
        self._rows: list[tuple[int, Row]] = []
        self._models: dict[str, None] = {}
        self._judges: list[Call] = []
        self._unjudged: list[Exception] = []
        self._cpu = defaultdict[str, float](float)
        self._wall = defaultdict[str, float](float)
        self._samples: dict[str, list[Sample]] = {name: [] for name in self.variants}

    @contextlib.contextmanager
    def model(self) -> Iterator[None]:
        if not self._stand_in:
            yield
            return
        from ..testing import Simulator

        with (
            Simulator(latency=_LATENCY, pass_rate=_PASS_RATE) as simulator,
            context(lm=simulator.lm(price=(1, 4))),
        ):
            yield

    async def prepare(self, rows: Any) -> str:
        """Read the rows, and say what the run will be. No request is sent."""
        usable, notes = await usable_rows(rows, list(self.variants.values()))
        self._rows = list(usable.items())
        self.notes += notes
        inputs = defaultdict[Module, list[dict[str, Any]]](list)
        for module in self.variants.values():
            fields = describe(module).inputs
            inputs[module] += [inputs_from(row, fields) for row in usable.values()]
        spend, asked = await worst_case(inputs, self.repeats, self.judged)
        # A function may call a model that cannot be seen from outside.
        self.simulated = self.simulated and asked <= {_SIMULATOR}
        each = f"{self.repeats * len(self._rows):,} calls each of {', '.join(self.variants)}."
        return "\n".join([each, *self.notes, SIMULATED if self.simulated else spend])

    async def run(self, shown: bool | None) -> None:
        calls = self._rows * self.repeats
        progress = Progress(len(calls))
        # A comparison inside a batch's row must still be free to speculate.
        with call_in_progress(), enter(cache=False, backlog=None):
            async with progress.shown(shown):
                for number, start in enumerate(range(0, len(calls), self.concurrency)):
                    await self._round(number, calls[start : start + self.concurrency], progress)
        if self._unjudged and not self.calls:
            raise self._unjudged[0]

    async def _round(
        self, number: int, rows: Sequence[tuple[int, Row]], progress: Progress
    ) -> None:
        # One variant at a time, so that none is slowed by another's load.
        trials: dict[str, list[Trial]] = {}
        made: list[Call] = []
        for name in _order(list(self.variants), number):
            trials[name] = [Trial(self.variants[name], *row) for row in rows]
            cpu = time.process_time()
            wall = now()
            with enter(pace=name if isinstance(self.variants, Paced) else None):
                await _together(Trial.run, trials[name], made)
            self._cpu[name] += time.process_time() - cpu
            self._wall[name] += now() - wall
            if not self.calls:
                _check_reachable(trials[name])
        for turn in trials.values():
            await _together(lambda trial: trial.judge(self.metric), turn, self._judges)
        # Only whole rounds count, so that every variant has had the same rows.
        for across in zip(*trials.values(), strict=True):
            unjudged = [trial.unjudged for trial in across if trial.unjudged]
            if unjudged:  # A missing verdict is not a low score, so the row is left out for all.
                self._unjudged.append(unjudged[0])
                continue
            self.calls += 1
            for name, trial in zip(trials, across, strict=True):
                self._samples[name].append(trial.sample)
            usage = add_up(trial.sample.usage for trial in across)
            error = next((t.result.error for t in across if t.result.error is not None), None)
            progress.add(Result(index=across[0].index, inputs={}, usage=usage, error=error))
        self._models |= dict.fromkeys(call.model for call in made)

    def result(self) -> Comparison:
        baseline, *_ = everything = list(self._samples.values())
        floor = min(0.0, *(s.reward or 0.0 for samples in everything for s in samples))
        variants = {}
        for name, module in self.variants.items():
            variants[name] = summarize(
                program_name(module),
                describe(module).attempts,
                self._samples[name],
                baseline,
                floor,
            )
        simulated = self._stand_in and _SIMULATOR in self._models
        notes = [*([SIMULATED] if simulated else []), *self.notes, *caveats(variants)]
        if self._unjudged:
            notes.append(
                f"{len(self._unjudged):,} rows are left out, since the metric's own model gave no "
                f"verdict. The first error: {error_text(self._unjudged[0], 200)}"
            )
        planned = self.repeats * len(self._rows)
        if self.calls + len(self._unjudged) < planned:
            notes.insert(0, f"It stopped early, after {self.calls:,} of {planned:,} calls each.")
        shares = {name: self._cpu[name] / wall for name, wall in self._wall.items() if wall}
        busy = [name for name, share in shares.items() if share > _BUSY]
        if busy:
            notes.append(
                f"This process was computing for up to {min(1, max(shares.values())):.0%} of the "
                f"time, which adds to the latency of {', '.join(busy)}. Lower concurrency to see "
                "less of that."
            )
        if self._judges:
            notes.append(f"The metric's own {len(self._judges):,} requests are not in the table.")
        return Comparison(
            variants=variants,
            rows=min(self.calls, len(self._rows)),
            concurrency=min(self.concurrency, self.calls),
            models=list(self._models),
            simulated=simulated,
            score_name="Reward" if self.metric is None else score_name(self.metric),
            notes=notes,
        )


async def _together(
    step: Callable[[Trial], Awaitable[None]], trials: Sequence[Trial], ledger: list[Call]
) -> None:
    # Not a batch, which holds speculation back and so would hide what is being measured.
    with enter(ledgers=(*current().ledgers, ledger)):
        async with task_group() as group:
            for trial in trials:
                group.start_soon(step, trial)


def _order(names: Sequence[str], number: int) -> list[str]:
    """A Williams design: over 2n rounds, each has every place, and follows each other, as often."""
    n = len(names)
    (shift, backwards) = divmod(number, 2)
    zigzag = [(k + 1) // 2 if k % 2 else -k // 2 for k in range(n)]
    return [names[(shift + k) % n] for k in zigzag][:: -1 if backwards else 1]


def _check_reachable(trials: Sequence[Trial]) -> None:
    errors = [trial.result.error for trial in trials]
    if errors[0] is not None and all(map(is_unreachable, errors)):
        raise errors[0]


def _raise_if_fatal(error: Exception) -> None:
    if fails_every_row(error) or (isinstance(error, BudgetExceeded) and spent(current().accounts)):
        raise error


def _leaders(module: Module, pred: Prediction) -> Sequence[Attempt | None]:
    """The attempt that N = 1, 2 ... would have returned, where the run tells.

    It tells if it took the first pass or else the best, and cancelled no attempt before that one.
    """
    found = details(pred)
    if found.stop_reason not in ("threshold", "exhausted") or found.reward is None or found.tally:
        return []
    leaders: list[Attempt | None] = []
    for n in range(1, (describe(module).attempts or 0) + 1):
        done = [attempt for attempt in found.attempts[:n] if attempt.status == "completed"]
        best = highest(done) if done else None
        leaders.append(next((attempt for attempt in done if attempt.passed), best))
    last = leaders[-1] if leaders else None
    # The result is a copy of its attempt's prediction, with the very same values.
    if last is None or any(
        vars(pred).get(name) is not value for name, value in last.prediction or ()
    ):
        return []
    before = found.attempts[: last.index]
    plain = all(a.index == i and a.parent is None for i, a in enumerate(found.attempts))
    return leaders if plain and all(a.status != "cancelled" for a in before) else []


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
