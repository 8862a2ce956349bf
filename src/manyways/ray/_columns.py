"""Results as Arrow columns, of the same types in every block."""

import contextlib
from collections.abc import Sequence
from typing import Any

import pyarrow  # type: ignore[import-untyped]

from .._datasets.export import column_names
from .._datasets.lines import as_record
from .._datasets.row_call import details_of
from .._modules.description import describe
from .._modules.module import Module
from .._protocols import Json
from .._result import Result
from .._text import to_json

_TEXT = pyarrow.string()
_WHOLE = pyarrow.int64()
_REAL = pyarrow.float64()
_SCALARS = {"string": _TEXT, "integer": _WHOLE, "number": _REAL, "boolean": pyarrow.bool_()}
_RESULT = {"reward": _REAL, "confidence": _REAL, "stop_reason": _TEXT, "error": _TEXT}
_USAGE = {"requests": _WHOLE, "prompt_tokens": _WHOLE, "completion_tokens": _WHOLE, "cost": _REAL}


class Columns:
    def __init__(self, module: Module) -> None:
        # None stands for JSON text.
        self._declared: dict[str, Any] = {}
        for name, field in describe(module).outputs.items():
            schema = field.adapter.json_schema(mode="serialization")
            self._declared[name] = _arrow_type(schema, schema.get("$defs", {}))
        self._seen = dict.fromkeys(self._declared)

    def added_to(self, table: pyarrow.Table, results: Sequence[Result]) -> pyarrow.Table:
        records = [as_record(result, {}) for result in results]
        for record, result in zip(records, results, strict=True):
            record["confidence"] = details_of(result).confidence
        outputs = [record["outputs"] or {} for record in records]
        self._seen = self._seen | {name: None for found in outputs for name in found}
        new = {("outputs", n): self._array(n, [o.get(n) for o in outputs]) for n in self._seen}
        for name, kind in (_RESULT | _USAGE).items():
            cells = [(r["usage"] if name in _USAGE else r)[name] for r in records]
            new["result", name] = pyarrow.array(cells, kind)
        names = column_names([*(("inputs", name) for name in table.column_names), *new])
        for column, array in new.items():
            table = table.append_column(names[column], array)
        return table

    def _array(self, name: str, cells: list[Any]) -> pyarrow.Array:
        kind = self._declared.get(name)
        if kind is not None or (name not in self._declared and all(map(_is_flat, cells))):
            with contextlib.suppress(pyarrow.ArrowException, OverflowError):
                return pyarrow.array(cells, kind)
        return pyarrow.array([None if cell is None else to_json(cell) for cell in cells], _TEXT)


def _is_flat(cell: Any) -> bool:
    return all(map(_is_flat, cell)) if isinstance(cell, list) else not isinstance(cell, dict)


def _arrow_type(schema: Json, definitions: Json) -> Any:
    if "$ref" in schema:  # each is followed once, so that a recursive type ends
        name = schema["$ref"].rpartition("/")[2]
        return _arrow_type(definitions.get(name, {}), definitions | {name: {}})
    branches = [branch for branch in schema.get("anyOf", ()) if branch.get("type") != "null"]
    if len(branches) == 1:
        return _arrow_type(branches[0], definitions)
    if schema.get("type") == "array" and isinstance(schema.get("items"), dict):
        item = _arrow_type(schema["items"], definitions)
        return None if item is None else pyarrow.list_(item)
    return _SCALARS.get(str(schema.get("type")))
