"""One run of `manyways batch`."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._datasets import export
from .._datasets.cells import changed_columns, record
from .._datasets.checkpoint import report_set_aside
from .._datasets.inputs import inputs_from
from .._datasets.journal import Journal
from .._datasets.lines import is_kept
from .._datasets.runner import ROWS_AT_ONCE, Job, run
from .._details import details
from .._errors import BudgetExceeded, ConfigurationError, Error, InputError, Paused
from .._modules.description import describe
from .._modules.module import Module
from .._runtime.budget import Budget, spent
from .._runtime.scope import context, current
from .._text import error_text
from . import dry_run
from .console import OUT_OF_BUDGET, ROWS_FAILED, say, stop_gently
from .input_file import InputFile, refuse_to_overwrite
from .models import ModelOptions
from .options import budget_from, pick
from .placement import Placement
from .programs import ProgramOptions

_ERRORS_SHOWN = 3


@dataclass(kw_only=True)
class BatchJob:
    options: dict[str, Any]
    source: Path
    output: Path | None
    exports: Sequence[Path]
    export_only: bool
    restart: bool
    dry_run: bool
    limit: int | None
    concurrency: int | None
    max_errors: int | None
    patience: float
    quiet: bool

    def run(self) -> int:
        self._check_files()
        module = pick(ProgramOptions, self.options).load()
        pick(ModelOptions, self.options).apply([module], self.concurrency or ROWS_AT_ONCE)
        budget = budget_from(self.options)
        self._placement = pick(Placement, self.options)
        self._placement.check(budget)
        self._fields = describe(module).inputs
        self._file = pick(InputFile, self.options, modules=[module])
        # Read it through once, so that a broken file costs nothing.
        total = sum(1 for _ in self._file.rows())
        self._file.check_columns()
        if not total:
            raise InputError(f"{self.source} has no rows.")
        if self.dry_run:
            judged = bool(self.options["judge"])
            asyncio.run(dry_run.report(module, self._inputs_to_run(), budget, judged))
            return 0
        assert self.output
        if self.export_only:
            with Journal(self.output) as journal:
                self._export(journal)
            return 0
        return self._run_and_export(module, self.output, total, budget)

    def _run_and_export(self, module: Module, output: Path, total: int, budget: Budget) -> int:
        self._placement.connect()
        if self.restart:
            start_over(Journal(output))
        try:
            code = asyncio.run(self._run_rows(module, total, budget))
        except Error as error:
            if not isinstance(error, ConfigurationError | InputError):
                with contextlib.suppress(Error):  # the first fault is the one to report
                    self._finish(output, total)
            raise
        self._finish(output, total)
        return code

    def _finish(self, output: Path, total: int) -> None:
        with Journal(output) as journal:
            if self.limit is None:
                journal.forget_from(total)
                report_set_aside(journal, journal.compact())
            self._export(journal)

    def _export(self, journal: Journal) -> None:
        for path in self.exports:
            export.export(
                lambda: export.lines_for(self._file.rows(), journal, self._fields),
                path,
                self._file.headers,
            )

    def _check_files(self) -> None:
        if self.output is None and not self.dry_run:
            raise ConfigurationError("Name a file for the results with -o, such as -o out.jsonl.")
        if self.output and self.output.suffix.lower() in (*export.SUFFIXES, ".xlsx"):
            raise ConfigurationError(
                f"-o is written as JSON lines. Write -o {self.output.with_suffix('.jsonl')}, and "
                "add --export with a .csv or .parquet file for a table."
            )
        if self.export_only and (self.restart or self.dry_run or not self.exports):
            raise ConfigurationError("--export-only needs --export, and no --restart or --dry-run.")
        if self.export_only and self.output and not self.output.exists():
            raise ConfigurationError(f"There are no results to export at {self.output}.")
        for path in self.exports:
            export.check_export(path)
        for path in filter(None, (self.output, *self.exports)):
            refuse_to_overwrite(self.source, path)

    def _inputs_to_run(self) -> Iterator[dict[str, Any]]:
        with contextlib.ExitStack() as stack:
            journal = None
            if self.output and self.output.exists() and not self.restart:
                journal = stack.enter_context(Journal(self.output))
            for index, row in enumerate(self._file.rows()):
                if isinstance(row, InputError):
                    continue
                line = journal.get(index) if journal else None
                if line and is_kept(line) and not changed_columns(line, record(row), self._fields):
                    continue
                with contextlib.suppress(InputError):
                    yield inputs_from(row, self._fields)

    async def _run_rows(self, module: Module, total: int, budget: Budget) -> int:
        job = Job(
            module,
            self._file.rows(),
            self.concurrency,
            checkpoint=self.output,
            progress=not self.quiet,
            max_errors=self.max_errors,
            patience=self.patience,
            total=total,
        )
        failed, paused, out_of_budget = 0, 0, False
        home = pick(ProgramOptions, self.options).home()
        with context(budget=budget), stop_gently(job.backlog.stop):
            async with self._placement.of(job, home), run(job) as results:
                async for result in results:
                    pred = result.prediction
                    cut_short = pred is not None and details(pred).stop_reason == "budget"
                    if cut_short or isinstance(result.error, BudgetExceeded):
                        out_of_budget = True
                        if spent(current().accounts):
                            job.backlog.close()
                    elif isinstance(result.error, Paused):
                        paused += 1
                        if paused <= _ERRORS_SHOWN:
                            say(f"Row {result.index} is paused. {result.error}")
                    elif result.error is not None:
                        failed += 1
                        if failed <= _ERRORS_SHOWN:
                            say(f"Row {result.index} failed: {error_text(result.error, 300)}")
        if paused:
            say(
                f"The paused rows' calls and states are in {self.output}. Pass them to the "
                "agent's resume method; running this command again leaves them paused."
            )
        if out_of_budget:
            say("The budget ran out. Run the same command to spend it again on the rest.")
        elif failed:
            say(f"The errors are in {self.output}. Run the same command to retry those rows.")
        return OUT_OF_BUDGET if out_of_budget else ROWS_FAILED if failed or paused else 0


def start_over(journal: Journal) -> None:
    with journal:
        journal.forget_from(0)
        if journal.compact():
            say(f"The earlier results were moved to {journal.replaced_path.name}.")
