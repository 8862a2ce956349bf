"""Cascade: which stage answers."""

import pytest
from helpers import as_number, qa, use

import manyways as mw
from manyways.testing import Confident, FakeLM, Fault


def answers(*texts):
    return use([text if isinstance(text, Fault) else {"answer": text} for text in texts])


def vote(N):
    return mw.Vote(qa(), N, confidence=None, concurrency=1)


@pytest.mark.parametrize(
    ("cheap", "answer"), [("aaa", "a"), ("aba", "dear"), ([Fault("bad_request")] * 3, "dear")]
)
async def test_a_cascade_escalates_only_in_doubt(cheap, answer):
    answers(*cheap)
    dear = FakeLM({"answer": "dear"})
    assert (await mw.Cascade([vote(3), qa(lm=dear)])("Q")).answer == answer
    assert len(dear.requests) == (answer == "dear")


async def test_a_cascade_out_of_budget_returns_what_it_has():
    answers("cheap", "dear")
    with mw.context(budget=mw.Budget(requests=1)):
        pred = await mw.Cascade([qa(), qa()], lambda args, pred: False)("Q")
    found = mw.details(pred)
    assert (pred.answer, found.stop_reason, found.stage) == ("cheap", "budget", 0)


@pytest.mark.parametrize(("chances", "stage"), [((0.95, 0), 0), ((0.5, 0.95), 1), ((0.5, 0.5), 2)])
async def test_a_cascade_takes_a_confidence_above_its_number(chances, stage):
    lms = [
        FakeLM(Confident({"answer": str(index)}, chance or 0.01), logprobs=True)
        for index, chance in enumerate((*chances, 0.1))
    ]
    pred = await mw.Cascade([qa(lm=lm) for lm in lms], accept=0.9)("Q")
    assert (pred.answer, mw.details(pred).stage) == (str(stage), stage)
    assert [len(lm.requests) for lm in lms] == [index <= stage for index in range(3)]


async def test_a_cascade_does_not_take_an_equal_confidence():
    answers("a", "b", "dear")
    assert (await mw.Cascade([vote(2), qa()], accept=0.5)("Q")).answer == "dear"
    for accept in 90, -1, True, float("nan"):
        with pytest.raises(mw.ConfigurationError, match="accept"):
            mw.Cascade([qa(), qa()], accept)


def test_a_stage_that_could_never_be_taken():
    for stage in qa(), mw.BestOfN(qa(), 2, as_number):
        with pytest.raises(mw.ConfigurationError, match="never be taken"):
            mw.Cascade([stage, qa()])
    mw.Cascade([mw.BestOfN(qa(), 2, as_number, 1), qa()])


async def test_a_cascade_heeds_a_judge_a_missed_threshold_and_a_failure():
    use([{"answer": "weak"}, {"passes": False}, {"answer": "strong"}])
    assert (await mw.Cascade([qa(), qa()], mw.Judge("It is right."))("Q")).answer == "strong"
    for cheap in "00", [Fault("bad_request")] * 2:
        answers(*cheap, "strong")
        assert (
            await mw.Cascade(
                [
                    mw.BestOfN(vote(2), 1, as_number, 1),
                    qa(),
                ]
            )("Q")
        ).answer == "strong"


@pytest.mark.parametrize("stage", [qa(), mw.BestOfN(qa(), 1, as_number)], ids=repr)
async def test_a_stage_that_can_give_no_confidence_is_an_error(stage):
    use({"answer": "1"})
    dear = FakeLM({"answer": "dear"})
    with pytest.raises(mw.ConfigurationError, match="logprobs=True"):
        await mw.Cascade([stage, qa(lm=dear)], accept=0.9)("Q")
    assert not dear.requests


@pytest.mark.parametrize(
    "stage", [mw.Chat(extract="number", logprobs=True), lambda messages: "cheap"]
)
async def test_a_stage_that_lacks_a_confidence_this_time_is_passed_over(stage):
    use(["No idea.", "dear"])
    with pytest.warns(UserWarning, match="logprobs"):
        pred = await mw.Cascade([stage, mw.Chat()], accept=0)(messages="Q")
    assert mw.details(pred).stage == 1


@pytest.mark.parametrize(("score", "stage"), [(0.2, 1), (float("nan"), 1), (-1, 1), (1.0, 0)])
async def test_a_number_from_accept_is_read_as_a_score(score, stage):
    use({"answer": "a"})
    pred = await mw.Cascade([qa(), qa()], lambda args, pred: score)("Q")
    assert mw.details(pred).stage == stage
