import tempfile
from pathlib import Path

import manyways as mw
import manyways.blocking
from manyways.testing import Confident, FakeLM

signature = "text -> spam: bool"
cheap = mw.Predict(signature, lm=FakeLM(Confident({"spam": True}, 0.9), logprobs=True))
strong = mw.Predict(signature, lm=FakeLM({"spam": True}, model="strong"))
rows = [{"text": f"Offer {number}"} for number in range(60)]

with tempfile.TemporaryDirectory() as folder:
    options = {"target": 0.9, "certainty": 0.9, "checkpoint": Path(folder, "labels.jsonl")}
    labels = mw.blocking.label(cheap, rows, expert=strong, seed=1, **options)
    assert (isinstance(labels, mw.Labels), isinstance(labels[0], mw.Label)) == (True, True)
    assert {(each.source, each.audited) for each in labels} == {("model", False), ("expert", True)}
    assert (labels.waiting, labels.threshold < labels[0].confidence) == (0, True)
    assert (labels.usage.requests > 60, labels.module.sync("New").spam) == (True, True)
    labels.export(Path(folder, "labels.csv"))
    labels.save(Path(folder, "report.html"))
    assert mw.blocking.label(cheap, rows, expert=Path(folder, "review.csv"), **options).waiting
