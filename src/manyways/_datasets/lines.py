"""A result as one line of JSON, and back. A line holds answers, but no prompts.

Every line of format 1 has the keys of `as_record`, and `id`, `program`, `format` and `read` (the
columns that rewards read). Where they apply it also has those of `details_to`, `types` for outputs
that are not plain JSON, `digests` for cells that are not, `programs` for saying what has changed,
and an agent's `run`, `state` and `paused`.
"""

import functools
import json
from dataclasses import asdict, fields
from typing import Any

from .. import _errors
from .._details import Attempt, Call, Details, Span, add_details, details
from .._errors import Paused, PausedCall
from .._history import History
from .._prediction import DETAILS
from .._protocols import Json
from .._result import Result
from .._text import error_text, to_json_bytes
from .._usage import Usage
from .._values import Rebuilder, readable, stored_outputs
from .journal import parse_line

FORMAT_VERSION = 1
REQUIRED = {"inputs", "outputs", "reward", "passed", "stop_reason", "error", "usage", "program"}

_USAGE = [field.name for field in fields(Usage)]
_ERROR_CHARACTERS = 500
_SUMMARY = ("passed", "stop_reason", "confidence", "field_confidence", "stage")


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


def from_text(text: bytes, index: int, row: dict[str, Any], rebuilder: Rebuilder) -> Result:
    line = parse_line(text)
    assert line is not None
    return from_line(line, index, row, rebuilder, text)


def from_line(
    line: Json, index: int, row: dict[str, Any], rebuilder: Rebuilder, text: bytes | None = None
) -> Result:
    """`text` is the line as JSON, if the caller has it."""
    pred = rebuilder.prediction(line)
    if pred is not None:
        setattr(pred, DETAILS, SavedDetails.of(line, text or to_json_bytes(line), rebuilder))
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


def usage_to(usage: Usage) -> Json:
    return {name: getattr(usage, name) for name in _USAGE}


def usage_from(stored: Json) -> Usage:
    return Usage(**{name: stored[name] for name in _USAGE if name in stored})


def details_to(found: Details) -> Json:
    """The parts of a line that say how its answer came about. Those with nothing are left out."""
    parts: Json = {
        "field_confidence": readable(found.field_confidence),
        "votes": [[readable(answer), votes] for answer, votes in found.tally.items()],
        "weights": [[readable(answer), readable(w)] for answer, w in found.weights.items()],
        "fallback_replies": sum(c.fallback and c.status == "completed" for c in found.calls),
    }
    if found.span:
        parts["failed_attempts"] = _failures(found.span)
        parts |= _Writer(found, found.span).parts()
    # For these, zero or an empty list says something.
    exact = {"confidence": found.confidence, "stage": found.stage, "history": found.history}
    kept = {name: part for name, part in exact.items() if part is not None}
    return kept | {name: part for name, part in parts.items() if part}


def _failures(span: Span) -> int:
    """The attempts, stages and other steps that failed, and that the call went on without."""
    steps = [child for child in span.children if child.kind not in ("request", "tool")]
    return sum(1 if step.status == "failed" else _failures(step) for step in steps)


class _Writer:
    """Requests and attempts are numbered, and times count from the start of the call."""

    def __init__(self, found: Details, root: Span) -> None:
        self._found = found
        self._root = root
        self._calls = {id(call): number for number, call in enumerate(found.calls)}
        inner = [span.subject for span in root.below() if span.kind == "attempt"]
        self._attempts = list({id(each): each for each in (*found.attempts, *inner)}.values())
        self._numbers = {id(each): number for number, each in enumerate(self._attempts)}

    def parts(self) -> Json:
        attempts = [self._attempt(each) for each in self._attempts]
        own = len(self._found.attempts)
        trace = {"requests": [self._call(call) for call in self._found.calls]}
        trace |= {"inner_attempts": attempts[own:], "spans": self._span(self._root)}
        return {"attempts": attempts[:own], "trace": trace}

    def _time(self, time: float | None) -> float | None:
        return None if time is None else round(time - self._root.started, 4)

    def _attempt(self, attempt: Attempt) -> Json:
        return {
            "index": attempt.index,
            "status": attempt.status,
            **stored_outputs(attempt.prediction),
            "reward": readable(attempt.reward),
            "passed": attempt.passed,
            "feedback": attempt.feedback,
            "error": _error_to(attempt.error),
            "model": attempt.model,
            "cost": attempt.usage.estimated_cost,
            "parent": self._numbers.get(id(attempt.parent)),
            "requests": [self._calls[id(c)] for c in attempt.calls if id(c) in self._calls],
            "times": [self._time(attempt.started), self._time(attempt.ended)],
        }

    def _call(self, call: Call) -> Json:
        flags = {"cached": call.cached, "fallback": call.fallback, "error": _error_to(call.error)}
        usage = {k: v for k, v in usage_to(call.usage).items() if v or isinstance(v, float)}
        return {
            "model": call.model,
            "status": call.status,
            "usage": usage,
            "times": [self._time(call.started), self._time(call.ended)],
            **{name: value for name, value in flags.items() if value},
        }

    def _span(self, span: Span) -> list[Any]:
        subject = (self._calls if span.kind == "request" else self._numbers).get(id(span.subject))
        if span.kind == "tool":
            subject = bool(span.subject.get("failed"))
        times = self._time(span.started), self._time(span.ended)
        children = [self._span(child) for child in span.children]
        return [span.kind, span.name, span.status, *times, _error_to(span.error), subject, children]


