"""Rollout ids, which keep attempts apart in the cache and shift their seeds.

An id is a path of whole numbers, with a step or more for each strategy around the attempt. The
n-th attempt with no parent has the step n. An attempt with a parent adds an odd negative step to
its parent's path, so its id does not depend on which attempt happened to finish first. A second
run in one call starts with an even negative step. Ids are part of the cache's keys: keep them.
"""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .._details import Attempt
from .._runtime.row import copied
from .._runtime.scope import current


class Rollouts:
    """The ids of one run. With a `plan`, another plan's runs, or other inputs, do not count."""

    def __init__(self, plan: object = None, inputs: Mapping[str, Any] | None = None) -> None:
        span = current().span
        earlier = span.notes.setdefault("runs", []) if span else []
        this = plan, copied(inputs)
        repeats = sum(plan is None or other[0] is None or _same(this, other) for other in earlier)
        earlier.append(this)
        self._start = (-2 * repeats,) if repeats else ()
        self._children: Counter[tuple[int, ...]] = Counter()

    def next(self, parent: Attempt | None = None) -> tuple[int, ...]:
        path = parent.rollout if parent else ()
        number = self._children[path]
        self._children[path] += 1
        return (*self._start, *path, -2 * number - 1 if parent else number)


def _same(first: object, second: object) -> bool:
    with contextlib.suppress(Exception):  # arrays and data frames refuse to say
        return first == second
    return False
