"""One row: calling a module on it, scoring it, and what its error says of the other rows."""

import contextlib
from collections.abc import Mapping
from typing import Any

from .._agent.records import RowRuns
from .._details import Details, details, with_details
from .._errors import (
    Abort,
    AuthenticationError,
    BudgetExceeded,
    InProgress,
    InputError,
    LMError,
    ParseError,
    Paused,
    QueueFullError,
    is_permanent,
)
from .._modules.module import Module
from .._result import Result
from .._runtime.budget import cut_short
from .._runtime.loops import now
from .._runtime.row import Row, using_row
from .._runtime.scope import current
from .._signature.fields import Field
from .rows import inputs_from


async def call_row(
    module: Module,
    fields: Mapping[str, Field] | None,
    index: int,
    row: Row,
    runs: RowRuns | None = None,
) -> Result:
    started = now()
    read: set[str] = set()
    try:
        async with runs.active() if runs else contextlib.nullcontext():
            with using_row(row, read):
                pred = await module.acall(**inputs_from(row, fields))
    except Exception as error:
        return _result(index, row, started, details(error), error=error, columns_read=read)
    # Whatever its last step says, a row that the budget touched is worth running again.
    span = details(pred).span
    if span and cut_short(current().accounts, span):
        pred = with_details(pred, stop_reason="budget")
    return _result(index, row, started, details(pred), prediction=pred, columns_read=read)


def _result(index: int, row: Row, started: float, found: Details, **outcome: Any) -> Result:
    throttled = sum(isinstance(c.error, LMError) and c.error.status == 429 for c in found.calls)
    seconds = now() - started
    return Result(
        index=index, inputs=row, usage=found.usage, seconds=seconds, throttled=throttled, **outcome
    )


def fails_every_row(error: Exception) -> bool:
    """Whether retrying cannot fix the error, and it is not a matter of this row alone."""
    own = isinstance(error, Abort | Paused | InProgress | QueueFullError | InputError)
    return is_permanent(error) and not own and not is_forbidden(error)


def was_cut_short(result: Result) -> bool:
    """Whether a budget stopped the row, so that the next run takes it up again."""
    if result.restored:
        return False
    if result.prediction is not None and details(result.prediction).stop_reason == "budget":
        return True
    return isinstance(result.error, BudgetExceeded)


def gave_no_verdict(error: Exception) -> bool:
    """Whether a reward's or a metric's error is its own model's, and says nothing of the answer."""
    return isinstance(error, LMError | ParseError | BudgetExceeded)


def is_forbidden(error: Exception) -> bool:
    """A 403 is ambiguous: a firewall may dislike one row's text, or the key may lack access."""
    return isinstance(error, AuthenticationError) and error.status == 403


def is_unreachable(error: Exception | None) -> bool:
    """Whether the server gave no answer at all."""
    return type(error) is LMError and error.status is None


def details_of(result: Result) -> Details:
    """Those of its prediction, or else of its error."""
    outcome = result.prediction or result.error
    return Details() if outcome is None else details(outcome)
