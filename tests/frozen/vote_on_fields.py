"""A vote by field, and a cascade on confidence."""

import manyways as mw
from manyways.testing import Confident, FakeLM

replies = [
    {"customer": "Anne", "items": ["lamp", "desk"]},
    {"customer": "Ann", "items": ["lamp"]},
    {"customer": "Ann", "items": ["lamp", "desk", "rug"]},
]
read = mw.Predict("email -> customer, items: list[str]", lm=FakeLM(replies))
pred = mw.Vote(read, 3, by="field").sync(email="The lamp and the desk are broken. Ann")
assert mw.as_dict(pred) == {"customer": "Ann", "items": ["lamp", "desk"]}
assert mw.details(pred).field_confidence["customer"] == 2 / 3

unsure = FakeLM(Confident({"answer": "no"}, 0.6), logprobs=True)
stages = [mw.Predict("question -> answer", lm=lm) for lm in (unsure, FakeLM({"answer": "yes"}))]
pred = mw.Cascade(stages, accept=0.9).sync(question="Is it?")
assert (pred.answer, mw.details(pred).stage) == ("yes", 1)
