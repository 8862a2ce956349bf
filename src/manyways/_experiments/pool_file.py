"""A pool's rows, programs and samples, in memory and as the lines of its file.

The file is only ever appended to, and a line's `index` is its position. There are five kinds:

- "program": how a name's samples are drawn. The latest for each name counts.
- "row": a row's `id`, its position among the rows, and its cells. A later line with the same id
  moves the row or edits its cells. One with another id takes its position.
- "prompt": a request's messages, kept once for all the samples that share them.
- "sample": one attempt. It names its row by that id, and its prompt by the `index` of its line.
- "alias": the reward that the lines above call `old` is the one that is now called `new`.
"""

import hashlib
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from .._datasets.fingerprint import Fingerprint
from .._datasets.journal import Journal, check_format, lines_in, parse_line
from .._datasets.lines import usage_from, usage_to
from .._datasets.saved_rows import RowId, SavedRows, changed_columns, record
from .._errors import ConfigurationError
from .._modules.module import Module
from .._prediction import Prediction
from .._protocols import Json
from .._runtime.row import EVERY_COLUMN, Row
from .._text import fold_name, to_json_bytes
from .._usage import Usage
from .._values import Rebuilder, readable, stored_outputs

FORMAT = "pool-1"


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One attempt at one row. Times are seconds, without waits for a rate limit.

    Attributes:
        row: The row's position among those given to `sample`.
        model: The name of the module that made it.
        attempt: Its number among that module's samples of the row, from 0.
        prediction: What the module returned, or None if it failed.
        error: Why the module or the reward function failed.
        usage: What the module spent.
        seconds: How long the module took.
        confidence: Its `details.confidence`, if the module gave one.
        reward: What the reward function gave it.
        checks: Whether it met each of the reward's checks, if that has any.
        judge_usage: What the reward function spent.
        judge_seconds: How long the reward function took.
    """

    row: int
    model: str
    attempt: int
    prediction: Prediction | None = None
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    confidence: float | None = None
    reward: float | None = None
    checks: Mapping[str, bool] | None = None
    judge_usage: Usage = field(default_factory=Usage)
    judge_seconds: float = 0.0
    # The dollars that its first request saved by reading the provider's prompt cache, and those
    # that it paid to write there.
    cache_saving: float = field(default=0.0, repr=False)
    cache_fee: float = field(default=0.0, repr=False)
    # What its tokens, and its judges', came to at the prices of the day, before any surcharge.
    base_cost: float | None = field(default=None, repr=False)
    judge_base_cost: float | None = field(default=None, repr=False)
    # Whether it also spent something that nothing counted.
    uncounted: bool = field(default=False, repr=False)
    # Its last request and the whole reply, in OpenAI's form. A reply that was cut off is None.
    prompt: Json | None = field(default=None, repr=False)
    reply: Json | None = field(default=None, repr=False)
    # The fingerprint of the reward function that scored it, or failed to.
    judged_by: str | None = field(default=None, repr=False, compare=False)
    # Whether it failed in an outage, or its judge gave no verdict, so that a later run tries again.
    redraw: bool = field(default=False, repr=False)
    # The row's columns that its module's rewards read, and those that the pool's reward read. They
    # are None for a sample from before 0.3.0.
    read: list[str] | None = field(default=None, repr=False)
    judge_read: list[str] | None = field(default=None, repr=False)


def as_judged_by(sample: Sample, judge: str | None) -> Sample:
    """The sample without the score that some other reward function gave it."""
    if sample.prediction is None or sample.judged_by == judge:
        return sample
    return replace(
        sample,
        reward=None,
        checks=None,
        error=None,
        judged_by=None,
        judge_usage=Usage(),
        judge_seconds=0.0,
        redraw=False,
    )


@dataclass(frozen=True, kw_only=True)
class Program:
    """How one name's samples were drawn. All but `module` and `reward_fn` is stored."""

    fingerprint: str
    # The reward function's fingerprint, if there is one.
    judge: str | None
    # Python for the module, for the model to run it on if it has none, and for the reward.
    code: str
    lm_code: str | None = None
    reward_code: str = "reward_fn"
    # The temperature, if the user chose one.
    options: dict[str, Any] = field(default_factory=dict)
    inputs: list[str] | None = None
    batched: bool = False
    # What went into the fingerprint.
    entries: dict[str, str] | None = None
    module: Module | None = None
    reward_fn: Any = None


