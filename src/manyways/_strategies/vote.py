"""Vote: the most common answer, from no more samples than it takes to be sure of it."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Set
from numbers import Real
from typing import Any

import pydantic

from .._details import Attempt
from .._engine.attempts import Attempts
from .._errors import ConfigurationError
from .._prediction import Prediction
from ..lowlevel import (
    DEFAULT_TEMPERATURE,
    Models,
    ModuleDescription,
    ModuleLike,
    StopReason,
    Temperatures,
    check_function,
    invoke,
)
from .base import Repeating


class Vote(Repeating):
    """Return the most common answer among up to N. `key(pred)` says what counts as the same.

    It stops once the leader is the true mode with probability `confidence`, or cannot be caught.
    """

    def __init__(
        self,
        module: ModuleLike,
        N: int,
        *,
        key: Callable[[Prediction], Any] | None = None,
        confidence: float | None = 0.95,
        concurrency: int = 8,
        temperature: Temperatures = DEFAULT_TEMPERATURE,
        lm: Models = None,
    ) -> None:
        if key is not None:
            check_function("key", key, "pred")
        if confidence is not None and not (isinstance(confidence, Real) and 0.5 < confidence < 1):
            raise ConfigurationError(f"confidence must lie between 0.5 and 1; got {confidence!r}.")
        self._key, self._confidence = key, confidence
        # In launch order, since finish order favours short answers; and with no speculation.
        attempts = Attempts(
            module,
            N,
            concurrency=concurrency,
            temperature=temperature,
            lm=lm,
            ordered=True,
            hedge=math.inf,
        )
        super().__init__(attempts)

    async def forward(self, /, **inputs: Any) -> Prediction:
        tally: Counter[Hashable] = Counter()
        first: dict[Hashable, Attempt] = {}
        async with self._attempts.start(inputs) as run:
            run.needed = self._votes_to_go(tally, self.N)
            async for attempt in run:
                try:
                    answer = await self._answer(attempt.prediction)
                except Exception as error:
                    run.fail(attempt, error)
                    continue
                tally[answer] += 1
                first.setdefault(answer, attempt)
                run.needed = self._votes_to_go(tally, self.N - attempt.index - 1)
                if not run.needed:
                    break
            if not tally:
                return run.best()
            (winner, _), *_ = ranking = tally.most_common()
            early = not run.needed and attempt.index < self.N - 1
            agreed = early or self._is_safe(*_top_two(tally), left=self.N)
            stop: StopReason = "agreement" if agreed else "exhausted"
            stop = "budget" if run.out_of_budget else stop
            return run.result(first[winner], stop, tally=dict(ranking))

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        own = {"key": self._key, "confidence": self._confidence}
        return dataclasses.replace(about, settings={**about.settings, **own})

    async def _answer(self, pred: Any) -> Hashable:
        if self._key is not None:
            return _hashable(await invoke(self._key, pred), fold=False)
        outputs = {name: value for name, value in pred if name != "reasoning"} or vars(pred)
        values = [_hashable(outputs[name], fold=True) for name in sorted(outputs)]
        return values[0] if len(values) == 1 else tuple(values)

    def _votes_to_go(self, tally: Counter[Hashable], left: int) -> int:
        """The fewest further votes that could end it: all of them going to the leader."""
        leader, second = _top_two(tally)
        enough = (k for k in range(left) if self._is_safe(leader + k, second, left - k))
        return next(enough, left)

    def _is_safe(self, leader: int, second: int, left: int) -> bool:
        if leader > second + left:
            return True
        # P(p > 1/2) for p ~ Beta(leader + 1, second + 1), in closed form.
        draws = leader + second + 1
        doubt = sum(math.comb(draws, k) for k in range(second + 1)) / 2**draws
        return self._confidence is not None and 1 - doubt >= self._confidence


def _top_two(tally: Counter[Hashable]) -> tuple[int, int]:
    leader, second, *_ = *(count for _, count in tally.most_common(2)), 0, 0
    return leader, second


def _hashable(value: Any, fold: bool) -> Hashable:
    if isinstance(value, Prediction | pydantic.BaseModel):
        value = dict(iter(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return frozenset((key, _hashable(item, fold)) for key, item in value.items())
    if isinstance(value, list | tuple | Set):
        return (frozenset if isinstance(value, Set) else tuple)(_hashable(v, fold) for v in value)
    if fold and type(value) is str:
        return value.strip().casefold()
    return value if isinstance(value, Hashable) else repr(value)
