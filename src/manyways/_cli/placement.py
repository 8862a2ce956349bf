"""Where a command's rows run: in this process, or on Ray."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from .._datasets.runner import RowsJob, rows_at_once
from .._errors import ConfigurationError
from .._modules.module import as_module
from .._runtime.budget import Budget
from .console import interrupt_on_signals


@dataclass(kw_only=True)
class Placement:
    ray: bool
    actors: int | None

    def check(self, budget: Budget) -> None:
        if self.actors and not self.ray:
            raise ConfigurationError("--actors goes with --ray.")
        if self.ray and budget != Budget():
            raise ConfigurationError(
                "A budget is counted in one process, so it cannot go with --ray. Bound the job "
                "with --limit and --param max_tokens=N, and see its highest cost with --dry-run."
            )

    def connect(self) -> None:
        if self.ray:
            from ..ray import connect

            connect()
            interrupt_on_signals()  # Ray has put in its own

    @contextlib.asynccontextmanager
    async def of(self, job: RowsJob, home: str | None) -> AsyncIterator[None]:
        """`home` names the Python module that holds the program."""
        if not self.ray:
            yield
            return
        from ..ray._pool import open_pool

        module = as_module(job.module)
        width = rows_at_once(job.concurrency, module)
        async with open_pool(module, home, self.actors, width, job.patience) as pool:
            job.call = pool.call
            yield
