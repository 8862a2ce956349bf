from .._experiments.evaluate import *  # noqa: F403
