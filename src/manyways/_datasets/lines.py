"""A result as one line of JSON, and back."""

import warnings
from dataclasses import asdict, fields
from typing import Any

from .._details import Details, add_details, details
from .._errors import Paused, PausedCall
from .._history import History
from .._prediction import DETAILS, Prediction
from .._protocols import Json
from .._result import Result
from .._text import error_text, to_json
from .._usage import Usage
from .cells import readable
from .values import Rebuilder, type_of

FORMAT_VERSION = 1
_USAGE = [field.name for field in fields(Usage)]
OPENING = b'{"index": '


def as_record(result: Result, recorded: Json) -> Json:
    """`recorded` is the row as it was before the call, which may have changed it."""
    pred, error = result.prediction, result.error
    found = details(pred if pred is not None else Prediction())
    return {
        "index": result.index,
        **recorded,
        "outputs": None if pred is None else readable(vars(pred)),
        "reward": readable(found.reward),
        "passed": found.passed,
        "stop_reason": found.stop_reason,
        "error": None if error is None else error_text(error),
        "usage": asdict(result.usage),
        "seconds": round(result.seconds, 3),
    }


def to_line(result: Result, recorded: Json, program: str) -> bytes:
    line = as_record(result, recorded) | {"program": program, "format": FORMAT_VERSION}
    if result.prediction is not None:
        line |= _optional_parts(result.prediction)
    elif isinstance(result.error, Paused):
        calls = [asdict(call) for call in result.error.calls]
        line["paused"] = {"calls": calls, "state": result.error.state}
    return encode_line(line)


def encode_line(line: Json) -> bytes:
    # str.splitlines() and some editors would break the line at these.
    text = to_json(line).translate({0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"})
    return f"{text}\n".encode()


def _optional_parts(pred: Prediction) -> Json:
    found = details(pred)
    parts: Json = {}
    failed = sum(attempt.status == "failed" for attempt in found.attempts)
    if failed:
        parts["failed_attempts"] = failed
    if found.confidence is not None:
        parts["confidence"] = found.confidence
        parts["votes"] = [[readable(answer), votes] for answer, votes in found.tally.items()]
    parts |= output_types(pred)
    if found.history is not None:
        parts["history"] = found.history
    return parts


def is_done(line: Json) -> bool:
    return line["error"] is None and line["outputs"] is not None and line["stop_reason"] != "budget"


def is_kept(line: Json) -> bool:
    """Whether a rerun leaves the row alone. Starting a paused row over would repeat its tools."""
    return is_done(line) or "paused" in line


def from_line(line: Json, row: dict[str, Any], rebuilder: Rebuilder) -> Result:
    pred = outputs_from(line, rebuilder)
    if pred is not None:
        found = Details(
            reward=None if line["reward"] is None else float(line["reward"]),
            passed=line["passed"],
            confidence=line.get("confidence"),
            stop_reason=line["stop_reason"],
            history=History(line["history"]) if "history" in line else None,
        )
        setattr(pred, DETAILS, found)
    return Result(
        index=line["index"],
        inputs=row,
        prediction=pred,
        error=_paused(line) if "paused" in line else None,
        usage=usage_from(line["usage"]),
        seconds=line["seconds"],
        restored=True,
    )


def _paused(line: Json) -> Paused:
    calls = [PausedCall(**call) for call in line["paused"]["calls"]]
    message = line["error"].removeprefix("Paused: ")
    paused = Paused(message, calls=calls, state=line["paused"]["state"])
    add_details(paused, state=paused.state)
    return paused


def output_types(pred: Prediction) -> Json:
    """The part of a line that says what JSON forgets about its outputs."""
    kinds = {name: _try_type(value) for name, value in pred}
    types = {name: kind for name, kind in kinds.items() if kind}
    return {"types": types} if types else {}


def outputs_from(line: Json, rebuilder: Rebuilder) -> Prediction | None:
    if line["outputs"] is None:
        return None
    types, outputs = line.get("types", {}), line["outputs"].items()
    return Prediction(**{k: _typed(rebuilder, k, v, types.get(k)) for k, v in outputs})


def usage_from(stored: Json) -> Usage:
    return Usage(**{name: stored.get(name) for name in _USAGE})  # type: ignore[arg-type]


def _try_type(value: Any) -> Any:
    try:
        return type_of(value)
    except RecursionError:
        return "a cycle"


def _typed(rebuilder: Rebuilder, name: str, value: Any, kind: Any) -> Any:
    if kind is None:
        return value
    try:
        return rebuilder.output(name, value, kind)
    except ValueError:
        warnings.warn(
            f"The output {name!r} cannot be rebuilt from the checkpoint, so restored rows hold "
            "it as it was stored, in JSON types.",
            stacklevel=2,
        )
        return value
