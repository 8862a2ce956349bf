"""label: a cheap module answers every row, and an expert audits it and answers the rest."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync

from .._checks import number, whole_number
from .._datasets.checkpoint import Checkpoint
from .._datasets.fingerprint import OnChange, check_on_change
from .._datasets.program import Inventory, program_name
from .._datasets.readers import FileRows
from .._datasets.row_call import was_cut_short
from .._datasets.rows import Source, required_inputs
from .._datasets.runner import RowsJob
from .._engine.answers import answer_of
from .._engine.reward import check_function
from .._errors import ConfigurationError, InputError
from .._modules.description import describe
from .._modules.module import Module, ModuleLike, as_module
from .._prediction import Prediction
from .._prompting.messages import is_chat
from .._protocols import is_model
from .._result import Result
from .._runtime.rank import Backlog
from .._runtime.row import Row
from .._signature.fields import Field
from .._usage import add_up
from .audit import Audit
from .cells import is_same, to_cell
from .labels import Labels
from .outcome import Outcome
from .proposer import Proposer, confidence_of, is_unfinished, results_of
from .sheet import SUFFIXES, Item, Review, Sheet, check_outputs


async def label(
    cheap: ModuleLike,
    rows: Any,
    *,
    expert: ModuleLike | str | os.PathLike[str],
    target: float = 0.95,
    certainty: float = 0.9,
    key: Callable[[Any], Any] | None = None,
    seed: int = 0,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: OnChange = "error",
    decisions: Mapping[str, bool | str | None] | None = None,
) -> Labels:
    """Label every row, so that at least `target` of them have the expert's answer.

    The cheap module answers each row. The expert answers a random audit, which shows how far down
    the cheap module's confidence can be trusted, and then the rows below that cut. A row on which
    the cheap module fails, or gives no confidence, also goes to the expert.

    The guarantee holds however poor the confidences are. It is about these rows as a whole, and
    not about any one label. It does not survive trying seeds until the audit looks good.

    Args:
        cheap: A module that gives a confidence: a predictor with `logprobs=True`, one on a decision
            model, or a `Vote`.
        rows: The rows, as for `batch`. They are all held in memory.
        expert: A module whose answers count as right. Or the path of a `.csv` or `.xlsx` sheet,
            which is written for a person to check; call again when they have.
        target: The share of all the rows that must have the expert's answer.
        certainty: The chance that they do.
        key: A function from a prediction to what must agree, as for `Vote`.
        seed: It decides which rows are audited.
        concurrency: The most rows that run at the same time, as for `batch`.
        checkpoint: A file that keeps the cheap answers, such as `labels.jsonl`. An expert module's
            are kept beside it, in `labels.expert.jsonl`. With a sheet, the default is a file beside
            the sheet.
        progress: Whether to show progress, as for `batch`.
        max_errors: Stop once this many rows have failed, for either module.
        patience: The seconds to wait for a provider's outage to end before stopping.
        on_change: What to do with saved rows if either program has changed, as for `batch`. If the
            cheap answers are made again, a new audit is drawn, since the change may have been made
            to suit the old one.
        decisions: Continues paused rows, as for `batch`.
    """
    _check_share("target", target, "0.95")
    _check_share("certainty", certainty, "0.9")
    whole_number("seed", seed, least=0)
    check_on_change(on_change)
    if key is not None:
        check_function("key", key, "pred")
    cheap = as_module(cheap, "cheap")
    reviewer = _as_expert(expert)
    job = RowsJob(
        cheap,
        await _all_rows(rows, cheap, reviewer),
        concurrency,
        checkpoint=_checkpoint_for(checkpoint, reviewer),
        progress=progress,
        max_errors=max_errors,
        patience=patience,
        on_change=on_change,
        decisions=decisions,
    )
    labelling = _Labelling(job, reviewer, key, seed)
    outcome = await labelling.run(float(target), float(certainty))
    if isinstance(rows, FileRows):
        outcome.input_file = rows.options.path
        outcome.headers = rows.options.headers
    return Labels(outcome)


def expert_checkpoint(checkpoint: str | os.PathLike[str]) -> Path:
    path = Path(checkpoint).expanduser()
    return path.with_name(f"{path.stem}.expert{path.suffix}")


def is_sheet(name: str | os.PathLike[str]) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def saved_results(
    module: Module, rows: list[Row], path: Path, on_change: OnChange
) -> dict[int, Result]:
    """The rows that a checkpoint holds an answer for, by index. It changes nothing in the file."""
    found: dict[int, Result] = {}
    if not path.exists():
        return found
    with Checkpoint(path, module, on_change, lambda: rows, read_only=True) as checkpoint:
        for index, row in enumerate(rows):
            result = checkpoint.restore(checkpoint.claim(index, row), row)
            if result and result.error is None:
                found[index] = result
    return found


def _check_share(name: str, value: float, example: str) -> None:
    if not 0 < number(name, value) < 1:
        raise ConfigurationError(
            f"{name} must be above 0 and below 1, such as {example}; got {value!r}."
        )


def _as_expert(expert: Any) -> Module | Sheet:
    if isinstance(expert, str | os.PathLike) and is_sheet(expert):
        return Sheet(Path(expert).expanduser())
    if isinstance(expert, str | os.PathLike) or is_model(expert):
        raise ConfigurationError(
            "expert must be a module, such as mw.Predict(signature, lm=mw.LM(name)), or the path "
            f"of a .csv or .xlsx sheet for a person; got {expert!r}."
        )
    return as_module(expert, "expert")


def _checkpoint_for(given: str | os.PathLike[str] | None, expert: Module | Sheet) -> Path | None:
    if given is not None:
        return Path(given).expanduser()
    if isinstance(expert, Sheet):
        # A person takes days, and the proposed labels must be the same ones when they are done.
        return expert.path.with_suffix(".cheap.jsonl")
    return None


async def _all_rows(rows: Any, cheap: Module, expert: Module | Sheet) -> list[Row]:
    """The guarantee is about every row, so one that cannot be read stops the run at the start."""
    modules = [cheap] if isinstance(expert, Sheet) else [cheap, expert]
    source = Source(rows, required_inputs(*modules))
    found = []
    try:
        await source.check_columns()
        while (row := await source.next()) is not None:
            if isinstance(row, InputError):
                raise row
            found.append(row)
    finally:
        await source.aclose()
    if not found:
        raise InputError("There are no rows to label.")
    return found


class _Labelling:
    """One call of `label`. Rows are known by their index."""

    def __init__(
        self, job: RowsJob, expert: Module | Sheet, key: Callable[[Any], Any] | None, seed: int
    ) -> None:
        self._job = job
        self._cheap = as_module(job.module)
        self._rows: list[Row] = job.rows
        self._expert = expert
        self._key = key
        self._checkpoint = Path(job.checkpoint) if job.checkpoint else None
        self._proposer = Proposer(job, seed, expert.path if isinstance(expert, Sheet) else None)
        # The cheap module's result for each row, and the expert's for those that it was given.
        self._proposals: list[Result] = []
        self._answers: dict[int, Result] = {}
        # The audited rows on which the two disagree.
        self._wrong: set[int] = set()

    async def run(self, target: float, certainty: float) -> Outcome:
        await run_sync(self._check_expert)
        self._proposals = await self._proposer.run()
        keys = self._proposer.keys()
        confidences = [confidence_of(result) for result in self._proposals]
        audit = Audit(keys, confidences, target, certainty, self._proposer.seed)
        # The ranking is not known until every row is in it.
        unfinished = [result.index for result in self._proposals if is_unfinished(result)]
        numbers = {}
        if isinstance(self._expert, Sheet):
            numbers = await self._ask_person(self._expert, audit, keys, may_add=not unfinished)
        else:
            await self._ask_model(self._expert, audit, may_send=not unfinished)
        waiting = unfinished or [i for i in self._wanted(audit) if not self._is_answered(i)]
        if not waiting:
            await run_sync(self._proposer.give_up_failures)
        return Outcome(
            cheap=self._cheap,
            expert=self._expert.path if isinstance(self._expert, Sheet) else self._expert,
            cheap_name=await run_sync(_name_of, self._cheap),
            expert_name=await run_sync(_name_of, self._expert),
            audit=audit,
            proposals=self._proposals,
            confidences=confidences,
            answers=self._answers,
            answered=set(filter(self._is_answered, self._answers)),
            wrong=self._wrong,
            is_ranked=not unfinished,
            waiting=waiting,
            sheet_rows=numbers,
            is_redrawn=self._proposer.is_redrawn,
            is_saved=self._checkpoint is not None,
        )

    def _check_expert(self) -> None:
        """Find what is wrong with the expert's file before anything is sent."""
        if isinstance(self._expert, Sheet):
            check_outputs(describe(self._cheap).outputs)
            self._expert.check()
        else:
            self._saved_answers(self._expert, [])

    def _is_answered(self, index: int) -> bool:
        result = self._answers.get(index)
        return result is not None and result.error is None and not was_cut_short(result)

    def _wanted(self, audit: Audit) -> list[int]:
        """The rows that the expert is known to have to answer."""
        if isinstance(self._expert, Sheet) and not all(map(self._is_answered, audit.rows)):
            return audit.rows
        return audit.for_expert(self._wrong)

    async def _compare(self, audit: Audit, proposed: Callable[[int], Prediction | None]) -> None:
        self._wrong = set()
        for index in audit.rows:
            if self._is_answered(index) and self._proposals[index].error is None:
                theirs = await answer_of(self._answers[index].prediction, self._key)
                if theirs != await answer_of(proposed(index), self._key):
                    self._wrong.add(index)

    async def _ask_model(self, expert: Module, audit: Audit, *, may_send: bool) -> None:
        def proposed(index: int) -> Prediction | None:
            return self._proposals[index].prediction

        asked: dict[int, None] = {}
        while may_send and (new := [i for i in self._wanted(audit) if i not in asked]):
            # A checkpoint is given the earlier rows too, so that equal rows keep their own lines.
            indices = [*asked, *new] if self._checkpoint else new
            asked |= dict.fromkeys(new)
            job = replace(
                self._job,
                module=expert,
                rows=[self._rows[index] for index in indices],
                checkpoint=self._checkpoint and expert_checkpoint(self._checkpoint),
                unit="rows for the expert",
                backlog=Backlog(),
                is_selection=True,
            )
            for index, result in zip(indices, await results_of(job), strict=True):
                self._keep(index, result)
            await self._compare(audit, proposed)
        # What the expert answered for an earlier cut is still its answer.
        order = [*asked, *(index for index in range(len(self._rows)) if index not in asked)]
        for index, result in (await run_sync(self._saved_answers, expert, order)).items():
            self._keep(index, result)
        await self._compare(audit, proposed)

    def _keep(self, index: int, result: Result) -> None:
        if self._is_answered(index):
            return
        earlier = self._answers.get(index)
        usage = add_up([earlier.usage, result.usage]) if earlier else result.usage
        self._answers[index] = replace(result, index=index, usage=usage)

    def _saved_answers(self, expert: Module, order: list[int]) -> dict[int, Result]:
        """Opening the file also raises if the expert has changed."""
        if self._checkpoint is None:
            return {}
        rows = [self._rows[index] for index in order]
        path = expert_checkpoint(self._checkpoint)
        saved = saved_results(expert, rows, path, self._job.on_change)
        return {order[position]: result for position, result in saved.items()}

    async def _ask_person(
        self, sheet: Sheet, audit: Audit, keys: list[str], *, may_add: bool
    ) -> dict[int, int]:
        """Read the sheet and add what is wanted. Returns where each row stands in it."""
        outputs = _outputs(self._cheap, self._proposals)
        check_outputs(outputs)
        items = []
        for key, result in zip(keys, self._proposals, strict=True):
            cells = self._proposer.inputs_of(self._rows[result.index])
            inputs = {name: to_cell(cell) for name, cell in cells.items()}
            proposed = {name: value for name, value in result.prediction or () if name in outputs}
            items.append(Item(key, inputs, proposed))
        review = await run_sync(sheet.read, items, outputs) if outputs else Review({}, {}, {})
        for index, key in enumerate(keys):
            if key in review.answers:
                pred = Prediction(**review.answers[key])
                self._answers[index] = Result(index=index, inputs={}, prediction=pred)
        await run_sync(self._count_removed, audit, items, review)
        await self._compare(audit, lambda index: Prediction(**items[index].proposed))
        missing = [items[i] for i in self._wanted(audit) if keys[i] not in review.numbers]
        if missing and may_add:
            await run_sync(sheet.add, missing, outputs)
            review = await run_sync(sheet.read, items, outputs)
        return {i: review.numbers[key] for i, key in enumerate(keys) if key in review.numbers}

    def _count_removed(self, audit: Audit, items: list[Item], review: Review) -> None:
        """Taking out the rows that the person had to correct must not flatter the audit."""
        audited = {}
        for index in audit.rows:
            confidence = confidence_of(self._proposals[index])
            if confidence is not None:
                cells = {name: to_cell(value) for name, value in items[index].proposed.items()}
                audited[items[index].key] = {"confidence": confidence, "cells": cells}
        removed = self._proposer.note_audit(audited, {item.key for item in items})
        for key, was in removed.items():
            now = review.removed.get(key, {})
            if not all(is_same(cell, was["cells"].get(name, "")) for name, cell in now.items()):
                audit.count_removed(was["confidence"])


def _outputs(module: Module, results: Sequence[Result]) -> dict[str, Field]:
    """The outputs that a person checks. A function's have the types of the values that it gave."""
    preds = [result.prediction for result in results if result.prediction is not None]
    fields = dict(describe(module).outputs)
    if not fields or any(map(is_chat, preds)):
        kinds: dict[str, dict[Any, None]] = {}
        for pred in preds:
            for name, value in [("answer", pred.answer)] if is_chat(pred) else pred:
                kinds.setdefault(name, {})[type(value)] = None
        fields = {name: Field(annotation=reduce(or_, types)) for name, types in kinds.items()}
    return {name: each for name, each in fields.items() if name != "reasoning"} or fields


def _name_of(who: Module | Sheet) -> str:
    if isinstance(who, Sheet):
        return f"the reviewer of {who.path.name}"
    # A function may call no model at all, whichever one is configured.
    models = Inventory(who).models if describe(who).outputs else ()
    return " and ".join(models) or program_name(who)
