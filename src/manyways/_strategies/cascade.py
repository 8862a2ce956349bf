"""Cascade: cheap stages first, and a dearer one only if their answer is in doubt."""

import logging
import warnings
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from .._details import Call, details, with_details
from .._engine.outcomes import is_recoverable
from .._engine.reward import Score, check_function, judging, own_score
from .._engine.strategy import Strategy
from .._errors import BudgetExceeded, ConfigurationError
from .._modules.description import ModuleDescription, describe, side_effects_in
from .._modules.module import Module, ModuleLike, as_module
from .._prediction import Out, Prediction
from .._runtime.invoke import invoke

_log = logging.getLogger("manyways")


class Cascade(Strategy[Out]):
    """Return the first stage's result that is accepted. The last stage always answers.

    The result's `details.stage` is the index of the stage that gave it, counting from 0.

    Args:
        stages: Modules with the same inputs, from cheap to dear. One that fails is passed over,
            unless the fault is in its reward or key. One that has had a side effect is final.
        accept: A number that a result's `details.confidence` must be above, or a function
            `accept(args, pred)` that says whether to take it. A score must be 1. By default a
            result must have passed its threshold, or have a confidence of 1.
    """

    def __init__(
        self,
        stages: Sequence[ModuleLike[Out]],
        accept: float
        | Callable[[dict[str, Any], Out], bool | Score | Awaitable[bool | Score]]
        | None = None,
    ) -> None:
        if not isinstance(stages, list | tuple) or not stages:
            raise ConfigurationError("stages must be a list of modules, from cheap to dear.")
        self._stages = [as_module(stage, "A stage") for stage in stages]
        self._accept = accept
        super().__init__(self._stages[-1])
        if isinstance(accept, Real) and not isinstance(accept, bool):
            if not 0 <= float(accept) <= 1:
                raise ConfigurationError(f"accept must be a confidence from 0 to 1; got {accept}.")
            self._accept = float(accept)
        elif accept is not None:
            check_function("accept", accept)
        if sum(bool(side_effects_in(stage)) for stage in self._stages) > 1:
            raise ConfigurationError(
                "More than one stage has side effects, which a cascade could repeat. Let one stage "
                "have them, or act on the result."
            )
        for number, stage in enumerate(self._stages[:-1], 1):
            if accept is None and not _may_be_sure(describe(stage)):
                raise ConfigurationError(
                    f"Stage {number}, {stage!r}, could never be taken. Make it a Vote, give it a "
                    "threshold, or pass accept=, such as accept=0.9 for a model with logprobs."
                )

    async def forward(self, /, **inputs: Any) -> Prediction:
        doubted = None
        try:
            for index, stage in enumerate(self._stages[:-1]):
                try:
                    pred = await stage.acall(**inputs)
                except Exception as error:
                    if not is_recoverable(error):
                        raise
                    kind = type(error).__name__
                    _log.warning("Stage %d of a cascade failed: %s", index + 1, kind)
                    continue
                doubted = with_details(pred, stage=index)
                # A later stage knows nothing of what this one did, and might do it again.
                if details(doubted).side_effects or await self._takes(stage, inputs, doubted):
                    return doubted
            return with_details(await self.module.acall(**inputs), stage=len(self._stages) - 1)
        except BudgetExceeded:
            if doubted is None:
                raise
            # With no stop reason of its own, it is marked as out of budget.
            return with_details(doubted, stop_reason=None)

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        stages = {f"stages[{index}]": stage for index, stage in enumerate(self._stages)}
        settings = {**about.settings, "accept": self._accept}
        return replace(
            about, children=stages, runs=dict.fromkeys(stages, 1), settings=settings, paces=()
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._stages!r})"

    async def _takes(self, stage: Module, inputs: dict[str, Any], pred: Prediction) -> bool:
        found = details(pred)
        if self._accept is None:
            return found.confidence == 1 if found.passed is None else found.passed
        if not callable(self._accept):
            if found.confidence is None:
                _report_no_confidence(stage, found.calls)
                return False
            return found.confidence > self._accept
        with judging(inputs) as args:
            verdict = own_score(await invoke(self._accept, args, pred))
        if isinstance(verdict, Prediction):
            raise ConfigurationError("accept returned a whole prediction. Return True or False.")
        if isinstance(verdict, Score):
            verdict = verdict.value
        return float(verdict) >= 1 if isinstance(verdict, Real) else bool(verdict)


def _report_no_confidence(stage: Module, calls: Sequence[Call]) -> None:
    """Raise an error if the stage can never give a confidence, and otherwise warn."""
    advice = "Make it a Vote, or pass logprobs=True to a model that sends them."
    has_own_code = describe(stage).max_requests is None
    if has_own_code or any(call.fallback or "logprobs" in str(call.request) for call in calls):
        message = f"A stage of a cascade gave no confidence, so its answer was not taken. {advice}"
        warnings.warn(message, stacklevel=2)
    else:
        raise ConfigurationError(f"{stage!r} gives no confidence to compare with accept. {advice}")


def _may_be_sure(about: ModuleDescription) -> bool:
    """Whether it has a threshold or a vote, or runs code of the user's that might."""
    settings = about.settings
    if about.runs is None or settings.get("threshold") is not None or "key" in settings:
        return True
    return any(_may_be_sure(describe(child)) for child in about.children.values())
