"""manyways batch."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from .._datasets import export
from .._datasets.checkpoint import Checkpoint, Entry
from .._datasets.fingerprint import OnChange
from .._datasets.forecast import SavedSpend, from_cache, uses_cache
from .._datasets.journal import Journal
from .._datasets.lines import FORMAT_VERSION
from .._datasets.row_call import details_of, was_cut_short
from .._datasets.rows import Source
from .._datasets.runner import as_completed
from .._errors import ConfigurationError, Error, InputError, Paused
from .._protocols import Json
from .._result import Result
from .._runtime.row import Row
from .._text import error_text, to_json
from . import dry_run
from .console import OUT_OF_BUDGET, ROWS_FAILED, run_command, say
from .models import ModelOptions
from .options import (
    FILE,
    Command,
    batch_api_option,
    cache_option,
    check_outputs,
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

_ERRORS_SHOWN = 3
_NO_LOGPROBS = "If its model sends no log-probabilities, use --strategy vote instead."


@click.command(cls=Command)
@click.argument("program")
@click.argument("source", metavar="INPUT", type=FILE)
@results_option("-o", "--output", type=FILE, help="The results, one JSON line a row.")
@export_option
@results_option("--export-only", is_flag=True, help="Export the results so far, and run nothing.")
@resume_options
@results_option("--approve", multiple=True, metavar="ID", help="Let this paused tool call run.")
@results_option("--decline", multiple=True, metavar="ID", help="Go on without this paused call.")
@prompt_options
@strategy_options
@match_option
@model_options
@fallback_option
@cache_option
@batch_api_option
@run_options
@input_options
def batch(**options: Any) -> None:
    """Run a program over the rows of a file. Run it again to resume.

    PROGRAM is a signature, `chat` for free text, FILE.py:NAME, package.module:NAME, or a FILE.py
    that `tune` wrote. INPUT is JSONL, JSON, CSV, TSV, XLSX or Parquet.

    \b
    Examples:
      manyways batch job.py:solve rows.csv -o out.jsonl --rpm 500
      manyways batch 'text -> topic' rows.csv --model gpt-6-luna --dry-run
      manyways batch 'text -> topic' rows.csv --model gpt-6-luna -o out.jsonl \\
          --strategy vote -n 9 --budget-cost 5 --export out.csv

    \b
    Exit codes:
      0 every row is done        3 a fault stopped the run
      1 rows failed or paused    4 the budget ran out
      2 a mistake in the set-up  130 interrupted
    """
    run_command(lambda: pick(_BatchCommand, options, options=options).run())


@dataclass(kw_only=True)
class _BatchCommand:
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

    def run(self) -> int:
        self._check_files()
        self._program = pick(ProgramOptions, self.options)
        self._module = self._program.load()
        self._run = RunOptions.of(self.options)
        pick(ModelOptions, self.options).apply([self._module], self._run.width)
        self._file = pick(InputFile, self.options, modules=[self._module])
        self._file.check()
        if self.dry_run:
            self._rehearse()
            return 0
        assert self.output
        if self.export_only:
            self._save_cached_rows(self.output)
            self._export(self.output)
            return 0
        return self._run_and_export(self.output)

    def _run_and_export(self, output: Path) -> int:
        self._run.connect()
        if self.restart:
            start_over(Journal(output, FORMAT_VERSION))
        try:
            code = self._run.run(
                self._run_rows, self._program.home(), is_whole=not self._file.limit
            )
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

    def _unsaved(
        self, checkpoint: Checkpoint, saved: SavedSpend | None = None
    ) -> Iterator[tuple[Entry, Row]]:
        """The rows that are still to run. What this program's other rows spent goes to `saved`."""
        for index, row in enumerate(self._file.rows()):
            if isinstance(row, InputError):
                checkpoint.claim(index, None)
                continue
            entry = checkpoint.claim(index, row)
            result = checkpoint.restore(entry, row)
            if result is None:
                yield entry, row
            elif saved is not None and result.program == checkpoint.fingerprint.name:
                saved.add(row, result.usage)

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

    def _rehearse(self) -> None:
        saved = SavedSpend(self._module)
        with contextlib.ExitStack() as stack:
            rows: Iterable[Row] = (row for row in self._file.rows() if isinstance(row, Row))
            if self.output and self.output.exists() and not self.restart:
                checkpoint = stack.enter_context(self._checkpoint(self.output, self.on_change))
                rows = (row for _, row in self._unsaved(checkpoint, saved))
            judged = bool(self.options["judge"])
            budget = self._run.budget
            asyncio.run(dry_run.report(self._module, rows, budget, judged=judged, saved=saved))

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

    async def _run_rows(self) -> int:
        failed = 0
        paused = 0
        out_of_budget = False
        wants_confidence = self.options["logprobs"]
        running = as_completed(
            self._module,
            self._file,
            checkpoint=self.output,
            on_change=self.on_change,
            decisions=dict.fromkeys(self.approve, True) | dict.fromkeys(self.decline, False),
            **self._run.arguments(),
        )
        async with running as results:
            async for result in results:
                if was_cut_short(result):
                    out_of_budget = True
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
                elif wants_confidence and _lacks_confidence(result):
                    wants_confidence = False
                    say(f"Warning: row {result.index} has no confidence. {_NO_LOGPROBS}")
        if paused:
            say(
                f"The paused rows' calls are in {self.output}. Run the same command with "
                "--approve ID or --decline ID for each."
            )
        if out_of_budget:
            say("The budget ran out. Run the same command to spend it again on the rest.")
            return OUT_OF_BUDGET
        if failed:
            say(f"The errors are in {self.output}. Run the same command to retry those rows.")
        return ROWS_FAILED if failed or paused else 0


def _lacks_confidence(result: Result) -> bool:
    if result.restored:
        return False
    found = details_of(result)
    return found.confidence is None and not found.stage  # The last stage needs none.
