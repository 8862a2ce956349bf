"""A job that resumes, with no warning and no request, from a checkpoint that 0.1.0 wrote."""

import shutil
import tempfile
import warnings
from pathlib import Path

import manyways.blocking as mw
from manyways.testing import FakeLM

warnings.simplefilter("error")
mw.configure(lm=(lm := FakeLM({"reasoning": "r", "answer": "pass"})))


def passes(args, pred):
    return pred.answer == "pass"


critic = FakeLM({}, model="critic")
solve = mw.Refine(mw.ChainOfThought("question -> answer"), 2, passes, 1, feedback_lm=critic)
with tempfile.TemporaryDirectory() as folder:
    path = shutil.copy(Path(__file__).with_suffix(".jsonl"), folder)
    (result,) = mw.batch(solve, [{"question": "Why?"}], checkpoint=path)
assert (result.restored, result.prediction.answer, lm.requests) == (True, "pass", [])
