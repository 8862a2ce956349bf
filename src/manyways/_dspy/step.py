"""One of a DSPy program's predictors, as strategies see it."""

import hashlib
from dataclasses import replace
from typing import Any

from .._models.ask import ask
from .._models.params import merge
from .._modules.predictor import Predictor
from .._prediction import Prediction
from .._prompting.messages import reused, show
from .._protocols import Model, Request
from .._runtime.scope import nearest_lm
from .._signature.fields import Field, Spec


class Step(Predictor):
    """`predictor` is None for a call that the program makes straight to a model."""

    def __init__(self, predictor: Any, name: str, lm: Model | None = None) -> None:
        self.predictor = predictor
        self._name = name
        if predictor is None:
            spec = Spec("", {"prompt": Field()}, {"reply": Field()})
            temperature = None
        else:
            spec = _spec_of(predictor)
            temperature = predictor.config.get("temperature")
        super().__init__(spec, lm, {} if temperature is None else {"temperature": temperature})

    async def forward(self, request: Request, lm: Model | None) -> Prediction:
        messages = list(request.messages)
        users = [i for i, message in enumerate(messages) if message.role == "user"]
        if users:
            last = messages[users[-1]]
            cache_at = len(last.text) if self._is_shared({"prompt": last.text}) else None
            messages[users[-1]] = replace(last, text=self._with_hints(last.text), cache_at=cache_at)
            if users[-1]:  # the instructions and demos
                messages[users[-1] - 1] = reused(messages[users[-1] - 1])
        steered = self._request(messages)
        request = replace(
            request,
            messages=messages,
            params=merge(steered.params, request.params),
            rollout=(*steered.rollout, *request.rollout),
        )
        lm = nearest_lm(lm)
        return Prediction(reply=await ask(lm, request, lambda reply: reply), lm=lm)

    def _span_name(self) -> str:
        return self._name


def _spec_of(predictor: Any) -> Spec:
    # Through `desc`, a checkpoint notices that the program was tuned again.
    tuning = show([[dict(demo) for demo in predictor.demos], predictor.config])
    field = Field(desc=hashlib.sha256(tuning.encode()).hexdigest())
    theirs = predictor.signature
    return Spec(
        theirs.instructions,
        dict.fromkeys(theirs.input_fields, field),
        dict.fromkeys(theirs.output_fields, field),
    )
