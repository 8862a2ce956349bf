"""A batch's progress: a live bar on a terminal or in a notebook, and plain lines in a log."""

import contextlib
import datetime
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import anyio

from .._details import Call
from .._errors import Paused
from .._result import Result
from .._runtime.loops import task_group
from .._usage import Usage, add_up, dollars
from .row_call import details_of

_LIVE_SECONDS = 0.25
_LOG_SECONDS = 10.0


class Progress:
    def __init__(
        self, total: int | None, waiting: Callable[[], Iterable[str]] = tuple, unit: str = "rows"
    ) -> None:
        self.total = total
        self._unit = unit
        self._waiting = waiting
        # The rows that are done, by whether they passed.
        self._done = Counter[bool | None]()
        self._earlier = Counter[bool | None]()
        self._failed = 0
        self._paused = 0
        self._run_now = 0
        self._throttled = 0
        self._usage = Usage()
        # Requests that tested whether an outage was over, and belong to no row.
        self.probes: list[Call] = []
        self._started = time.monotonic()
        self._bar: Any = None

    def add_earlier(self, passed: bool | None) -> None:
        """Count a row that an earlier run finished."""
        self._earlier[passed] += 1

    def add(self, result: Result) -> None:
        passed = details_of(result).passed
        if result.restored and result.error is None:
            self.add_earlier(passed)
            return
        if isinstance(result.error, Paused):
            self._paused += 1
        elif result.error is not None:
            self._failed += 1
        else:
            self._done[passed] += 1
        if not result.restored:
            self._run_now += 1
            self._throttled += result.throttled
            self.spent([result.usage])

    def spent(self, usages: Iterable[Usage]) -> None:
        self._usage = add_up([self._usage, *usages])

    @contextlib.asynccontextmanager
    async def shown(self, wanted: bool | None) -> AsyncIterator[None]:
        """With None, it is shown where someone is watching."""
        if not (_is_interactive() if wanted is None else wanted):
            yield
            return
        try:
            with contextlib.ExitStack() as stack:
                if _is_interactive():
                    self._bar = stack.enter_context(_live_bar())
                    self._bar.add_task("", total=self.total, left="")
                async with task_group() as group:
                    group.start_soon(self._keep_updated)
                    yield
                    group.cancel_scope.cancel()
        finally:
            elapsed = _clock(time.monotonic() - self._started)
            between = "\n" if self._bar else ", "
            summary = f"{self._rows()} in {elapsed}: {self._outcomes()}{between}{self._spend()}"
            print(summary, file=sys.stderr, flush=True)

    async def _keep_updated(self) -> None:
        while True:
            await anyio.sleep(_LIVE_SECONDS if self._bar else _LOG_SECONDS)
            left = f"{self._rows()}{self._left()}"
            queue = "".join(f", {reason}" for reason in self._waiting())
            if self._bar:
                rows = self._count()
                figures = f"{self._outcomes()}{queue}\n{self._spend()}"
                self._bar.update(0, completed=rows, left=left, description=figures, refresh=True)
            else:
                line = f"{left}: {self._outcomes()}, {self._spend()}{queue}"
                print(line, file=sys.stderr, flush=True)

    def _count(self) -> int:
        return self._done.total() + self._earlier.total() + self._failed + self._paused

    def _rows(self) -> str:
        total = "" if self.total is None else f" of {self.total:,}"
        return f"{self._count():,}{total} {self._unit}"

    def _left(self) -> str:
        if self.total is None or not self._run_now:
            return ""
        pace = (time.monotonic() - self._started) / self._run_now
        return f", {_clock(pace * (self.total - self._count()))} left"

    def _outcomes(self) -> str:
        done = self._done + self._earlier
        parts = [f"{done.total():,} done", f"{self._failed:,} failed"]
        if self._earlier:
            parts[0] += f" ({self._earlier.total():,} earlier)"
        if self._paused:
            parts.append(f"{self._paused:,} paused")
        if judged := done[True] + done[False]:
            parts.append(f"{done[True] / judged:.0%} passed")
        return ", ".join(parts)

    def _spend(self) -> str:
        usage = add_up([self._usage, *(call.usage for call in self.probes)])
        parts = [
            "1 request" if usage.requests == 1 else f"{usage.requests:,} requests",
            f"{usage.prompt_tokens + usage.completion_tokens:,} tokens",
        ]
        if usage.requests or usage.cost is not None:
            parts.append(dollars(usage))
        if self._throttled:
            parts.append(f"{self._throttled:,} throttled")
        return ", ".join(parts)


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(max(0, seconds))))


def _live_bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.text import Text

    class TwoLines(Progress):
        def get_renderables(self) -> Iterator[Any]:
            yield self.make_tasks_table(self.tasks)
            yield from (Text(task.description) for task in self.tasks)

    columns = BarColumn(), TextColumn("{task.fields[left]}")
    return TwoLines(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # or piped results would end up on the terminal
    )
