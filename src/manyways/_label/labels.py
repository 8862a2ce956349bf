"""The results of `label`."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal

from .._datasets.export import check_export, export
from .._datasets.saved_rows import record
from .._errors import BudgetExceeded
from .._experiments.report import Document, Reportable
from .._files import refuse_to_overwrite
from .._protocols import Json
from .._result import Result
from .._strategies.cascade import Cascade
from .._text import error_text
from .._usage import Usage, add_up
from .._values import stored_outputs
from .outcome import Outcome, document, headline
from .sheet import Sheet

FORMAT = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Label(Result):
    """A `Result` that also says where its answer came from. Its `usage` counts both modules.

    Attributes:
        source: "model" for the cheap module's answer, and "expert" for the expert's. A row that is
            "waiting" still needs an answer, and holds the cheap module's if there is one.
        confidence: The cheap module's confidence in its own answer.
        audited: Whether the row is in the random audit.
    """

    source: Literal["model", "expert", "waiting"]
    confidence: float | None
    audited: bool


class Labels(Reportable, list[Label]):
    """One `Label` for each row, in the order of the input. Print it, `save` it or `export` it.

    Args:
        outcome: What `label` found. Only `label` builds one of these.

    Attributes:
        waiting: How many rows still need an answer. Nothing is guaranteed until it is 0.
        threshold: The confidence at the cut, or None until the audit is done. Rows above it keep
            the cheap answer, and so may some of those that have exactly that confidence.
        usage: What the labels have cost, in this run and the earlier ones.
    """

    def __init__(self, outcome: Outcome) -> None:
        waiting = set(outcome.waiting)
        super().__init__(_label(outcome, index, waiting) for index in range(outcome.audit.total))
        self._outcome = outcome
        self.waiting: int = len(waiting)
        self.threshold: float | None = outcome.threshold
        self.usage: Usage = outcome.usage

    @property
    def module(self) -> Cascade[Any] | None:
        """A `Cascade` with this threshold, for new rows of the same kind.

        It is None until the audit is done, and if the expert is a person. The guarantee does not
        cover its answers. For that, add the new rows to the old ones and call `label` again.
        """
        outcome = self._outcome
        if self.threshold is None or isinstance(outcome.expert, Sheet):
            return None
        return Cascade([outcome.cheap, outcome.expert], accept=self.threshold)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as a table, each with its outputs, `source` and `confidence`.

        Args:
            path: A `.csv` or `.parquet` file.
        """
        path = Path(path).expanduser()
        check_export(path)
        refuse_to_overwrite(path, self._outcome.input_file)
        export(partial(lines_of, self), path, self._outcome.headers)

    def _document(self) -> Document:
        return document(self._outcome)

    def _data(self) -> dict[str, Any]:
        outcome = self._outcome
        return {
            "format": FORMAT,
            "headline": headline(outcome),
            "cheap": outcome.cheap_name,
            "expert": outcome.expert_name,
            "target": outcome.audit.target,
            "certainty": outcome.audit.certainty,
            "rows": outcome.audit.total,
            "kept": outcome.kept,
            "waiting": self.waiting,
            "audited": len(outcome.audit.rows),
            "disagreements": len(outcome.wrong),
            "threshold": self.threshold,
            "usage": asdict(self.usage),
            "expert_only_cost": outcome.expert_only_cost,
        }


def lines_of(labels: Labels) -> Iterator[Json]:
    """The rows as an export takes them."""
    for each in labels:
        result = {
            "source": each.source,
            "confidence": each.confidence,
            "audited": each.audited,
            "error": each.error and error_text(each.error),
        }
        yield {**record(each.inputs), **stored_outputs(each.prediction), "result": result}


def _label(outcome: Outcome, index: int, waiting: set[int]) -> Label:
    proposal = outcome.proposals[index]
    values = {each.name: getattr(proposal, each.name) for each in fields(Result)}
    values["source"] = "waiting" if index in waiting else "model"
    answer = outcome.answers.get(index)
    if answer:
        values["usage"] = add_up([proposal.usage, answer.usage])
        values["seconds"] += answer.seconds
    if index in outcome.answered and index not in waiting:
        assert answer
        values.update(source="expert", prediction=answer.prediction, error=None)
        if not isinstance(outcome.expert, Sheet):
            values.update(restored=answer.restored, program=answer.program)
    elif answer and index in waiting and outcome.is_ranked:
        # An answer with no error is waiting only if a budget cut it short.
        values["error"] = answer.error or BudgetExceeded("The budget ran out during this row.")
    audit = outcome.audit
    return Label(confidence=audit.confidences[index], audited=index in audit, **values)
