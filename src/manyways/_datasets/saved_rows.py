"""Which saved row is which of today's rows. Checkpoints and pools both go by this.

A row is known by the columns that matter to the program, wherever it now stands in the input. Each
saved row is given to one row at most, so equal rows stay separate. Where several fit, a row gets
the one that it resembles most, so that sorting or editing a file moves no answer to another row.
"""

import datetime
import decimal
import enum
import hashlib
import json
import pathlib
import pickle
import uuid
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any, TypeAlias

from .._image import File, Image
from .._protocols import Json
from .._runtime.row import EVERY_COLUMN
from .._text import fold_name, whole_characters
from .._values import readable

RowId: TypeAlias = int | str

# Among saved rows with equal inputs, this many are compared cell by cell.
_MOST_COMPARED = 100
# Their JSON says all that there is to them.
_PLAIN = (
    *(str, int, float, bytes, type(None), decimal.Decimal, uuid.UUID, enum.Enum, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, Image, File),
)


class SavedRows:
    """The saved rows that no row has claimed yet.

    Args:
        positions: Where each stood in the input, or -1, by its id.
        load: Gives a saved row's line.
        inputs: The program's inputs, or None if it takes every column.
        read: The other columns that matter, as a `WatchedRow` notes them.
        every_row: Gives the records of all of today's rows. None if they can be read only once.
    """

    def __init__(
        self,
        positions: dict[RowId, int],
        load: Callable[[RowId], Json],
        inputs: Collection[str] | None,
        read: Collection[str],
        every_row: Callable[[], Iterable[Json]] | None,
    ) -> None:
        self.unclaimed = positions
        self._at = {position: row_id for row_id, position in positions.items()}
        self._load = load
        self._inputs = inputs
        self._every_row = every_row
        self._matters: set[str] | None = None
        if inputs is not None and EVERY_COLUMN not in read:
            self._matters = {*map(fold_name, inputs), *read}
        # The hashes of the unclaimed rows, and those rows by each hash. Most runs never need them.
        self._hashes: dict[RowId, tuple[bytes, bytes]] = {}
        self._equal = defaultdict[bytes, OrderedDict[RowId, None]](OrderedDict)
        self._alike = defaultdict[bytes, OrderedDict[RowId, None]](OrderedDict)
        self._looked_ahead = False
        self._wanted: set[bytes] = set()

    def claim(self, position: int, recorded: Json) -> tuple[RowId, Json] | None:
        """The id and the line of this row, if it was saved. Call it for the rows in order."""
        if not self.unclaimed:
            return None
        here = self.unclaimed_at(position)
        if here is not None:
            line = self._load(here)
            if not changed_columns(line, recorded, self._inputs):
                return self.take(here), line
        self._index()
        whole, key = self._hash(recorded)
        found = next(iter(self._equal.get(whole, ())), None)
        if found is None and self._alike.get(key):
            self._look_ahead(position)
            found = self._closest(here, key, recorded)
        return None if found is None else (self.take(found), self._load(found))

    def unclaimed_at(self, position: int) -> RowId | None:
        """The saved row that stood here, unless another row has claimed it."""
        here = self._at.get(position)
        return here if here in self.unclaimed else None

    def edited_columns(self, position: int, recorded: Json) -> list[str]:
        """For a row that has no saved one: how it differs from one that it has replaced."""
        here = self.unclaimed_at(position)
        if here is None or self._every_row is None:
            return []
        self._look_ahead(position)
        if self._hashes[here][1] in self._wanted:
            return []
        changed = changed_columns(self._load(here), recorded, self._inputs)
        return [name for name in changed if self._matters is None or name in self._matters]

    def _hash(self, recorded: Json) -> tuple[bytes, bytes]:
        """Of all its cells, and of those that matter."""
        whole = identity(recorded, self._inputs, None)
        if self._matters is None:
            return whole, whole
        return whole, identity(recorded, self._inputs, self._matters)

    def _index(self) -> None:
        if self._hashes:
            return
        for row_id in self.unclaimed:
            whole, key = self._hashes[row_id] = self._hash(self._load(row_id))
            if whole:
                self._equal[whole][row_id] = None
            if key:
                self._alike[key][row_id] = None

    def _look_ahead(self, position: int) -> None:
        """Keep each saved row that a later row equals from going to one that is only alike."""
        if self._looked_ahead or self._every_row is None:
            return
        self._looked_ahead = True
        equal = Counter[bytes]()
        for recorded in islice(self._every_row(), position + 1, None):
            whole, key = self._hash(recorded)
            if whole in self._equal:
                equal[whole] += 1
            if key in self._alike:
                self._wanted.add(key)
        for whole, count in equal.items():
            for row_id in islice(self._equal[whole], count):
                self._alike[self._hashes[row_id][1]].pop(row_id, None)

    def _closest(self, here: RowId | None, key: bytes, recorded: Json) -> RowId | None:
        def distance(row_id: RowId) -> int:
            return len(changed_columns(self._load(row_id), recorded, self._inputs))

        alike = self._alike[key]
        first = [here] if here is not None and here in alike else []
        return min([*first, *islice(alike, _MOST_COMPARED)], key=distance, default=None)

    def take(self, row_id: RowId) -> RowId:
        del self.unclaimed[row_id]
        if row_id in self._hashes:
            whole, key = self._hashes[row_id]
            self._equal[whole].pop(row_id, None)
            self._alike[key].pop(row_id, None)
        return row_id


