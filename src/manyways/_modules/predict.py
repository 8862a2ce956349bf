"""Predict and ChainOfThought: one request for a signature's outputs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import pydantic

from .._checks import suggestion
from .._details import with_details
from .._errors import ConfigurationError
from .._jsonable import jsonable
from .._models.ask import ReasoningRefused
from .._prediction import Out, Prediction
from .._prompting.conversation import Past
from .._prompting.messages import describe_reply, describe_task, reused, show_fields
from .._prompting.shape import Parsed, Shape
from .._protocols import Message, Model
from .._runtime.scope import nearest_lm
from .._signature.classes import SignatureLike
from .._signature.fields import Field, Spec
from .._signature.inputs import Inputs
from .._text import to_json
from .description import ModuleDescription
from .predictor import Predictor, instructed

_EXPLANATION = "explanation"


class Predict(Predictor[Out]):
    """Ask a model for a signature's outputs.

    Args:
        signature: The task: a string such as `"question -> answer: int"`, or a `Signature` class.
        instructions: What the model should do. They replace the signature's own.
        lm: The model. By default it comes from the strategy around the call, then from
            `mw.context`, then from `mw.configure`.
        demos: Worked examples to show the model, each a dict of inputs and outputs.
        **params: Model parameters, such as `temperature`. They override a strategy's and the
            model's.
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        instructions: str | None = None,
        lm: Model | None = None,
        demos: Iterable[Mapping[str, Any] | Prediction] = (),
        **params: Any,
    ) -> None:
        spec = self._extend(instructed(signature, instructions))
        super().__init__(spec, lm, params)
        self._demos = list(demos)
        self._prompt = _Prompt(spec, self._demos)

    async def forward(self, /, **inputs: Any) -> Prediction:
        return await self._answer(self._checked(inputs))

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        demos = [[message.text, *message.images] for message in self._prompt.opening[1:]]
        return replace(about, settings={**about.settings, "demos": demos})

    async def _answer(self, inputs: Inputs) -> Prediction:
        about = nearest_lm(self.lm).description
        fields = self.signature.output_fields
        may_explain = "reasoning" in fields and _EXPLANATION not in fields
        if not (may_explain and "reasoning" in about.refuses):
            try:
                outputs = await self._outputs(self._prompt, inputs)
                return _with_confidence(self._produced(inputs, outputs), outputs)
            except ReasoningRefused:
                if not may_explain:
                    raise
                about.refuses.add("reasoning")
        outputs = await self._outputs(self._explaining, inputs)
        pred = self._produced(inputs, _renamed(outputs, _EXPLANATION, "reasoning"))
        return _with_confidence(pred, outputs)

    @cached_property
    def _explaining(self) -> "_Prompt":
        """Anthropic refuses to have reasoning written out, and advises asking for this instead."""
        fields = _renamed(self.signature.output_fields, "reasoning", _EXPLANATION)
        fields[_EXPLANATION] = replace(fields[_EXPLANATION], desc="a short explanation")
        demos = [_renamed(dict(demo), "reasoning", _EXPLANATION) for demo in self._demos]
        return _Prompt(replace(self.signature, output_fields=fields), demos)

    async def _outputs(self, prompt: "_Prompt", inputs: Inputs) -> dict[str, Any]:
        question = self._question(inputs)
        if not inputs.history:
            return await self._ask(prompt.shape, [*prompt.opening, question])
        past = Past(inputs.history)
        return await self._fitting(
            lambda: self._ask(prompt.shape, [*prompt.opening, *past.as_text(), question]),
            past.shrink,
        )

    def _extend(self, spec: Spec) -> Spec:
        return spec


class ChainOfThought(Predict[Out]):
    """`Predict` with a `reasoning` output ahead of the others. It takes the same arguments."""

    def _extend(self, spec: Spec) -> Spec:
        reasoning = Field(desc="think step by step before you answer")
        return replace(spec, output_fields={"reasoning": reasoning, **spec.output_fields})


class _Prompt:
    """What comes before every question: the task, the form of the reply, and the demos."""

    def __init__(self, spec: Spec, demos: Iterable[Mapping[str, Any] | Prediction]) -> None:
        self.shape = Shape(spec.output_fields)
        self.opening = [Message("system", f"{describe_task(spec)}\n\n{describe_reply(self.shape)}")]
        for number, demo in enumerate(demos, 1):
            self.opening += _demo_turns(spec, number, demo)
        self.opening[-1] = reused(self.opening[-1])


def _with_confidence(pred: Prediction, outputs: Mapping[str, Any]) -> Prediction:
    if not (isinstance(outputs, Parsed) and outputs.confidence):
        return pred
    # Any wording of the reasoning is unlikely, and that says nothing of the answer.
    names = [name for name in vars(pred) if name != "reasoning"] or ["reasoning"]
    by_field = {name: outputs.confidence[name] for name in names if name in outputs.confidence}
    if not by_field:
        return pred
    return with_details(pred, field_confidence=by_field, confidence=math.prod(by_field.values()))


def _renamed(fields: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new if name == old else name: value for name, value in fields.items()}


def _demo_turns(spec: Spec, number: int, demo: Mapping[str, Any] | Prediction) -> list[Message]:
    images: list[str] = []
    try:
        fields = vars(demo) if isinstance(demo, Prediction) else dict(demo)
        inputs = {n: jsonable(fields[n], images) for n in spec.input_fields if n in fields}
        outputs = {n: jsonable(_as_read(fields[n])) for n in spec.output_fields if n in fields}
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"Demo {number} must be a dict of plain values: {error}") from None
    if not inputs or not outputs:
        raise ConfigurationError(f"Demo {number} needs an input and an output of '{spec}'.")
    absent = [name for name in (*spec.input_fields, *spec.output_fields) if name not in fields]
    for name in fields.keys() - inputs.keys() - outputs.keys():
        hint = suggestion(str(name), absent)
        if hint:
            raise ConfigurationError(f"Demo {number} has an unknown field {name!r}.{hint}")
    return [
        Message("user", show_fields(inputs), images=images),
        Message("assistant", to_json(outputs)),
    ]


def _as_read(value: Any) -> Any:
    """An output with the keys of its schema, which for a pydantic model are those it reads."""
    if isinstance(value, pydantic.BaseModel) and not isinstance(value, pydantic.RootModel):
        written = jsonable(value)
        if not isinstance(written, dict):  # The model has its own serializer.
            return written
        for name, info in type(value).model_fields.items():
            alias = getattr(info.validation_alias, "choices", [info.validation_alias])[0]
            key = next((key for key in (info.serialization_alias, name) if key in written), None)
            if key:
                inner = _as_read(getattr(value, name))
                if jsonable(inner) != jsonable(getattr(value, name)):
                    written[key] = inner
                written = _renamed(written, key, alias if isinstance(alias, str) else name)
        return written
    if isinstance(value, dict):
        return {key: _as_read(item) for key, item in value.items()}
    return [_as_read(item) for item in value] if isinstance(value, list | tuple) else value
