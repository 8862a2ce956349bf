"""manyways tune."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .._datasets import export
from .._datasets.forecast import SavedSpend
from .._datasets.journal import Journal
from .._engine.reward import RewardFn, Score, score
from .._errors import ConfigurationError, Error
from .._experiments.pool import Pool, check_lines_path
from .._experiments.pool_file import FORMAT
from .._experiments.sample import Sampling, Spelled, sample
from .._modules.description import describe
from .._modules.module import Module, forward_of
from .._prediction import Prediction
from .._runtime.row import Row, find_column
from .._runtime.scope import context
from .._strategies.judge import Judge
from .._strategies.vote import Vote
from .._usage import add_up
from . import dry_run
from .console import OUT_OF_BUDGET, run_command, say
from .loading import load_named, split_target
from .models import change_limits, model_params, other_model
from .options import (
    COUNT,
    FILE,
    RATE,
    SINGLE,
    Command,
    batch_api_option,
    check_outputs,
    check_report_paths,
    fallback_option,
    input_options,
    model_option,
    pick,
    program_option,
    prompt_options,
    results_option,
    resume_options,
    run_options,
    several_model_options,
)
from .program_file import ProgramFile
from .programs import CHAT, ProgramOptions, is_built, output_for, reward_for
from .rows import InputFile, RunOptions, start_over
from .variants import NamedModel, OnModel, in_python, several_models, split_model

if TYPE_CHECKING:
    from .._experiments.settings import Report

_EXPORTS = ("samples", "chat", "pairs")


@click.command(cls=Command)
@click.argument("program")
@click.argument("source", metavar="INPUT", type=FILE)
@click.option("-n", "attempts", type=COUNT, default=16, metavar="N", help="Samples a row [16].")
@click.option(
    "--match",
    metavar="COLUMN",
    multiple=True,
    help="Score: the output of this name, or the last, equals it. Repeat it for more outputs.",
)
@click.option("--metric", metavar="FILE.py:NAME", help="Score with this function (row, pred).")
@click.option("--judge", metavar="TEXT", multiple=True, help="Reward: a check that a model makes.")
@click.option("--reward", metavar="FILE.py:NAME", help="Reward with this function (args, pred).")
@click.option("--max-cost", type=RATE, metavar="DOLLARS", help="Recommend within this for a call.")
@click.option("--max-seconds", type=RATE, metavar="N", help="Recommend within this for a call.")
@click.option("--min-score", type=float, metavar="N", help="Recommend the cheapest to reach this.")
@results_option(
    "-o",
    "--output",
    type=FILE,
    multiple=True,
    help="A report (.html or .json), the recommended program (.py), or the pool (.jsonl; by "
    "default INPUT's name, .pool.jsonl).",
)
@results_option("--export", "samples", type=FILE, help="Write every sample as .csv or .parquet.")
@results_option("--export-chat", "chat", type=FILE, help="Write fine-tuning data as .jsonl.")
@results_option("--export-pairs", "pairs", type=FILE, help="Write preference pairs as .jsonl.")
@results_option("--export-only", is_flag=True, help="Use the samples so far, and draw no more.")
@resume_options
@program_option("--strategy", type=click.Choice(SINGLE), help="The default is chain-of-thought.")
@prompt_options
@several_model_options
@model_option("--judge-model", metavar="NAME", help="For --judge. The default is the first model.")
@fallback_option
@batch_api_option
@input_options
@run_options
def tune(**options: Any) -> None:
    """Find which strategy, N and model is worth its price, on the rows of a file.

    It draws N samples for each row from each model, once, and replays every setting over them.
    Run it again to resume, or with a larger -n or another --model to draw only what is missing.
    PROGRAM and INPUT are as for `manyways batch`. A model's own parameters follow its name.

    \b
    Examples:
      manyways tune 'question -> answer' rows.csv --model gpt-6-luna --match truth --dry-run
      manyways tune 'question -> answer' rows.csv --model gpt-6-luna --match truth \\
          --judge 'The answer is right.' -n 8 --budget-cost 5 -o report.html -o best.py
      manyways tune 'question -> answer' rows.csv --match truth \\
          --model 'gpt-6 reasoning_effort=low' --model 'gpt-6 reasoning_effort=high'

    \b
    Exit codes:
      0 it made the report       4 the budget ran out
      2 a mistake in the set-up  130 interrupted
      3 a fault stopped the run
    """
    run_command(lambda: _TuneCommand(options).run())


class _TuneCommand:
    """Everything that can be checked is checked as it is built, before anything is spent."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._run = RunOptions.of(options)
        self._check_files()
        strategy = options["strategy"]
        if strategy is None and "->" in options["program"]:
            strategy = "chain-of-thought"
        given = {name: options[name] for name in ("program", "instructions", "extract")}
        self._program = ProgramOptions(strategy=strategy, **given)
        module = self._program.load()
        self._rows = self._read_rows(module)
        self._metric = self._load_metric(module)
        self._reward = self._load_reward()
        judges = [self._reward, self._metric]
        self._models = several_models(options, [module], self._run.width, judges)
        self._reward_code = split_target(options["reward"] or ":reward_fn")[1]
        if options["judge"]:
            self._use_judge(options["judge"])
        self._modules: dict[str, Any] = {
            name: self._spelled(OnModel(module, model.lm), model)
            for name, model in self._models.items()
        }
        if not self._models:
            self._modules[split_target(options["program"])[1]] = self._spelled(module, None)

    def _check_files(self) -> None:
        options = self._options
        source = options["source"]
        outputs = options["output"]
        pools = [path for path in outputs if path.suffix.lower() == ".jsonl"]
        if len(pools) > 1:
            raise ConfigurationError("-o names two .jsonl files, and there is only one pool.")
        self._pool_path = pools[0] if pools else Path(f"{source.stem}.pool.jsonl")
        programs = [path for path in outputs if path.suffix == ".py"]
        targets = [] if is_built(options["program"]) else [options["program"]]
        if options["reward"]:
            targets.append(options["reward"])
        self._program_files = [ProgramFile(path, targets) for path in programs]
        self._reports = [path for path in outputs if path not in pools + programs]
        check_report_paths(self._reports)
        self._exports = {kind: options[kind] for kind in _EXPORTS if options[kind]}
        for kind, path in self._exports.items():
            if kind == "samples":
                export.check_export(path)
            else:
                check_lines_path(path)
        written = [*self._reports, *programs, *self._exports.values()]
        check_outputs(source, [self._pool_path], written)
        if options["export_only"] and (options["restart"] or not self._pool_path.exists()):
            raise ConfigurationError(f"--export-only needs {self._pool_path}, and no --restart.")

    def _read_rows(self, module: Module) -> list[Any]:
        for column in self._options["match"] or [None]:
            file = pick(InputFile, self._options, modules=[module], match=column)
            file.check_columns()
        return list(file.rows())

    def _load_metric(self, module: Module) -> RewardFn | None:
        match = self._options["match"]
        metric = self._options["metric"]
        only_exports = self._exports and not (self._reports or self._program_files)
        if only_exports and not (match or metric):
            return None
        if bool(match) == bool(metric):
            raise ConfigurationError("Say what is right, with one of --match and --metric.")
        if metric:
            return forward_of(load_named(metric))
        first: Mapping[str, Any] = next((row for row in self._rows if isinstance(row, Row)), {})
        return _matching(module, match, first)

    def _load_reward(self) -> RewardFn | None:
        reward = self._options["reward"]
        judge = self._options["judge"]
        if reward and judge:
            raise ConfigurationError("Give --reward or --judge, not both.")
        if self._options["judge_model"] and not judge:
            raise ConfigurationError("--judge-model goes with --judge.")
        if "pairs" in self._exports and not (reward or judge or self._metric):
            raise ConfigurationError("--export-pairs needs --match, --metric, --reward or --judge.")
        return forward_of(load_named(reward)) if reward else None

    def _use_judge(self, checks: Sequence[str]) -> None:
        model = self._judge_model()
        self._reward = Judge(*checks, lm=model.lm if model else None)
        self._reward_code = f"mw.Judge({in_python(*checks)}, lm={model.code if model else None})"

    def _judge_model(self) -> NamedModel | None:
        options = self._options
        text = (options["judge_model"] or next(iter(self._models), "")).strip()
        if not text or text in self._models:
            return self._models.get(text)
        name, params = split_model(text)
        arguments = model_params([*options["param"], *params])
        base_url = arguments.pop("base_url", next(iter(options["base_url"]), None))
        lm = other_model(name, base_url, **arguments)
        lm.update(batch_api=options["batch_api"] or None)
        change_limits([lm], requests_per_minute=options["rpm"], tokens_per_minute=options["tpm"])
        if base_url and base_url.startswith(lm.base_url):
            arguments = {"base_url": base_url, **arguments}
        return NamedModel(lm, name, arguments)

    def _spelled(self, module: Module, model: NamedModel | None) -> Spelled:
        options = self._options
        program = options["program"]
        lm_code = model.code if model else None
        temperature = model.arguments.get("temperature") if model else None
        if program == CHAT:
            start = "mw.Chat("
            arguments = in_python(system=options["instructions"], extract=options["extract"])
        elif "->" in program:
            start = "mw.Predict(" if options["strategy"] == "predict" else "mw.ChainOfThought("
            arguments = in_python(program, instructions=options["instructions"])
        else:
            name = split_target(program)[1]
            return Spelled(module, name, lm_code, self._reward_code, temperature)
        arguments = ", ".join(filter(None, [arguments, f"lm={lm_code}"]))
        return Spelled(module, f"{start}{arguments})", None, self._reward_code, temperature)

    def run(self) -> int:
        options = self._options
        if options["dry_run"]:
            asyncio.run(self._rehearse())
            return 0
        self._run.connect()
        if options["restart"]:
            start_over(Journal(self._pool_path, FORMAT))
        if options["export_only"]:
            pool = Pool.load(self._pool_path)
        else:
            pool = self._run.run(self._draw, self._program.home())
        say(f"The {len(pool.samples):,} samples are kept in {self._pool_path}.")
        if pool.out_of_budget:
            say("Run the same command to spend the budget again on the rest.")
        try:
            self._export(pool)
            self._report(pool)
        except Error:
            if not pool.out_of_budget:  # That may have left too little for a report.
                raise
        return OUT_OF_BUDGET if pool.out_of_budget else 0

    async def _draw(self) -> Pool:
        return await sample(
            self._modules,
            self._rows,
            self._options["attempts"],
            reward_fn=self._reward,
            checkpoint=self._pool_path,
            on_change=self._options["on_change"],
            **self._run.arguments(),
        )

    async def _rehearse(self) -> None:
        options = self._options
        sampling = Sampling(
            self._modules, options["attempts"], self._reward, None, options["on_change"]
        )
        path = None if options["restart"] else self._pool_path
        async with sampling.opened(self._rows, path, read_only=True):
            missing = sampling.tasks()
            drawn = sampling.pool()
        tasks = [task for task in missing if task.sample.prediction is None]
        if len(tasks) < len(missing):
            click.echo(f"Samples only to judge, not counted below: {len(missing) - len(tasks):,}")
        for name, module in sampling.modules.items():
            rows = [task.row for task in tasks if task.sample.model == name]
            # As a strategy of one attempt, so that the forecast counts that attempt's judges.
            once = Vote(module, 1, reward_fn=self._reward)
            saved = SavedSpend(module)
            for each in drawn.samples:
                if each.model == name:
                    saved.add(Row(drawn.rows[each.row]), add_up([each.usage, each.judge_usage]))
            title = f"Samples to draw from {name}"
            with context(cache=False):  # `sample` never uses the cache.
                await dry_run.report(once, rows, self._run.budget, title=title, saved=saved)

    def _export(self, pool: Pool) -> None:
        # Imported here, so that the other commands start without numpy.
        from .._experiments.grading import rewarded_by

        training = pool
        # Where the right answers are known, they are a better guide than any judge.
        if self._metric and self._exports.keys() - {"samples"}:
            training = asyncio.run(rewarded_by(pool, self._metric))
        for kind, path in self._exports.items():
            source = pool if kind == "samples" else training
            say(f"Wrote {source.export(path, kind):,} records to {path}.")  # type: ignore[arg-type]

    def _report(self, pool: Pool) -> None:
        from .._experiments.tune import tune

        if self._metric is None:
            return
        report = asyncio.run(tune(pool, self._metric))
        limits = {name: self._options[name] for name in ("max_cost", "min_score", "max_seconds")}
        try:
            report = report.within(**limits)
        except ConfigurationError:  # No setting is within the limits, and the report shows why.
            self._publish(report, [])
            raise
        self._publish(report, self._program_files)

    def _publish(self, report: "Report", program_files: Sequence[ProgramFile]) -> None:
        click.echo(f"\n{report}")
        default = next((model.code for model in self._models.values()), None)
        try:
            for path in self._reports:
                report.save(path)
                say(f"Wrote {path}.")
            for file in program_files:
                file.write(report.recommendation, report.best().code, default)
                say(f"Wrote {file.path}. Give it as the PROGRAM of batch, label or serve.")
        except OSError as error:
            raise Error(f"Cannot write {error.filename}: {error.strerror}.") from None


def _matching(module: Module, columns: Sequence[str], row: Mapping[str, Any]) -> RewardFn:
    """The metric of --match. Any other output that has a column of its name is only reported."""
    outputs = list(describe(module).outputs)
    if not outputs:
        raise ConfigurationError("This program has no signature. Score it with --metric.")
    required = {output_for(column, module): column for column in columns}
    if len(required) < len(columns):
        raise ConfigurationError(
            "Two --match columns would be compared with the same output. Name each column as its "
            f"output is named: {', '.join(outputs)}."
        )
    compared = {name: required.get(name) or find_column(name, row) for name in outputs}
    rewards = {
        name: reward_for(module, column, None)
        for name, column in compared.items()
        if name in required or (column and name != "reasoning")
    }

    async def matches(row: dict[str, Any], pred: Prediction) -> Score:
        checks = {}
        for name, reward in rewards.items():
            if name in required or find_column(name, row):
                checks[name] = bool((await score(reward, row, pred)).value)
        return Score(all(checks[name] for name in required), None, checks)

    return matches
