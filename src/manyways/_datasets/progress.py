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
        self._counts: Counter[str] = Counter()
        self._usage = Usage()
        # Requests that tested whether an outage was over, and belong to no row.
        self.probes: list[Call] = []
        self._started = time.monotonic()
        self._bar: Any = None

    def add(self, result: Result) -> None:
        found = details_of(result)
        counts = self._counts
        counts["rows"] += 1
        counts["paused" if isinstance(result.error, Paused) else "failed"] += (
            result.error is not None
        )
        counts["restored"] += result.restored
        counts["earlier"] += result.restored and result.error is None
        counts["judged"] += found.passed is not None
        counts["passed"] += bool(found.passed)
        if not result.restored:
            self._counts.update(refused=result.throttled)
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
                rows = self._counts["rows"]
                figures = f"{self._outcomes()}{queue}\n{self._spend()}"
                self._bar.update(0, completed=rows, left=left, description=figures, refresh=True)
            else:
                line = f"{left}: {self._outcomes()}, {self._spend()}{queue}"
                print(line, file=sys.stderr, flush=True)

    def _rows(self) -> str:
        total = "" if self.total is None else f" of {self.total:,}"
        return f"{self._counts['rows']:,}{total} {self._unit}"

    def _left(self) -> str:
        fresh = self._counts["rows"] - self._counts["restored"]
        if self.total is None or not fresh:
            return ""
        pace = (time.monotonic() - self._started) / fresh
        return f", {_clock(pace * (self.total - self._counts['rows']))} left"

    def _outcomes(self) -> str:
        n = self._counts
        parts = [f"{n['rows'] - n['failed'] - n['paused']:,} done", f"{n['failed']:,} failed"]
        if n["earlier"]:
            parts[0] += f" ({n['earlier']:,} earlier)"
        if n["paused"]:
            parts.append(f"{n['paused']:,} paused")
        if n["judged"]:
            parts.append(f"{n['passed'] / n['judged']:.0%} passed")
        return ", ".join(parts)

    def _spend(self) -> str:
        usage = add_up([self._usage, *(call.usage for call in self.probes)])
        parts = [
            f"{usage.requests:,} request{'s' * (usage.requests != 1)}",
            f"{usage.prompt_tokens + usage.completion_tokens:,} tokens",
        ]
        if usage.requests or usage.cost is not None:
            parts.append(dollars(usage))
        if self._counts["refused"]:
            parts.append(f"{self._counts['refused']:,} throttled")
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
