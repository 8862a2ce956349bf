"""sample: many attempts at each row, all of them kept."""

import contextlib
import os
import warnings
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from typing import Any

import anyio
import anyio.to_thread

from .._checks import number, whole_number
from .._datasets.fingerprint import fingerprint
from .._datasets.journal import Journal
from .._datasets.program import all_models
from .._datasets.runner import Job, run
from .._datasets.usable import usable_rows
from .._engine.reward import RewardFn, check_function
from .._errors import ConfigurationError
from .._modules.description import describe, is_part, refuse_side_effects, walk
from .._modules.module import Module, ModuleLike, as_module
from .._protocols import Model, Tokens
from .._result import Result
from .._runtime.budget import spent
from .._runtime.row import Row
from .._runtime.scope import context, current
from .._usage import Usage
from .draw import Draw, Task, sample_from
from .plans import name_in_code
from .pool import Pool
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
    """
    sampling = Sampling(modules, N, reward_fn, temperature)
    async with sampling.opened(rows, checkpoint):
        job = Job(sampling.draw, (), concurrency, None, progress, max_errors, patience)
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
    ) -> None:
        self.modules, self._N = _named(modules), whole_number("N", N)
        if reward_fn is not None:
            check_function("reward_fn", reward_fn)
        self._reward_fn, self._options = reward_fn, {}
        if temperature is not None:
            self._options["temperature"] = number("temperature", temperature, least=0)
        self.draw = Draw(self.modules, reward_fn, self._options)
        # The command line builds its own modules, so it says how to write them in Python.
        self.spelling: dict[str, dict[str, Any]] = {}
        self.out_of_budget = False
        self._store, self._notes = Store(), list[str]()
        self._rows: dict[int, Row] = {}

    @contextlib.asynccontextmanager
    async def opened(
        self, rows: Any, path: str | os.PathLike[str] | None, *, read_only: bool = False
    ) -> AsyncIterator[None]:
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
        self._judge = None if self._reward_fn is None else _fingerprint(self._reward_fn)
        for name, module in self.modules.items():
            store.add_program(name, self._program(name, module))
        changes = [(index, store.add_row(index, row)) for index, row in self._rows.items()]
        changes = [change for change in changes if change[1]]
        if changes:
            warnings.warn(
                f"{len(changes):,} rows no longer match {path}, so they are drawn again. Row "
                f"{changes[0][0]} differs in {', '.join(map(repr, changes[0][1]))}.",
                stacklevel=1,
            )

    def _program(self, name: str, module: Module) -> Program:
        drawn_by = f"{_fingerprint(module)}{self._options or ''}"
        earlier = self._store.programs.get(name)
        has_samples = any(key[0] == name for each in self._store.samples.values() for key in each)
        if earlier and has_samples and earlier.fingerprint != drawn_by:
            self._notes.append(
                f"The pool's samples of {name!r} are from {earlier.fingerprint}, and that is now "
                f"{drawn_by}. They are kept; use another name or file to draw new ones."
            )
            warnings.warn(self._notes[-1], stacklevel=1)
            drawn_by = earlier.fingerprint
        inputs = describe(module).inputs
        spelling: dict[str, Any] = {
            "code": name_in_code(name, f"modules[{name!r}]"),
            "reward_code": name_in_code(getattr(self._reward_fn, "__name__", ""), "reward_fn"),
        }
        return Program(
            fingerprint=drawn_by,
            judge=self._judge,
            options=self._options,
            inputs=None if inputs is None else list(inputs),
            batched=any(lm.description.batched for lm in all_models(module)),
            module=module,
            reward_fn=self._reward_fn,
            **spelling | self.spelling.get(name, {}),
        )

    def tasks(self) -> list[Task]:
        """Row by row, so that the provider still holds a prompt, and a stop wastes little."""
        tasks = []
        for index, row in self._rows.items():
            for name in self.modules:
                for attempt in range(self._N):
                    known = self._known(index, name, attempt)
                    if known is None or known.redraw:
                        tasks.append(Task(row, Sample(row=index, model=name, attempt=attempt)))
                    elif known.prediction is not None and self._judge and known.reward is None:
                        tasks.append(Task(row, as_judged_by(known, None)))
        return tasks

    def _known(self, index: int, name: str, attempt: int) -> Sample | None:
        known = self._store.samples[index].get((name, attempt))
        return known and as_judged_by(known, self._judge)

    async def run(self, job: Job) -> None:
        job.rows = [{"task": task} for task in self.tasks()]
        job.unit, job.then = "samples", self._keep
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
            self._store.add_sample(replace(drawn, judged_by=judged_by))
            if self._store.journal is not None:
                await self._store.journal.commit()
        return result

    def pool(self) -> Pool:
        """What this run asked for. The file may hold more."""
        wanted = [(name, attempt) for name in self.modules for attempt in range(self._N)]
        samples = [self._known(index, *key) for index in self._rows for key in wanted]
        programs = {name: self._store.programs[name] for name in self.modules}
        models = {name: _models(module) for name, module in self.modules.items()}
        judges = _models(self._reward_fn) if self._reward_fn else []
        priced = [
            replace(
                each,
                usage=_priced(each.usage, models[each.model]),
                judge_usage=_priced(each.judge_usage, judges),
            )
            for each in filter(None, samples)
        ]
        return Pool(self._rows, priced, programs, self._notes)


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


def _models(code: Any) -> list[Model]:
    """The models that a module or a reward holds; or if it holds none, the default one."""
    parts = walk(code if is_part(code) else as_module(code))
    return [lm for found in parts for lm in found.description.models] or all_models()


def _fingerprint(code: Any) -> str:
    # A change of the default model must not count against code that has its own.
    with context(lm=next(iter(_models(code)), None)):
        return fingerprint(as_module(code))


def _priced(usage: Usage, models: list[Model]) -> Usage:
    """A model may have been given its price only after the samples were drawn."""
    if usage.estimated_cost is not None or not usage.prompt_tokens or len(models) != 1:
        return usage
    tokens = Tokens(
        prompt=usage.prompt_tokens, completion=usage.completion_tokens, cached=usage.cached_tokens
    )
    return replace(usage, estimated_cost=models[0].description.cost(tokens))
