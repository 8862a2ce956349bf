from .._experiments.compare import *  # noqa: F403
