"""map_rows: a module as a step of a Ray Data pipeline, with its results as Arrow columns."""

import contextlib
import math
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import anyio
import pyarrow  # type: ignore[import-untyped]
import ray.data

from .._agent.records import RowRuns
from .._datasets.export import column_names
from .._datasets.lines import as_record
from .._datasets.row_call import details_of
from .._datasets.rows import missing_column, required_inputs
from .._datasets.runner import RowsJob, collect
from .._errors import InputError
from .._modules.description import describe
from .._modules.module import Module, ModuleLike, as_module
from .._protocols import Json
from .._result import Result
from .._runtime.bridge import block
from .._runtime.row import Row, find_column
from .._text import to_json
from ._cluster import job_actor, size_pool
from ._worker import TRIES, Worker, lost, pack

# A block is what Ray runs again when its actor dies, so it is small; and an actor works on several,
# so that one slow row does not leave it idle.
_LEAST_BLOCK_ROWS = 32
_BLOCKS_AT_ONCE = 4

_TEXT = pyarrow.string()
_WHOLE = pyarrow.int64()
_REAL = pyarrow.float64()
_SCALARS = {"string": _TEXT, "integer": _WHOLE, "number": _REAL, "boolean": pyarrow.bool_()}
_RESULT = {"reward": _REAL, "confidence": _REAL, "stop_reason": _TEXT, "error": _TEXT}
_USAGE = {"requests": _WHOLE, "prompt_tokens": _WHOLE, "completion_tokens": _WHOLE, "cost": _REAL}


def map_rows(
    module: ModuleLike,
    dataset: ray.data.Dataset,
    *,
    concurrency: int = 64,
    actors: int | None = None,
) -> ray.data.Dataset:
    """The dataset, with columns for the outputs, their reward and confidence, errors and usage.

    Each `Limits` in the program is one quota for all the actors. The result is lazy, and each use
    of it pays again: write it out, or call `materialize()`.

    Text, numbers, bools and lists of them have Arrow types, and any other output is JSON text. A
    column whose name is taken gets a prefix, as in `output_answer`. If the module declares no
    outputs, a block in which every row failed may lack their columns. When an actor dies, up to
    four blocks run again, each of 32 rows or the actor's share of `concurrency` if that is more.

    Args:
        module: What to run on each row.
        dataset: The rows. Their columns are matched to the module's inputs by name.
        concurrency: The most rows that run at the same time in the whole job.
        actors: How many Ray actors share those rows. The default is one for each CPU, but at most
            one for every 8 concurrent rows. They reserve at most half of the cluster's CPUs.
    """
    module = as_module(module)
    if not isinstance(dataset, ray.data.Dataset):
        raise InputError(
            f"dataset must be a ray.data.Dataset, not a {type(dataset).__name__}. Make one with "
            "ray.data.from_items(rows), or use mw.batch."
        )
    known = dataset.columns(fetch_if_missing=False)
    if known:
        for name in required_inputs(module):
            if find_column(name, known) is None:
                raise missing_column(name, known)
    actors, cpus = size_pool(actors, concurrency)
    each = math.ceil(concurrency / actors)
    pool = ray.data.ActorPoolStrategy(
        size=actors,
        max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE,
        max_tasks_in_flight_per_actor=_BLOCKS_AT_ONCE,
        enable_true_multi_threading=True,
    )
    blocks = dataset.repartition(
        target_num_rows_per_block=max(each, _LEAST_BLOCK_ROWS), strict=True
    )
    return blocks.map_batches(
        Manyways,
        fn_constructor_args=(pack(module), each, job_actor(), TRIES),
        batch_size=None,
        batch_format="pyarrow",
        compute=pool,
        num_cpus=cpus,
    )


class Manyways:
    """Ray shows this class's name in its progress and logs."""

    def __init__(self, packed: bytes, concurrency: int, counts: str, tries: int) -> None:
        self._worker = Worker(packed)
        self._counts = ray.get_actor(counts)
        self._columns = Columns(self._worker.module)
        self._concurrency = concurrency
        self._slots = anyio.Semaphore(concurrency)
        self._job = counts
        self._most_tries = tries
        self._proven = False

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        rows = table.to_pylist()
        # A task keeps its id when it is run again, and may have several blocks.
        key = f"{ray.get_runtime_context().get_task_id()} {zlib.crc32(ascii(rows[:1]).encode())}"
        # Ray would retry for ever, and pay each time, a block that kills its actor.
        tries: Any = ray.get(self._counts.begin.remote(key))
        if tries <= self._most_tries:
            results = self._run(rows, key)
        else:
            results = [Result(index=0, inputs=row, error=lost(self._most_tries)) for row in rows]
        self._counts.end.remote(key)
        return self._columns.added_to(table, results)

    def _run(self, rows: list[dict[str, Any]], key: str) -> list[Result]:
        job = RowsJob(self._worker.module, rows, self._concurrency, progress=False)
        job.call = partial(self._call, key)
        job.proven = lambda: self._proven
        try:
            return block(partial(collect, job))
        except Exception as error:
            for name in "results", "_manyways_details":  # they hold prompts, and may not pickle
                vars(error).pop(name, None)
            raise

    async def _call(self, key: str, index: int, row: Row, _: RowRuns | None) -> Result:
        # If Ray runs this block again, its agents go on from their saved steps.
        runs = RowRuns(f"{self._job} {key} {index}")
        async with self._slots:
            result = await self._worker.call(index, row, runs)
        self._proven |= result.error is None
        return result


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
        for name, kind in _RESULT.items():
            new["result", name] = pyarrow.array([each[name] for each in records], kind)
        for name, kind in _USAGE.items():
            new["result", name] = pyarrow.array([each["usage"][name] for each in records], kind)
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
