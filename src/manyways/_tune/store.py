"""A pool's rows, programs and samples, in memory and as the lines of its file.

The file is only ever appended to, and a line's `index` is its position. There are four kinds:

- "program": how a name's samples are drawn. The latest for each name counts.
- "row": a row's `id`, its position among the rows, and its cells. A later line with the same id
  moves the row or edits its cells. One with another id takes its position.
- "prompt": a request's messages, kept once for all the samples that share them.
- "sample": one attempt. It names its row by that id, and its prompt by the `index` of its line.
"""

import hashlib
import os
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path

from .._datasets.cells import changed_columns, identity, readable, record
from .._datasets.journal import Journal, check_format, parse_line
from .._datasets.lines import encode_line, output_types, outputs_from, usage_from
from .._datasets.values import Rebuilder
from .._errors import ConfigurationError
from .._protocols import Json
from .._runtime.row import Row
from .._text import to_json_bytes
from .records import Program, Sample, as_judged_by

FORMAT = "pool-1"
_PROGRAM = [f.name for f in fields(Program) if f.name not in ("module", "reward_fn")]
_AS_THEY_ARE = (
    *("model", "attempt", "error", "seconds", "judge_seconds", "judged_by"),
    *("cache_saving", "cache_fee", "base_cost", "judge_base_cost", "reply", "redraw"),
)


class Store:
    """Whatever is added to it also goes to its `journal`, if it has one."""

    def __init__(self) -> None:
        self.journal: Journal | None = None
        self.programs: dict[str, Program] = {}
        # The id of the row in each position. A row that has lost its position keeps its samples.
        self._ids: dict[int, int] = {}
        # By a row's id: its latest line, and its samples by name and attempt.
        self._row_lines: dict[int, Json] = {}
        self._samples: dict[int, dict[tuple[str, int], Sample]] = {}
        self._prompt_lines: dict[bytes, Json] = {}
        self._lines = 0

    def read(self, path: str | os.PathLike[str]) -> None:
        """It takes no lock and changes nothing, so a pool can be read while it is being drawn."""
        path, rebuilder = Path(path).expanduser(), Rebuilder({})
        prompts: dict[int, Json] = {}
        damaged = 0
        try:
            with path.open("rb") as file:
                for text in file:
                    line = parse_line(text)
                    try:
                        if line is None:
                            raise ValueError
                        check_format(path, line["format"], FORMAT)
                        self._lines = max(self._lines, line["index"] + 1)
                        self._take(line, prompts, rebuilder)
                    except (ValueError, LookupError, TypeError, AttributeError):
                        # A last line with no end was being written when its run was killed.
                        damaged += bool(text.strip()) and text.endswith(b"\n")
        except OSError as error:
            raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None
        if damaged and not self._lines:
            raise ConfigurationError(f"{path} is not a manyways pool file.")
        if damaged:
            warnings.warn(f"Skipped {damaged:,} damaged lines of {path}.", stacklevel=3)

    def _take(self, line: Json, prompts: dict[int, Json], rebuilder: Rebuilder) -> None:
        if line["kind"] == "program":
            self.programs[line["model"]] = Program(**{name: line[name] for name in _PROGRAM})
        elif line["kind"] == "row":
            self._place(line)
        elif line["kind"] == "prompt":
            prompts[line["index"]] = line["prompt"]
            self._prompt_lines[_digest(line["prompt"])] = line
        else:
            self._samples[line["id"]][line["model"], line["attempt"]] = Sample(
                row=line["id"],
                prediction=outputs_from(line, rebuilder),
                reward=None if line["reward"] is None else float(line["reward"]),
                usage=usage_from(line["usage"]),
                judge_usage=usage_from(line["judge_usage"]),
                prompt=prompts.get(line["prompt_line"]),
                **{name: line[name] for name in _AS_THEY_ARE},
            )

    def add_program(self, name: str, program: Program) -> None:
        if self.programs.get(name) != replace(program, module=None, reward_fn=None):
            self._write("program", model=name, **{key: getattr(program, key) for key in _PROGRAM})
        self.programs[name] = program

    def add_rows(self, rows: Mapping[int, Row], inputs: Collection[str] | None) -> list[int]:
        """Recognise rows by their `inputs`, in any order. Returns those that replaced another."""
        known = defaultdict[str | None, deque[int]](deque)
        for row_id, line in self._row_lines.items():
            known[identity(line, inputs)].append(row_id)
        before, unknown = dict(self._ids), []
        for position, row in rows.items():
            recorded = record(row)
            key = identity(recorded, inputs)
            same = known[key] if key else None
            row_id = same.popleft() if same else self._lines
            old = self._row_lines.get(row_id)
            if old is None:
                unknown.append(position)
            if not old or self._ids.get(position) != row_id or changed_columns(old, recorded, ()):
                self._place(self._write("row", id=row_id, row=position, **recorded))
        placed = set(self._ids.values())
        return [each for each in unknown if each in before and before[each] not in placed]

    def _place(self, line: Json) -> None:
        row_id, old = line["id"], self._row_lines.get(line["id"])
        samples = self._samples.setdefault(row_id, {})
        if old and self._ids.get(old["row"]) == row_id:
            del self._ids[old["row"]]
        if old and changed_columns(old, line, ()):  # a reward may have read the changed cells
            samples.update({key: as_judged_by(each, None) for key, each in samples.items()})
        self._row_lines[row_id], self._ids[line["row"]] = line, row_id

    def rows(self) -> dict[int, Row]:
        places = sorted(self._ids.items())
        return {position: Row(self._row_lines[row_id]["inputs"]) for position, row_id in places}

    def samples_of(self, position: int) -> dict[tuple[str, int], Sample]:
        samples = self._samples[self._ids[position]]
        return {key: replace(each, row=position) for key, each in samples.items()}

    def has_samples(self, name: str) -> bool:
        return any(key[0] == name for samples in self._samples.values() for key in samples)

    def add_sample(self, sample: Sample) -> None:
        prompt_line = None
        if sample.prompt is not None:
            key = _digest(sample.prompt)
            if key not in self._prompt_lines:
                self._prompt_lines[key] = self._write("prompt", prompt=sample.prompt)
            prompt_line = self._prompt_lines[key]["index"]
            sample = replace(sample, prompt=self._prompt_lines[key]["prompt"])
        self._samples[self._ids[sample.row]][sample.model, sample.attempt] = sample
        pred = sample.prediction
        self._write(
            "sample",
            id=self._ids[sample.row],
            **{name: getattr(sample, name) for name in _AS_THEY_ARE},
            outputs=None if pred is None else readable(vars(pred)),
            **({} if pred is None else output_types(pred)),
            reward=readable(sample.reward),
            usage=asdict(sample.usage),
            judge_usage=asdict(sample.judge_usage),
            prompt_line=prompt_line,
        )

    def _write(self, kind: str, **parts: object) -> Json:
        line = {"index": self._lines, "format": FORMAT, "kind": kind, **parts}
        if self.journal is not None:
            self.journal.append(self._lines, encode_line(line))
        self._lines += 1
        return line


def _digest(prompt: Json) -> bytes:
    return hashlib.sha256(to_json_bytes(prompt)).digest()
