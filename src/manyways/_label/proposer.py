"""The cheap module's pass over the rows, and what later runs must remember of it."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from .._datasets.fingerprint import Fingerprint
from .._datasets.lines import usage_from, usage_to
from .._datasets.row_call import was_cut_short
from .._datasets.runner import RowsJob, run
from .._details import details
from .._errors import BudgetExceeded, ConfigurationError, Error
from .._jsonable import json_or_repr
from .._modules.description import describe
from .._modules.module import as_module
from .._protocols import Json
from .._result import Result
from .._runtime.row import Row
from .._text import error_text, fold_name
from .audit import Audit
from .cells import is_same, to_cell
from .outcome import Outcome, is_unfinished
from .sheet import Review, write_whole

FORMAT = 1
# This many rows run first, to see whether the cheap module gives a confidence.
_TRIAL_ROWS = 8


@dataclass
class _Record:
    """What a later run must know of the audit. It is kept in NAME.audit."""

    seed: int
    # How many times the cheap answers have been made again by another program.
    redraws: int = 0
    # The programs that made the cheap answers.
    programs: list[str] = field(default_factory=list)
    # The error and usage of each failed row that the expert has answered instead, by its digest.
    given_up: dict[str, Json] = field(default_factory=dict)
    # The `confidence` and proposed `cells` of each audited row that the expert was shown, by its
    # key, and whether it `is_wrong` if that is known.
    audited: dict[str, Json] = field(default_factory=dict)
    format: int = FORMAT


class Proposer:
    """Runs the cheap module, and names each row and the audit in a way that reruns keep.

    Attributes:
        inputs: The cells of each row that the module reads.
        keys: The name of each row, once it has run.
        is_redrawn: Whether this run has replaced the answers that an earlier audit was about.
    """

    def __init__(self, job: RowsJob, seed: int, sheet: Path | None) -> None:
        names = describe(as_module(job.module)).inputs
        self.inputs = [{str(name): row.get(name) for name in names or row} for row in job.rows]
        self.keys: list[str] = []
        self.is_redrawn = False
        self._job = job
        self._sheet = sheet
        self._checkpoint = Path(job.checkpoint).expanduser() if job.checkpoint else None
        # The record is beside both files, so that it outlives a new name for either.
        self._record_paths = [Path(f"{path}.audit") for path in (sheet, self._checkpoint) if path]
        self._record = _Record(seed)
        self._digests = [_digest(cells) for cells in self.inputs]

    @property
    def seed(self) -> str:
        return f"{self._record.seed}.{self._record.redraws}"

    async def run(self) -> list[Result]:
        await anyio.to_thread.run_sync(self._prepare)
        proposals = await self._propose()
        self.keys = self._keys(proposals)
        await anyio.to_thread.run_sync(self._note_programs, proposals)
        return proposals

    def _prepare(self) -> None:
        self._fingerprint = Fingerprint(self._job.module)
        path = self._checkpoint
        self._is_first_run = not (path and path.is_file() and path.stat().st_size)
        stored = [path for path in self._record_paths if path.exists()]
        if not stored:
            return
        seed = self._record.seed
        self._record = _read_record(stored[0])
        if seed != self._record.seed and self._sheet and self._sheet.exists():
            raise ConfigurationError(
                f"The audit in {self._sheet} was drawn with seed={self._record.seed}. Drawing "
                "again after seeing it would void the guarantee, so keep that seed."
            )
        self._record.seed = seed
        if self._is_first_run or not any(map(self._fingerprint.matches, self._record.programs)):
            self._record.given_up = {}

    async def _propose(self) -> list[Result]:
        trial = _Trial()

        async def around(index: int, row: Row, call: Callable[[], Awaitable[Result]]) -> Result:
            if failure := self._record.given_up.get(self._digests[index]):
                return Result(index=index, inputs=row, error=Error(failure["error"]))
            return await trial.run(call)

        try:
            results = await results_of(replace(self._job, around=around), trial.note)
            if not any(is_unfinished(result) for result in results):
                trial.conclude(results)
        except ConfigurationError:
            # Or the mended program would be refused for having changed, to protect a few rows.
            if trial.has_failed and self._is_first_run and self._checkpoint:
                await anyio.to_thread.run_sync(self._checkpoint.unlink)
            raise
        for index, digest in enumerate(self._digests):
            if results[index].error and digest in self._record.given_up:
                usage = usage_from(self._record.given_up[digest]["usage"])
                results[index] = replace(results[index], usage=usage)
        return results

    def _keys(self, proposals: list[Result]) -> list[str]:
        """A name for each row. Those with equal inputs are numbered, whatever their order."""
        counts = Counter(self._digests)

        def order(index: int) -> tuple[Any, ...]:
            result = proposals[index]
            answer = json.dumps(json_or_repr(result.prediction))
            return -(confidence_of(result) or 0), answer, _digest(self._job.rows[index])

        keys = [f"r{digest}" for digest in self._digests]
        repeated = [index for index, digest in enumerate(self._digests) if counts[digest] > 1]
        seen = Counter[str]()
        for index in sorted(repeated, key=order):
            name = keys[index]
            seen[name] += 1
            if seen[name] > 1:
                keys[index] = f"{name}-{seen[name]}"
        return keys

    def _note_programs(self, proposals: list[Result]) -> None:
        """Draw a new audit if another program has replaced the answers that the last one saw."""
        programs = {result.program for result in proposals if result.program}
        matches = self._fingerprint.matches
        if not all(name in programs or matches(name) for name in self._record.programs):
            self.is_redrawn = True
            self._record.redraws += 1
            self._record.audited = {}
        self._record.programs = sorted(programs)
        self._save_record()

    def count_removed(self, audit: Audit, review: Review | None = None) -> None:
        """Taking out the rows that the expert corrected must not flatter the audit.

        The rest of the file has more like them, so each still counts as a disagreement.
        """
        keys = set(self.keys)
        if keys.isdisjoint(self._record.audited):
            self._record.audited = {}  # That audit was of another file.
        for key, was in self._record.audited.items():
            if key in keys:
                continue
            if review and key in review.removed:
                now = review.removed[key]
                same = [is_same(now[name], was["cells"].get(name, "")) for name in now]
                was["is_wrong"] = not all(same)
            # A line that was deleted from the sheet before we read it may have been a wrong one.
            if was.setdefault("is_wrong", bool(review and review.numbers)):
                audit.removed.append(was["confidence"])

    def remember(self, outcome: Outcome) -> None:
        """Save today's audit, beside the rows of earlier ones that have left the file."""
        keys = set(self.keys)
        audited = {key: was for key, was in self._record.audited.items() if key not in keys}
        for index in outcome.answered.union(outcome.sheet_rows).intersection(outcome.audit.rows):
            confidence = outcome.audit.confidences[index]
            if confidence is None:
                continue
            pred = outcome.proposals[index].prediction
            cells = {name: to_cell(value) for name, value in pred or () if name != "reasoning"}
            audited[self.keys[index]] = {"confidence": confidence, "cells": cells}
            if index in outcome.answered:
                audited[self.keys[index]]["is_wrong"] = index in outcome.wrong
        self._record.audited = audited
        if not outcome.waiting:
            self._give_up_failures(outcome.proposals)
        self._save_record()

    def _give_up_failures(self, proposals: list[Result]) -> None:
        """Stop retrying the cheap module's failures, now that the expert has answered them all.

        Were we to stop for each as it is answered, the ranking would depend on the draw.
        """
        for result in proposals:
            if result.error:
                text = f"It failed in an earlier run, with {error_text(result.error, 300)}"
                failure = {"error": text, "usage": usage_to(result.usage)}
                self._record.given_up.setdefault(self._digests[result.index], failure)

    def _save_record(self) -> None:
        for path in self._record_paths:
            try:
                write_whole(path, json.dumps(asdict(self._record), indent=1).encode())
            except OSError as error:
                raise Error(f"Cannot write {path}: {error.strerror or error}.") from None


