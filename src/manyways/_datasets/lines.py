"""A result as one line of JSON, and back."""

from dataclasses import asdict
from typing import Any

from .._details import Details, add_details, details
from .._errors import Paused, PausedCall
from .._prediction import DETAILS
from .._protocols import Json
from .._result import Result
from .._text import error_text
from .._values import Rebuilder, readable, stored_outputs
from .saved_details import SavedDetails, details_to, usage_from, usage_to

FORMAT_VERSION = 1
REQUIRED = {"inputs", "outputs", "reward", "passed", "stop_reason", "error", "usage", "program"}


def as_record(result: Result, recorded: Json) -> Json:
    """`recorded` is the row as it was before the call, which may have changed it."""
    pred = result.prediction
    found = Details() if pred is None else details(pred)
    return {
        "index": result.index,
        **recorded,
        **stored_outputs(pred),
        "reward": readable(found.reward),
        "passed": found.passed,
        "stop_reason": found.stop_reason,
        "error": None if result.error is None else error_text(result.error),
        "usage": usage_to(result.usage),
        "seconds": round(result.seconds, 3),
    }


def to_line(result: Result, recorded: Json, program: str) -> Json:
    line = as_record(result, recorded) | {"program": program, "format": FORMAT_VERSION}
    line["read"] = sorted(result.columns_read)
    error = result.error
    if result.prediction is not None:
        line |= details_to(details(result.prediction))
    elif isinstance(error, Paused):
        line["paused"] = {"calls": [asdict(call) for call in error.calls], "state": error.state}
    return line


def is_done(line: Json) -> bool:
    return line["error"] is None and line["outputs"] is not None and line["stop_reason"] != "budget"


def from_line(line: Json, index: int, row: dict[str, Any], rebuilder: Rebuilder) -> Result:
    pred = rebuilder.prediction(line)
    if pred is not None:
        setattr(pred, DETAILS, SavedDetails.of(line, rebuilder))
    return Result(
        index=index,
        inputs=row,
        prediction=pred,
        error=_paused(line) if "paused" in line else None,
        usage=usage_from(line["usage"]),
        seconds=line["seconds"],
        restored=True,
        program=line["program"],
        columns_read=line.get("read", ()),
    )


def _paused(line: Json) -> Paused:
    calls = [PausedCall(**call) for call in line["paused"]["calls"]]
    message = line["error"].removeprefix("Paused: ")
    paused = Paused(message, calls=calls, state=line["paused"]["state"])
    add_details(paused, state=paused.state)
    return paused
