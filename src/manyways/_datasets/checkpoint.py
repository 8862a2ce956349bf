"""The results file: which rows are done, and saving the others.

Each line has the `id` of its row, and the latest line with an id counts. A line from before 0.3.0
has its `index` for an id. A row that has moved, or whose other cells were edited, is written again.
When a run ends, the file is left with one line for each position. A row that has lost its position
goes to `NAME.replaced`, marked as `displaced`, and is taken back from there if it returns.
"""

import contextlib
import functools
import os
import warnings
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import anyio
import anyio.to_thread

from .._agent.agent_run import new_id
from .._agent.react import ReAct
from .._agent.records import Record, RowRuns
from .._agent.state import Decisions, from_state
from .._details import details
from .._errors import Error
from .._modules.description import describe
from .._modules.module import Module
from .._protocols import Json
from .._result import Result, restored_result
from .._runtime.row import EVERY_COLUMN, Row
from .._values import Rebuilder
from .fingerprint import Fingerprint, OnChange, changed_program
from .journal import Journal, check_format, encode_line, lines_in, only_keys, parse_line
from .lines import FORMAT_VERSION, REQUIRED, from_line, from_text, is_done, to_line
from .program import may_read_any_column
from .saved_rows import RowId, SavedRows, record

_DISPLACED = b', "displaced": true}\n'


class _Saved(NamedTuple):
    offset: int
    # The program that finished the row, if one did.
    program: str | None
    # Whether its agent has had a side effect or is paused, so that the row must not start over.
    has_run: bool
    passed: bool | None
    # A hash of its cells, if a row with the same hash can be restored without a look at the line.
    cells: int | None


@dataclass(slots=True)
class Entry:
    """One of today's rows in the file. `line` is what an earlier run saved of it."""

    id: RowId
    index: int
    recorded: Json
    line: Json | None


