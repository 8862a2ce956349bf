"""One run of `manyways batch`."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._datasets import export
from .._datasets.checkpoint import Checkpoint, Entry
from .._datasets.fingerprint import OnChange
from .._datasets.forecast import from_cache, uses_cache
from .._datasets.journal import Journal
from .._datasets.lines import FORMAT_VERSION
from .._datasets.runner import ROWS_AT_ONCE, RowsJob, run
from .._datasets.source import Source
from .._details import details
from .._errors import BudgetExceeded, ConfigurationError, Error, InputError, Paused
from .._protocols import Json
from .._runtime.budget import Budget, spent
from .._runtime.row import Row
from .._runtime.scope import context, current
from .._text import error_text, to_json
from . import dry_run
from .console import OUT_OF_BUDGET, ROWS_FAILED, say, stop_gently
from .input_file import InputFile
from .models import ModelOptions
from .options import budget_from, check_outputs, pick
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
    on_change: OnChange
    approve: Sequence[str]
    decline: Sequence[str]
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
        self._file = pick(InputFile, self.options, modules=[module])
        # Counting reads it through once, so that a broken file costs nothing.
        if not len(self._file):
            raise InputError(f"{self.source} has no rows.")
        self._file.check_columns()
        self._module = module
        if self.dry_run:
            self._rehearse(budget)
            return 0
        assert self.output
        if self.export_only:
            self._save_cached_rows(self.output)
            self._export(self.output)
            return 0
        return self._run_and_export(self.output, budget)

    def _run_and_export(self, output: Path, budget: Budget) -> int:
        self._placement.connect()
        if self.restart:
            start_over(Journal(output, FORMAT_VERSION))
        try:
            code = asyncio.run(self._run_rows(budget))
        except Error as error:
            if not isinstance(error, ConfigurationError | InputError):
                with contextlib.suppress(Error):  # the first fault is the one to report
                    self._export(output)
            raise
        self._export(output)
        return code

    def _checkpoint(self, output: Path, on_change: OnChange, read_only: bool = True) -> Checkpoint:
        every_row = Source(self._file, []).again
        return Checkpoint(output, self._module, on_change, every_row, read_only=read_only)

    def _export(self, output: Path) -> None:
        def lines() -> Iterator[Json]:
            with self._checkpoint(output, "keep") as checkpoint:
                yield from export.lines_for(self._file.rows(), checkpoint)

        for path in self.exports:
            export.export(lines, path, self._file.headers)

    def _unsaved(self, checkpoint: Checkpoint) -> Iterator[tuple[Entry, Row]]:
        for index, row in enumerate(self._file.rows()):
            entry = checkpoint.claim(index, None if isinstance(row, InputError) else row)
            if isinstance(row, Row) and not checkpoint.restore(entry, row):
                yield entry, row

    def _save_cached_rows(self, output: Path) -> None:
        async def save(checkpoint: Checkpoint) -> None:
            for entry, row in self._unsaved(checkpoint):
                result = await from_cache(self._module, entry.index, row)
                if result:
                    await checkpoint.save(entry, result)

        if uses_cache(self._module):
            with self._checkpoint(output, self.on_change, read_only=False) as checkpoint:
                asyncio.run(save(checkpoint))
                checkpoint.tidy(rest_is_gone=False)

    def _rehearse(self, budget: Budget) -> None:
        with contextlib.ExitStack() as stack:
            rows: Iterable[Row] = (row for row in self._file.rows() if isinstance(row, Row))
            if self.output and self.output.exists() and not self.restart:
                checkpoint = stack.enter_context(self._checkpoint(self.output, self.on_change))
                rows = (row for _, row in self._unsaved(checkpoint))
            judges = bool(self.options["judge"])
            asyncio.run(dry_run.report(self._module, rows, budget, judges))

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
        is_missing = self.output and not self.output.exists() and not self.options["cache"]
        if self.export_only and is_missing:
            raise ConfigurationError(f"There are no results to export at {self.output}.")
        for path in self.exports:
            export.check_export(path)
        check_outputs(self.source, [self.output, self.options["cache"]], self.exports)

    async def _run_rows(self, budget: Budget) -> int:
        job = RowsJob(
            self._module,
            self._file,
            self.concurrency,
            checkpoint=self.output,
            progress=not self.quiet,
            max_errors=self.max_errors,
            patience=self.patience,
            on_change=self.on_change,
            decisions=dict.fromkeys(self.approve, True) | dict.fromkeys(self.decline, False),
            is_whole=self.limit is None,
        )
        failed = 0
        paused = 0
        out_of_budget = False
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
                            for call in result.error.calls:
                                say(f"  {call.id}: {call.tool} {to_json(call.args):.300}")
                    elif result.error is not None:
                        failed += 1
                        if failed <= _ERRORS_SHOWN:
                            say(f"Row {result.index} failed: {error_text(result.error, 300)}")
        if paused:
            say(
                f"The paused rows' calls are in {self.output}. Run the same command with "
                "--approve ID or --decline ID for each."
            )
        if out_of_budget:
            say("The budget ran out. Run the same command to spend it again on the rest.")
        elif failed:
            say(f"The errors are in {self.output}. Run the same command to retry those rows.")
        return OUT_OF_BUDGET if out_of_budget else ROWS_FAILED if failed or paused else 0


def start_over(journal: Journal) -> None:
    with journal:
        if journal.start_over():
            say(f"The earlier results were moved to {journal.replaced_path.name}.")
