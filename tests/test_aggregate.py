"""Aggregate and TreeSearch: answers that build on earlier ones."""

from helpers import as_number, qa, use

import manyways as mw
from manyways.testing import FakeLM, Fault


def answers(*texts):
    return use([text if isinstance(text, Fault) else {"answer": text} for text in texts])


async def test_aggregate_returns_the_most_agreeing_of_the_winners():
    use([{"a": "x", "b": b} for b in "122"])
    pred = await mw.Aggregate(mw.Predict("q -> a, b"), 3, key=lambda p: p.a, concurrency=1)("Q")
    assert (pred.b, mw.details(pred).field_confidence) == ("2", {"a": 1, "b": 2 / 3})


async def test_aggregate_merges_until_a_round_agrees():
    def reply(request):
        if request.index == 0:
            return Fault("bad_request")
        return {"answer": "merged" if "=== Answer" in request.prompt else f"draft{request.index}"}

    lm = use(reply)
    pred = await mw.Aggregate(qa(), N=4, K=2, rounds=5)("Q")
    assert (pred.answer, mw.details(pred).stop_reason, len(lm.requests)) == (
        "merged",
        "agreement",
        8,
    )
    assert all(1 <= request.prompt.count("draft") <= 2 for request in lm.requests[4:])


async def test_aggregate_gives_models_their_turns():
    lms = [FakeLM({"answer": name}) for name in "aab"]
    pred = await mw.Aggregate(qa(), N=3, K=3, rounds=2, lm=lms)("Q")
    assert (pred.answer, [len(lm.requests) for lm in lms]) == ("a", [2, 2, 2])


async def test_a_lone_survivor_does_not_overrule_a_round():
    answers("1", "1", "2", Fault("bad_request"), Fault("bad_request"), "9")
    merge = mw.Aggregate(qa(), 3, 3, 2, key=lambda pred: int(pred.answer), concurrency=1)
    assert (await merge("Q")).answer == "1"


async def test_tree_search_goes_deep_where_refining_pays():
    def reply(request):
        _, improves, earlier = request.prompt.rpartition("answer: 0.")
        return {"answer": f"{min(0.9, float('0.' + earlier[:1]) + 0.4) if improves else 0.1:.1f}"}

    lm = use(reply)
    pred = await mw.TreeSearch(qa(), 40, as_number, 0.9)("Q")
    winner = next(attempt for attempt in mw.details(pred).attempts if attempt.passed)
    assert (pred.answer, winner.parent.parent.reward) == ("0.9", 0.1)
    assert len(lm.requests) < 40


async def test_tree_search_makes_n_attempts_despite_failures():
    lm = use(lambda request: Fault("bad_request") if request.index % 3 else {"answer": "0.5"})
    assert (await mw.TreeSearch(qa(), 10, as_number)("Q")).answer == "0.5"
    assert len(lm.requests) == 10
