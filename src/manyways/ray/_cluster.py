"""Finding or starting Ray, and the actor that keeps what a job's workers count together."""

import logging
import os
import uuid
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import ray

from .._checks import whole_number
from .._errors import ConfigurationError
from .._limits.limits import Limits
from .._limits.shared.ledger import Ledger
from .._limits.shared.store import Answer, Report

# Fewer concurrent rows than this do not keep an actor busy.
_LEAST_ROWS = 8
_TIMEOUT_SECONDS = 5

_name = f"manyways-counts-{uuid.uuid4().hex}"
_keys: "weakref.WeakKeyDictionary[Limits, str]" = weakref.WeakKeyDictionary()
# An actor lives as long as its first handle, and a lazy dataset may be run at any time.
_handles: list[Any] = []


def connect(**options: Any) -> None:
    """Join the cluster at `RAY_ADDRESS`, or else start a private Ray on this machine.

    A private Ray uses only loopback, and has no dashboard and no usage reporting. If Ray is already
    connected, this does nothing.

    Args:
        **options: Passed to `ray.init`.
    """
    if ray.is_initialized():
        return
    options = {"logging_level": logging.ERROR, **options}
    address = options.pop("address", None) or os.environ.get("RAY_ADDRESS")
    if address and address != "local":
        try:
            ray.init(address, **options)
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"Cannot join Ray at {address}: {error}") from None
        return
    from ray._private import node, ray_constants

    # Ray has no options for these. Even with no dashboard and no usage reporting, its "API server"
    # asks the clouds' metadata addresses where it is; and 127.0.0.1 is taken for the LAN address.
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    os.environ.update(quiet)
    options["include_dashboard"] = False
    with (
        mock.patch.object(node.Node, "start_api_server", create=True),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False, create=True),
    ):
        ray.init("local", **options)


def size_pool(actors: int | None, concurrency: int) -> tuple[int, float]:
    """How many actors, and the CPUs that each reserves."""
    whole_number("concurrency", concurrency)
    cpus = ray.cluster_resources().get("CPU", 0)
    if actors is None:
        actors = max(1, min(int(cpus), concurrency // _LEAST_ROWS))
    actors = min(whole_number("actors", actors), concurrency)
    if not cpus:
        return actors, 0.5
    # At most half of the cluster, or the tasks that read the rows would never be scheduled.
    thousandths = min(500, 500 * cpus // actors)
    return actors, thousandths / 1000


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
