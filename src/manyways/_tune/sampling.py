"""sample: many attempts at each row, all of them kept."""

import contextlib
import os
import warnings
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import anyio
import anyio.to_thread

from .._checks import number, whole_number
from .._datasets.fingerprint import Fingerprint, OnChange, changed_program, check_on_change
from .._datasets.journal import Journal
from .._datasets.program import models_of
from .._datasets.readers import FileRows
from .._datasets.runner import RowsJob, run
from .._datasets.usable import usable_rows
from .._engine.reward import RewardFn, check_function
from .._errors import ConfigurationError
from .._modules.description import describe, refuse_side_effects
from .._modules.module import Module, ModuleLike, as_module
from .._result import Result
from .._runtime.budget import spent
from .._runtime.row import Row
from .._runtime.scope import current
from .draw import Draw, Task, sample_from
from .plans import name_in_code
from .pool import Pool
from .prices import Prices
from .records import Program, Sample, as_judged_by
from .store import FORMAT, Store


async def sample(
    modules: Mapping[str, ModuleLike] | ModuleLike,
    rows: Any,
    N: int = 16,
    *,
    reward_fn: RewardFn | None = None,
    temperature: float | None = None,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: OnChange = "error",
) -> Pool:
    """Run each module N times on every row, and keep every attempt, for `tune` or for training.

    If a budget runs out, it warns and returns the samples that it has.

    Args:
        modules: A module, or a dict from names to modules, such as one for each model.
        rows: As for `batch`. They are held in memory.
        N: The samples to draw for each row, from each module.
        reward_fn: `reward_fn(args, pred)` scores each sample, as it would in `BestOfN`. It must
            not read the right answer, since a real call does not have one.
        temperature: The temperature of every sample. By default it is 1.0, as in the strategies.
        concurrency: The most samples that are drawn concurrently. The default is 64.
        checkpoint: The pool's file. With it, a later call draws only the samples that are missing.
        progress: Whether to show progress. By default it shows on a terminal and in a notebook.
        max_errors: Stop once this many samples have failed.
        patience: The seconds for which to wait out a provider's outage.
        on_change: What to do with a name's saved samples if its module has changed since: "error"
            raises `ConfigurationError`, "redo" draws them again, and "keep" uses them as they are.
    """
    sampling = Sampling(modules, N, reward_fn, temperature, on_change)
    async with sampling.opened(rows, checkpoint):
        job = RowsJob(sampling.draw, (), concurrency, None, progress, max_errors, patience)
        await sampling.run(job)
    if sampling.out_of_budget:
        warnings.warn("The budget ran out, so the pool lacks some samples.", stacklevel=2)
    return sampling.pool()


