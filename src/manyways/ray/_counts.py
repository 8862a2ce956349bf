"""The Ray actor that keeps what a job's workers count together: quotas, and tries."""

import uuid
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import ray

from .._limits.limits import Limits
from .._limits.shared.ledger import Ledger
from .._limits.shared.store import Answer, Report

_TIMEOUT_SECONDS = 5

_name = f"manyways-counts-{uuid.uuid4().hex}"
_keys: "weakref.WeakKeyDictionary[Limits, str]" = weakref.WeakKeyDictionary()
# An actor lives as long as its first handle, and a lazy dataset may be run at any time.
_handles: list[Any] = []


class JobCounts:
    """One for each driver. It starts empty after a crash, and the workers' reports refill it."""

    def __init__(self) -> None:
        self._ledgers = defaultdict[str, Ledger](Ledger)
        self._tries = Counter[str]()

    def exchange(self, key: str, report: Report) -> Answer:
        return self._ledgers[key].exchange(report)

    def begin(self, block: str) -> int:
        self._tries[block] += 1
        return self._tries[block]

    def end(self, block: str) -> None:
        self._tries.pop(block, None)


@dataclass
class ActorStore:
    name: str
    key: str
    _actor: Any = field(default=None, repr=False)

    def exchange(self, report: Report) -> Answer:
        self._actor = self._actor or ray.get_actor(self.name)
        # Not ray.get, which warns inside an async actor, whichever thread calls it.
        answer: Answer = (
            self._actor.exchange.remote(self.key, report).future().result(_TIMEOUT_SECONDS)
        )
        return answer

    def close(self) -> None:
        self._actor = None

    def __str__(self) -> str:
        return "the job's Ray actor"


def job_actor() -> str:
    """Its name, once it is up."""
    try:
        actor: Any = ray.get_actor(_name)
    except ValueError:
        options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}
        actor = ray.remote(JobCounts).options(name=_name, **options).remote()
        _handles.append(actor)
    ray.get(actor.__ray_ready__.remote())
    return _name


def store_for(limits: Limits) -> ActorStore:
    """The same for the same object, so that two steps of a pipeline share their quota too."""
    return ActorStore(job_actor(), _keys.setdefault(limits, uuid.uuid4().hex))
