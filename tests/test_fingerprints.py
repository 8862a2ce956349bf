"""When a resumed job is told of a changed program, and what tools say of a user's strategy."""

import contextlib
import re
import runpy
import sys

import pytest
from helpers import as_number, command, manual, qa, use

import manyways as mw
import manyways.blocking
from manyways.testing import FakeLM, Simulator

OWN = manual("extending.md")
PROGRAM = """
import pydantic
from typing import Annotated
import manyways as mw

STYLE = "Be brief."


class Price(pydantic.BaseModel):
    amount: Annotated[int, pydantic.AfterValidator(abs)] = pydantic.Field(description="euros")


class Quote(mw.Signature):
    question: str = mw.InputField()
    answer: Price = mw.OutputField()
    note: Annotated[str, pydantic.AfterValidator(lambda text: text)] = mw.OutputField(default="")


def worded(question):
    return f"Please: {question} {STYLE}"


class Own(mw.Module):
    def __init__(self):
        self.attempts = mw.Attempts(mw.Predict(Quote, instructions="Quote it."), 2)

    async def forward(self, question):
        async with self.attempts.start({"question": self.polite(question)}) as run:
            return run.result(await anext(run), "finished")

    def polite(self, question):
        return worded(question) + " Thanks."


def unused():
    return "Nothing"


solve = Own()
"""


REWARD = """
import dataclasses
import re
import threading

import grading
import manyways as mw

ALLOWED, WEIGHTS, PATTERN = ["yes", "no"], {"yes": 1}, re.compile("y+")
SEEN, COUNTS, LOCK = [], {"calls": 0}, threading.Lock()
answer = "a global that is only a local's namesake"


@dataclasses.dataclass
class Options:
    bonus: float = 0.5
    verbose: bool = False


OPTIONS = Options()


class Short:
    def __init__(self, limit):
        self.limit, self.calls, self.log = limit, 0, []

    def __call__(self, args, pred, slack=7):
        # A comment.
        self.calls += 1
        self.log.append(pred)
        with LOCK:
            SEEN.append(pred.answer)
            COUNTS["calls"] += 1
        answer = grading.tidy(pred.answer)
        known = answer in ALLOWED and PATTERN.match(answer) and len(answer) < self.limit + slack
        return WEIGHTS.get(answer, 0) + OPTIONS.bonus if known else 0


inner = mw.BestOfN(mw.Predict("question -> answer"), 1, Short(20))
solve = mw.Vote(inner, 1, key=lambda pred: pred.answer[:3], concurrency=4)
"""
GRADING = """
MARKS = {"!", "."}


def tidy(text):
    return "".join(each for each in text if each not in MARKS).lower()
"""


@pytest.mark.parametrize(
    ("program", "old", "new", "said"),
    [
        (PROGRAM, "Nothing", "Something", None),
        (PROGRAM, "Quote it.", "Price it.", '"Quote it." to "Price it."'),
        (PROGRAM, "euros", "cents", "the fields of Predict"),
        (PROGRAM, "Please", "Kindly", "the code of worded"),
        (PROGRAM, "Be brief.", "Be kind.", "STYLE"),
        (PROGRAM, "Thanks.", "Cheers.", "the code of polite"),
        (PROGRAM, 'it."), 2', 'it."), 3', "the N of Own"),
        (REWARD, '"no"]', '"no", "maybe"]', "ALLOWED"),
        (REWARD, '"yes": 1', '"yes": 2', "WEIGHTS"),
        (REWARD, "y+", "y*", "PATTERN"),
        (REWARD, "Short(20)", "Short(30)", "self.limit"),
        (REWARD, "slack=7", "slack=8", "slack"),
        (REWARD, "= 0.5", "= 0.25", "OPTIONS.bonus"),
        (REWARD, ".lower()", ".upper()", "the code of tidy"),
        (REWARD, '"."}', '"?"}', "MARKS"),
        (REWARD, "[:3]", "[:4]", "<lambda>"),
        (REWARD, "concurrency=4", "concurrency=2", None),
        (REWARD, "A comment.", "Another.\n", None),
        (REWARD, "bool = False", "bool = True", None),
        (REWARD, "namesake", "twin", None),
    ],
    ids=lambda value: "" if len(str(value)) > 99 else None,
)
def test_a_resume_is_refused_only_for_an_edit_that_could_change_an_answer(
    program, old, new, said, tmp_path, monkeypatch
):
    def resume(folder, edit):
        folder.mkdir()
        (folder / "job.py").write_text(edit(program))
        (folder / "grading.py").write_text(edit(GRADING))
        monkeypatch.syspath_prepend(folder)
        solve = runpy.run_path(str(folder / "job.py"))["solve"]
        try:
            # The second run starts with whatever state the first has left.
            for _ in range(2):
                mw.blocking.batch(solve, [{"question": "q"}], checkpoint=tmp_path / "out.jsonl")
        finally:
            sys.modules.pop("grading", None)

    use({"answer": {"amount": 1} if program is PROGRAM else "yes"})
    assert old in program + GRADING
    resume(tmp_path / "first", str)
    refused = pytest.raises(mw.ConfigurationError, match=re.escape(said or "."))
    with refused if said else contextlib.nullcontext():
        resume(tmp_path / "second", lambda text: text.replace(old, new))


