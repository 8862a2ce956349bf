"""When a resumed job is warned of a changed program, and what tools say of a user's strategy."""

import runpy
import warnings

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


@pytest.mark.parametrize(
    ("old", "new", "warned"),
    [
        ("Nothing", "Something", False),
        ("Quote it.", "Price it.", True),
        ("euros", "cents", True),
        ("Please", "Kindly", True),
        ("Be brief.", "Be kind.", True),
        ("Thanks.", "Cheers.", True),
        ('it."), 2', 'it."), 3', True),
    ],
)
def test_a_resume_warns_only_of_a_change_that_reaches_the_model(old, new, warned, tmp_path):
    use({"answer": {"amount": 1}})
    assert old in PROGRAM
    for name, text in ("first.py", PROGRAM), ("second.py", PROGRAM.replace(old, new)):
        (tmp_path / name).write_text(text)
        solve = runpy.run_path(str(tmp_path / name))["solve"]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mw.blocking.batch(solve, [{"question": "q"}], checkpoint=tmp_path / "out.jsonl")
    assert any("the program is now" in str(w.message) for w in caught) == warned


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
        with pytest.warns(UserWarning, match="the program is now"):
            await mw.batch(OWN["BeamSearch"](qa(), reward, threshold), **options)
