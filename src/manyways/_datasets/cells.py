"""A row as a checkpoint records it, and how it differs from another."""

import datetime
import decimal
import enum
import hashlib
import json
import pathlib
import pickle
import uuid
from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from .._image import File, Image
from .._protocols import Json
from .._text import fold_name, whole_characters
from .._values import readable

# Their JSON says all that there is to them.
_PLAIN = (
    *(str, int, float, bytes, type(None), decimal.Decimal, uuid.UUID, enum.Enum, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, Image, File),
)


def record(row: Mapping[str, Any]) -> Json:
    """The row's part of a line. A digest is None where a cell cannot be compared at all."""
    if _is_all_text(row):  # as a CSV's rows are; the short cut halves the time of a resume
        return {"inputs": {whole_characters(k): whole_characters(v) for k, v in row.items()}}
    digests = {str(name): _try_digest(cell) for name, cell in row.items() if not is_plain(cell)}
    return {"inputs": readable(dict(row), sort_sets=True)} | (
        {"digests": digests} if digests else {}
    )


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
