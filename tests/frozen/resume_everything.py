"""Jobs of every kind resume from the cache and the checkpoints that 0.1.0 wrote.

With the argument "write", and under 0.1.0, this program made the files in stored-0.1.0.
"""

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
STORED, WRITING = Path(__file__).with_name("stored-0.1.0"), sys.argv[1:] == ["write"]
qa = mw.ChainOfThought("question -> answer", demos=[{"question": "1?", "answer": "one"}], top_p=0.9)


def reply(request):
    if "tools" in request.body:
        done = request.messages[-1]["role"] == "tool"
        return ToolCall("finish", {"answer": "a"}) if done else ToolCall("look", {"word": "w"})
    return dict.fromkeys(request.schema["properties"], "a")


def look(word: str) -> str:
    """Look a word up."""
    return word


def never(args, pred):
    return 0


class Own(mw.Module):
    def __init__(self):
        self.attempts = mw.Attempts(mw.Predict("question -> answer"), 2, never, 1)
        self.steps = [mw.Predict("answer -> question"), {"last": qa}]

    async def forward(self, question):
        for _ in range(2):
            async with self.attempts.start({"question": question}) as run:
                async for attempt in run:
                    answer = attempt.prediction.answer
            question = (await self.steps[0](answer)).question
        return await self.steps[1]["last"](question)


class Noted(mw.BestOfN):
    def __init__(self):
        super().__init__(qa, 2, never, 1, temperature=[0.2, 0.4])
        self.spare = mw.Predict("a -> b")


async def plain(question):
    return await qa(question)


tools = [look, mw.BM25(["w"]), mw.Tool(qa, "ask"), mw.Tool(mw.blocking.Retrieve(), "find")]
PROGRAMS = {
    "nested": mw.BestOfN(mw.Vote(qa, 3), 2, never, 1),
    "refine": mw.Refine(Own(), 3, never, 1, show_reward_source=True),
    "refine-chains": mw.Refine(
        mw.MultiChainComparison("question -> answer", M=2), 2, never, 1, show_reward_source=True
    ),
    "agent": mw.blocking.ReAct("question -> answer", tools=tools),
    "subclass": Noted(),
    "function": mw.Vote(plain, 2),
}

with tempfile.TemporaryDirectory() as scratch:
    folder = STORED if WRITING else Path(shutil.copytree(STORED, f"{scratch}/stored"))
    mw.configure(lm=(lm := FakeLM(reply, cache=folder / "cache.sqlite", seed=7)))
    for name, program in PROGRAMS.items():
        rows = [{"question": name}]
        (result,) = mw.blocking.batch(program, rows, checkpoint=folder / f"{name}.jsonl")
        assert (result.restored, result.prediction.answer) == (not WRITING, "a"), name
        assert mw.blocking.batch(program, rows)[0].prediction.answer == "a"
        assert WRITING or lm.requests == [], name
    (rows := Path(scratch, "rows.csv")).write_text("question,truth\nWhy?,pass\n")
    with Simulator() as sim:
        for option, value in ("match", "truth"), ("judge", "is polite"):
            line = [sys.executable, "-m", "manyways", "batch", "question -> answer", rows, "-q"]
            line += ["--model", "vllm/m", "--base-url", sim.url, "--strategy", "best-of-n"]
            line += [f"--{option}", value, "-o", folder / f"{option}.jsonl"]
            assert subprocess.run(line, capture_output=True, check=True).stderr == b""
        assert WRITING or sim.requests == []
