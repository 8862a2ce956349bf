"""MultiChainComparison: several chains of reasoning at once, then one call that weighs them."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._checks import whole_number
from .._details import Attempt
from .._errors import BudgetExceeded, ConfigurationError
from .._modules.module import Module, ModuleLike, as_module
from .._modules.predict import ChainOfThought
from .._prediction import Prediction, with_details
from .._prompting.conversation import with_turn
from .._prompting.messages import show
from .._runtime.protocols import Default
from .._runtime.scope import current
from .._runtime.tracing import span
from .._signature.classes import SignatureLike, resolve
from .._signature.fields import Field
from .._signature.inputs import Inputs, check_inputs
from .._text import error_text
from .attempts import Attempts, Models, Temperatures
from .fanout import FanOut
from .reward import RewardFn
from .template import check_template, fill

DEFAULT_TEMPERATURE = Default(0.7)
DEFAULT_TEMPLATE = (
    "Here are {M} attempts at the same task.\n\n{attempts_text}\n\n"
    "Compare their reasoning, correct any mistakes, and give the best final answer."
)


class MultiChainComparison(Module):
    """Make M attempts, then one call that reads them and writes the final answer.

    The template may use {M}, {attempts_text} and the inputs. With `reward_fn` and `threshold`, an
    attempt that passes is returned at once. With `quorum`, that many attempts are enough.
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
        self.signature = spec = resolve(signature)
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
        if comparison_template and not spec.input_fields.keys().isdisjoint(("M", "attempts_text")):
            raise ConfigurationError(
                "The template has its own M and attempts_text; rename the input."
            )
        self._template = check_template(
            DEFAULT_TEMPLATE if comparison_template is None else comparison_template,
            ("M", "attempts_text", *spec.input_fields),
        )
        self._compare = _Comparison(spec, **(config or {}))
        self._temperature = temperature
        self._last_attempts: list[Attempt] = []

    @property
    def M(self) -> int:
        return self._attempts._N

    @property
    def temperature(self) -> Temperatures:
        return self._temperature

    @property
    def inner_module(self) -> Module:
        return self._attempts._module

    async def forward(self, /, **inputs: Any) -> Prediction:
        checked = check_inputs(self.signature, inputs)
        chains: list[Attempt] = []
        async with self._attempts.start(inputs) as run:
            run.needed = min(run.needed, self._quorum)
            async for attempt in run:
                chains.append(attempt)
                run.needed = min(run.needed, self._quorum - len(chains))
                if attempt.passed or not run.needed:
                    break
        with run:
            _warn_of_failures(run)
            if chains and chains[-1].passed:
                result = run.result(chains[-1], "threshold")
            elif chains:
                result = await self._comparison(run, checked, chains)
            else:
                result = run.best()
        self._last_attempts = run.attempts
        return _reasoning_first(result)

    def get_attempts(self) -> list[Attempt]:
        """The attempts of the last finished call. In a service, use `mw.details(pred)`."""
        return list(self._last_attempts)

    async def _comparison(self, run: FanOut, inputs: Inputs, chains: list[Attempt]) -> Prediction:
        chains = sorted(chains, key=lambda attempt: attempt.index)
        blocks = [
            "\n".join([f"=== Attempt {i} ===", *(f"{k}: {show(v)}" for k, v in c.prediction or ())])
            for i, c in enumerate(chains, 1)
        ]
        values = {
            n: show(inputs.values.get(n, inputs.history)) for n in self.signature.input_fields
        }
        values.update(M=str(len(chains)), attempts_text="\n\n".join(blocks))
        prompt = fill(self._template, values)
        images = inputs.images if "[image 1]" in prompt else []
        steering = current().steering
        lm = self._attempts._lm_for(chains[-1].index) or steering.lm
        try:
            with span("module", "comparison", steering=replace(steering, lm=lm)):
                pred = await self._compare._answer(
                    inputs._replace(values={"prompt": prompt}, images=images)
                )
        except BudgetExceeded as error:
            run._budget_error = error
            return run.best()
        return with_details(run.result(pred, "finished"), history=with_turn(inputs, vars(pred)))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}('{self.signature}', M={self.M}, "
            f"temperature={self.temperature}, inner_module={self.inner_module!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_attempts": []}

    def _input_fields_for_any(self) -> Mapping[str, Field] | None:
        return self.signature.input_fields

    def _held(self) -> dict[str, Any]:
        return {"inner_module": self.inner_module, "comparison": self._compare}


class _Comparison(ChainOfThought):
    """Its question is the filled template, word for word."""

    def _show(self, inputs: Inputs) -> str:
        return str(inputs.values["prompt"])


def _warn_of_failures(run: FanOut) -> None:
    for attempt in run.attempts:
        if attempt.error and not isinstance(attempt.error, BudgetExceeded):
            warnings.warn(
                f"Attempt {attempt.index + 1} failed and is left out of the comparison: "
                f"{error_text(attempt.error)}",
                stacklevel=2,
            )


def _reasoning_first(pred: Prediction) -> Prediction:
    # An attempt that is returned as it is may come from a module that does not reason.
    fields = {"reasoning": "", **vars(pred)}
    vars(pred).clear()
    vars(pred).update(fields)
    return pred
