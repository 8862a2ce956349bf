"""Advice for each predictor, from an attempt that fell short."""

import functools
import inspect
import logging
import math
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from .._checks import one_of
from .._details import Attempt, Produced, Span
from .._errors import BudgetExceeded, ends_the_call
from .._modules.comparer import defused
from .._modules.description import ModuleDescription, walk
from .._modules.module import Module
from .._modules.predict import Predict
from .._prompting.messages import as_text, show
from .._protocols import Model
from .._runtime.budget import requests_left
from .._runtime.invoke import routine_of, source_of
from .._runtime.scope import Steering, check_lm, current
from .._runtime.tracing import emit, for_logs, span
from .._signature.fields import Field, Spec
from .._text import trim
from ..events import Feedback
from .job import Hint
from .reward import RewardFn

_log = logging.getLogger("manyways")

_INSTRUCTIONS = (
    "A program made of language-model steps got too low a reward. Work out why, then give each "
    "step short, concrete advice for its next try at the same inputs. A step sees only its own "
    "advice, not its last output or the reward. Leave the advice empty for a step that did well."
)
_ANSWER_CHARACTERS = 20_000
# The critic's inputs.
_REPORT = ("program_inputs", "steps", "reward", "reward_code", "reward_purpose")


class Critic:
    """Writes a hint for each predictor in a module, from an attempt that fell short.

    Args:
        module: The module whose attempts it reads.
        reward_fn: A reward whose name and docstring it shows to the model.
        lm: The model that writes the hints. By default it is the attempt's.
        show_reward_source: Show the reward's source code instead, which sends it to the provider.
    """

    def __init__(
        self,
        module: Module,
        reward_fn: RewardFn[Any] | None = None,
        *,
        lm: Model | None = None,
        show_reward_source: bool = False,
    ) -> None:
        one_of("show_reward_source", show_reward_source, (True, False))
        self._module = module
        self._lm = check_lm(lm, "feedback_lm")
        self._about_reward: dict[str, str] = {}
        if reward_fn is not None and show_reward_source:
            self._about_reward["reward_code"] = source_of(reward_fn)
        elif reward_fn is not None:
            self._about_reward["reward_purpose"] = _purpose(reward_fn)

    async def advise(self, inputs: Mapping[str, Any], attempt: Attempt) -> Hint:
        """A hint for the next attempt, or None if none could be written.

        If the reward gave feedback in a `Score`, that becomes the hint and no request is made.

        Args:
            inputs: The inputs that the attempt was given.
            attempt: A completed attempt whose reward was too low. Its run must still be open.
        """
        if attempt.feedback:
            answer = defused(trim(as_text(attempt.prediction), _ANSWER_CHARACTERS))
            hint: Hint = f"{attempt.feedback}\n\nThat attempt's answer was:\n{answer}"
        else:
            hint = await self._write(inputs, attempt)
        if attempt.feedback:  # `_write` may have set it.
            emit(Feedback, index=attempt.index, text=attempt.feedback)
        return hint

    def __describe__(self) -> ModuleDescription:
        models = [self._lm] if self._lm else []
        settings = {"show_reward_source": "reward_code" in self._about_reward or None}
        return ModuleDescription(models=models, settings=settings, requests=2, runs={})

    async def _write(self, inputs: Mapping[str, Any], attempt: Attempt) -> Hint:
        trace = attempt.trace
        lm = self._lm or attempt.lm or (trace[-1].lm if trace else None)
        if lm is None:
            warnings.warn(
                "There is no model to write advice, so the next attempt gets none. Pass "
                "feedback_lm=, call mw.configure(lm=...), or return mw.Score(value, feedback=...).",
                stacklevel=2,
            )
            return None
        if requests_left(current().accounts) < 2:  # Keep the last for an attempt.
            return None
        # A command or another framework's agent has no predictors, so it is advised as one step.
        steps = self._name_steps(_in_call_order(trace)) or {None: ("program", [])}
        report = self._report(inputs, attempt, steps)
        # Its own rollout id, or a cache would repeat the advice that has just failed to help.
        rollout = (*current().steering.rollout, *attempt.rollout)
        try:
            critic = _critic(tuple(report), tuple(name for name, _ in steps.values()))
            with span("feedback", "feedback", steering=Steering(lm=lm, rollout=rollout)):
                written = await critic(**report)
        except BudgetExceeded:
            return None
        except Exception as error:
            if ends_the_call(error):
                raise
            _log.warning("Refine got no feedback on attempt %d: %s", attempt.index, for_logs(error))
            return None
        by_predictor = {key: written[name].strip() for key, (name, _) in steps.items()}
        hints = (f"{name}: {hint}" for name, hint in written if hint.strip())
        attempt.feedback = "\n".join(hints) or None

        def hint_for(predictor: Module | None) -> str | None:
            if predictor is None:
                return by_predictor.get(None, attempt.feedback)
            return by_predictor.get(id(predictor), by_predictor.get(_task(predictor)))

        return hint_for

    def _name_steps(self, trace: Sequence[Produced]) -> dict[Hashable, tuple[str, list[Produced]]]:
        held = walk(self._module, lambda parent, name, child: isinstance(child, Module))
        paths = {id(found.part): found.path for found in held}
        steps: dict[Hashable, tuple[str, list[Produced]]] = {}
        for produced in trace:
            predictor = produced.predictor
            # One that the module does not hold may be built anew each time: know it by its task.
            key = id(predictor) if id(predictor) in paths else _task(predictor)
            if key not in steps:
                name = re.sub(r"\W+", "_", paths.get(id(predictor), "")).strip("_") or "predict"
                if name in _REPORT or any(name == taken for taken, _ in steps.values()):
                    name = f"{name}_{len(steps) + 1}"
                steps[key] = name, []
            steps[key][1].append(produced)
        return steps

    def _report(
        self,
        inputs: Mapping[str, Any],
        attempt: Attempt,
        steps: Mapping[Hashable, tuple[str, list[Produced]]],
    ) -> dict[str, str]:
        lines = []
        last: Mapping[str, Any] = {}
        for name, runs in steps.values():
            if runs:
                spec = runs[0].predictor.signature
                lines.append(f"{name} ({spec}) {spec.instructions}".strip())
            for run in runs:
                if run.inputs != inputs:
                    lines.append(f"  was given: {show(run.inputs)}")
                lines.append(f"  produced: {show(run.outputs)}")
                last = run.outputs
        if attempt.prediction is not None and vars(attempt.prediction) != last:
            lines.append(f"The program returned: {show(attempt.prediction)}")
        threshold = attempt.threshold
        goal = "higher is better" if threshold is None else f"needs {threshold:g}"
        report = {
            "program_inputs": show(inputs),
            # The outputs are JSON, so this escape keeps them from closing the tag around them.
            "steps": "\n".join(lines).replace("</", "<\\/"),
            "reward": f"{attempt.reward:g} ({goal})",
            **self._about_reward,
        }
        return {name: text for name, text in report.items() if text}


