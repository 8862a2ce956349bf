"""A pool's rows, programs and samples, in memory and as the lines of its file.

The file is only ever appended to, and a line's `index` is its position. There are four kinds:

- "program": how a name's samples are drawn. The latest for each name counts.
- "row": a row's cells. A later line for the same row replaces it, and so drops its samples.
- "prompt": a request's messages, kept once for all the samples that share them.
- "sample": one attempt. It names its row and its prompt by the `index` of their lines.
"""

import hashlib
import os
import warnings
from dataclasses import asdict, fields, replace
from pathlib import Path

from .._datasets.cells import changed_columns, readable, record
from .._datasets.journal import Journal, check_format, parse_line
from .._datasets.lines import encode_line, output_types, outputs_from, usage_from
from .._datasets.values import Rebuilder
from .._errors import ConfigurationError
from .._protocols import Json
from .._runtime.row import Row
from .._text import to_json_bytes
from .records import Program, Sample

FORMAT = "pool-1"
_PROGRAM = [f.name for f in fields(Program) if f.name not in ("module", "reward_fn")]
_AS_THEY_ARE = (
    *("model", "attempt", "error", "seconds", "judge_seconds", "judged_by"),
    *("cache_saving", "cache_fee", "reply", "redraw"),
)


class Store:
    """Whatever is added to it also goes to its `journal`, if it has one."""

    def __init__(self) -> None:
        self.journal: Journal | None = None
        self.programs: dict[str, Program] = {}
        self.rows: dict[int, Row] = {}
        # By row, and then by name and attempt.
        self.samples: dict[int, dict[tuple[str, int], Sample]] = {}
        self._row_lines: dict[int, Json] = {}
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
            self.rows[line["row"]] = Row(line["inputs"])
            self._row_lines[line["row"]], self.samples[line["row"]] = line, {}
        elif line["kind"] == "prompt":
            prompts[line["index"]] = line["prompt"]
            self._prompt_lines[_digest(line["prompt"])] = line
        elif self._row_lines[line["row"]]["index"] == line["row_line"]:
            self.samples[line["row"]][line["model"], line["attempt"]] = Sample(
                row=line["row"],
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

    def add_row(self, index: int, row: Row) -> list[str]:
        """Returns the columns in which it differs from the row that had its place."""
        recorded, old = record(row), self._row_lines.get(index)
        changed = changed_columns(old, recorded, ()) if old else []
        if changed or not old:
            self._row_lines[index] = self._write("row", row=index, **recorded)
            self.samples[index] = {}
        self.rows[index] = row
        return changed

    def add_sample(self, sample: Sample) -> None:
        prompt_line = None
        if sample.prompt is not None:
            key = _digest(sample.prompt)
            if key not in self._prompt_lines:
                self._prompt_lines[key] = self._write("prompt", prompt=sample.prompt)
            prompt_line = self._prompt_lines[key]["index"]
            sample = replace(sample, prompt=self._prompt_lines[key]["prompt"])
        self.samples[sample.row][sample.model, sample.attempt] = sample
        pred = sample.prediction
        self._write(
            "sample",
            row=sample.row,
            **{name: getattr(sample, name) for name in _AS_THEY_ARE},
            outputs=None if pred is None else readable(vars(pred)),
            **({} if pred is None else output_types(pred)),
            reward=readable(sample.reward),
            usage=asdict(sample.usage),
            judge_usage=asdict(sample.judge_usage),
            row_line=self._row_lines[sample.row]["index"],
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
