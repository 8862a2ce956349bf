from collections import Counter

import pytest
from helpers import Stopwatch, as_number, qa, run_virtual, statuses, timed, use, virtual_clock  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

import manyways as mw


@pytest.mark.parametrize(("wrong", "right"), [(0, 4), (1, 6), (2, 8), (3, 9)])
async def test_it_stops_when_the_leader_is_safe_and_sends_no_more(wrong, right):
    lm = timed(*[(1, "b")] * wrong, *[(1, "a")] * 40)
    details = mw.details(await mw.Vote(qa(), 40)("q"))
    assert (details.stop_reason, len(lm.requests)) == ("agreement", wrong + right)
    assert details.tally == +Counter(a=right, b=wrong)


async def test_the_votes_that_are_needed_run_at_once():
    timed(*[(1, "a")] * 9)
    clock = Stopwatch()
    await mw.Vote(qa(), 9)("q")
    assert clock() == 1


async def test_votes_count_in_launch_order_and_a_tie_goes_to_the_first():
    timed((9, "Slow "), (1, "fast"), (1, "fast"), (9, "slow"))
    pred = await mw.Vote(qa(), 4)("q")
    assert (pred.answer, mw.details(pred).stop_reason) == ("Slow ", "exhausted")


async def test_reasoning_is_not_part_of_the_answer():
    use(lambda request: {"reasoning": str(request.index), "a": [{"k": "X "}], "b": 1})
    assert len(statuses(await mw.Vote(mw.ChainOfThought("q -> a: list, b: int"), 9)("q"))) == 4


async def test_a_key_and_failures():
    async def as_float(pred):
        return float(pred.answer)

    timed((1, KeyError()), (1, KeyError()), (1, "2"), (1, "1.0"), (1, "1"))
    pred = await mw.Vote(qa(), 5, key=as_float)("q")
    assert (pred.answer, statuses(pred)[:3]) == ("1.0", ["failed", "failed", "completed"])
    lm = timed(*[(1, "x")] * 9)
    with pytest.raises(ValueError, match="'x'"):
        await mw.BestOfN(mw.Vote(qa(), 3, key=as_float), 3, as_number, 1, concurrency=1)("q")
    assert len(lm.requests) == 2


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc")), min_size=1, max_size=12))
def test_with_no_confidence_it_agrees_with_a_full_majority(plan):
    timed(*plan)
    pred = run_virtual("asyncio", mw.Vote(qa(), len(plan), confidence=None), "q")
    assert pred.answer == Counter(answer for _, answer in plan).most_common(1)[0][0]


@pytest.mark.parametrize("options", [{"confidence": 95}, {"key": "answer"}, {"N": 0}])
def test_bad_arguments(options):
    with pytest.raises(mw.ConfigurationError, match=next(iter(options))):
        mw.Vote(qa(), **{"N": 3} | options)


@pytest.mark.parametrize(
    ("kind", "answers"),
    [("Decimal", ["7", "1.5", "1.50"]), ("set[str]", [["x"], ["Bob", "ann"], ["bob", "Ann"]])],
)
async def test_equal_answers_count_together(kind, answers):
    timed(*[(1, {"a": answer}) for answer in answers])
    details = mw.details(await mw.Vote(mw.Predict(f"q -> a: {kind}"), 3)("q"))
    assert (list(details.tally.values()), details.stop_reason) == ([2, 1], "exhausted")