def _in_call_order(trace: Sequence[Produced]) -> list[Produced]:
    """In the order of arrival, the same attempts could give another prompt, and miss the cache."""
    root = current().span
    places = {id(each): place for place, each in enumerate(_spans_below(root) if root else ())}
    return sorted(trace, key=lambda produced: places.get(id(produced.span), 0))


def _spans_below(parent: Span) -> Iterator[Span]:
    for child in sorted(parent.children, key=_launched):
        yield child
        yield from _spans_below(child)


def _launched(child: Span) -> tuple[float, float]:
    """Trio starts tasks in any order, so an attempt goes by when its run launched it."""
    if child.kind == "attempt":
        return child.subject.started, child.subject.index
    return child.started, math.inf


def _purpose(reward_fn: Any) -> str:
    """A reward's name and docstring. Its code may hold the right answers."""
    while isinstance(reward_fn, functools.partial):
        reward_fn = reward_fn.func
    name = getattr(reward_fn, "__name__", type(reward_fn).__name__)
    doc = inspect.cleandoc(routine_of(reward_fn).__doc__ or reward_fn.__doc__ or "")
    return ": ".join(filter(None, (name if name.isidentifier() else "", doc)))


def _task(predictor: Any) -> Hashable:
    return repr(predictor), predictor.signature.instructions


@functools.lru_cache(maxsize=256)
def _critic(inputs: tuple[str, ...], steps: tuple[str, ...]) -> Predict:
    outputs = {name: Field(desc=f"advice for the step {name}") for name in steps}
    return Predict(Spec(_INSTRUCTIONS, dict.fromkeys(inputs, Field(is_input=True)), outputs))
