"""One run of `manyways tune`."""

import asyncio
from pathlib import Path
from typing import Any

import click

from .._datasets import export
from .._datasets.journal import Journal
from .._datasets.runner import ROWS_AT_ONCE, RowsJob
from .._engine.reward import RewardFn
from .._errors import ConfigurationError, Error
from .._experiments.grading import rewarded_by
from .._experiments.pool import Pool
from .._experiments.pool_file import FORMAT
from .._experiments.sample import Sampling
from .._experiments.settings import Report
from .._experiments.tune import work_out
from .._models.lm import LM
from .._modules.description import describe
from .._modules.module import Module, forward_of
from .._protocols import Model
from .._runtime.scope import context
from .._strategies.judge import Judge
from .._strategies.vote import Vote
from . import dry_run
from .batch_job import start_over
from .console import OUT_OF_BUDGET, say, stop_gently
from .input_file import InputFile
from .loading import load_named
from .models import OnModel, model_params, several_models
from .options import budget_from, check_outputs, check_report_paths, pick
from .placement import Placement
from .programs import CHAT, ProgramOptions, reward_for

_EXPORTS = ("samples", "chat", "pairs")


class TuneJob:
    """Everything that can be checked is checked as it is built, before anything is spent."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._budget = budget_from(options)
        self._placement = pick(Placement, options)
        self._placement.check(self._budget)
        self._check_files()
        is_signature = "->" in options["program"]
        strategy = options["strategy"] or ("chain-of-thought" if is_signature else None)
        unused = dict.fromkeys(("attempts", "match", "judge", "base_url"))
        self._program = pick(ProgramOptions, options, strategy=strategy, **unused)
        module = self._program.load()
        self._metric = self._load_metric(module)
        reward = self._load_reward()
        width = options["concurrency"] or ROWS_AT_ONCE
        models = several_models(options, [module], width, judges=[reward, self._metric])
        self._codes = {name: self._lm_code(name, lm) for name, lm in models.items()}
        if options["judge"]:
            reward = Judge(*options["judge"], lm=next(iter(models.values()), None))
        modules: dict[str, Module] = {name: OnModel(module, lm) for name, lm in models.items()}
        temperature = model_params(options["param"]).get("temperature")
        named = modules or {options["program"].rpartition(":")[2]: module}
        self._sampling = Sampling(
            named, options["attempts"], reward, temperature, options["on_change"]
        )
        self._sampling.spelling = {name: self._spelling(name) for name in named}
        file = pick(InputFile, options, modules=[module])
        self._rows = list(file.rows())
        file.check_columns()

    def _check_files(self) -> None:
        options = self._options
        source = self._options["source"]
        pools = [path for path in options["output"] if path.suffix.lower() == ".jsonl"]
        if len(pools) > 1:
            raise ConfigurationError("-o names two .jsonl files, and there is only one pool.")
        self._pool_path = pools[0] if pools else Path(f"{source.stem}.pool.jsonl")
        self._reports = [path for path in options["output"] if path not in pools]
        check_report_paths(self._reports)
        self._exports = {kind: options[kind] for kind in _EXPORTS if options[kind]}
        for kind, path in self._exports.items():
            if kind == "samples":
                export.check_export(path)
            elif path.suffix.lower() != ".jsonl":
                raise ConfigurationError(f"Cannot export to {path}: name a .jsonl file.")
        check_outputs(source, [self._pool_path], [*self._reports, *self._exports.values()])
        if options["export_only"] and (options["restart"] or not self._pool_path.exists()):
            raise ConfigurationError(f"--export-only needs {self._pool_path}, and no --restart.")

    def _load_metric(self, module: Module) -> RewardFn | None:
        match = self._options["match"]
        metric = self._options["metric"]
        if not (match or metric) and self._exports and not self._reports:
            return None
        if bool(match) == bool(metric):
            raise ConfigurationError("Say what is right, with one of --match and --metric.")
        if match and not describe(module).outputs:
            raise ConfigurationError("This program has no signature. Score it with --metric.")
        return reward_for(module, match, None) if match else forward_of(load_named(metric))

    def _load_reward(self) -> RewardFn | None:
        reward = self._options["reward"]
        judge = self._options["judge"]
        if reward and judge:
            raise ConfigurationError("Give --reward or --judge, not both.")
        if "pairs" in self._exports and not (reward or judge or self._metric):
            raise ConfigurationError("--export-pairs needs --match, --metric, --reward or --judge.")
        return forward_of(load_named(reward)) if reward else None

    def _lm_code(self, name: str, lm: Model) -> str:
        assert isinstance(lm, LM)
        params = model_params(self._options["param"])
        if self._options["price"]:
            params = {"price": lm.description.price, **params}
        if self._options["base_url"]:
            params = {"base_url": lm.base_url, **params}
        return f"mw.LM({_arguments(name, **params)})"

    def _spelling(self, name: str) -> dict[str, Any]:
        """How to write this model's module, and the reward, in Python."""
        options = self._options
        program = self._options["program"]
        lm = self._codes.get(name)
        spelling = {"code": program.rpartition(":")[2], "lm_code": lm}
        if program == CHAT:
            arguments = _arguments(system=options["instructions"], extract=options["extract"])
            spelling = {"code": f"mw.Chat({arguments}{', ' if arguments else ''}lm={lm})"}
        elif "->" in program:
            kind = "Predict" if options["strategy"] == "predict" else "ChainOfThought"
            arguments = _arguments(program, instructions=options["instructions"])
            spelling = {"code": f"mw.{kind}({arguments}, lm={lm})"}
        if options["judge"]:
            judge = next(iter(self._codes.values()), None)
            spelling["reward_code"] = f"mw.Judge({_arguments(*options['judge'])}, lm={judge})"
        elif options["reward"]:
            spelling["reward_code"] = options["reward"].rpartition(":")[2]
        return spelling

    def run(self) -> int:
        if self._options["dry_run"]:
            asyncio.run(self._rehearse())
            return 0
        self._placement.connect()
        if self._options["restart"]:
            start_over(Journal(self._pool_path, FORMAT))
        if self._options["export_only"]:
            pool = Pool.load(self._pool_path)
        else:
            asyncio.run(self._draw())
            pool = self._sampling.pool()
        say(f"The {len(pool.samples):,} samples are kept in {self._pool_path}.")
        if self._sampling.out_of_budget:
            say("The budget ran out. Run the same command to spend it again on the rest.")
        try:
            self._export(pool)
            self._report(pool)
        except Error:
            if not self._sampling.out_of_budget:  # which may have left too little for a report
                raise
        return OUT_OF_BUDGET if self._sampling.out_of_budget else 0

    def _export(self, pool: Pool) -> None:
        for kind, path in self._exports.items():
            # Where the right answers are known, they are a better guide than any judge.
            by_metric = self._metric if kind != "samples" else None
            source = asyncio.run(rewarded_by(pool, by_metric)) if by_metric else pool
            say(f"Wrote {source.export(path, kind):,} records to {path}.")  # type: ignore[arg-type]

    async def _rehearse(self) -> None:
        path = None if self._options["restart"] else self._pool_path
        async with self._sampling.opened(self._rows, path, read_only=True):
            missing = self._sampling.tasks()
        tasks = [task for task in missing if task.sample.prediction is None]
        if len(tasks) < len(missing):
            click.echo(f"Samples only to judge, not counted below: {len(missing) - len(tasks):,}")
        for name, module in self._sampling.modules.items():
            rows = [task.row for task in tasks if task.sample.model == name]
            # As a strategy of one attempt, so that the forecast counts that attempt's judges.
            checks = len(self._options["judge"])
            title = f"Samples to draw from {name}"
            with context(cache=False):  # `sample` never uses the cache.
                await dry_run.report(Vote(module, 1), rows, self._budget, checks, title)

    async def _draw(self) -> None:
        options = self._options
        sampling = self._sampling
        job = RowsJob(sampling.draw, (), options["concurrency"], progress=not options["quiet"])
        job.max_errors = options["max_errors"]
        job.patience = options["patience"]
        async with sampling.opened(self._rows, self._pool_path):
            with context(budget=self._budget), stop_gently(job.backlog.stop):
                async with self._placement.of(job, self._program.home()):
                    await sampling.run(job)

    def _report(self, pool: Pool) -> None:
        if self._metric is None:
            return
        limits = {name: self._options[name] for name in ("max_cost", "min_score", "max_seconds")}
        results = asyncio.run(work_out(pool, self._metric, None))
        try:
            self._publish(Report(results, **limits))
        except ConfigurationError:  # no setting is within the limits, and the report shows why
            self._publish(Report(results))
            raise

    def _publish(self, report: Report) -> None:
        click.echo(f"\n{report}")
        for path in self._reports:
            try:
                report.save(path)
            except OSError as error:
                raise Error(f"Cannot write {path}: {error.strerror}.") from None
            say(f"Wrote {path}.")


def _arguments(*values: Any, **named: Any) -> str:
    given = [f"{name}={value!r}" for name, value in named.items() if value is not None]
    return ", ".join([*map(repr, values), *given])
