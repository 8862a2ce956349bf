"""A run with no plan, to which a strategy adds its own attempts."""

import math
from contextlib import AbstractAsyncContextManager

from .._checks import one_of, whole_number
from .._runtime.scope import current
from .rollouts import Rollouts
from .run import Plan, Rules, Run


def open_run(
    concurrency: int = 8,
    *,
    fail_count: int | None = None,
    ordered: bool = False,
    allow_side_effects: bool = False,
) -> AbstractAsyncContextManager[Run]:
    """A block in which each attempt names its own module and inputs. Leaving it cancels the rest.

    Args:
        concurrency: The most attempts that run at the same time.
        fail_count: Raise an attempt's error once this many have failed. By default, only an error
            that retrying cannot fix is raised.
        ordered: Yield attempts in the order in which they started, so that a rerun with a seed or
            the cache makes the same choices. One that passes drops the speculative ones after it.
        allow_side_effects: Let attempts use tools that have side effects, though each attempt
            may then repeat them.
    """
    one_of("ordered", ordered, (True, False))
    one_of("allow_side_effects", allow_side_effects, (True, False))
    whole_number("concurrency", concurrency)
    rules = Rules(
        concurrency=1 if current().pace == "sequential" else concurrency,
        fail_count=math.inf if fail_count is None else whole_number("fail_count", fail_count),
        ordered=ordered,
        repeats=not allow_side_effects,
    )
    return Run(rules, Rollouts(), Plan())
