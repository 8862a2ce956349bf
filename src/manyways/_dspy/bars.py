"""Lets DSPy programs that use `dspy.Parallel` run side by side.

Each `dspy.Parallel` empties tqdm's shared set of progress bars, without tqdm's lock. A bar that
another thread is making at that moment raises, even a disabled one, and its program fails.
"""

import weakref
from typing import Any

from .._checks import import_extra

_tqdm = import_extra("tqdm", "dspy").tqdm


class _Bars(weakref.WeakSet[Any]):
    def clear(self) -> None:
        with _tqdm.get_lock():  # tqdm holds it while it loops over the set
            super().clear()

    def remove(self, bar: Any) -> None:
        self.discard(bar)


def make_bars_thread_safe() -> None:
    _tqdm._instances = _Bars(_tqdm._instances)
