"""Rewards and metrics that exit, or that must stay on their own thread."""

import signal
import sqlite3
import sys

import pytest
from helpers import qa, use

import manyways as mw
import manyways.blocking as dspy


async def test_an_exit_fails_only_its_row():
    use({"answer": "ok"})
    best = mw.BestOfN(qa(), 1, lambda args, pred: args["question"] == "b" or sys.exit(0))
    first, second = await mw.batch(best, [{"question": "a"}, {"question": "b"}])
    assert "SystemExit" in str(first.error)
    assert second.error is None


def test_plain_code_runs_on_a_blocked_callers_thread():
    use({"answer": "ok"})
    db = sqlite3.connect(":memory:")

    def reward(args, pred):
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        return db.execute("SELECT 1").fetchone()[0]

    rows = [{"question": "Q"}] * 3
    assert mw.details(dspy.BestOfN(qa(), 2, reward, concurrency=1)("Q")).reward == 1
    assert mw.details(dspy.Refine(qa(), 2, reward, 1)("Q")).reward == 1
    assert dspy.evaluate(qa(), rows, reward, concurrency=1).score == 1
    with pytest.raises(ValueError, match="threads=False"):
        dspy.BestOfN(qa(), 2, reward)("Q")
    with mw.context(threads=False):
        assert dspy.evaluate(qa(), rows, reward).score == 1
    db.close()
