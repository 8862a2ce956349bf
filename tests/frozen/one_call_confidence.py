"""Confidence from one call, from log-probabilities and from a decision model."""

import math

import manyways as mw
from manyways.testing import Confident, FakeLM

triage = "ticket -> topic: Literal['billing', 'bug'], urgent: bool"
reply = Confident({"topic": "bug", "urgent": False}, {"topic": 0.8, "urgent": 0.5})
for lm in FakeLM(reply, logprobs=True), FakeLM(reply, api="decisions"):
    pred = mw.Predict(triage, lm=lm).sync("It crashes.")
    assert (pred.topic, pred.urgent) == ("bug", False)
    assert math.isclose(mw.details(pred).field_confidence["topic"], 0.8)
    assert math.isclose(mw.details(pred).confidence, 0.4)

assert mw.details(mw.Predict(triage, lm=mw.LM("gpt-6-luna", api="decisions")).sync("Hi")).confidence
