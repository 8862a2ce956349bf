"""BestOfN: several attempts at once, until one is good enough."""

from typing import Any

from .._engine.attempts import Attempts
from .._prediction import Prediction
from ..lowlevel import (
    DEFAULT_TEMPERATURE,
    Hedge,
    Models,
    ModuleLike,
    Out,
    RewardFn,
    Temperatures,
    check_function,
)
from .base import Repeating


class BestOfN(Repeating[Out]):
    """Return the first of N attempts whose reward reaches the threshold, or else the best.

    `concurrency=1` is the sequential run; `ordered=True` returns what that run would, sooner.
    `hedge` starts with one attempt, and adds another when one falls short or is slow.
    With lists for `lm` or `temperature`, attempt i takes item i and the last item repeats.
    """

    def __init__(
        self,
        module: ModuleLike[Out],
        N: int,
        reward_fn: RewardFn[Out],
        threshold: float | None = None,
        fail_count: int | None = None,
        *,
        concurrency: int = 8,
        temperature: Temperatures = DEFAULT_TEMPERATURE,
        lm: Models = None,
        ordered: bool = False,
        hedge: Hedge = None,
    ) -> None:
        check_function("reward_fn", reward_fn)
        attempts = Attempts(
            module,
            N,
            reward_fn,
            threshold,
            fail_count,
            concurrency=concurrency,
            temperature=temperature,
            lm=lm,
            ordered=ordered,
            hedge=hedge,
        )
        super().__init__(attempts)

    async def forward(self, /, **inputs: Any) -> Prediction:
        async with self._attempts.start(inputs) as run:
            async for attempt in run:
                if attempt.passed:
                    return run.result(attempt, "threshold")
            return run.best()