class _Trial:
    """Holds the other rows back until the first few have shown that there is a confidence."""

    def __init__(self) -> None:
        self.has_failed = False
        self._is_proven = False
        self._is_over = anyio.Event()
        self._started = 0
        self._finished = 0
        self._without = 0

    async def run(self, call: Callable[[], Awaitable[Result]]) -> Result:
        self._started += 1
        if self._started > _TRIAL_ROWS and not self._is_over.is_set():
            await self._is_over.wait()
        if self._without >= _TRIAL_ROWS and not self._is_proven:
            raise self._failure()
        result = await call()
        self.note(result)
        if result.error is None and not was_cut_short(result) and confidence_of(result) is None:
            self._without += 1
        self._finished += 1
        if self._finished == _TRIAL_ROWS:
            self._is_over.set()
        return result

    def note(self, result: Result) -> None:
        if confidence_of(result) is not None:
            self._is_proven = True
            self._is_over.set()

    def conclude(self, results: Sequence[Result]) -> None:
        if self._is_proven:
            return
        if any(result.error is None for result in results):
            raise self._failure()
        first = results[0].error
        assert first
        raise Error(f"Every row failed, the first with {error_text(first, 300)}") from first

    def _failure(self) -> ConfigurationError:
        self.has_failed = True
        return ConfigurationError(
            "The cheap module gives no confidence, so its answers cannot be ranked. Give its model "
            'logprobs=True, or use a decision model (api="decisions"). If its provider has '
            "neither, wrap it in mw.Vote (--strategy vote)."
        )


async def results_of(job: RowsJob, note: Callable[[Result], None] | None = None) -> list[Result]:
    """One for each row, including those that a spent budget never started."""
    found: dict[int, Result] = {}
    try:
        async with run(job) as results:
            async for result in results:
                found[result.index] = result
                if note:
                    note(result)
    except Exception as error:
        vars(error)["results"] = [found[index] for index in sorted(found)]
        raise
    spent = BudgetExceeded("The budget ran out before this row.")
    return [
        found.get(index) or Result(index=index, inputs=row, error=spent)
        for index, row in enumerate(job.rows)
    ]


def confidence_of(result: Result) -> float | None:
    if result.prediction is None or was_cut_short(result):
        return None
    confidence = details(result.prediction).confidence
    return None if confidence is None or math.isnan(confidence) else confidence


def _digest(cells: Mapping[str, Any]) -> str:
    """Sheets store it, so it must never change. It is the same for 5 as for a CSV file's "5"."""
    texts = []
    for name, cell in cells.items():
        if isinstance(cell, float) and cell.is_integer():
            cell = int(cell)
        value = cell if type(cell) is str else json_or_repr(cell)
        if value not in (None, ""):
            text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
            texts.append([fold_name(name), text])
    return hashlib.blake2b(json.dumps(sorted(texts)).encode(), digest_size=8).hexdigest()


def _read_record(path: Path) -> _Record:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ConfigurationError(f"{path} is from a later release. Upgrade manyways.")
        return _Record(**data)
    except (OSError, ValueError, TypeError, KeyError):
        raise ConfigurationError(f"{path} is not the record of an audit. Move it away.") from None
