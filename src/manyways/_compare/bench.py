"""Run the variants in turn over the same rows, for `compare` and `manyways bench`."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._checks import whole_number
from .._datasets.inputs import inputs_from
from .._datasets.program import has_answering_model, program_name
from .._datasets.progress import Progress
from .._datasets.row_call import is_unreachable
from .._datasets.usable import usable_rows
from .._details import Call
from .._engine.reward import RewardFn, check_function
from .._modules.description import describe, refuse_side_effects
from .._modules.module import Module
from .._result import Result
from .._runtime.bridge import call_in_progress
from .._runtime.loops import now, task_group
from .._runtime.row import Row
from .._runtime.scope import context, current, enter
from .._text import error_text
from .._usage import add_up
from .comparison import Comparison, caveats
from .figures import Sample, score_name, summarize
from .measure import Trial
from .notice import worst_case
from .variants import Paced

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
