"""What every module that talks to a model shares."""

import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from .._checks import instance_of
from .._details import Produced, with_details
from .._errors import ContextWindowError
from .._models.ask import Drafted, ask, hinted
from .._models.params import check_params, merge
from .._prediction import Out, Prediction
from .._prompting.conversation import with_turn
from .._prompting.messages import ask_again, show_fields
from .._prompting.shape import Parsed, Shape, Unreadable
from .._protocols import Message, Model, Request
from .._runtime.scope import check_lm, current, nearest_lm
from .._signature.classes import SignatureLike, resolve
from .._signature.fields import Spec
from .._signature.inputs import Inputs, check_inputs, name_arguments, with_defaults
from .._text import shorten
from .description import ModuleDescription
from .module import Module

T = TypeVar("T")

# A runaway reply is shown back only in part, or it could overflow the context by itself.
_SHOWN_BACK = 4000


def instructed(signature: SignatureLike, instructions: str | None) -> Spec:
    instance_of("instructions", instructions, str | None, "a string")
    spec = resolve(signature)
    return spec if instructions is None else replace(spec, instructions=instructions)


class Predictor(Module[Out]):
    """A module with a signature, which strategies steer with a model, a temperature and hints."""

    def __init__(self, signature: Spec, lm: Model | None, params: Mapping[str, Any]) -> None:
        self._signature = signature
        self._params = check_params(params)
        self.lm = check_lm(lm)

    @property
    def signature(self) -> Spec:
        return self._signature

    def __repr__(self) -> str:
        return f"{type(self).__name__}('{self.signature}')"

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        spec = self.signature
        settings = {
            "instructions": spec.instructions,
            "params": self._params,
            "fields": {**spec.input_fields, **spec.output_fields},
            "lm": [self.lm] if self.lm else [],
        }
        return replace(
            about,
            inputs=spec.input_fields if about.inputs is None else about.inputs,
            outputs=spec.output_fields,
            settings={**about.settings, **settings},
            requests=2,  # an unusable reply is asked for again
        )

    def _bind_any(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        fields = self.signature.input_fields
        return with_defaults(fields, name_arguments(list(fields), args, kwargs))

    def _checked(self, inputs: Mapping[str, Any]) -> Inputs:
        return check_inputs(self.signature, inputs)

    def _question(self, inputs: Inputs) -> Message:
        prompt = self._show(inputs)
        cache_at = None
        if self._is_shared(inputs.values):
            prompt = current().steering.made.setdefault(prompt, prompt)
            cache_at = len(prompt)
        return Message("user", self._with_hints(prompt), images=inputs.images, cache_at=cache_at)

    def _is_shared(self, values: Mapping[str, Any]) -> bool:
        """Whether other attempts are likely to ask this too, as they do at their first step."""
        steering = current().steering
        if steering.shared is None:
            return False
        given = steering.shared.values()
        return not steering.traces[-1] or all(
            any(type(value) is type(other) and value == other for other in given)
            for value in values.values()
        )

    def _with_hints(self, prompt: str) -> str:
        return hinted(prompt, self)

    def _show(self, inputs: Inputs) -> str:
        return show_fields(inputs.values)

    def _request(self, messages: Sequence[Message], **parts: Any) -> Request:
        steering = current().steering
        if self._params.get("temperature") == 0 and steering.rollout:
            warnings.warn(
                f"{self!r} has temperature=0, which overrides the strategy's temperature, so its "
                "attempts will be alike.",
                stacklevel=2,
            )
        params = merge(steering.params, self._params)
        return Request(messages=messages, params=params, rollout=steering.rollout, **parts)

    async def _ask(self, shape: Shape, messages: Sequence[Message]) -> Parsed:
        """Get an object of this shape. After a bad reply, ask once more and say what was wrong."""
        lm = nearest_lm(self.lm)
        request = self._request(messages, schema=shape.response_schema)
        drafted = Drafted(list(shape.fields))
        try:
            return await ask(lm, request, shape.parse, drafted)
        except Unreadable as bad:
            said = Message("assistant", shorten(bad.raw, _SHOWN_BACK).strip() or "(no reply)")
            messages = [*messages, said, Message("user", ask_again(bad.reason))]
        try:
            again = replace(request, messages=messages, second_try_of=request)
            return await ask(lm, again, shape.parse, drafted)
        except Unreadable as bad:
            raise bad.as_error() from None

    async def _fitting(self, send: Callable[[], Awaitable[T]], shrink: Callable[[], bool]) -> T:
        """Ask; while the prompt overflows the context and can be trimmed, ask again."""
        while True:
            try:
                return await send()
            except ContextWindowError:
                if not shrink():
                    raise

    def _produced(
        self, inputs: Inputs, outputs: Mapping[str, Any], steps: Sequence[Message] = ()
    ) -> Prediction:
        scope = current()
        for trace in scope.steering.traces:
            trace.append(Produced(self, nearest_lm(self.lm), inputs.values, outputs, scope.span))
        pred = Prediction(**outputs)
        history = with_turn(inputs, outputs, steps)
        return pred if history is None else with_details(pred, history=history)
