"""BestOfN: several concurrent attempts, until one is good enough."""

from typing import Any

from .._engine.attempts import Attempts, Hedge, Models, Temperatures
from .._engine.job import DEFAULT_TEMPERATURE
from .._engine.reward import RewardFn, check_function
from .._engine.strategy import Repeating
from .._modules.module import ModuleLike
from .._prediction import Out, Prediction


class BestOfN(Repeating[Out]):
    """Return the first of N attempts whose reward reaches the threshold, or else the best.

    Args:
        module: What each attempt runs.
        N: The most attempts.
        reward_fn: `reward_fn(args, pred)` scores an attempt, given its inputs as a dict and its
            prediction. It may be plain or async, and returns a number, a bool or a `Score`.
        threshold: The reward that is good enough. With None, all N attempts are made.
        fail_count: Raise an attempt's error once this many have failed. The default is N.
        concurrency: The most attempts that run at the same time. With 1, they run one after
            another.
        temperature: The attempts' temperature. None leaves it to the model. With a list, attempt i
            takes item i and the last item repeats.
        lm: The model for predictors that have none of their own. It may be a list in the same way.
        ordered: Return the answer that `concurrency=1` would, by waiting for earlier attempts
            before accepting a later one.
        hedge: Start with one attempt, and add another when one falls short or after this many
            seconds. "auto" learns the delay from earlier calls. With None, attempts start as soon
            as the limits have room for them.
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
