from .._experiments.settings import *  # noqa: F403
