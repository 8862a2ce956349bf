"""TreeSearch: a fresh answer or a better version of one, chosen by Thompson sampling."""

import random
from dataclasses import dataclass, replace
from typing import Any

from .._checks import whole_number
from .._details import Attempt
from .._engine.attempts import Models, Temperatures, item_for, listed
from .._engine.job import DEFAULT_TEMPERATURE
from .._engine.reward import RewardFn, check_function
from .._engine.run import open_run
from .._engine.strategy import Strategy
from .._errors import ConfigurationError
from .._modules.comparer import defused
from .._modules.description import ModuleDescription
from .._modules.module import ModuleLike
from .._prediction import Out, Prediction
from .._prompting.messages import as_text

# Each refinement that fails makes its parent this much less worth another.
_DISCOUNT = 0.9


@dataclass
class _Arm:
    wins: float = 0.5
    losses: float = 0.5

    def sample(self, draw: random.Random) -> float:
        return draw.betavariate(self.wins, self.losses)


class _Tree:
    """As in AB-MCTS, going wider and going deeper are arms with Beta posteriors.

    Here all nodes share the two arms, and a win is an answer that beats its parent, or for a fresh
    one all the others. Posteriors for each node learn too slowly for a few dozen attempts.
    """

    def __init__(self) -> None:
        self._draw = random.Random(0)
        self._wider = _Arm()
        self._deeper = _Arm()
        self._nodes: dict[int, Attempt] = {}
        self._promise: dict[int, float] = {}

    def choose(self) -> Attempt | None:
        """The attempt to refine, or None for a fresh one."""
        if not self._nodes or self._wider.sample(self._draw) > self._deeper.sample(self._draw):
            return None
        return self._nodes[max(self._nodes, key=lambda i: (self._promise[i], self._draw.random()))]

    def grow(self, attempt: Attempt) -> None:
        reward = attempt.reward or 0
        parent = attempt.parent
        if not 0 <= reward <= 1:
            raise ConfigurationError(f"TreeSearch needs rewards from 0 to 1, and got {reward:g}.")
        rivals = [parent] if parent else list(self._nodes.values())
        lost = any(reward <= (rival.reward or 0) for rival in rivals)
        arm = self._deeper if parent else self._wider
        if lost:
            arm.losses += 1
        elif rivals:
            arm.wins += 1
        if parent and lost:
            self._promise[parent.index] *= _DISCOUNT
        self._nodes[attempt.index] = attempt
        self._promise[attempt.index] = reward
        # Seeded by the answers, so that a rerun grows the same tree and other inputs do not.
        self._draw.seed(f"{attempt.index} {as_text(attempt.prediction)}")


class TreeSearch(Strategy[Out]):
    """Return the first of N attempts that reaches the threshold, or else the best.

    Each attempt starts afresh or improves an earlier answer, whichever has been paying off.

    Args:
        module: What each attempt runs. It is given the answer to improve as a hint.
        N: The most attempts.
        reward_fn: Scores an answer from 0 to 1. A `Score`'s feedback goes into the hint.
        threshold: The reward at which to stop.
        concurrency: The most attempts at the same time. With more, each is chosen knowing less.
        temperature: As for `BestOfN`.
        lm: As for `BestOfN`.
    """

    def __init__(
        self,
        module: ModuleLike[Out],
        N: int,
        reward_fn: RewardFn[Out],
        threshold: float | None = None,
        *,
        concurrency: int = 4,
        temperature: Temperatures = DEFAULT_TEMPERATURE,
        lm: Models = None,
    ) -> None:
        super().__init__(module, attempts=whole_number("N", N))
        check_function("reward_fn", reward_fn)
        self.N = N
        self.threshold = threshold
        self._reward_fn = reward_fn
        self._concurrency = whole_number("concurrency", concurrency)
        self._temperature = temperature
        self._temperatures = listed("temperature", temperature)
        self._lms = listed("lm", lm)

    async def forward(self, /, **inputs: Any) -> Prediction:
        tree = _Tree()
        async with open_run(self._concurrency, ordered=True) as run:
            ended = 0
            while not run.out_of_budget and ended < self.N:
                while len(run.attempts) < min(self.N, ended + self._concurrency):
                    parent = tree.choose()
                    index = len(run.attempts)
                    run.add(
                        self.module,
                        inputs,
                        reward_fn=self._reward_fn,
                        threshold=self.threshold,
                        lm=item_for(self._lms, index),
                        params={"temperature": item_for(self._temperatures, index)},
                        hint=_hint(parent),
                        parent=parent,
                        speculative=self.threshold is not None,
                    )
                attempt = await anext(run, None)
                if attempt is None:
                    ended = len(run.attempts)
                elif attempt.passed:
                    return run.result(attempt, "threshold")
                else:
                    ended = attempt.index + 1
                    tree.grow(attempt)
            return run.best()

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        own = {"reward_fn": self._reward_fn, "threshold": self.threshold, "lm": about.models}
        return replace(about, settings={**about.settings, **own, "temperature": self._temperature})


def _hint(attempt: Attempt | None) -> str | None:
    if attempt is None:
        return None
    advice = attempt.feedback or "Find what is wrong or missing in it."
    return (
        f"Improve this answer, which scored {attempt.reward:g} out of 1. {advice}\n\n"
        f"{defused(as_text(attempt.prediction))}"
    )
