"""Checkpoints and pools resume with no request, whichever release wrote them.

With a folder as its argument, and under that folder's release, this program made its files.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import manyways as mw
import manyways.blocking
from manyways.testing import FakeLM, Simulator, ToolCall

warnings.simplefilter("error")
WRITING, GOOD, WORD = sys.argv[1:], ["a", "b"], re.compile(r"\w+")
qa = mw.ChainOfThought("question -> answer", demos=[{"question": "1?", "answer": "one"}], top_p=0.9)


def reply(request):
    if "tools" in request.body:
        done = request.messages[-1]["role"] == "tool"
        return ToolCall("finish", {"answer": "a"}) if done else ToolCall("look", {"word": "w"})
    fields = request.schema["properties"]
    return {name: True if fields[name].get("type") == "boolean" else "a" for name in fields}


def look(word: str) -> str:
    """Look a word up."""
    return word


def is_good(args, pred):
    return WORD.match(pred.answer)[0] in GOOD


async def plain(question):
    return await qa(question)


judge = mw.Judge("It is right.", "It is kind.")
PROGRAMS = {
    "judged": mw.BestOfN(qa, 2, judge, 1),
    "weighted": mw.Vote(qa, 3, reward_fn=is_good),
    "tournament": mw.Tournament(qa, 2, "Shorter is better."),
    "cascade": mw.Cascade([qa, mw.Aggregate(qa, 2, 2, 2)], is_good),
    "refine": mw.Refine(mw.TreeSearch(qa, 2, is_good, 1), 2, is_good, 1),
    "agent": mw.ReAct("question -> answer", tools=[look]),
    "function": mw.Vote(plain, 2),
}


def run(folder, scratch):
    mw.configure(lm=(lm := FakeLM(reply, seed=7, reasoning_effort="low")))
    rows = [{"question": "Why?"}, {"question": "How?"}]
    for name, program in PROGRAMS.items():
        for result in mw.blocking.batch(program, rows, checkpoint=folder / f"{name}.jsonl"):
            assert (result.restored, result.prediction.answer) == (not WRITING, "a"), name
    for name, reward in ("pool", is_good), ("judged-pool", judge):
        pool = mw.blocking.sample(
            qa, rows, 2, reward_fn=reward, checkpoint=folder / f"{name}.jsonl"
        )
        assert [each.reward for each in pool.samples] == [1] * 4
    assert WRITING or lm.requests == []
    (table := Path(scratch, "rows.csv")).write_text("question,truth\nWhy?,pass\n")
    with Simulator() as sim:
        for option, value in ("match", "truth"), ("judge", "is polite"):
            line = [sys.executable, "-m", "manyways", "batch", "question -> answer", table, "-q"]
            line += ["--model", "vllm/m", "--base-url", sim.url, "--strategy", "best-of-n"]
            line += [f"--{option}", value, "-o", folder / f"command-{option}.jsonl"]
            assert subprocess.run(line, capture_output=True, check=True).stderr == b""
        assert WRITING or sim.requests == []


with tempfile.TemporaryDirectory() as scratch:
    for written in WRITING:
        run(Path(written), scratch)
    for name in () if WRITING else ("stored-0.2.0", "stored-0.3.0"):
        run(Path(shutil.copytree(Path(__file__).with_name(name), f"{scratch}/{name}")), scratch)
