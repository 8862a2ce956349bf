"""MultiChainComparison: concurrent chains of reasoning, then one call that compares them."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._checks import whole_number
from .._details import Attempt
from .._engine.attempts import Attempts, Models, Temperatures
from .._engine.reward import RewardFn
from .._engine.run import Run
from .._errors import BudgetExceeded, ConfigurationError
from .._modules.comparer import Comparer
from .._modules.description import ModuleDescription
from .._modules.module import Module, ModuleLike, as_module
from .._modules.predict import ChainOfThought
from .._prediction import Out, Prediction
from .._protocols import Default
from .._runtime.scope import context
from .._signature.classes import SignatureLike, resolve

DEFAULT_TEMPERATURE = Default(0.7)


class MultiChainComparison(Module[Out]):
    """Make M attempts, then one call that reads them and writes the final answer.

    The result has `reasoning` and the signature's outputs. The comparison's answer is not scored.

    Args:
        signature: The task, such as `"question -> answer"`.
        inner_module: What each attempt runs. The default is `ChainOfThought(signature)`.
        M: The number of attempts.
        temperature: The attempts' temperature, or a list as for `BestOfN`. The comparison does not
            use it.
        comparison_template: The comparison's prompt. It may use `{M}`, `{attempts_text}` and the
            names of the inputs. `{M}` counts only the attempts that completed. Write `{{` and `}}`
            for literal braces.
        config: Model parameters for the attempts and the comparison.
        lm: The model, or a list as for `BestOfN`. The model of the last attempt that completed
            makes the comparison.
        concurrency: The most attempts that run at the same time.
        reward_fn: Scores each attempt, as for `BestOfN`. It needs a `threshold`.
        threshold: An attempt with at least this reward is returned immediately, with no comparison.
        quorum: Start the comparison once this many attempts have completed, and cancel the rest.
    """

    def __init__(
        self,
        signature: SignatureLike,
        inner_module: ModuleLike | None = None,
        M: int = 3,
        temperature: Temperatures = DEFAULT_TEMPERATURE,
        comparison_template: str | None = None,
        config: Mapping[str, Any] | None = None,
        lm: Models = None,
        *,
        concurrency: int = 8,
        reward_fn: RewardFn | None = None,
        threshold: float | None = None,
        quorum: int | None = None,
    ) -> None:
        if isinstance(inner_module, int):
            raise ConfigurationError(
                "The second argument is inner_module. "
                f"Write MultiChainComparison(signature, M={inner_module})."
            )
        if (reward_fn is None) != (threshold is None):
            raise ConfigurationError("Give reward_fn and threshold together, or neither.")
        spec = resolve(signature)
        self.signature = spec
        inner = ChainOfThought(spec) if inner_module is None else inner_module
        self._attempts = Attempts(
            as_module(inner, "inner_module"),
            whole_number("M", M),
            reward_fn,
            threshold,
            concurrency=concurrency,
            temperature=temperature,
            lm=lm,
            config=config,
        )
        self._quorum = M if quorum is None else whole_number("quorum", quorum)
        if self._quorum > M:
            raise ConfigurationError(f"quorum cannot be more than M; got {quorum} and {M}.")
        self._comparer = Comparer(spec, comparison_template, **(config or {}))
        self._temperature = temperature
        self._last_attempts: list[Attempt] = []

    @property
    def M(self) -> int:
        return self._attempts.N

    @property
    def temperature(self) -> Temperatures:
        return self._temperature

    @property
    def inner_module(self) -> Module:
        return self._attempts.module

    async def forward(self, /, **inputs: Any) -> Prediction:
        self._comparer.check(inputs)
        chains: list[Attempt] = []
        async with self._attempts.start(inputs) as run:
            run.needed = min(run.needed, self._quorum)
            async for attempt in run:
                chains.append(attempt)
                run.needed = min(run.needed, self._quorum - len(chains))
                if attempt.passed or not run.needed:
                    break
        _warn_of_failures(run)
        if chains and chains[-1].passed:
            result = run.result(chains[-1], "threshold")
        elif chains:
            result = await self._compare(run, inputs, chains)
        else:
            result = run.best()
        self._last_attempts = run.attempts
        return _reasoning_first(result)

    def get_attempts(self) -> list[Attempt]:
        """The attempts of the last finished call. In a service, use `mw.details(pred)`."""
        return list(self._last_attempts)

    async def _compare(self, run: Run, inputs: dict[str, Any], chains: list[Attempt]) -> Prediction:
        chains = sorted(chains, key=lambda attempt: attempt.index)
        try:
            with context(lm=chains[-1].lm):
                pred = await self._comparer(inputs, [chain.prediction for chain in chains])
        except BudgetExceeded:
            return run.best()
        return run.result(pred, "finished")

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}('{self.signature}', M={self.M}, "
            f"temperature={self.temperature}, inner_module={self.inner_module!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_attempts": []}

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        named = {"inner_module": self.inner_module, "comparison": self._comparer}
        return replace(
            about,
            inputs=self.signature.input_fields if about.inputs is None else about.inputs,
            outputs=self.signature.output_fields,
            children={**named, **about.children},
            settings={**about.settings, "quorum": self._quorum if self._quorum < self.M else None},
        )


def _warn_of_failures(run: Run) -> None:
    for attempt in run.attempts:
        if attempt.error and not isinstance(attempt.error, BudgetExceeded):
            warnings.warn(
                f"Attempt {attempt.index + 1} failed and is left out of the comparison: "
                f"{type(attempt.error).__name__}: {attempt.error}",
                stacklevel=2,
            )


def _reasoning_first(pred: Prediction) -> Prediction:
    # An attempt that is returned as it is may come from a module that does not reason.
    fields = {"reasoning": "", **vars(pred)}
    vars(pred).clear()
    vars(pred).update(fields)
    return pred