async def test_the_manuals_strategy_and_wrapper_resume_and_compare(tmp_path):
    lm = FakeLM({"answer": "1"})
    mw.configure(lm=OWN["Logged"](lm))
    rows = [{"question": "q", "truth": 1}]
    for restored in False, True:
        search = OWN["BeamSearch"](qa(), as_number, 9)
        (result,) = await mw.batch(search, rows, checkpoint=tmp_path / "out.jsonl")
        assert (result.restored, result.prediction.answer, len(lm.requests)) == (restored, "1", 12)
    variants = (await mw.compare(search, rows, progress=False)).variants
    found = {name: (v.N, v.reward, v.usage.requests) for name, v in variants.items()}
    assert found == {"sequential": (12, 1, 12), "concurrent": (12, 1, 12)}


LOOPING = """
import manyways as mw

class Wrapped:
    def __init__(self, inner):
        self.inner, self.description = inner, inner.description

    async def complete(self, request):
        return await self.inner.complete(request)

mw.configure(lm=Wrapped(mw.LM("vllm/own", base_url="{url}")))

class Rounds(mw.Strategy):
    async def forward(self, **inputs):
        for _ in range(8):
            pred = await self.module(**inputs)
        return pred

unknown = Rounds(mw.Vote(mw.Predict("question -> answer"), 4))
known = Rounds(unknown.module, attempts=8)
"""


def test_a_dry_run_claims_a_bound_only_where_there_is_one(tmp_path):
    with Simulator() as sim:
        (tmp_path / "job.py").write_text(LOOPING.format(url=sim.url))
        (tmp_path / "in.csv").write_text("question\nWhy?\n")
        known = command(tmp_path, "batch", "job.py:known", "in.csv", "--dry-run")[1]
        unknown = command(tmp_path, "batch", "job.py:unknown", "in.csv", "--dry-run")[1]
        assert "At most 64 requests" in known
        assert ("At most" in unknown, "may loop" in unknown, sim.requests) == (False, True, [])
        options = "-o", "out.jsonl", "--cache", "c.db"  # it reaches the model inside the wrapper
        assert command(tmp_path, "batch", "job.py:known", "in.csv", *options)[0] == 0
        assert len(sim.requests) == 3


async def test_a_users_strategy_is_known_by_its_settings_and_not_by_its_rewards_state(tmp_path):
    async def noting(args, pred):
        nonlocal last
        last = pred.answer
        return 1

    last, options = "", {"rows": [{"question": "q"}], "checkpoint": tmp_path / "out.jsonl"}
    use({"answer": "1"})
    for _ in range(2):
        await mw.batch(OWN["BeamSearch"](qa(), noting, 1), **options)
    for reward, threshold in (as_number, 1), (noting, 0.5):
        with pytest.raises(mw.ConfigurationError, match="program has changed"):
            await mw.batch(OWN["BeamSearch"](qa(), reward, threshold), **options)


REWARD = "def reward(args, pred):\n    return len(pred.answer) > 1\n"


def judged_by_file(path):
    return mw.BestOfN(qa(), 1, runpy.run_path(str(path))["reward"])


def test_rows_made_by_loaded_code_are_not_credited_to_a_later_edit_of_its_file(tmp_path):
    use(lambda request: {"answer": "a"})
    file, options = tmp_path / "rewards.py", {"checkpoint": tmp_path / "out.jsonl"}
    file.write_text(REWARD)
    loaded = judged_by_file(file)
    file.write_text(REWARD.replace(">", ">="))
    (result,) = mw.blocking.batch(loaded, [{"question": "q"}], **options)
    assert mw.details(result.prediction).reward == 0
    with pytest.raises(mw.ConfigurationError, match="the code of reward"):
        mw.blocking.batch(judged_by_file(file), [{"question": "q"}], **options)


def test_a_comment_added_to_the_file_of_loaded_code_is_no_change(tmp_path):
    use(lambda request: {"answer": "a"})
    file, options = tmp_path / "rewards.py", {"checkpoint": tmp_path / "out.jsonl"}
    file.write_text(REWARD)
    loaded = judged_by_file(file)
    mw.blocking.batch(loaded, [{"question": "q"}], **options)
    file.write_text(f"# A comment.\n{REWARD}")
    assert mw.blocking.batch(loaded, [{"question": "q"}], **options)[0].restored
