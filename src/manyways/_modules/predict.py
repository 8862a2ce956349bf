"""Predict and ChainOfThought: one request for a signature's outputs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .._checks import suggestion
from .._errors import ConfigurationError
from .._jsonable import jsonable
from .._prediction import Prediction
from .._prompting.conversation import Past
from .._prompting.messages import describe_reply, describe_task, reused, show_fields
from .._prompting.shape import Shape
from .._protocols import Message, Model
from .._signature.classes import SignatureLike
from .._signature.fields import Field, Spec
from .._signature.inputs import Inputs, check_inputs
from .._text import to_json
from .description import ModuleDescription
from .predictor import Predictor, instructed


class Predict(Predictor):
    """Ask a model for a signature's outputs.

    `demos` are worked examples, each a dict of inputs and outputs. `params` go into the request.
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
        self._shape = Shape(spec.output_fields)
        self._opening = [
            Message("system", f"{describe_task(spec)}\n\n{describe_reply(self._shape)}")
        ]
        for number, demo in enumerate(demos, 1):
            self._opening += _demo_turns(spec, number, demo)
        self._opening[-1] = reused(self._opening[-1])

    async def forward(self, /, **inputs: Any) -> Prediction:
        return await self._answer(check_inputs(self.signature, inputs))

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        demos = [[message.text, *message.images] for message in self._opening[1:]]
        return replace(about, settings={**about.settings, "demos": demos})

    async def _answer(self, inputs: Inputs) -> Prediction:
        question = self._question(inputs)
        if inputs.history:
            outputs = await self._ask_after(Past(inputs.history), question)
        else:
            outputs = await self._ask(self._shape, [*self._opening, question])
        return self._produced(inputs, outputs)

    async def _ask_after(self, past: Past, question: Message) -> dict[str, Any]:
        return await self._fitting(
            lambda: self._ask(self._shape, [*self._opening, *past.as_text(), question]), past.shrink
        )

    def _extend(self, spec: Spec) -> Spec:
        return spec


class ChainOfThought(Predict):
    """Predict, with a `reasoning` output ahead of the others."""

    def _extend(self, spec: Spec) -> Spec:
        reasoning = Field(desc="think step by step before you answer")
        return replace(spec, output_fields={"reasoning": reasoning, **spec.output_fields})


def _demo_turns(spec: Spec, number: int, demo: Mapping[str, Any] | Prediction) -> list[Message]:
    images: list[str] = []
    try:
        fields = vars(demo) if isinstance(demo, Prediction) else dict(demo)
        inputs = {n: jsonable(fields[n], images) for n in spec.input_fields if n in fields}
        outputs = {n: jsonable(fields[n]) for n in spec.output_fields if n in fields}
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"Demo {number} must be a dict of plain values: {error}") from None
    if not inputs or not outputs:
        raise ConfigurationError(f"Demo {number} needs an input and an output of '{spec}'.")
    absent = [name for name in (*spec.input_fields, *spec.output_fields) if name not in fields]
    for name in fields.keys() - inputs.keys() - outputs.keys():
        if hint := suggestion(str(name), absent):
            raise ConfigurationError(f"Demo {number} has an unknown field {name!r}.{hint}")
    return [
        Message("user", show_fields(inputs), images=images),
        Message("assistant", to_json(outputs)),
    ]
