"""manyways label: a file of labels with a guaranteed share of right answers."""

import asyncio
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from .._datasets import export
from .._datasets.fingerprint import OnChange
from .._datasets.forecast import SavedSpend
from .._datasets.journal import Journal
from .._datasets.lines import FORMAT_VERSION
from .._datasets.row_call import was_cut_short
from .._errors import ConfigurationError
from .._label import run as labelling
from .._label.audit import Audit
from .._label.labels import Labels, lines_of
from .._models.lm import LM
from .._modules.description import describe, walk
from .._modules.module import Module
from .._modules.predictor import Predictor
from .._runtime.row import Row
from . import dry_run
from .console import OUT_OF_BUDGET, ROWS_FAILED, run_command, say
from .loading import load_named
from .models import ModelOptions, limits_for, model_params, other_model
from .options import (
    FILE,
    Command,
    Option,
    batch_api_option,
    cache_option,
    check_outputs,
    check_report_paths,
    export_option,
    fallback_option,
    input_options,
    match_option,
    model_options,
    pick,
    prompt_options,
    results_option,
    resume_options,
    run_options,
    strategy_options,
)
from .programs import ProgramOptions
from .rows import InputFile, RunOptions, start_over

SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)
expert_option = partial(click.option, cls=Option, heading="The guarantee")


@click.command(cls=Command)
@click.argument("program")
@click.argument("source", metavar="INPUT", type=FILE)
@expert_option(
    "--expert",
    required=True,
    metavar="WHO",
    help="A model's name, FILE.py:NAME, or a .csv or .xlsx sheet for a person to check.",
)
@expert_option(
    "--target",
    type=SHARE,
    default=0.95,
    metavar="SHARE",
    help="Of the rows that must have the expert's answer (default 0.95).",
)
@expert_option(
    "--certainty", type=SHARE, default=0.9, metavar="CHANCE", help="That they do (default 0.9)."
)
@expert_option("--seed", type=int, default=0, metavar="N", help="Decides which rows are audited.")
@expert_option("--expert-base-url", metavar="URL", help="As --base-url, for the expert's model.")
@expert_option("--expert-price", type=(float, float), metavar="IN OUT", help="As --price.")
@expert_option("--expert-param", multiple=True, metavar="NAME=VALUE", help="As --param.")
@export_option
@results_option(
    "--report", "reports", type=FILE, multiple=True, help="Write a .html or .json report."
)
@results_option(
    "-o", "--output", type=FILE, help="The checkpoint (default: INPUT.labels.jsonl, here)."
)
@resume_options
@prompt_options
@strategy_options
@match_option
@model_options
@fallback_option
@cache_option
@batch_api_option
@run_options
@input_options
def label(**options: Any) -> None:
    """Label a file, with a guaranteed share of right answers. Run it again to go on.

    The cheap --model answers every row. The expert answers a random audit, and then the rows that
    the cheap model cannot be trusted with. PROGRAM and INPUT are as for `manyways batch`.

    \b
    Examples:
      manyways label 'text -> spam: bool' rows.csv --model gpt-4o-mini \\
          --expert gpt-4o --export labels.csv --report report.html
      manyways label 'text -> spam: bool' rows.csv --model gpt-4o-mini \\
          --expert review.xlsx --target 0.98 --export labels.csv

    \b
    Exit codes:
      0 the guarantee holds      3 a fault stopped the run
      1 rows are waiting         4 the budget ran out
      2 a mistake in the set-up  130 interrupted
    """
    output = options["output"] or Path(f"{options['source'].stem}.labels.jsonl")
    run_command(lambda: pick(_LabelCommand, options, options=options, output=output).run())


