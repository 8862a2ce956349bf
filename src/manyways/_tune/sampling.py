from .._experiments.sample import *  # noqa: F403
