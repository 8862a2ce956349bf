"""Comparer: one request that reads several answers and writes the final one."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._checks import suggestion
from .._details import with_details
from .._errors import ConfigurationError
from .._prediction import Prediction
from .._prompting.conversation import with_turn
from .._prompting.messages import as_text, is_chat, quoted, show
from .._signature.classes import SignatureLike
from .._signature.inputs import Inputs, check_inputs
from .description import ModuleDescription
from .predict import ChainOfThought

DEFAULT_TEMPLATE = (
    "Here are {M} attempts at the same task.\n\n{attempts_text}\n\n"
    "Compare their reasoning, correct any mistakes, and give the best final answer."
)
# Braces around quotes or commas, as in JSON, are text and need no escaping.
_PLACEHOLDER = re.compile(r"\{\{|\{\s*+([^{}\"',]*+)\}|\}\}?")
_HEADING = re.compile(r"==(?=\s*(?:attempt|answer)\s+\d)", re.I)
_LIKE_A_PROMPT = re.compile(
    r"^[^\w\n]*==|==\s*(?:attempt|answer)\s+\d|hint from an earlier attempt", re.I | re.M
)


class Comparer(ChainOfThought):
    """A module that is called with a task's inputs and several answers, and writes a final one.

    Args:
        signature: The task.
        template: The question, word for word. It may use {M}, {attempts_text} and the inputs.
        **params: As for `Predict`.
    """

    def __init__(self, signature: SignatureLike, template: str | None = None, **params: Any):
        super().__init__(signature, **params)
        names = self.signature.input_fields
        if template and ("M" in names or "attempts_text" in names):
            raise ConfigurationError(
                "The template has its own M and attempts_text; rename the input."
            )
        self._template = _check_template(
            DEFAULT_TEMPLATE if template is None else template, ("M", "attempts_text", *names)
        )

    def check(self, inputs: Mapping[str, Any]) -> None:
        """Raise `InputError` if the inputs do not fit the task. Call it before paying for attempts.

        Args:
            inputs: The task's inputs by name.
        """
        check_inputs(self.signature, inputs)

    async def forward(  # type: ignore[override]
        self, inputs: Mapping[str, Any], answers: Sequence[Prediction]
    ) -> Prediction:
        """Write the final answer.

        Args:
            inputs: The task's inputs by name.
            answers: The predictions to compare.
        """
        checked = check_inputs(self.signature, inputs)
        blocks = [
            "\n".join([f"=== Attempt {i} ===", *_lines(answer)])
            for i, answer in enumerate(answers, 1)
        ]
        values = {
            name: show(checked.values.get(name, checked.history))
            for name in self.signature.input_fields
        }
        values.update(M=str(len(answers)), attempts_text="\n\n".join(blocks))
        prompt = _fill(self._template, values)
        images = checked.images if "[image 1]" in prompt or "[file 1]" in prompt else []
        pred = await self._answer(Inputs({"prompt": prompt}, images, checked.history))
        return with_details(pred, history=with_turn(checked, vars(pred)))

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        return replace(about, settings={**about.settings, "template": self._template})

    def _show(self, inputs: Inputs) -> str:
        return str(inputs.values["prompt"])

    def _span_name(self) -> str:
        return "comparison"


def defused(text: str, names: Iterable[str] = ()) -> str:
    """An answer's text, fit to put under a heading in a prompt.

    If it has what looks like a heading, a hint or a named field, it is quoted on one line.
    """
    seen = "\n".join(unicodedata.normalize("NFKC", text).splitlines())
    if _LIKE_A_PROMPT.search(seen) or any(f"\n{name}:" in seen for name in names):
        return _HEADING.sub(r"\\u003d\\u003d", quoted(text))
    return text


def _lines(answer: Prediction) -> list[str]:
    if is_chat(answer):
        return [defused(as_text(answer))]
    return [f"{name}: {defused(show(value), vars(answer))}" for name, value in answer]


def _check_template(template: object, names: Collection[str]) -> str:
    if not isinstance(template, str) or not template.strip():
        raise ConfigurationError("comparison_template must be a string with some text.")
    _fill(template, dict.fromkeys(names, ""))
    return template


def _fill(template: str, values: Mapping[str, str]) -> str:
    """Fill a template in one pass, so that braces in the values stay text."""
    doubled = 0  # "}}" is an escape only where it closes a "{{".

    def substitute(part: re.Match[str]) -> str:
        nonlocal doubled
        if part[0] == "{{" or (part[0] == "}}" and doubled):
            doubled += 1 if part[0] == "{{" else -1
            return part[0][0]
        if part[1] is None:
            return part[0]
        name = part[1].strip()
        if name not in values:
            raise ConfigurationError(
                f"comparison_template has an unknown placeholder {part[0]}."
                f"{suggestion(name, values)} It may use {', '.join(f'{{{n}}}' for n in values)}; "
                "double the braces to keep them as text."
            )
        return values[name]

    return _PLACEHOLDER.sub(substitute, template)
