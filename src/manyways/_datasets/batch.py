"""batch and as_completed."""

import os
from contextlib import AbstractAsyncContextManager
from typing import Any

from .._modules.module import ModuleLike
from .._result import Result
from .._runtime.loops import Items
from .runner import Job, run


def as_completed(
    module: ModuleLike,
    rows: Any,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
) -> AbstractAsyncContextManager[Items[Result]]:
    """Like `batch`, but yields each result as it finishes, and holds only the rows in flight.

    ```python
    async with mw.as_completed(module, rows) as results:
        async for result in results:
            print(result.index)
    ```
    """
    return run(Job(module, rows, concurrency, checkpoint, progress, max_errors, patience))


async def batch(
    module: ModuleLike,
    rows: Any,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
) -> list[Result]:
    """One result for each row, in input order. A row's error is in its result.

    An error that would fail every row is raised, with the finished results as its `results`.
    With a `checkpoint` file, a second run does not pay for finished rows again.
    """
    return await collect(Job(module, rows, concurrency, checkpoint, progress, max_errors, patience))


async def collect(job: Job) -> list[Result]:
    finished: list[Result] = []
    try:
        async with run(job) as results:
            async for result in results:
                finished.append(result)
    except Exception as error:
        vars(error)["results"] = finished
        raise
    finally:
        finished.sort(key=lambda result: result.index)
    return finished
