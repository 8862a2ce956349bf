"""A function that edits files, raced in copies of a folder."""

import tempfile
from pathlib import Path

import manyways.blocking as mw


def agent(task):
    (mw.Workspace.path() / "answer.txt").write_text(f"{task}\n")
    return "done"


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "answer.txt").write_text("41\n")
    Path(folder, "test_answer.sh").write_text("grep -x 42 answer.txt\n")
    coder = mw.Workspace(agent, folder, timeout=60)
    tests = coder.check(["sh", "test_answer.sh"], protect=["test_answer.sh"])
    pred = mw.BestOfN(coder, 2, tests, threshold=1)(task="42")
    assert (pred.answer, mw.details(pred).passed) == ("done", True)
    assert Path(folder, "answer.txt").read_text() == "41\n"
    coder.apply(pred)
    assert Path(folder, "answer.txt").read_text() == "42\n"
