"""Refine: one attempt at a time, each with advice based on the one before."""

import math
from dataclasses import replace
from typing import Any

from .._engine.attempts import Attempts, Models, Temperatures
from .._engine.critic import Critic
from .._engine.job import DEFAULT_TEMPERATURE
from .._engine.reward import RewardFn, check_function
from .._engine.strategy import Repeating
from .._modules.description import ModuleDescription
from .._modules.module import ModuleLike
from .._prediction import Out, Prediction
from .._protocols import Model


class Refine(Repeating[Out]):
    """Return the first of N attempts whose reward reaches the threshold, or else the best.

    The attempts run one after another. Between them, a model writes a hint for each predictor.
    If that request fails, the error is logged and the next attempt keeps the previous hint.

    Args:
        module: What each attempt runs.
        N: The most attempts.
        reward_fn: Scores an attempt, as for `BestOfN`. If it returns a `Score` with feedback, that
            is the hint, and no model is asked for one.
        threshold: The reward that is good enough. With None, all N attempts are made.
        fail_count: Raise an attempt's error once this many have failed. The default is N.
        temperature: The attempts' temperature, or a list as for `BestOfN`.
        lm: The attempts' model, or a list as for `BestOfN`.
        feedback_lm: The model that writes the hints. The default is the attempt's model.
        show_reward_source: Show that model the source code of `reward_fn`, which sends the code to
            the provider. By default it sees only the reward's name and docstring.
    """

    def __init__(
        self,
        module: ModuleLike[Out],
        N: int,
        reward_fn: RewardFn[Out],
        threshold: float | None = None,
        fail_count: int | None = None,
        *,
        temperature: Temperatures = DEFAULT_TEMPERATURE,
        lm: Models = None,
        feedback_lm: Model | None = None,
        show_reward_source: bool = False,
    ) -> None:
        check_function("reward_fn", reward_fn)
        # A hedge that never expires starts only the attempts that are needed.
        attempts = Attempts(
            module,
            N,
            reward_fn,
            threshold,
            fail_count,
            temperature=temperature,
            lm=lm,
            hedge=math.inf,
        )
        super().__init__(attempts)
        self._critic = Critic(
            self.module, reward_fn, lm=feedback_lm, show_reward_source=show_reward_source
        )

    async def forward(self, /, **inputs: Any) -> Prediction:
        async with self._attempts.start(inputs) as run:
            run.needed = 1
            async for attempt in run:
                if attempt.passed:
                    return run.result(attempt, "threshold")
                if len(run.attempts) < self.N:
                    run.hint = await self._critic.advise(inputs, attempt) or run.hint
            return run.best()

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        runs = about.runs and {**about.runs, "_critic": self.N - 1}
        return replace(about, runs=runs, paces=())
