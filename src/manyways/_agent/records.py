"""How a side effect comes to happen once: a run is saved before it, and again after it.

A *record* holds the runs of one resumed state, or of one row of a batch. Whoever continues them
first claims the record, and then goes by what is in it, not by the state that it was given. So a
second caller finds the first one's decision, its progress or its result. A call that was saved as
begun, and never as done, may or may not have taken effect, and waits for a person to decide.

Nothing is written until there is a decision to keep or a side effect to come.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import anyio
import anyio.to_thread

from .._errors import ConfigurationError, InProgress, InputError
from .._protocols import Json
from .._runtime.loops import now, to_the_end
from .._runtime.scope import using
from .._text import error_text
from .agent_run import AgentRun, current_action, is_isolated
from .state import Decisions, State, from_record, from_state, to_record

if TYPE_CHECKING:
    from .stores import Store

T = TypeVar("T")
# A little more than a lease in Redis, which outlasts its killed owner.
_WAIT_SECONDS = 8
_POLL_SECONDS = 0.25


class Record:
    """`location` is an agent's `store`. Each save adds one to `revision`."""

    def __init__(
        self,
        location: str | None,
        record_id: str,
        before_first_save: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.id = record_id
        self.runs: list[AgentRun] = []
        self.revision = 0
        self._location = location
        self._before_first_save = before_first_save
        self._owner: str | None = None
        self._unchanged = ""
        self._turn = anyio.Lock(fast_acquire=True)

    @property
    def is_claimed(self) -> bool:
        return self._owner is not None

    async def stored_revision(self) -> int:
        text = await self._use(lambda store: store.load(self.id))
        return 0 if text is None else from_record(text)[0]

    async def open(self, state: State | None, *, will_save: bool) -> None:
        """Take up the stored runs, if there are any. `state` is the caller's own copy of one."""
        if will_save or await self.stored_revision():
            text = await self._claim()
            if text is not None:
                self.revision, self.runs = from_record(text)
        if state:
            self._add(state)
        self._unchanged = to_record(self.revision, self.runs)

    def _add(self, state: State) -> None:
        # A state is the newer of the two only if the store has since been emptied or changed.
        stored = [run for run in self.runs if run.id == state.run.id]
        if not stored or state.revision > self.revision:
            self.runs = [*(run for run in self.runs if run not in stored), state.run]
            self.revision = max(self.revision, state.revision)

    async def save(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._turn:
                if to_record(self.revision, self.runs) == self._unchanged:
                    return
                if self._before_first_save:
                    await self._before_first_save()
                    self._before_first_save = None
                if not self.is_claimed and await self._claim() is not None:
                    await self.close()  # It was resumed elsewhere, after we found nothing stored.
                    raise _in_progress()
                text = to_record(self.revision + 1, self.runs)
                if not await self._use(lambda store: store.save(self.id, self._owner or "", text)):
                    raise _in_progress()
                self.revision += 1
                self._unchanged = text

    async def close(self) -> None:
        owner = self._owner
        self._owner = None
        if owner:
            # If it cannot be told now, the store finds out later that this owner has gone.
            with anyio.CancelScope(shield=True), contextlib.suppress(ConfigurationError):
                await self._use(lambda store: store.release(self.id, owner))

    async def _claim(self) -> str | None:
        def claim(store: "Store") -> str | None:
            self._owner = store.claim(self.id)
            if self._owner is None:
                raise _in_progress()
            return store.load(self.id)

        return await self._use(claim)

    async def _use(self, action: Callable[["Store"], T]) -> T:
        def use() -> T:
            from .stores import FAILURES, open_store

            store = open_store(self._location)
            try:
                return action(store)
            except FAILURES as error:
                raise ConfigurationError(
                    f"Cannot keep the agent's run in {store} ({error_text(error, 200)}), so it was "
                    "stopped. Mend that, or name another place with ReAct(store=...)."
                ) from None

        return await to_the_end(partial(anyio.to_thread.run_sync, use))


def _in_progress() -> InProgress:
    return InProgress("Another caller is continuing this run. Ask again later for its result.")


# The records that hold the run in progress, innermost last. A tool may resume an agent by itself.
current_records: ContextVar[tuple[Record, ...]] = ContextVar("manyways.records", default=())


def saving_to(record: Record) -> contextlib.AbstractContextManager[None]:
    return using(current_records, (*current_records.get(), record))


async def save_records(*, only_claimed: bool = False) -> None:
    for record in dict.fromkeys(reversed(current_records.get())):
        if record.is_claimed or not only_claimed:
            await record.save()


@dataclass
class RowRuns:
    """The runs of the agents that one row of a batch calls.

    Attributes:
        id: The id of their record. The row's line in the checkpoint holds it.
        is_new: True if no earlier try of this row can have saved anything.
        state: The state that the row's line holds, for when the store no longer has the record.
        decisions: Those that were given to the batch.
        before_first_save: Writes the id to the checkpoint.
        has_acted: Whether any of the runs has begun a side effect, once the row has ended.
    """

    id: str
    is_new: bool = False
    state: Json | None = None
    decisions: Decisions = field(default_factory=dict)
    before_first_save: Callable[[], Awaitable[None]] | None = None
    has_acted: bool = False
    records: dict[str | None, Record] = field(default_factory=dict)
    # The agents that were given a saved run with other inputs than they asked for.
    _guessed: set[str] = field(default_factory=set)
    _turn: anyio.Lock | None = None

    @contextlib.asynccontextmanager
    async def active(self) -> AsyncIterator[None]:
        try:
            with using(current_row, self):
                yield
        finally:
            for record in self.records.values():
                self.has_acted = self.has_acted or any(run.has_acted for run in record.runs)
                await record.close()

    async def take(self, fresh: AgentRun, location: str | None) -> tuple[Record, AgentRun]:
        """The run that an agent should carry on, and its record."""
        self._turn = self._turn or anyio.Lock(fast_acquire=True)
        async with self._turn:
            if location not in self.records:
                await self._open(location)
        record = self.records[location]
        run = self._saved(fresh, record.runs)
        if run is None:
            record.runs.append(fresh)
            return record, fresh
        run.taken = True
        run.restored = False
        # The same decisions may come again with each rerun, so they approve a call only once.
        declined = {key: value for key, value in self.decisions.items() if value is not True}
        decided = run.decide(self.decisions, {})
        if run.decide(declined, None) or decided:
            await record.save()
        return record, run

    async def _open(self, location: str | None) -> None:
        record = Record(location, self.id, self.before_first_save)
        try:
            if not self.is_new:
                await self._take_over(record)
        except BaseException:
            await record.close()
            raise
        self.records[location] = record

    async def _take_over(self, record: Record) -> None:
        """Ray runs a row again as soon as its actor dies. Redis learns of the death later."""
        state = from_state(self.state) if self.state else None
        deadline = now() + _WAIT_SECONDS
        while True:
            try:
                return await record.open(state, will_save=False)
            except InProgress:
                if now() >= deadline:
                    raise
            await anyio.sleep(_POLL_SECONDS)

    def _saved(self, fresh: AgentRun, runs: list[AgentRun]) -> AgentRun | None:
        own = [run for run in runs if run.signature == fresh.signature]
        for run in own:
            if not run.taken and run.matches(fresh):
                return run
        open_runs = [run for run in own if run.restored and (run.has_acted or run.is_paused)]
        if not open_runs and fresh.signature not in self._guessed:
            return None
        # An earlier step of the row may have worded the agent's inputs differently this time.
        if len(own) == 1 and open_runs and open_runs[0].tools == fresh.tools:
            self._guessed.add(fresh.signature)
            return open_runs[0]
        raise InputError(
            "This row's agent has already begun its work, with other inputs or other tools, and "
            "starting over could repeat a side effect. Put the tools back as they were. If an "
            "earlier step writes the agent's inputs, give its model a cache.",
            permanent=True,
        )


current_row: ContextVar[RowRuns | None] = ContextVar("manyways.row_runs", default=None)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """For agents whose tools change only a private copy, such as a workspace.

    Their tools run one at a time, and may be cancelled or repeated. Nothing is saved for resuming,
    since the copy will be gone by then.
    """
    with (
        using(is_isolated, True),
        using(current_row, None),
        using(current_action, None),
        using(current_records, ()),
    ):
        yield
