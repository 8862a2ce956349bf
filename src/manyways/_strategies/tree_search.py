"""TreeSearch: a fresh answer or a better version of one, chosen by Thompson sampling (AB-MCTS)."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

from .._details import Attempt
from .._engine.strategy import Strategy
from .._errors import ConfigurationError
from .._prediction import Prediction
from ..lowlevel import (
    DEFAULT_TEMPERATURE,
    Model,
    ModuleDescription,
    ModuleLike,
    Out,
    RewardFn,
    as_text,
    check_function,
    open_run,
    whole_number,
)


@dataclass(eq=False)
class _Node:
    """The rewards that came of writing a child here, of going below one, and of all its tree."""

    attempt: Attempt | None = None
    parent: "_Node | None" = None
    children: list["_Node"] = field(default_factory=list)
    widening: list[float] = field(default_factory=list)
    deepening: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)

    def choose(self, draw: random.Random) -> "_Node":
        def sample(rewards: list[float]) -> float:
            return draw.betavariate(0.5 + sum(rewards), 0.5 + len(rewards) - sum(rewards))

        node = self
        while node.children and sample(node.deepening) > sample(node.widening):
            node = max(node.children, key=lambda child: sample(child.rewards))
        return node

    def grow(self, attempt: Attempt, reward: float) -> None:
        self.children.append(_Node(attempt, self, rewards=[reward]))
        self.widening.append(reward)
        node = self
        while node.parent:
            node.rewards.append(reward)
            node.parent.deepening.append(reward)
            node = node.parent


class TreeSearch(Strategy[Out]):
    """Return the first of N attempts that reaches the threshold, or else the best.

    Each attempt starts afresh or improves an earlier answer, whichever has been paying off.

    Args:
        module: What each attempt runs. It is given the answer to improve as a hint.
        N: The most attempts.
        reward_fn: Scores an answer from 0 to 1. A `Score`'s feedback goes into the hint.
        threshold: The reward at which to stop.
        concurrency: The attempts in flight. With more, each is chosen on fewer rewards.
        temperature: The attempts' temperature.
        lm: The attempts' model.
    """

    def __init__(
        self,
        module: ModuleLike[Out],
        N: int,
        reward_fn: RewardFn[Out],
        threshold: float | None = None,
        *,
        concurrency: int = 4,
        temperature: float | None = DEFAULT_TEMPERATURE,
        lm: Model | None = None,
    ) -> None:
        super().__init__(module, attempts=whole_number("N", N))
        check_function("reward_fn", reward_fn)
        self.N, self.threshold, self._reward_fn = N, threshold, reward_fn
        self._concurrency = whole_number("concurrency", concurrency)
        self._temperature, self._lm = temperature, lm

    async def forward(self, /, **inputs: Any) -> Prediction:
        root, draw = _Node(), random.Random(0)
        origins: list[_Node] = []
        # In order and with a seed, so that a rerun grows the same tree and the cache serves it.
        async with open_run(self._concurrency, ordered=True) as run:
            ended = 0
            while not run.out_of_budget and ended < self.N:
                while len(origins) < min(self.N, ended + self._concurrency):
                    origins.append(root.choose(draw))
                    run.add(
                        self.module,
                        inputs,
                        reward_fn=self._reward_fn,
                        threshold=self.threshold,
                        lm=self._lm,
                        params={"temperature": self._temperature},
                        hint=_hint(origins[-1].attempt),
                        parent=origins[-1].attempt,
                        speculative=self.threshold is not None,
                    )
                attempt = await anext(run, None)
                ended = len(origins) if attempt is None else attempt.index + 1
                if attempt and attempt.passed:
                    return run.result(attempt, "threshold")
                if attempt:
                    origins[attempt.index].grow(attempt, _share(attempt.reward or 0))
                    draw.seed(f"{ended} {as_text(attempt.prediction)}")
            return run.best()

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        own = {"reward_fn": self._reward_fn, "threshold": self.threshold, "lm": about.models}
        return replace(about, settings={**about.settings, **own, "temperature": self._temperature})


def _share(reward: float) -> float:
    if not 0 <= reward <= 1:
        raise ConfigurationError(f"TreeSearch needs rewards from 0 to 1, and got {reward:g}.")
    return reward


def _hint(attempt: Attempt | None) -> str | None:
    if attempt is None:
        return None
    advice = attempt.feedback or "Find what is wrong or missing in it."
    return (
        f"Improve this answer, which scored {attempt.reward:g} out of 1. {advice}\n\n"
        f"{as_text(attempt.prediction)}"
    )
