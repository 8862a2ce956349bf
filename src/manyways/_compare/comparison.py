from .._experiments.comparison import *  # noqa: F403
from .._experiments.report import check_suffix  # noqa: F401
