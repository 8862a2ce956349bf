from .._experiments.tune import *  # noqa: F403
