"""batch and as_completed."""

import os
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from .._modules.module import ModuleLike
from .._result import Result
from .._runtime.loops import Items
from .fingerprint import OnChange
from .runner import RowsJob, run


def as_completed(
    module: ModuleLike,
    rows: Any,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: OnChange = "error",
    decisions: Mapping[str, bool | str | None] | None = None,
) -> AbstractAsyncContextManager[Items[Result]]:
    """Like `batch`, but yields each result as it finishes, and holds only the rows in flight.

    ```python
    async with mw.as_completed(module, rows) as results:
        async for result in results:
            print(result.index)
    ```

    Args:
        module: What to run on each row.
        rows: The rows, as for `batch`.
        concurrency: The most rows that run at the same time, as for `batch`.
        checkpoint: A file that keeps finished rows, so that a second run does not pay for them
            again.
        progress: Whether to show progress, as for `batch`.
        max_errors: Stop once this many rows have failed.
        patience: The seconds to wait for a provider's outage to end before stopping.
        on_change: What to do with saved rows if the program has changed since: "error" raises
            `ConfigurationError`, "redo" runs them again, and "keep" keeps them.
        decisions: Continues the checkpoint's paused rows. It is as for `ReAct.resume`, except that
            it approves each call only once, however often the batch is run.
    """
    return run(
        RowsJob(
            module,
            rows,
            concurrency,
            checkpoint,
            progress,
            max_errors,
            patience,
            on_change,
            decisions,
        )
    )


async def batch(
    module: ModuleLike,
    rows: Any,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: OnChange = "error",
    decisions: Mapping[str, bool | str | None] | None = None,
) -> list[Result]:
    """Run a module on each row, and return one result for each, in input order.

    A row's error is in its result. An error that would fail every row, such as a bad key, is
    raised, with the finished results as its `results`.

    Args:
        module: What to run on each row.
        rows: An iterable or async iterable of dicts, a data frame, or what `read_rows` returns.
            Columns are matched to the module's inputs by name.
        concurrency: The most rows that run at the same time. The default is 64, or 50,000 with a
            Batch API.
        checkpoint: A file that keeps finished rows, so that a second run does not pay for them
            again.
        progress: By default a progress bar shows in a terminal or a notebook. True also reports
            progress in a log, and False shows nothing.
        max_errors: Stop once this many rows have failed.
        patience: The seconds to wait for a provider's outage to end before stopping.
        on_change: What to do with saved rows if the program has changed since: "error" raises
            `ConfigurationError`, "redo" runs them again, and "keep" keeps them.
        decisions: Continues the checkpoint's paused rows. It is as for `ReAct.resume`, except that
            it approves each call only once, however often the batch is run.
    """
    return await collect(
        RowsJob(
            module,
            rows,
            concurrency,
            checkpoint,
            progress,
            max_errors,
            patience,
            on_change,
            decisions,
        )
    )


async def collect(job: RowsJob) -> list[Result]:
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
