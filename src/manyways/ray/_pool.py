"""Actors for `manyways batch --ray`.

The command's own runner hands them one row at a time, so each row is on disk as it finishes.
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, NamedTuple

import anyio
import ray
from ray import cloudpickle

from .. import _errors
from .._agent.records import RowRuns
from .._datasets.journal import encode_line
from .._datasets.lines import from_text, to_line
from .._datasets.runner import RowsJob, rows_at_once
from .._details import add_details, details
from .._errors import ConfigurationError
from .._modules.description import describe
from .._modules.module import Module, as_module
from .._result import Result
from .._runtime.row import Row
from .._text import error_text
from .._values import Rebuilder
from ._cluster import size_pool
from ._worker import TRIES, Worker, lost, pack

_LOST = ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError


class _Failure(NamedTuple):
    """An error as plain data, since it may hold anything and its class may not travel."""

    name: str
    message: str
    base: type[Exception]
    traits: dict[str, Any]
    state: dict[str, Any] | None

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        ours = (kind for kind in type(error).__mro__ if vars(_errors).get(kind.__name__) is kind)
        traits = {k: getattr(error, k, None) for k in ("permanent", "status")}
        return cls(
            type(error).__name__, str(error), next(ours, Exception), traits, details(error).state
        )

    def error(self) -> Exception:
        kind = self.base if self.name == self.base.__name__ else type(self.name, (self.base,), {})
        error: Exception = kind(self.message)
        vars(error).update(self.traits)
        add_details(error, state=self.state)
        return error


class _Outcome(NamedTuple):
    line: bytes
    failure: _Failure | None
    throttled: int
    has_acted: bool


class RowActor:
    def __init__(self, packed: bytes, folders: list[str], patience: float) -> None:
        sys.path += folders  # for what the program imports from beside it
        self._problem = None
        # The rows that wait for `go_on`: what lets each go on, and its task.
        self._held: dict[int, tuple[asyncio.Event, asyncio.Task[_Outcome]]] = {}
        try:
            self._worker = Worker(packed, patience)
        except Exception as error:  # raised here, Ray would print it as a crash
            self._problem = error_text(error)

    async def problem(self) -> str | None:
        return self._problem

    async def run(
        self, index: int, row: Row, runs: RowRuns | None, needs_line: bool = False
    ) -> _Outcome | None:
        """None if the row is held, because an agent is about to save a run that has no line yet.

        Only the command can write to the checkpoint. Once it has, it calls `go_on`.
        """
        if not (runs and needs_line):
            return await self._run(index, row, runs)
        answered = asyncio.Event()
        written = asyncio.Event()

        async def wait_for_line() -> None:
            answered.set()
            await written.wait()

        runs.before_first_save = wait_for_line
        task = asyncio.create_task(self._run(index, row, runs))
        task.add_done_callback(lambda _: answered.set())
        await answered.wait()
        if task.done():
            return task.result()
        self._held[index] = written, task
        return None

    async def go_on(self, index: int) -> _Outcome | None:
        """None if the actor has been restarted since it held the row."""
        if index not in self._held:
            return None
        written, task = self._held.pop(index)
        written.set()
        return await task

    async def _run(self, index: int, row: Row, runs: RowRuns | None) -> _Outcome:
        result = await self._worker.call(index, row, runs)
        failure = None if result.error is None else _Failure.of(result.error)
        line = encode_line(to_line(result, {}, ""))
        return _Outcome(line, failure, result.throttled, bool(runs and runs.has_acted))


class ActorPool:
    def __init__(self, actors: list[Any], module: Module) -> None:
        self._busy = dict.fromkeys(actors, 0)
        self._suspect = anyio.Lock()
        self._rebuilder = Rebuilder(describe(module).outputs)

    async def call(self, index: int, row: Row, runs: RowRuns | None) -> Result:
        for tried in range(TRIES):
            # One suspect at a time, so that a row which kills its actor takes no other along.
            async with self._suspect if tried > 1 else contextlib.nullcontext():
                outcome = await self._send(index, row, runs)
            if outcome:
                if runs:
                    runs.has_acted = outcome.has_acted
                return self._result(index, row, outcome)
            if runs and runs.before_first_save is None:  # The lost try may have saved something.
                runs.is_new = False
        return Result(index=index, inputs=row, error=lost(TRIES))

    async def _send(self, index: int, row: Row, runs: RowRuns | None) -> _Outcome | None:
        """None if the actor died."""
        actor = min(self._busy, key=self._busy.__getitem__)
        sent = runs and RowRuns(runs.id, state=runs.state, decisions=runs.decisions)
        write_line = runs.before_first_save if runs else None
        self._busy[actor] += 1
        try:
            outcome: _Outcome | None = await actor.run.remote(index, row, sent, bool(write_line))
            if outcome is None and runs and write_line:
                await write_line()
                runs.before_first_save = None
                outcome = await actor.go_on.remote(index)
            return outcome
        except _LOST:
            # Wait until it is back, so that one death costs a row one try.
            await actor.problem.options(max_task_retries=-1).remote()
            return None
        finally:
            self._busy[actor] -= 1

    def _result(self, index: int, row: Row, outcome: _Outcome) -> Result:
        line, failure, throttled, _ = outcome
        result = from_text(line, index, row, self._rebuilder)
        # A pause is in the line itself, with its calls and its state.
        error = result.error or (failure.error() if failure else None)
        return replace(result, error=error, restored=False, throttled=throttled)


@contextlib.asynccontextmanager
async def on_actors(job: RowsJob, home: str | None, actors: int | None) -> AsyncIterator[None]:
    """In this block the job's rows run on actors.

    `home` names the Python module that holds the program. Workers need not have its file.
    """
    module = as_module(job.module)
    concurrency = rows_at_once(job.concurrency, module)
    folders = [os.getcwd()]
    if home:
        folders.append(os.path.dirname(sys.modules[home].__file__ or ""))
        cloudpickle.register_pickle_by_value(sys.modules[home])  # type: ignore[no-untyped-call]
    count, cpus = size_pool(actors, concurrency)
    packed = pack(module)
    kind = ray.remote(RowActor)
    options: dict[str, Any] = {"num_cpus": cpus, "scheduling_strategy": "SPREAD"}
    options |= {"max_concurrency": concurrency, "max_restarts": -1}
    given = packed, folders, job.patience
    started: list[Any] = [kind.options(**options).remote(*given) for _ in range(count)]
    try:
        for actor in started:
            try:
                problem = await actor.problem.remote()
            except ray.exceptions.RayError as error:
                problem = str(error).strip().rpartition("\n")[2]
            if problem:
                raise ConfigurationError(
                    f"Ray's workers cannot load the program ({problem}). Install manyways there, "
                    "and what the program imports."
                )
        job.call = ActorPool(started, module).call
        yield
    finally:
        for actor in started:
            ray.kill(actor)
