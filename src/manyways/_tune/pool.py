from .._experiments.pool import *  # noqa: F403