class SavedDetails(Details):
    """A restored row's details. Its attempts and spans are rebuilt only when they are asked for.

    Until then it has no fields of its own, and from then on it has them all.
    """

    __slots__ = ("_rebuild", "_summary")

    @classmethod
    def of(cls, line: Json, text: bytes, rebuilder: Rebuilder) -> Details:
        summary = {name: line.get(name) for name in _SUMMARY}
        summary["reward"] = _number(line["reward"])
        found = object.__new__(cls)
        object.__setattr__(found, "_summary", summary)
        # It keeps the text, since the garbage collector would go over a line's many small lists.
        object.__setattr__(found, "_rebuild", functools.partial(_parts_of, text, rebuilder))
        return found


class _SavedField:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, found: Any, owner: type) -> Any:
        if found is None:
            return self
        summary = found._summary  # noqa: SLF001
        if self._name in summary:
            return summary[self._name]
        vars(found).update(vars(Details(**summary, **found._rebuild())))  # noqa: SLF001
        return vars(found)[self._name]


for _field in fields(Details):
    setattr(SavedDetails, _field.name, _SavedField(_field.name))


def _parts_of(text: bytes, rebuilder: Rebuilder) -> Json:
    return _Reader(json.loads(text), rebuilder).parts()


class _Reader:
    def __init__(self, line: Json, rebuilder: Rebuilder) -> None:
        self._line = line
        self._rebuilder = rebuilder
        self._trace = line.get("trace", {})
        self._calls = [_call_from(each) for each in self._trace.get("requests", ())]
        stored = [*line.get("attempts", ()), *self._trace.get("inner_attempts", ())]
        self._attempts = [self._attempt(each) for each in stored]
        for attempt, each in zip(self._attempts, stored, strict=True):
            attempt.parent = None if each["parent"] is None else self._attempts[each["parent"]]

    def parts(self) -> Json:
        line = self._line
        return {
            "attempts": self._attempts[: len(line.get("attempts", ()))],
            "calls": self._calls,
            "span": self._span(self._trace["spans"], ()) if self._trace else None,
            "tally": {_hashable(answer): votes for answer, votes in line.get("votes", ())},
            "weights": {_hashable(answer): float(w) for answer, w in line.get("weights", ())},
            "history": History(line["history"]) if "history" in line else None,
        }

    def _attempt(self, stored: Json) -> Attempt:
        return Attempt(
            index=stored["index"],
            status=stored["status"],
            prediction=self._rebuilder.prediction(stored),
            reward=_number(stored["reward"]),
            passed=stored["passed"],
            feedback=stored["feedback"],
            error=error_from(stored["error"]),
            calls=[self._calls[number] for number in stored["requests"]],
            started=stored["times"][0],
            ended=stored["times"][1],
        )

    def _span(self, stored: list[Any], above: tuple[str, ...]) -> Span:
        kind, name, status, started, ended, error, subject, children = stored
        if kind == "tool":
            subject = {"failed": subject}
        elif subject is not None:
            subject = (self._calls if kind == "request" else self._attempts)[subject]
        span = Span(kind=kind, name=name, path=(*above, name), subject=subject, started=started)
        span.ended = ended
        span.status = status
        span.error = error_from(error)
        span.children = [self._span(child, span.path) for child in children]
        return span


def _call_from(stored: Json) -> Call:
    return Call(
        model=stored["model"],
        messages=[],
        request={},
        status=stored["status"],
        error=error_from(stored.get("error")),
        cached=stored.get("cached", False),
        fallback=stored.get("fallback", False),
        usage=usage_from(stored["usage"]),
        started=stored["times"][0],
        ended=stored["times"][1],
    )


def _error_to(error: Exception | None) -> str | None:
    return None if error is None else error_text(error, _ERROR_CHARACTERS)


def error_from(text: str | None) -> Exception | None:
    """An error with the stored name and message. It has its own class only if that is ours."""
    if text is None:
        return None
    name, _, message = text.partition(": ")
    return _error_class(name)(message)


@functools.lru_cache(maxsize=256)
def _error_class(name: str) -> type[Exception]:
    ours = vars(_errors).get(name)
    if isinstance(ours, type) and issubclass(ours, Exception):
        return ours
    return type(name, (Exception,), {})


def _number(stored: Any) -> float | None:
    return None if stored is None else float(stored)  # An infinity is stored as text.


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
