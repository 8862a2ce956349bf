"""Cascade: cheap stages first, and a dearer one only if their answer is in doubt."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from .._details import details
from .._engine.reward import Score
from .._engine.strategy import Strategy
from .._errors import (
    BudgetExceeded,
    ConfigurationError,
)
from .._prediction import Prediction
from ..lowlevel import (
    ModuleDescription,
    ModuleLike,
    Out,
    as_module,
    check_function,
    describe,
    invoke,
    is_recoverable,
    judging,
)

_log = logging.getLogger("manyways")


class Cascade(Strategy[Out]):
    """Return the first stage's result that is accepted. The last stage always answers.

    Args:
        stages: Modules with the same inputs, from cheap to dear. One that fails is passed over,
            unless the fault is in its reward or key. One that has had a side effect is final.
        accept: `accept(args, pred)` says whether to take a result. By default it must have passed
            its threshold, or have won a vote with confidence 1. A `Score` must be 1.
    """

    def __init__(
        self,
        stages: Sequence[ModuleLike[Out]],
        accept: Callable[[dict[str, Any], Out], bool | Score | Awaitable[bool | Score]]
        | None = None,
    ) -> None:
        if not isinstance(stages, list | tuple) or not stages:
            raise ConfigurationError("stages must be a list of modules, from cheap to dear.")
        self._stages = [as_module(stage, "A stage") for stage in stages]
        self._accept = accept
        super().__init__(self._stages[-1])
        if accept is not None:
            check_function("accept", accept)
        if sum(_has_side_effects(describe(stage)) for stage in self._stages) > 1:
            raise ConfigurationError(
                "More than one stage has side effects, which a cascade could repeat. Let one stage "
                "have them, or act on the result."
            )
        for number, stage in enumerate(self._stages[:-1], 1):
            if accept is None and not _may_be_sure(describe(stage)):
                raise ConfigurationError(
                    f"Stage {number}, {stage!r}, could never be taken. Make it a Vote, give it a "
                    "threshold, or pass accept=."
                )

    async def forward(self, /, **inputs: Any) -> Prediction:
        doubted = None
        try:
            for number, stage in enumerate(self._stages[:-1], 1):
                try:
                    doubted = await stage.acall(**inputs)
                except Exception as error:
                    if not is_recoverable(error):
                        raise
                    _log.warning("Stage %d of a cascade failed: %s", number, type(error).__name__)
                    continue
                # A later stage knows nothing of what this one did, and might do it again.
                if details(doubted).side_effects or await self._takes(inputs, doubted):
                    return doubted
            return await self.module.acall(**inputs)
        except BudgetExceeded:
            if doubted is None:
                raise
            return Prediction(**vars(doubted))  # a new one, which is marked as out of budget

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        stages = {f"stages[{index}]": stage for index, stage in enumerate(self._stages)}
        settings = {**about.settings, "accept": self._accept}
        return replace(
            about, children=stages, runs=dict.fromkeys(stages, 1), settings=settings, paces=()
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._stages!r})"

    async def _takes(self, inputs: dict[str, Any], pred: Prediction) -> bool:
        if self._accept is None:
            passed = details(pred).passed
            return details(pred).confidence == 1 if passed is None else passed
        with judging(inputs) as args:
            verdict = await invoke(self._accept, args, pred)
        if isinstance(verdict, Prediction):
            raise ConfigurationError("accept returned a whole prediction. Return True or False.")
        return verdict.value >= 1 if isinstance(verdict, Score) else bool(verdict)


def _has_side_effects(about: ModuleDescription) -> bool:
    children = map(describe, about.children.values())
    return bool(about.side_effects) or any(map(_has_side_effects, children))


def _may_be_sure(about: ModuleDescription) -> bool:
    """Whether it has a threshold or a vote, or runs code of the user's that might."""
    settings = about.settings
    if about.runs is None or settings.get("threshold") is not None or "key" in settings:
        return True
    return any(_may_be_sure(describe(child)) for child in about.children.values())
