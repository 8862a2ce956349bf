"""Finding or starting Ray, and how much of it a job takes."""

import logging
import os
from typing import Any
from unittest import mock

import ray

from .._checks import whole_number
from .._errors import ConfigurationError

# Fewer concurrent rows than this do not keep an actor busy.
_LEAST_ROWS = 8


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
    # At most half of the cluster, or the tasks that read the rows would never be scheduled.
    return actors, min(500, 500 * cpus // actors) / 1000 if cpus else 0.5
