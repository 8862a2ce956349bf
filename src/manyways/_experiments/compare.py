"""compare: the variants run in turn over the same rows, and timed."""

import contextlib
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import anyio.to_thread

from .._checks import one_of, whole_number
from .._datasets.forecast import forecast
from .._datasets.program import all_models, has_answering_model
from .._datasets.progress import Progress
from .._datasets.row_call import details_of, is_unreachable
from .._datasets.rows import usable_rows
from .._details import Attempt, details
from .._engine.outcomes import highest
from .._engine.reward import RewardFn, check_function
from .._engine.run import pace
from .._errors import BudgetExceeded, ConfigurationError
from .._modules.description import describe, refuse_side_effects, walk
from .._modules.module import Module, ModuleLike, as_module
from .._prediction import Prediction
from .._protocols import Tokens
from .._result import Result
from .._runtime.bridge import call_in_progress
from .._runtime.budget import spent
from .._runtime.loops import now, task_group
from .._runtime.records import queue_times
from .._runtime.row import Row
from .._runtime.scope import context, current, enter, using
from .._text import error_text
from .._usage import add_up
from .comparison import Comparison, Sample, caveats, summarize
from .report import score_name
from .trials import has_uncounted_part, run_row, score_of_failure, score_row

T = TypeVar("T")

_SIMULATOR = "simulated"
_LATENCY = 0.25
_PASS_RATE = 0.3
_BUSY = 0.3
SIMULATED = (
    f"No model is configured, so the simulator stands in. Its median latency is {_LATENCY} s, its "
    f'price is made up, and it answers "pass" (or true, or 1) {_PASS_RATE:.0%} of the time and '
    'else "fail". The figures say nothing of a real model.'
)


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
        rows: As for `batch`. They are held in memory, and a row that one variant cannot take is
            left out for all.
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


