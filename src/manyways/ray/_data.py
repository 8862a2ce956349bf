"""map_rows: a module as a step of a Ray Data pipeline."""

import math
import zlib
from functools import partial
from typing import Any

import anyio
import pyarrow  # type: ignore[import-untyped]
import ray.data

from .._agent.records import RowRuns
from .._datasets.rows import missing_column, required_inputs
from .._datasets.runner import RowsJob, collect
from .._errors import InputError
from .._modules.module import ModuleLike, as_module
from .._result import Result
from .._runtime.bridge import block
from .._runtime.row import Row, find_column
from ._cluster import size_pool
from ._columns import Columns
from ._counts import job_actor
from ._worker import TRIES, Worker, lost, pack

# A block is what Ray runs again when its actor dies, so it is small; and an actor works on several,
# so that one slow row does not leave it idle.
_LEAST_BLOCK_ROWS = 32
_BLOCKS_AT_ONCE = 4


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
        fn_constructor_args=(pack(module), each, job_actor()),
        batch_size=None,
        batch_format="pyarrow",
        compute=pool,
        num_cpus=cpus,
    )


class Manyways:
    """Ray shows this class's name in its progress and logs."""

    def __init__(self, packed: bytes, concurrency: int, counts: str) -> None:
        self._worker = Worker(packed)
        self._counts = ray.get_actor(counts)
        self._columns = Columns(self._worker.module)
        self._concurrency = concurrency
        self._slots = anyio.Semaphore(concurrency)
        self._job = counts
        self._proven = False

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        rows = table.to_pylist()
        # A task keeps its id when it is run again, and may have several blocks.
        key = f"{ray.get_runtime_context().get_task_id()} {zlib.crc32(ascii(rows[:1]).encode())}"
        # Ray would retry for ever, and pay each time, a block that kills its actor.
        tries: Any = ray.get(self._counts.begin.remote(key))
        if tries <= TRIES:
            results = self._run(rows, key)
        else:
            results = [Result(index=0, inputs=row, error=lost()) for row in rows]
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