class Checkpoint:
    """A context manager that holds the file's lock.

    Args:
        path: The file.
        module: The program that is to be run.
        on_change: What to do with rows that another program finished.
        every_row: Gives all of today's rows, unless they can be read only once.
        read_only: Change nothing in the file, whatever the rows and the program are.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        module: Module,
        on_change: OnChange,
        every_row: Callable[[], Iterable[Row]] | None,
        *,
        read_only: bool = False,
    ) -> None:
        self._journal = Journal(path, FORMAT_VERSION)
        self._module = module
        self._on_change = on_change
        self._every_row = every_row
        self._read_only = read_only
        self._about = describe(module)
        self._rebuilder = Rebuilder(self._about.outputs)
        self.fingerprint = Fingerprint(module)
        # Where the latest line starts, for each of today's rows so far.
        self._offsets = array("q")
        self.warns_of_edits = True
        self._has_warned = False
        self._has_described = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._journal)
            self._read()
            self._settle_changes()
            self._read_displaced()
            stack.pop_all()
        every_row = self._every_row
        records = None if every_row is None else lambda: map(record, every_row())
        self._rows = SavedRows(
            self._positions, self._load, self._about.inputs, self._read_columns, records
        )
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._journal.__exit__()

    def restore_in_place(self, index: int, row: Row) -> tuple[Result, bool | None] | None:
        """A short cut past `claim`, for a row that is done and has neither moved nor changed.

        It gives the result and whether it passed, without parsing the line again.
        """
        row_id = self._rows.unclaimed_at(index)
        if row_id is None:
            return None
        offset, program, _, passed, cells = self._saved[row_id]
        if cells is None or program != self.fingerprint.name or cells != _hash_of(row):
            return None
        self._rows.take(row_id)
        self._offsets.append(offset)
        build = functools.partial(from_text, self._journal.get(offset), index, row, self._rebuilder)
        return restored_result(index, build), passed

    def claim(self, index: int, row: Row | None) -> Entry:
        """Find a row's saved line. Call it for each row in order, with None if it is unreadable."""
        recorded = record(row or {})
        self._offsets.append(-1)
        if row is None:
            return Entry(os.urandom(8).hex(), index, recorded, None)
        found = self._rows.claim(index, recorded)
        if found is None:
            self._warn_of_cost(index, recorded)
            return Entry(os.urandom(8).hex(), index, recorded, None)
        row_id, line = found
        entry = Entry(row_id, index, recorded, line)
        if line["program"] in self._same:
            line["program"] = self.fingerprint.name
        is_current = line["index"] == index and row_id not in self._displaced
        if is_current and all(line.get(key) == recorded.get(key) for key in ("inputs", "digests")):
            self._offsets[index] = self._saved[row_id].offset
        else:
            for key in "digests", "displaced", "programs":
                line.pop(key, None)
            line.update(recorded, index=index)
            self._append(entry, line)
        return entry

    def restore(self, entry: Entry, row: Row) -> Result | None:
        """The result of a row that needs no run. A paused row is left alone, like a done one."""
        line = entry.line
        if line is None or not (is_done(line) or "paused" in line):
            return None
        return from_line(line, entry.index, row, self._rebuilder)

    def runs_of(self, entry: Entry, decisions: Decisions) -> RowRuns:
        """What the row's agents need in order to go on from where they were."""
        line = entry.line or {}
        state = line["paused"]["state"] if "paused" in line else line.get("state")
        earlier = line.get("run") or (state and from_state(state).record)
        runs = RowRuns(earlier or new_id(), not earlier, state, decisions)
        if not earlier:
            runs.before_first_save = functools.partial(self._begin, entry, runs)
        return runs

    async def was_continued(self, entry: Entry) -> bool:
        """Whether someone has resumed a paused row since its line was written."""
        assert entry.line is not None
        state = from_state(entry.line["paused"]["state"])
        agents = [part for part in self.fingerprint.inventory.parts if isinstance(part, ReAct)]
        for location in {agent.store for agent in agents} or {None}:
            if await Record(location, state.record).stored_revision() > state.revision:
                return True
        return False

    async def save(self, entry: Entry, result: Result, runs: RowRuns | None = None) -> Result:
        line = to_line(result, entry.recorded, self.fingerprint.name)
        if runs and (runs.has_acted or not (runs.is_new or is_done(line))):
            line["run"] = runs.id
            state = (details(result.error).state if result.error else None) or runs.state
            if state and not (is_done(line) or "paused" in line):
                line["state"] = state
        # The write does not wait, so no cancellation can lose a finished row.
        self._append(entry, line)
        await self._journal.commit()
        return replace(result, program=self.fingerprint.name)

    async def _begin(self, entry: Entry, runs: RowRuns) -> None:
        """After a kill, this line is all that leads from the row to its agents' saved steps."""
        unfinished = Result(index=entry.index, inputs={}, error=Error("The row did not finish."))
        line = to_line(unfinished, entry.recorded, self.fingerprint.name)
        self._append(entry, line | {"run": runs.id})
        await self._journal.commit()

    def tidy(self, *, rest_is_gone: bool) -> None:
        """Leave one line for each position. `rest_is_gone` if the input has no other rows."""
        placed = set(self._offsets) - {-1}
        displaced: list[RowId] = []
        for row_id, index in self._rows.unclaimed.items():
            if row_id in self._displaced:
                continue
            saved = self._saved[row_id]
            is_taken = index < len(self._offsets) and self._offsets[index] >= 0
            if not (is_taken or rest_is_gone):
                placed.add(saved.offset)
            elif saved.program or saved.has_run:
                displaced.append(row_id)
        is_outdated = bool(self._same - {self.fingerprint.name})
        if self._read_only or (len(placed) == self._count and not is_outdated):
            return
        set_aside = (self._as_displaced(row_id) for row_id in displaced)
        damaged = (self._journal.get(offset) + b"\n" for offset in self._damaged)
        self._journal.rewrite(self._kept(placed), (*damaged, *set_aside))

    def _append(self, entry: Entry, line: Json) -> None:
        if self._read_only:
            return
        line["id"] = entry.id
        if not self._has_described:
            line["programs"] = self._entries
            self._has_described = True
        self._offsets[entry.index] = self._journal.append(line)
        self._count += 1

    def _load(self, row_id: RowId) -> Json:
        if row_id in self._displaced:
            return self._displaced[row_id]
        line = parse_line(self._journal.get(self._saved[row_id].offset))
        assert line is not None
        return line

    def _read(self) -> None:
        self._saved: dict[RowId, _Saved] = {}
        self._positions: dict[RowId, int] = {}
        self._displaced: dict[RowId, Json] = {}
        self._damaged: list[int] = []
        self._read_columns: set[str] = set()
        # What went into the fingerprint of each program, for saying what has changed since.
        self._entries: dict[str, Json] = {self.fingerprint.name: self.fingerprint.entries}
        self._count = 0
        names: dict[str, str] = {}
        parse = only_keys(
            [*REQUIRED, "id", "read", "programs", "digests", "types", "run", "paused"]
        )
        for offset, text in lines_in(self._journal.path):
            self._count += 1
            line = parse_line(text, parse)
            if line and line["format"] != FORMAT_VERSION:
                check_format(self._journal.path, line["format"], FORMAT_VERSION)
            if not (line and line.keys() >= REQUIRED):
                self._damaged.append(offset)
                continue
            row_id: RowId = line["id" if "id" in line else "index"]
            program = names.setdefault(line["program"], line["program"]) if is_done(line) else None
            # Outputs with types are rebuilt at once, while their classes are the program's own.
            is_plain = "digests" not in line and "types" not in line
            cells = _hash_of(line["inputs"]) if is_plain else None
            self._saved[row_id] = _Saved(offset, program, _has_run(line), line["passed"], cells)
            self._positions[row_id] = line["index"]
            if "programs" in line:
                self._entries.update(line["programs"])
            self._note_columns(line)

    def _note_columns(self, line: Json) -> None:
        if "read" in line:
            self._read_columns.update(line["read"])
        elif EVERY_COLUMN not in self._read_columns and self._may_read_any_column:
            self._read_columns.add(EVERY_COLUMN)

    @functools.cached_property
    def _may_read_any_column(self) -> bool:
        return may_read_any_column(self._module)

    def _settle_changes(self) -> None:
        counts = Counter(saved.program for saved in self._saved.values() if saved.program)
        self._same = set(filter(self.fingerprint.matches, counts))
        others = {name: count for name, count in counts.items() if name not in self._same}
        known = {*counts, self.fingerprint.name}
        self._entries = {name: each for name, each in self._entries.items() if name in known}
        self.has_other_programs = bool(others)
        if not others or self._on_change == "keep":
            return
        if self._on_change == "error":
            name = max(others, key=others.__getitem__)
            changes = self.fingerprint.changes_since(name, self._entries.get(name))
            raise changed_program(
                f"it made {sum(others.values()):,} of the rows in {self._journal.path}", changes
            )
        outdated = {key: each for key, each in self._saved.items() if each.program in others}
        stale = [row_id for row_id, saved in outdated.items() if not saved.has_run]
        if len(stale) < len(outdated):
            warnings.warn(
                f"{len(outdated) - len(stale):,} rows are not run again, since their agent has had "
                "side effects. To repeat those too, start over.",
                stacklevel=2,
            )
        offsets = [self._saved.pop(row_id).offset for row_id in stale]
        for row_id in stale:
            del self._positions[row_id]
        if not self._read_only:
            kept = self._kept({saved.offset for saved in self._saved.values()})
            set_aside = (self._journal.get(each) + b"\n" for each in (*self._damaged, *offsets))
            self._journal.rewrite(kept, set_aside)
            self._read()

    def _read_displaced(self) -> None:
        path = self._journal.replaced_path
        if not path.exists():
            return
        if not self._count:  # The user has started over, so nothing may come back.
            if not self._read_only:
                _forget_displaced(path)
            return
        for _, text in lines_in(path):
            line = parse_line(text) if text.endswith(_DISPLACED) else None
            if line is None or line["id"] in self._saved:
                continue
            if _has_run(line) or self.fingerprint.name == line["program"]:
                self._displaced[line["id"]] = line
                self._positions[line["id"]] = -1
                self._note_columns(line)

    def _as_displaced(self, row_id: RowId) -> bytes:
        line = self._load(row_id)
        if line["program"] in self._same:
            line["program"] = self.fingerprint.name
        return encode_line(line | {"id": row_id, "displaced": True})

    def _kept(self, offsets: set[int]) -> Iterator[bytes]:
        """These lines. The first describes the programs, and all name ours as this release does."""
        is_outdated = bool(self._same - {self.fingerprint.name})
        is_first = True
        for offset, text in lines_in(self._journal.path):
            if offset not in offsets:
                continue
            line = parse_line(text) if is_first or is_outdated else None
            if line is None:
                yield text
                continue
            if line["program"] in self._same:
                line["program"] = self.fingerprint.name
            yield encode_line(line | {"programs": self._entries} if is_first else line)
            is_first = False

    def _warn_of_cost(self, index: int, recorded: Json) -> None:
        """Say once why rows that seem to be saved will be paid for again."""
        if self._read_only or self._has_warned:
            return
        for name, digest in recorded.get("digests", {}).items():
            if digest is None:
                self._has_warned = True
                warnings.warn(
                    f"The column {name!r} holds something that a checkpoint cannot compare, such "
                    "as an iterator or a lambda. If the program reads it, a second run will pay "
                    "for those rows again. Give it plain data, or drop it.",
                    stacklevel=2,
                )
                return
        if self.warns_of_edits and (edited := self._rows.edited_columns(index, recorded)):
            self._has_warned = True
            warnings.warn(
                f"Row {index} no longer matches its line in {self._journal.path}: it differs in "
                f"{', '.join(map(repr, sorted(edited)))}. Every such row will be paid for "
                "again.",
                stacklevel=2,
            )


def _hash_of(cells: Json) -> int:
    """By their repr, since Python holds 1, 1.0 and True to be equal."""
    return hash(repr(cells))


def _has_run(line: Json) -> bool:
    return "run" in line or "paused" in line


def _forget_displaced(path: Path) -> None:
    texts = [text for _, text in lines_in(path)]
    if any(text.endswith(_DISPLACED) for text in texts):
        temporary = path.with_name(f"{path.name}.tmp")
        temporary.write_bytes(b"".join(text.replace(_DISPLACED, b"}\n") for text in texts))
        temporary.replace(path)


@contextlib.asynccontextmanager
async def opened(build: Callable[[], Checkpoint]) -> AsyncIterator[Checkpoint]:
    """Open a checkpoint without stalling the event loop."""
    checkpoint = await anyio.to_thread.run_sync(build)
    await anyio.to_thread.run_sync(checkpoint.__enter__)
    try:
        yield checkpoint
    finally:
        checkpoint.__exit__()  # Not in a thread: even a second cancellation must release the lock.
