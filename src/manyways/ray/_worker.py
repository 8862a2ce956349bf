"""A program on its way to an actor, and at work inside one."""

import pickle

import ray
from ray import cloudpickle

from .._agent.react import ReAct
from .._agent.records import RowRuns
from .._datasets.outage import PATIENCE, Outages
from .._datasets.row_call import call_row
from .._errors import ConfigurationError, Error
from .._limits.limits import pickled_into
from .._modules.description import describe, walk
from .._modules.module import Module
from .._result import Result
from .._runtime.budget import Budget
from .._runtime.rank import Backlog
from .._runtime.row import Row
from .._runtime.scope import ambient_lm, context, current, enter, nearest_retriever
from ._cluster import store_for

# How often a row is sent to an actor that then dies.
TRIES = 4


def lost(tries: int) -> Error:
    return Error(f"Its Ray actor died on each of {tries} tries; it may be out of memory.")


def pack(module: Module) -> bytes:
    """The module and the settings around it. Every copy of a `Limits` in it is one quota."""
    if any(account.budget != Budget() for account in current().accounts):
        raise ConfigurationError(
            "A budget is counted in one process, so it cannot cap a job on Ray. Bound the job by "
            "its rows and max_tokens, or run it without Ray."
        )
    _check_stores(module)
    settings = {"lm": ambient_lm(), "retriever": nearest_retriever(), "cache": current().cache}
    wrappers = tuple(wrap for wrap in current().wrappers if hasattr(wrap, "goes_to_workers"))
    try:
        with pickled_into(store_for):
            packed: bytes = cloudpickle.dumps((module, settings, wrappers))  # type: ignore[no-untyped-call]
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ConfigurationError(
            f"The program cannot be sent to Ray's workers: {error}. Open locks, files and "
            "connections where they are used, and test with a Simulator in place of a FakeLM."
        ) from None
    return packed


def _check_stores(module: Module) -> None:
    """A row may be run again on another machine, which must find what its agent has done."""
    if sum(node["Alive"] for node in ray.nodes()) < 2:  # type: ignore[no-untyped-call]
        return
    for found in walk(module):
        is_local = isinstance(found.part, ReAct) and "://" not in (found.part.store or "")
        if is_local and any(each.description.side_effects for each in walk(found.part)):
            raise ConfigurationError(
                "On several machines, an agent with side effects needs a store that they all "
                "reach. Pass ReAct(..., store='redis://...')."
            )


class Worker:
    def __init__(self, packed: bytes, patience: float = PATIENCE) -> None:
        self.module, self._settings, self._wrappers = pickle.loads(packed)
        self._fields = describe(self.module).inputs
        # Never closed: an actor cannot know that no rows are to come, so it does not speculate.
        self._outages = Outages(Backlog(), patience)

    async def call(self, index: int, row: Row, runs: RowRuns | None) -> Result:
        scope = enter(backlog=self._outages.backlog, wrappers=self._wrappers)
        with context(**self._settings), scope, self._outages.waited_out():
            return await call_row(self.module, self._fields, index, row, runs)
