"""What the strategies that repeat one module share."""

from .._engine.attempts import Attempts
from .._engine.strategy import Strategy
from .._prediction import Out


class Repeating(Strategy[Out]):
    def __init__(self, attempts: Attempts) -> None:
        super().__init__(attempts.module)
        self._attempts = attempts

    @property
    def N(self) -> int:
        return self._attempts.N

    @property
    def threshold(self) -> float | None:
        return self._attempts.threshold

    def __repr__(self) -> str:
        threshold = "" if self.threshold is None else f", threshold={self.threshold}"
        return f"{type(self).__name__}({self.module!r}, N={self.N}{threshold})"
