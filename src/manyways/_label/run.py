"""label: a cheap module answers every row, and an expert audits it and answers the rest."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import anyio.to_thread

from .._checks import number, whole_number
from .._datasets.checkpoint import Checkpoint
from .._datasets.fingerprint import Fingerprint, OnChange, check_on_change
from .._datasets.program import Inventory, program_name
from .._datasets.readers import FileRows
from .._datasets.rows import Source, required_inputs
from .._datasets.runner import RowsJob
from .._engine.answers import answer_in, ballot_of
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
from .audit import Audit
from .cells import to_cell
from .labels import Labels
from .outcome import Outcome
from .proposer import Proposer, confidence_of, results_of
from .sheet import SUFFIXES, Item, Sheet, check_outputs

Key = Callable[[Any], Any] | None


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
    if checkpoint is None and isinstance(reviewer, Sheet):
        # A person takes days, and the proposed labels must be the same ones when they are done.
        checkpoint = reviewer.path.with_suffix(".cheap.jsonl")
    job = RowsJob(
        cheap,
        await _all_rows(rows, cheap, reviewer),
        concurrency,
        checkpoint=checkpoint,
        progress=progress,
        max_errors=max_errors,
        patience=patience,
        on_change=on_change,
        decisions=decisions,
    )
    await anyio.to_thread.run_sync(_check_expert, reviewer, job)
    proposer = Proposer(job, seed, reviewer.path if isinstance(reviewer, Sheet) else None)
    proposals = await proposer.run()
    confidences = [confidence_of(result) for result in proposals]
    outcome = Outcome(
        cheap=cheap,
        expert=reviewer,
        cheap_name=await anyio.to_thread.run_sync(_name_of, cheap),
        expert_name=await anyio.to_thread.run_sync(_name_of, reviewer),
        audit=Audit(proposer.keys, confidences, float(target), float(certainty), proposer.seed),
        proposals=proposals,
        is_redrawn=proposer.is_redrawn,
        is_saved=job.checkpoint is not None,
    )
    if isinstance(reviewer, Sheet):
        await _ask_person(reviewer, outcome, proposer, key)
    else:
        await _ask_model(reviewer, outcome, proposer, job, key)
    await anyio.to_thread.run_sync(proposer.remember, outcome)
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


async def _all_rows(rows: Any, cheap: Module, expert: Module | Sheet) -> list[Row]:
    """The guarantee is about every row, so one that cannot be read stops the run at the start."""
    modules = [each for each in (cheap, expert) if isinstance(each, Module)]
    found = []
    async with aclosing(Source(rows, required_inputs(*modules))) as source:
        await source.check_columns()
        while (row := await source.next()) is not None:
            if isinstance(row, InputError):
                raise row
            found.append(row)
    if not found:
        raise InputError("There are no rows to label.")
    return found


def _check_expert(expert: Module | Sheet, job: RowsJob) -> None:
    """Find what is wrong with the expert's file before anything is sent."""
    if isinstance(expert, Sheet):
        check_outputs(describe(as_module(job.module)).outputs)
        expert.check()
    elif job.checkpoint:
        # Opening it raises if the expert has changed.
        saved_results(expert, [], expert_checkpoint(job.checkpoint), job.on_change)


