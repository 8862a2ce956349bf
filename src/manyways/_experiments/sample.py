"""sample: many attempts at each row, all of them kept."""

import contextlib
import os
import warnings
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import anyio.to_thread

from .._checks import number, whole_number
from .._datasets.fingerprint import Fingerprint, OnChange, changed_program, check_on_change
from .._datasets.journal import Journal
from .._datasets.program import models_of
from .._datasets.readers import FileRows
from .._datasets.row_call import details_of
from .._datasets.rows import inputs_from, usable_rows
from .._datasets.runner import RowsJob, run
from .._engine.job import DEFAULT_TEMPERATURE
from .._engine.reward import RewardFn, check_function
from .._errors import BudgetExceeded, ConfigurationError, is_outage
from .._models.ask import ModelWrapper, complete
from .._models.providers import find_endpoint
from .._models.wire import chat
from .._models.wire.common import NO_MARKS
from .._modules.description import describe, refuse_side_effects
from .._modules.module import Module, ModuleLike, as_module
from .._prediction import Prediction
from .._protocols import Json, Message, Model, Reply, Request, Tokens
from .._result import Result
from .._runtime.budget import spent
from .._runtime.row import Row
from .._runtime.scope import Steering, current, enter
from .._text import error_text
from .._usage import Usage
from .plans import name_in_code
from .pool import Pool
from .pool_file import FORMAT, Program, Sample, Store, as_judged_by
from .trials import Verdict, has_uncounted_part, run_row, score_row, without_queueing

_OPENAI = find_endpoint("any", "https://api.openai.com/v1")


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
    pool = sampling.pool()
    pool.out_of_budget = bool(spent(current().accounts) and sampling.tasks())
    if pool.out_of_budget:
        warnings.warn("The budget ran out, so the pool lacks some samples.", stacklevel=2)
    return pool


@dataclass(frozen=True)
class Spelled:
    """A module that the command line built, with how to write it in Python. See `Program`."""

    module: Module
    code: str
    lm_code: str | None
    reward_code: str
    temperature: float | None


@dataclass(frozen=True)
class Task:
    """A sample to complete. If it has a prediction, only its reward is missing."""

    row: Row
    sample: Sample