class Sampling:
    """One run of `sample` or of `manyways tune`."""

    def __init__(
        self,
        modules: Mapping[str, ModuleLike] | ModuleLike,
        N: int,
        reward_fn: RewardFn | None,
        temperature: float | None,
        on_change: OnChange,
    ) -> None:
        check_on_change(on_change)
        self._on_change = on_change
        # The names whose samples are kept from another program.
        self._kept: list[str] = []
        self.modules = _named(modules)
        self._N = whole_number("N", N)
        if reward_fn is not None:
            check_function("reward_fn", reward_fn)
        self._reward_fn = reward_fn
        self._options = {}
        if temperature is not None:
            self._options["temperature"] = number("temperature", temperature, least=0)
        self.draw = Draw(self.modules, reward_fn, self._options)
        # The command line builds its own modules, so it says how to write them in Python.
        self.spelling: dict[str, dict[str, Any]] = {}
        self._prices = Prices(self.modules, reward_fn)
        self.out_of_budget = False
        self._store = Store()
        self._notes = list[str]()
        self._rows: dict[int, Row] = {}

    @contextlib.asynccontextmanager
    async def opened(
        self, rows: Any, path: str | os.PathLike[str] | None, *, read_only: bool = False
    ) -> AsyncIterator[None]:
        self._source = rows.options.path if isinstance(rows, FileRows) else None
        self._rows, self._notes = await usable_rows(rows, list(self.modules.values()))
        with contextlib.ExitStack() as stack:
            await anyio.to_thread.run_sync(self._open, stack, path, read_only)
            yield

    def _open(
        self, stack: contextlib.ExitStack, path: str | os.PathLike[str] | None, read_only: bool
    ) -> None:
        store = self._store
        if path is not None and not read_only:
            store.journal = stack.enter_context(Journal(path, FORMAT))
        if path is not None and os.path.exists(os.path.expanduser(path)):
            store.read(path)
        prints = {name: Fingerprint(each, self._options) for name, each in self.modules.items()}
        # Nothing is written until every name has been checked.
        changed = [name for name in prints if self._has_changed(name, prints[name])]
        judge = None if self._reward_fn is None else Fingerprint(self._reward_fn, {})
        self._judge = judge.name if judge else None
        if judge:
            store.recognise_judge(judge)
        for name, module in self.modules.items():
            program = self._program(name, module, prints[name])
            if name in changed and self._on_change == "keep":
                self._kept.append(name)
                earlier = store.programs[name]
                program = replace(earlier, judge=program.judge, reward_code=program.reward_code)
            elif name in changed:
                store.set_aside(name)
            store.add_program(name, program)
        self._add_rows(path)
        for task in self.tasks():
            if task.sample.model in self._kept and task.sample.prediction is None:
                raise ConfigurationError(
                    f"{task.sample.model!r} lacks some samples, and those that it has are from "
                    "another program. A pool never mixes two under one name, so give the new one "
                    'another name, or pass on_change="redo".'
                )

    def _has_changed(self, name: str, fingerprint: Fingerprint) -> bool:
        earlier = self._store.programs.get(name)
        if not earlier or fingerprint.matches(earlier.fingerprint):
            return False
        if not self._store.has_samples(name):
            return False
        changes = fingerprint.changes_since(earlier.fingerprint, earlier.entries)
        if self._on_change == "error":
            raise changed_program(f"it drew the pool's samples of {name!r}", changes)
        if self._on_change == "keep":
            self._notes.append(
                f"The figures for {name!r} are those of an earlier program. Since then: {changes}."
            )
        return True

    def _add_rows(self, path: str | os.PathLike[str] | None) -> None:
        abouts = [describe(module) for module in self.modules.values()]
        inputs = {name for about in abouts for name in about.inputs or ()}
        takes_all = any(about.inputs is None for about in abouts)
        has_rewards = any(about.attempts for about in abouts)
        edited = self._store.add_rows(self._rows, None if takes_all else inputs, has_rewards)
        if edited:
            warnings.warn(
                f"The inputs of {len(edited):,} rows, from row {edited[0]}, are not those in "
                f"{path}, so they are drawn afresh.",
                stacklevel=1,
            )

    def _program(self, name: str, module: Module, fingerprint: Fingerprint) -> Program:
        earlier = self._store.programs.get(name)
        inputs = describe(module).inputs
        spelling: dict[str, Any] = {
            "code": name_in_code(name, f"modules[{name!r}]"),
            "reward_code": name_in_code(getattr(self._reward_fn, "__name__", ""), "reward_fn"),
        }
        return Program(
            fingerprint=fingerprint.name,
            entries=fingerprint.entries,
            judge=self._judge,
            options=self._options,
            inputs=None if inputs is None else list(inputs),
            batched=bool(earlier and earlier.batched)
            or any(lm.description.batched for lm in models_of(module)),
            module=module,
            reward_fn=self._reward_fn,
            **spelling | self.spelling.get(name, {}),
        )

    def tasks(self) -> list[Task]:
        """Row by row, so that the provider still holds a prompt, and a stop wastes little."""
        tasks = []
        for blank, known in self._wanted():
            row = self._rows[blank.row]
            if known is None or (known.redraw and known.prediction is None):
                tasks.append(Task(row, blank))
            elif known.prediction is not None and self._judge and known.reward is None:
                tasks.append(Task(row, as_judged_by(known, None)))
        return tasks

    def _wanted(self) -> Iterator[tuple[Sample, Sample | None]]:
        """Each sample that this run asks for: as a blank, and as it is stored."""
        for index in self._rows:
            stored = self._store.samples_of(index)
            for name, attempt in product(self.modules, range(self._N)):
                known = stored.get((name, attempt))
                blank = Sample(row=index, model=name, attempt=attempt)
                yield blank, known and as_judged_by(known, self._judge)

    async def run(self, job: RowsJob) -> None:
        job.rows = [{"task": task} for task in self.tasks()]
        job.unit = "samples"
        job.then = self._keep
        if not job.rows:
            return
        async with run(job) as results:
            async for _ in results:
                if spent(current().accounts):
                    job.backlog.close()
        self.out_of_budget = bool(spent(current().accounts) and self.tasks())

    async def _keep(self, result: Result) -> Result:
        drawn = sample_from(result)
        if drawn is not None:
            judged_by = self._judge if drawn.reward is not None or drawn.error else None
            is_new = result.inputs["task"].sample.prediction is None
            self._store.add_sample(self._prices.noted(replace(drawn, judged_by=judged_by), is_new))
            if self._store.journal is not None:
                await self._store.journal.commit()
        return result

    def pool(self) -> Pool:
        """What this run asked for. The file may hold more."""
        samples = [self._prices.current(known) for _, known in self._wanted() if known]
        programs = {name: self._store.programs[name] for name in self.modules}
        return Pool(self._rows, samples, programs, self._notes, self._source)


def _named(given: Mapping[str, ModuleLike] | ModuleLike) -> dict[str, Module]:
    if isinstance(given, list | tuple | set):
        raise ConfigurationError('Name the modules: mw.sample({"a": first, "b": second}, rows).')
    named = given if isinstance(given, Mapping) else {"module": given}
    if not named or not all(isinstance(name, str) and name.strip() for name in named):
        raise ConfigurationError("modules must be a dict from names to modules, and not empty.")
    modules = {name: as_module(each, f"The module {name!r}") for name, each in named.items()}
    for module in modules.values():
        refuse_side_effects(module)
    return modules