async def _ask_model(
    expert: Module, outcome: Outcome, proposer: Proposer, job: RowsJob, key: Key
) -> None:
    """Ask about the audit, and then about the rows below the cut."""
    path = expert_checkpoint(job.checkpoint) if job.checkpoint else None
    proposed = [result.prediction for result in outcome.proposals]
    proposer.count_removed(outcome.audit)
    asked: dict[int, None] = {}
    while outcome.is_ranked and (new := [i for i in outcome.wanted() if i not in asked]):
        asked |= dict.fromkeys(new)
        # A checkpoint is given the earlier rows too, so that equal rows keep their own lines.
        indices = list(asked) if path else new
        selection = replace(
            job,
            module=expert,
            rows=[job.rows[index] for index in indices],
            checkpoint=path,
            unit="rows for the expert",
            backlog=Backlog(),
            is_selection=True,
        )
        for index, result in zip(indices, await results_of(selection), strict=True):
            outcome.keep(index, result)
        await _compare(outcome, proposed, key)
    if path is None:
        return
    # What the expert answered for an earlier cut is still its answer.
    indices = [*asked, *(index for index in range(len(job.rows)) if index not in asked)]
    rows = [job.rows[index] for index in indices]
    saved = await anyio.to_thread.run_sync(saved_results, expert, rows, path, job.on_change)
    for position, result in saved.items():
        outcome.keep(indices[position], result)
    await _compare(outcome, proposed, key)
    if job.on_change == "keep":
        fingerprint = await anyio.to_thread.run_sync(Fingerprint, expert)
        if any(result.program != fingerprint.name for result in saved.values()):
            outcome.expert_name += " or the earlier expert"


async def _ask_person(sheet: Sheet, outcome: Outcome, proposer: Proposer, key: Key) -> None:
    """Read the sheet, and add the rows that it lacks."""
    outputs = _outputs(outcome.cheap, outcome.proposals)
    check_outputs(outputs)
    if not outputs:
        return  # A budget ran out before the first answer.
    items = []
    for name, inputs, result in zip(proposer.keys, proposer.inputs, outcome.proposals, strict=True):
        cells = {column: to_cell(value) for column, value in inputs.items()}
        values = {column: value for column, value in result.prediction or () if column in outputs}
        items.append(Item(name, cells, values))
    review = await anyio.to_thread.run_sync(sheet.read, items, outputs)
    for index, item in enumerate(items):
        if item.key in review.numbers:
            outcome.sheet_rows[index] = review.numbers[item.key]
        if item.key in review.answers:
            pred = Prediction(**review.answers[item.key])
            outcome.keep(index, Result(index=index, inputs={}, prediction=pred))
    outcome.unmatched = len(review.removed)
    proposer.count_removed(outcome.audit, review)
    await _compare(outcome, [Prediction(**item.proposed) for item in items], key)
    missing = [index for index in outcome.wanted() if index not in outcome.sheet_rows]
    if missing and outcome.is_ranked:
        first = await anyio.to_thread.run_sync(
            sheet.add, [items[index] for index in missing], outputs
        )
        outcome.sheet_rows |= {index: number for number, index in enumerate(missing, first)}


async def _compare(outcome: Outcome, proposed: Sequence[Prediction | None], key: Key) -> None:
    """Find the audited rows on which the expert disagrees."""
    outputs = describe(outcome.cheap).outputs.values()
    for index in outcome.audit.rows:
        if index in outcome.answered and outcome.proposals[index].error is None:
            theirs = await ballot_of(outcome.answers[index].prediction, key, outputs)
            ours = await ballot_of(proposed[index], key, outputs)
            if answer_in(theirs) != answer_in(ours):
                outcome.wrong.add(index)


def _outputs(module: Module, results: Sequence[Result]) -> dict[str, Field]:
    """The outputs that a person checks. A function's have the types of the values that it gave."""
    preds = [result.prediction for result in results if result.prediction is not None]
    fields = dict(describe(module).outputs)
    if not fields or any(map(is_chat, preds)):
        kinds: dict[str, dict[Any, None]] = {}
        for pred in preds:
            values = [("answer", pred.answer)] if is_chat(pred) else pred
            for name, value in values:
                kinds.setdefault(name, {})[type(value)] = None
        fields = {name: Field(annotation=reduce(or_, types)) for name, types in kinds.items()}
    return {name: each for name, each in fields.items() if name != "reasoning"} or fields


def _name_of(who: Module | Sheet) -> str:
    if isinstance(who, Sheet):
        return f"the reviewer of {who.path.name}"
    # A function may call no model at all, whichever one is configured.
    models = Inventory(who).models if describe(who).outputs else ()
    return " and ".join(models) or program_name(who)