def record(row: Mapping[str, Any]) -> Json:
    """The row's part of a line. A digest is None where a cell cannot be compared at all."""
    if _is_all_text(row):  # A CSV's rows are, and this is much faster.
        return {"inputs": {whole_characters(k): whole_characters(v) for k, v in row.items()}}
    digests = {str(name): _try_digest(cell) for name, cell in row.items() if not is_plain(cell)}
    recorded = {"inputs": readable(dict(row), sort_sets=True)}
    if digests:
        recorded["digests"] = digests
    return recorded


def changed_columns(line: Json, recorded: Json, inputs: Collection[str] | None) -> list[str]:
    """`inputs` names what the module takes; None if it takes every column."""
    digested = "digests" in line or "digests" in recorded
    if not digested and line["inputs"] == recorded["inputs"] and _is_all_text(line["inputs"]):
        return []
    stored = _comparable(line, inputs)
    current = _comparable(recorded, inputs)
    return [n for n in current | stored if current.get(n) is None or current[n] != stored.get(n)]


def identity(recorded: Json, inputs: Collection[str] | None, only: Collection[str] | None) -> bytes:
    """A hash of a row's cells, or of `only` some. It is empty if they cannot be compared."""
    cells = _comparable(recorded, inputs)
    if only is not None:
        cells = {name: cell for name, cell in cells.items() if fold_name(name) in only}
    if None in cells.values():
        return b""
    return hashlib.blake2b(ascii(sorted(cells.items())).encode(), digest_size=16).digest()


def _is_all_text(row: Mapping[str, Any]) -> bool:
    return all(type(name) is type(cell) is str for name, cell in row.items())


def _comparable(line: Json, inputs: Collection[str] | None) -> dict[str, str | None]:
    # As text, since Python holds 1, 1.0 and True to be equal.
    cells = {name: json.dumps(cell, sort_keys=True) for name, cell in line["inputs"].items()}
    cells |= line.get("digests", {})
    folded = {fold_name(name): cell for name, cell in cells.items()}
    if inputs is None or len(folded) < len(cells):
        return {**cells}
    # A column's spelling changes no answer, and nor does an empty one that is not an input.
    taken = set(map(fold_name, inputs))
    return {n: cell for n, cell in folded.items() if n in taken or cell not in ("null", '""')}


def is_plain(cell: Any, depth: int = 0) -> bool:
    if isinstance(cell, _PLAIN):
        return True
    if type(cell).__module__ == "numpy" and hasattr(cell, "dtype"):
        return bool(cell.dtype.kind in "biufU")
    if depth > 50 or not isinstance(cell, dict | list | tuple | set | frozenset):
        return False
    members = [*cell, *cell.values()] if isinstance(cell, dict) else cell
    return all(is_plain(member, depth + 1) for member in members)


class _Content(pickle.Pickler):
    """Pickles only to be hashed: equal contents give equal bytes, and nothing is ever loaded."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Iterator):
            raise TypeError("Reading an iterator would use it up.")
        if isinstance(value, set | frozenset):
            return " ".join(sorted(map(_digest, value)))
        return value.__qualname__ if isinstance(value, type) else None


def _digest(cell: Any) -> str:
    digest = hashlib.sha256()
    pickler = _Content(SimpleNamespace(write=digest.update), protocol=4)
    pickler.fast = True  # no memo, which would tell one object from an equal one
    pickler.dump(cell)
    return digest.hexdigest()[:32]


def _try_digest(cell: Any) -> str | None:
    try:
        return _digest(cell)
    except Exception:
        return None