class Sampling:
    """One run of `sample`: which samples the pool has, and drawing those that it lacks."""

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
        self._N = whole_number("N", N)
        if reward_fn is not None:
            check_function("reward_fn", reward_fn)
        self._reward_fn = reward_fn
        self._spelled = _named(modules, reward_fn, temperature)
        self.modules = {name: each.module for name, each in self._spelled.items()}
        # What a strategy must be given to draw as each name's samples are drawn.
        self._options: dict[str, dict[str, Any]] = {name: {} for name in self.modules}
        for name, each in self._spelled.items():
            refuse_side_effects(each.module)
            if each.temperature is not None:
                temperature = number("temperature", each.temperature, least=0)
                self._options[name] = {"temperature": temperature}
        self.draw = Draw(self.modules, reward_fn, self._options)
        self._prices = Prices(self.modules, reward_fn)
        self._store = Store()
        self._notes: list[str] = []
        self._rows: dict[int, Row] = {}
        self._source: Path | None = None
        # The name of the reward function's fingerprint.
        self._judge: str | None = None

    @contextlib.asynccontextmanager
    async def opened(
        self, rows: Any, path: str | os.PathLike[str] | None, *, read_only: bool = False
    ) -> AsyncIterator[None]:
        if isinstance(rows, FileRows):
            self._source = rows.options.path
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
        prints = {
            name: Fingerprint(each, self._options[name]) for name, each in self.modules.items()
        }
        # Nothing is written until every name has been checked.
        changed = [name for name in prints if self._has_changed(name, prints[name])]
        if self._reward_fn is not None:
            judge = Fingerprint(self._reward_fn, {})
            self._judge = judge.name
            store.recognise_judge(judge)
        kept = changed if self._on_change == "keep" else []
        for name, module in self.modules.items():
            program = self._program(name, module, prints[name])
            if name in kept:
                earlier = store.programs[name]
                program = replace(earlier, judge=program.judge, reward_code=program.reward_code)
            elif name in changed:
                store.set_aside(name)
            store.add_program(name, program)
        self._add_rows(path)
        for task in self.tasks():
            if task.sample.model in kept and task.sample.prediction is None:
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
        spelled = self._spelled[name]
        is_batched = any(lm.description.batched for lm in models_of(module))
        return Program(
            fingerprint=fingerprint.name,
            entries=fingerprint.entries,
            judge=self._judge,
            options=self._options[name],
            inputs=None if inputs is None else list(inputs),
            batched=is_batched or bool(earlier and earlier.batched),
            module=module,
            reward_fn=self._reward_fn,
            code=spelled.code,
            lm_code=spelled.lm_code,
            reward_code=spelled.reward_code,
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


def _named(given: Any, reward_fn: RewardFn | None, temperature: float | None) -> dict[str, Spelled]:
    if isinstance(given, list | tuple | set):
        raise ConfigurationError('Name the modules: mw.sample({"a": first, "b": second}, rows).')
    named = given if isinstance(given, Mapping) else {"module": given}
    if not named or not all(isinstance(name, str) and name.strip() for name in named):
        raise ConfigurationError("modules must be a dict from names to modules, and not empty.")
    reward_code = name_in_code(getattr(reward_fn, "__name__", ""), "reward_fn")
    spelled = {}
    for name, each in named.items():
        if not isinstance(each, Spelled):
            module = as_module(each, f"The module {name!r}")
            code = name_in_code(name, f"modules[{name!r}]")
            each = Spelled(module, code, None, reward_code, temperature)
        spelled[name] = each
    return spelled


class Draw(Module):
    """It draws and scores one sample. It is a module, so that a batch and Ray can run it."""

    def __init__(
        self,
        modules: Mapping[str, Module],
        reward_fn: RewardFn | None,
        params: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self._modules = dict(modules)
        self._reward_fn = reward_fn
        self._params = params

    async def forward(self, task: Any) -> Prediction:
        sample = task.sample
        module = self._modules[sample.model]
        inputs = inputs_from(task.row, describe(module).inputs)
        # A reply from our own cache would look free and instant, so the cache is off.
        with enter(judged=module, cache=False, repeated=True):
            if sample.prediction is None:
                sample = await self._drawn(task, module, inputs)
            if self._reward_fn is not None:
                verdict = await score_row(
                    self._reward_fn, module, task.row, sample.prediction, inputs=inputs
                )
                sample = _with_verdict(sample, verdict)
        # A new prediction, which does not hold on to the details of its requests.
        return Prediction(sample=replace(sample, prediction=Prediction(**vars(sample.prediction))))

    async def _drawn(self, task: Task, module: Module, inputs: Mapping[str, Any]) -> Sample:
        sample = task.sample
        exchanges: list[_Exchange] = []
        # It is steered as that attempt of a strategy would be: the same seed and cache marks. A
        # fallback's answer would be credited to the wrong model, so an outage is waited out.
        steering = Steering(
            params={"temperature": DEFAULT_TEMPERATURE, **self._params[sample.model]},
            rollout=(sample.attempt,),
            shared=inputs,
            traces=([],),
            fallback=False,
            wrappers=(partial(_Recorded, exchanges),),
        )
        with enter(steering=steering):
            result = await run_row(module, sample.row, task.row)
        if result.error is not None:
            raise result.error
        found = details_of(result)
        sample = replace(
            sample,
            prediction=result.prediction,
            usage=result.usage,
            uncounted=has_uncounted_part(result),
            seconds=without_queueing(result.seconds, found.span),
            confidence=found.confidence,
            read=sorted(result.columns_read),
        )
        if not exchanges:
            return sample
        sample = _with_cache_prices(sample, exchanges[0].model, exchanges[0].reply)
        last = exchanges[-1]
        # The last reply inside a nested strategy need not be the one that it returned.
        if last.request.rollout == steering.rollout:
            sample = _with_text(sample, last.request, last.reply)
        return sample


class _Exchange(NamedTuple):
    model: Model
    request: Request
    reply: Reply


class _Recorded(ModelWrapper):
    """A model that adds each of its exchanges to a list."""

    def __init__(self, exchanges: list[_Exchange], inner: Model) -> None:
        super().__init__(inner)
        self._exchanges = exchanges

    async def complete(self, request: Request) -> Reply:
        reply = await complete(self.inner, request)
        self._exchanges.append(_Exchange(self.inner, request, reply))
        return reply


def sample_from(result: Result) -> Sample | None:
    """What came of a task. One that a budget stopped has not been drawn, so it gives None."""
    if result.prediction is not None:
        drawn: Sample = result.prediction.sample
        return drawn
    if result.error is None or isinstance(result.error, BudgetExceeded):
        return None
    task: Task = result.inputs["task"]
    return replace(
        task.sample,
        error=error_text(result.error),
        usage=result.usage,
        seconds=without_queueing(result.seconds, details_of(result).span),
        redraw=is_outage(result.error),
        read=[],
    )


def _with_verdict(sample: Sample, verdict: Verdict) -> Sample:
    """The sample is paid for, so it is kept even if it could not be scored."""
    if isinstance(verdict.error, BudgetExceeded):
        return sample
    if verdict.error is not None:
        said = f"the reward function's {error_text(verdict.error)}"
        sample = replace(sample, error=said, redraw=verdict.is_missing)
    return replace(
        sample,
        reward=verdict.value,
        checks=dict(verdict.checks) or None,
        judge_usage=verdict.usage,
        judge_seconds=verdict.seconds,
        judge_read=sorted(verdict.columns_read),
    )


def _with_cache_prices(sample: Sample, model: Model, reply: Reply) -> Sample:
    billed = reply.tokens
    if billed is None or not (billed.cached or billed.cache_writes):
        return sample
    listed = replace(billed, billed_cost=None)
    unwritten = replace(listed, cache_writes=0, hour_writes=0)
    unread = replace(unwritten, cached=0)
    price = model.description.cost(listed) or 0.0
    no_write = model.description.cost(unwritten) or 0.0
    plain = model.description.cost(unread) or 0.0
    return replace(sample, cache_saving=plain - no_write, cache_fee=price - no_write)


def _with_text(sample: Sample, request: Request, reply: Reply) -> Sample:
    # A reply that came only on asking again is a good answer to the first request.
    asked = request.second_try_of or request
    said = Message("assistant", reply.text, tool_calls=reply.tool_calls)
    whole = Request(messages=[*asked.messages, said], tools=asked.tools)
    body = chat.body(whole, _OPENAI, False, NO_MARKS)
    prompt: Json = {name: body[name] for name in ("messages", "tools") if name in body}
    last = prompt["messages"].pop()
    return replace(sample, prompt=prompt, reply=None if reply.cut_off else last)


class Prices:
    """Stored samples at today's prices, since a price may be given or corrected after a run."""

    def __init__(self, modules: Mapping[str, Module], reward_fn: Any) -> None:
        self._models = {name: models_of(module) for name, module in modules.items()}
        self._judges = models_of(reward_fn) if reward_fn else []

    def noted(self, sample: Sample, is_new: bool) -> Sample:
        """A sample that has just been drawn or judged, with the prices that it was billed at."""
        if is_new:
            sample = replace(sample, base_cost=_base_cost(sample.usage, self._models[sample.model]))
        return replace(sample, judge_base_cost=_base_cost(sample.judge_usage, self._judges))

    def current(self, sample: Sample) -> Sample:
        usage, factor = _repriced(sample.usage, sample.base_cost, self._models[sample.model])
        return replace(
            sample,
            usage=usage,
            judge_usage=_repriced(sample.judge_usage, sample.judge_base_cost, self._judges)[0],
            cache_saving=factor * sample.cache_saving,
            cache_fee=factor * sample.cache_fee,
        )


def _repriced(usage: Usage, then: float | None, models: list[Model]) -> tuple[Usage, float]:
    """A bill is scaled by the change in price, which keeps its surcharges and discounts."""
    today = _base_cost(usage, models)
    if today is None or today == then:
        return usage, 1.0
    if not (then and usage.estimated_cost):
        return replace(usage, estimated_cost=usage.estimated_cost or today), 1.0
    return replace(usage, estimated_cost=usage.estimated_cost * today / then), today / then


def _base_cost(usage: Usage, models: list[Model]) -> float | None:
    # With several models, the tokens cannot be told apart.
    if len(models) != 1 or not usage.prompt_tokens:
        return None
    tokens = Tokens(
        prompt=usage.prompt_tokens, completion=usage.completion_tokens, cached=usage.cached_tokens
    )
    return models[0].description.cost(tokens)