def awaits_reward(sample: Sample, program: Program) -> bool:
    """Whether a budget or the judge's own model has so far kept it from being scored."""
    unscored = sample.prediction is not None and sample.reward is None
    return bool(program.judge) and unscored and (sample.redraw or not sample.error)


_PROGRAM = [f.name for f in fields(Program) if f.name not in ("module", "reward_fn")]
_AS_THEY_ARE = (
    *("model", "attempt", "error", "seconds", "judge_seconds", "judged_by"),
    *("cache_saving", "cache_fee", "base_cost", "judge_base_cost", "reply", "redraw"),
    *("read", "judge_read", "confidence", "checks", "uncounted"),
)


class Store:
    """Whatever is added to it also goes to its `journal`, if it has one."""

    def __init__(self) -> None:
        self.journal: Journal | None = None
        self.programs: dict[str, Program] = {}
        # The id of the row in each position. A row that has lost its position keeps its samples.
        self._ids: dict[int, RowId] = {}
        # By a row's id: its latest line, and its samples by name and attempt.
        self._row_lines: dict[RowId, Json] = {}
        self._samples: dict[RowId, dict[tuple[str, int], Sample]] = {}
        self._prompt_lines: dict[bytes, Json] = {}
        self._lines = 0

    def read(self, path: str | os.PathLike[str]) -> None:
        """It takes no lock and changes nothing, so a pool can be read while it is being drawn."""
        path = Path(path).expanduser()
        rebuilder = Rebuilder({})
        prompts: dict[int, Json] = {}
        damaged = 0
        try:
            with path.open("rb") as file:
                for text in file:
                    line = parse_line(text) or {}
                    try:
                        check_format(path, line["format"], FORMAT)
                        self._lines = max(self._lines, line["index"] + 1)
                        self._take(line, prompts, rebuilder)
                    except (ValueError, LookupError, TypeError, AttributeError):
                        # A last line with no end was being written when its run was killed.
                        if text.strip() and text.endswith(b"\n"):
                            damaged += 1
        except OSError as error:
            raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None
        if damaged and not self._lines:
            raise ConfigurationError(f"{path} is not a manyways pool file.")
        if damaged:
            warnings.warn(f"Skipped {damaged:,} damaged lines of {path}.", stacklevel=3)

    def _take(self, line: Json, prompts: dict[int, Json], rebuilder: Rebuilder) -> None:
        if line["kind"] == "program":
            self.programs[line["model"]] = Program(**_picked(line, _PROGRAM))
        elif line["kind"] == "row":
            self._place(line)
        elif line["kind"] == "alias":
            self._rename_judge(line["old"], line["new"])
        elif line["kind"] == "prompt":
            prompts[line["index"]] = line["prompt"]
            self._prompt_lines[_digest(line["prompt"])] = line
        else:
            self._samples[line["id"]][line["model"], line["attempt"]] = Sample(
                row=line["id"],
                prediction=rebuilder.prediction(line),
                reward=None if line["reward"] is None else float(line["reward"]),
                usage=usage_from(line["usage"]),
                judge_usage=usage_from(line["judge_usage"]),
                prompt=prompts.get(line["prompt_line"]),
                **_picked(line, _AS_THEY_ARE),
            )

    def add_program(self, name: str, program: Program) -> None:
        if self.programs.get(name) != replace(program, module=None, reward_fn=None):
            self._write("program", model=name, **{key: getattr(program, key) for key in _PROGRAM})
        self.programs[name] = program

    def add_rows(
        self, rows: Mapping[int, Row], inputs: Collection[str] | None, may_read_any: bool
    ) -> list[int]:
        """Recognise rows by their `inputs`, in any order. Returns those that replaced another."""
        unknown = [EVERY_COLUMN] if may_read_any else []
        read = {name for s in self._every() for name in (unknown if s.read is None else s.read)}
        positions: dict[RowId, int] = dict.fromkeys(self._row_lines, -1)
        positions.update({row_id: position for position, row_id in self._ids.items()})
        records = [record(rows.get(position, {})) for position in range(max(rows) + 1)]
        saved = SavedRows(positions, self._row_lines.__getitem__, inputs, read, lambda: records)
        replacing = []
        for position in rows:
            recorded = records[position]
            found = saved.claim(position, recorded)
            if found is None and saved.edited_columns(position, recorded):
                replacing.append(position)
            row_id, old = found or (self._lines, None)
            if not old or self._ids.get(position) != row_id or changed_columns(old, recorded, ()):
                self._place(self._write("row", id=row_id, row=position, **recorded))
        return replacing

    def _place(self, line: Json) -> None:
        row_id = line["id"]
        old = self._row_lines.get(row_id)
        samples = self._samples.setdefault(row_id, {})
        if old and self._ids.get(old["row"]) == row_id:
            del self._ids[old["row"]]
        changed = set(map(fold_name, changed_columns(old, line, ()))) if old else set()
        for key, sample in samples.items():
            read = sample.judge_read
            if changed and (read is None or EVERY_COLUMN in read or changed.intersection(read)):
                samples[key] = as_judged_by(sample, None)
        self._row_lines[row_id] = line
        self._ids[line["row"]] = row_id

    def _every(self) -> Iterator[Sample]:
        return (sample for samples in self._samples.values() for sample in samples.values())

    def recognise_judge(self, judge: Fingerprint) -> None:
        """Take the scores that an earlier release stored under its own name for this reward."""
        for old in {sample.judged_by for sample in self._every()}:
            if old and old != judge.name and judge.matches(old):
                self._write("alias", old=old, new=judge.name)
                self._rename_judge(old, judge.name)

    def _rename_judge(self, old: str, new: str) -> None:
        for samples in self._samples.values():
            for key, sample in samples.items():
                if sample.judged_by == old:
                    samples[key] = replace(sample, judged_by=new)

    def set_aside(self, name: str) -> None:
        """Move this name's samples out of the pool, and their lines to `NAME.replaced`."""
        for row_id, samples in self._samples.items():
            self._samples[row_id] = {key: s for key, s in samples.items() if key[0] != name}
        if self.journal is None:
            return
        kept: list[bytes] = []
        replaced: list[bytes] = []
        for _, text in lines_in(self.journal.path):
            line = parse_line(text) or {}
            if line.get("model") == name:
                replaced.append(text)
            else:
                kept.append(text)
        self.journal.rewrite(kept, replaced)

    def rows(self) -> dict[int, Row]:
        places = sorted(self._ids.items())
        return {position: Row(self._row_lines[row_id]["inputs"]) for position, row_id in places}

    def samples_of(self, position: int) -> dict[tuple[str, int], Sample]:
        samples = self._samples[self._ids[position]]
        return {key: replace(each, row=position) for key, each in samples.items()}

    def has_samples(self, name: str) -> bool:
        return any(sample.model == name for sample in self._every())

    def add_sample(self, sample: Sample) -> None:
        prompt_line = None
        if sample.prompt is not None:
            key = _digest(sample.prompt)
            if key not in self._prompt_lines:
                self._prompt_lines[key] = self._write("prompt", prompt=sample.prompt)
            prompt_line = self._prompt_lines[key]["index"]
            sample = replace(sample, prompt=self._prompt_lines[key]["prompt"])
        self._samples[self._ids[sample.row]][sample.model, sample.attempt] = sample
        self._write(
            "sample",
            id=self._ids[sample.row],
            **{name: getattr(sample, name) for name in _AS_THEY_ARE},
            **stored_outputs(sample.prediction),
            reward=readable(sample.reward),
            usage=usage_to(sample.usage),
            judge_usage=usage_to(sample.judge_usage),
            prompt_line=prompt_line,
        )

    def _write(self, kind: str, **parts: object) -> Json:
        line = {"index": self._lines, "format": FORMAT, "kind": kind, **parts}
        if self.journal is not None:
            self.journal.append(line)
        self._lines += 1
        return line


def _picked(line: Json, names: Collection[str]) -> Json:
    """A line from an earlier release lacks the newer names."""
    return {name: line[name] for name in names if name in line}


def _digest(prompt: Json) -> bytes:
    return hashlib.sha256(to_json_bytes(prompt)).digest()