@dataclass(kw_only=True)
class _LabelCommand:
    options: dict[str, Any]
    source: Path
    expert: str
    target: float
    certainty: float
    seed: int
    expert_base_url: str | None
    expert_price: tuple[float, float] | None
    expert_param: Sequence[str]
    output: Path
    exports: Sequence[Path]
    reports: Sequence[Path]
    restart: bool
    on_change: OnChange
    dry_run: bool

    def run(self) -> int:
        self._check_files()
        program = pick(ProgramOptions, self.options)
        cheap = program.load()
        self._run = RunOptions.of(self.options)
        expert = self._load_expert(cheap)
        modules = [cheap, expert] if isinstance(expert, Module) else [cheap]
        models = pick(ModelOptions, self.options)
        if models.model and isinstance(cheap, Predictor):
            models.logprobs = True  # One call has no other way to give a confidence.
        models.apply(modules, self._run.width)
        self._file = pick(InputFile, self.options, modules=modules)
        self._file.check()
        if self.dry_run:
            self._rehearse(cheap, expert)
            return 0
        self._run.connect()
        if self.restart:
            self._start_over()
        label_rows = partial(
            labelling.label,
            cheap,
            self._file,
            expert=expert,
            target=self.target,
            certainty=self.certainty,
            seed=self.seed,
            checkpoint=self.output,
            on_change=self.on_change,
            **self._run.arguments(),
        )
        return self._show(self._run.run(label_rows, program.home()))

    def _check_files(self) -> None:
        if self.output.suffix.lower() in (*export.SUFFIXES, ".xlsx"):
            raise ConfigurationError(
                f"-o is the checkpoint, in JSON lines. For a table, write --export {self.output}."
            )
        for path in self.exports:
            export.check_export(path)
        check_report_paths(self.reports)
        kept = [self.output, self.options["cache"], labelling.expert_checkpoint(self.output)]
        if labelling.is_sheet(self.expert):
            kept.append(Path(self.expert))
        check_outputs(self.source, kept, [*self.exports, *self.reports])

    def _load_expert(self, cheap: Module) -> Module | Path:
        is_program = self.expert.endswith(".py") or ".py:" in self.expert
        if labelling.is_sheet(self.expert) or is_program:
            if self.expert_base_url or self.expert_price or self.expert_param:
                raise ConfigurationError(
                    "--expert-base-url, --expert-price and --expert-param go with a model's name."
                )
            return load_named(self.expert) if is_program else Path(self.expert)
        if Path(self.expert).suffix.lower() in (".xls", ".ods", ".tsv", ".numbers"):
            raise ConfigurationError(f"A sheet must be .csv or .xlsx; got {self.expert}.")
        options = model_params(self.expert_param)
        options.update(price=self.expert_price, limits=limits_for(self._run.width))
        predictor = copy.copy(_answering_predictor(cheap))
        if self.expert_base_url:
            predictor.lm = LM(self.expert, base_url=self.expert_base_url, **options)
        else:
            predictor.lm = other_model(self.expert, self.options["base_url"], **options)
        return predictor

    def _start_over(self) -> None:
        """A person's sheet stays as it is."""
        for path in self.output, labelling.expert_checkpoint(self.output):
            if path.exists():
                start_over(Journal(path, FORMAT_VERSION))

    def _rehearse(self, cheap: Module, expert: Module | Path) -> None:
        rows = [row for row in self._file.rows() if isinstance(row, Row)]
        runs = [(cheap, self.output, "Rows for the cheap model")]
        if isinstance(expert, Module):
            path = labelling.expert_checkpoint(self.output)
            runs.append((expert, path, "Rows for the expert, at most"))
        for module, path, title in runs:
            saved = {}
            if not self.restart:
                saved = labelling.saved_results(module, rows, path, self.on_change)
            unsaved = [row for index, row in enumerate(rows) if index not in saved]
            judged = bool(self.options["judge"]) and module is cheap
            spend = SavedSpend(module)
            for index, result in saved.items():
                spend.add(rows[index], result.usage)
            report = dry_run.report(
                module, unsaved, self._run.budget, judged=judged, title=title, saved=spend
            )
            asyncio.run(report)
            click.echo()
        keys = [str(index) for index in range(len(rows))]
        audit = Audit(keys, [None] * len(rows), self.target, self.certainty, self.seed)
        click.echo(
            f"The audit has {len(audit.rows):,} rows. It decides how many more the expert gets."
        )

    def _show(self, labels: Labels) -> int:
        click.echo(labels)
        for path in self.exports:
            export.export(partial(lines_of, labels), path, self._file.headers)
        for path in self.reports:
            labels.save(path)
        if not (labels.waiting or self.exports):
            say("\nTo write the labels, run this again with --export FILE.csv. That sends nothing.")
        if any(was_cut_short(each) for each in labels if each.source == "waiting"):
            return OUT_OF_BUDGET
        return ROWS_FAILED if labels.waiting else 0


def _answering_predictor(program: Module) -> Predictor:
    """The part of a program that asks for its outputs, which the expert's model is asked too."""
    about = describe(program)
    for found in walk(program):
        own = found.description
        has_its_inputs = set(own.inputs or ()) == set(about.inputs or ())
        has_its_outputs = own.outputs.keys() - {"reasoning"} == about.outputs.keys() - {"reasoning"}
        if isinstance(found.part, Predictor) and has_its_inputs and has_its_outputs:
            return found.part
    raise ConfigurationError(
        "The program has no one signature to ask the expert's model with. Write the expert in "
        "Python too, and pass --expert FILE.py:NAME."
    )