class Bench:
    """One run of `compare`, in steps, so that the command can ask before it spends."""

    def __init__(
        self,
        variants: Mapping[str, Module],
        metric: RewardFn | None,
        concurrency: int,
        repeats: int,
    ) -> None:
        self.variants = variants
        self.metric = metric
        self.concurrency = whole_number("concurrency", concurrency)
        self.repeats = whole_number("repeats", repeats)
        if metric is not None:
            check_function("metric", metric, "row, pred")
        if len(variants) * repeats > 1:  # Each row is then run several times.
            for module in variants.values():
                refuse_side_effects(module)
        # The calls that every variant has finished.
        self.calls = 0
        self.notes: list[str] = []
        self._stand_in = not has_answering_model(*variants.values())
        self.simulated = self._stand_in
        self._rows: list[tuple[int, Row]] = []
        self._models: dict[str, None] = {}
        self._metric_requests = 0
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

    async def prepare(self, rows: Any, *, judged: bool = False) -> str:
        """Read the rows, and say what the run will be. If `judged`, each reward is a request."""
        usable, notes = await usable_rows(rows, list(self.variants.values()))
        self._rows = list(usable.items())
        self.notes += notes
        found = []
        with enter(cache=False):
            for module in self.variants.values():
                found.append(await forecast(module, usable.values(), self.repeats, judged))
        spend = found[0].words(*found[1:])
        # A function may call a model that cannot be seen from outside.
        asked = {each.request.body["model"] for each in found if each.request}
        self.simulated = self.simulated and asked <= {_SIMULATOR}
        # Loading the price list later would slow the first variant.
        for lm in all_models(*self.variants.values()):
            await anyio.to_thread.run_sync(lm.description.cost, Tokens(prompt=0, completion=0))
        each = f"{self.repeats * len(self._rows):,} calls each of {', '.join(self.variants)}."
        lines = [each, *self.notes, *(SIMULATED if self.simulated else spend).splitlines()]
        return "\n".join(textwrap.fill(line, 96) for line in lines)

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
        results: dict[str, list[Result]] = {name: [] for name in self.variants}
        for name in _order(list(self.variants), number):
            cpu = time.process_time()
            wall = now()
            with using(pace, name if isinstance(self.variants, Paced) else None):
                results[name] = await _together(partial(run_row, self.variants[name]), rows)
            self._cpu[name] += time.process_time() - cpu
            self._wall[name] += now() - wall
            if not self.calls:
                _check_reachable(results[name])
        samples = []
        for name, turn in results.items():
            samples.append(await _together(self._measure, [(name, result) for result in turn]))
        # Only whole rounds count, so that every variant has had the same rows.
        for place in range(len(rows)):
            row = [turn[place] for turn in results.values()]
            self._keep(row, [turn[place] for turn in samples], progress)

    async def _measure(self, name: str, result: Result) -> Sample | Exception:
        """The call's figures, or the error of a metric whose own model gave no verdict."""
        found = details_of(result)
        sample = Sample(
            row=result.index,
            seconds=result.seconds,
            usage=result.usage,
            uncounted=has_uncounted_part(result),
            queued=next(queue_times(found.span), 0.0) if found.span else 0.0,
        )
        if result.error is not None:
            return replace(sample, error=error_text(result.error))
        assert result.prediction is not None
        module = self.variants[name]
        leaders = _leaders(module, result.prediction)
        if self.metric is None:
            by_n = [each.reward if each else None for each in leaders]
            return replace(sample, reward=found.reward, reward_by_n=by_n)
        # The last leader is the result itself.
        preds = {each.index: each.prediction for each in leaders if each and each.prediction}
        last = leaders[-1].index if leaders and leaders[-1] else -1
        preds[last] = result.prediction
        scores = {}
        for index, pred in reversed(preds.items()):
            verdict = await score_row(self.metric, module, result.inputs, pred)
            self._metric_requests += verdict.usage.requests
            if isinstance(verdict.error, BudgetExceeded) and spent(current().accounts):
                raise verdict.error
            if verdict.error is not None:
                failed = replace(sample, error=f"the metric's {error_text(verdict.error)}")
                return verdict.error if verdict.is_missing else failed
            scores[index] = verdict.value
        by_n = [scores[each.index] if each else None for each in leaders]
        return replace(sample, reward=scores[last], reward_by_n=by_n)

    def _keep(
        self, results: list[Result], measured: list[Sample | Exception], progress: Progress
    ) -> None:
        """Record one row's calls. If a verdict is missing, the row is left out for all."""
        samples = []
        for each in measured:
            if isinstance(each, Exception):
                self._unjudged.append(each)
                return
            samples.append(each)
        self.calls += 1
        for name, result, sample in zip(self.variants, results, samples, strict=True):
            self._samples[name].append(sample)
            self._models |= dict.fromkeys(call.model for call in details_of(result).calls)
        usage = add_up(result.usage for result in results)
        error = next((result.error for result in results if result.error), None)
        progress.add(Result(index=results[0].index, inputs={}, usage=usage, error=error))

    def result(self) -> Comparison:
        everything = list(self._samples.values())
        baseline = everything[0]
        floor = score_of_failure(s.reward for samples in everything for s in samples)
        variants = {
            name: summarize(module, self._samples[name], baseline, floor)
            for name, module in self.variants.items()
        }
        simulated = self._stand_in and _SIMULATOR in self._models
        notes = [*self.notes, *caveats(variants)]
        if simulated:
            notes.insert(0, SIMULATED)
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
        if self._metric_requests:
            count = self._metric_requests
            notes.append(f"The metric's own {count:,} requests are not in the table.")
        return Comparison(
            variants=variants,
            rows=min(self.calls, len(self._rows)),
            concurrency=min(self.concurrency, self.calls),
            models=list(self._models),
            simulated=simulated,
            score_name="Reward" if self.metric is None else score_name(self.metric),
            notes=notes,
        )


async def _together(step: Callable[..., Awaitable[T]], arguments: Sequence[Any]) -> list[T]:
    # Not a batch, which holds speculation back and so would hide what is being measured.
    done: dict[int, T] = {}

    async def run(place: int) -> None:
        done[place] = await step(*arguments[place])

    async with task_group() as group:
        for place in range(len(arguments)):
            group.start_soon(run, place)
    return [done[place] for place in sorted(done)]


def _order(names: Sequence[str], number: int) -> list[str]:
    """A Williams design: over 2n rounds, each has every place, and follows each other, as often."""
    n = len(names)
    shift, backwards = divmod(number, 2)
    zigzag = [(k + 1) // 2 if k % 2 else -k // 2 for k in range(n)]
    order = [names[(shift + k) % n] for k in zigzag]
    return order[::-1] if backwards else order


def _check_reachable(results: Sequence[Result]) -> None:
    errors = [result.error for result in results]
    if errors[0] is not None and all(map(is_unreachable, errors)):
        raise errors[0]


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
    if not leaders or leaders[-1] is None:
        return []
    last = leaders[-1]
    # The result is a copy of its attempt's prediction, with the very same values.
    is_result = all(vars(pred).get(name) is value for name, value in last.prediction or ())
    in_order = all(a.index == i and a.parent is None for i, a in enumerate(found.attempts))
    has_gap = any(attempt.status == "cancelled" for attempt in found.attempts[: last.index])
    return leaders if is_result and in_order and not has_gap else []
