"""A verdict that could not be had is no low score, and a cost that nobody counted is not zero."""

import asyncio
import math

import anyio
import pytest
from helpers import as_number, qa, run_virtual, timed, use

import manyways as mw
from manyways.testing import FakeLM, Fault

BROKEN = Fault("bad_request")


def answers(*texts):
    return timed(*[(0, text) for text in texts])


def judge_of(verdict):
    """A judge whose model gives `verdict(prompt)`."""

    def reply(request):
        found = verdict(request.prompt)
        return found if isinstance(found, Fault) else {"passes": found}

    return mw.Judge("It is right.", "It is short.", lm=FakeLM(reply, max_retries=0))


async def test_a_judge_that_cannot_make_one_check_gives_no_score():
    answers("a", "b")
    judge = judge_of(lambda prompt: BROKEN if 'a"' in prompt and "short" in prompt else False)
    first, second = mw.details(await mw.BestOfN(qa(), 2, judge)("q")).attempts
    assert (first.status, first.reward, second.reward) == ("failed", None, 0)


async def test_a_verdict_that_a_budget_cut_short_is_no_score():
    async def by_vote(args, pred):
        return float((await mw.Vote(qa(), 9)("Is it?")).answer)

    use({"answer": "1"})
    for reward in by_vote, judge_of(lambda prompt: True):
        with mw.context(budget=mw.Budget(requests=2)):
            found = mw.details(await mw.BestOfN(qa(), 1, reward)("q"))
        assert (found.reward, found.stop_reason) == (None, "budget")


async def test_a_pool_scores_on_its_next_run_what_its_judge_could_not(tmp_path):
    faults = [BROKEN]
    lm, judge = answers("a", "b"), judge_of(lambda prompt: faults.pop() if faults else True)
    rows, path = [{"question": "q"}], tmp_path / "pool.jsonl"
    pool = await mw.sample(qa(), rows, 2, reward_fn=judge, checkpoint=path)
    assert ({s.reward for s in pool.samples}, "0 failed, 1 unscored" in repr(pool)) == (
        {None, 1},
        True,
    )
    report = await mw.tune(pool, lambda row, pred: 1)
    assert {setting.score for setting in report.settings} == {1}
    pool = await mw.sample(qa(), rows, 2, reward_fn=judge, checkpoint=path)
    assert ([s.reward for s in pool.samples], len(lm.requests)) == ([1, 1], 2)


@pytest.mark.parametrize(
    ("verdicts", "winner"),
    [((BROKEN, BROKEN), None), ((False, BROKEN), None), ((True, BROKEN), "a")],
)
async def test_a_tournament_raises_if_a_missing_verdict_could_have_changed_it(verdicts, winner):
    def reply(request):
        verdict = verdicts[request.prompt.index('a"') > request.prompt.index('b"')]
        return verdict if verdict is BROKEN else {"first_is_better": verdict}

    answers("a", "b")
    rows = [{"question": "q"}]
    (result,) = await mw.batch(mw.Tournament(qa(), 2, "Better.", judge_lm=FakeLM(reply)), rows)
    assert (result.prediction and result.prediction.answer) == winner
    assert isinstance(result.error, mw.LMError) is (winner is None)


async def test_a_tournaments_fatal_error_is_raised_as_itself():
    answers("a", "b", "c")
    for _ in range(20):
        with pytest.raises(mw.AuthenticationError):
            await mw.Tournament(qa(), 3, "Better.", judge_lm=FakeLM(Fault("bad_key")))("q")


async def test_a_tournament_that_a_budget_stops_says_so():
    answers("a", "b")
    judge = FakeLM({"first_is_better": False})
    with mw.context(budget=mw.Budget(requests=3)):
        pred = await mw.Tournament(qa(), 2, "Better.", judge_lm=judge)("q")
    assert mw.details(pred).stop_reason == "budget"


@pytest.mark.parametrize(("unscored", "winner"), [("a", None), ("b", "a")])
async def test_a_weighted_vote_raises_if_a_missing_score_could_have_changed_it(unscored, winner):
    answers(*"baaaa")
    judge = judge_of(lambda prompt: BROKEN if f'{unscored}"' in prompt else True)
    vote = mw.Vote(qa(), 5, reward_fn=judge, confidence=None)
    (result,) = await mw.batch(vote, [{"question": "q"}])
    assert (result.prediction and result.prediction.answer) == winner


async def test_a_weighted_vote_that_a_budget_stops_does_not_let_one_beat_four():
    answers(*"baaaa")
    vote = mw.Vote(qa(), 5, reward_fn=judge_of(lambda _: True), confidence=None, concurrency=1)
    with mw.context(budget=mw.Budget(requests=7)):
        pred = await vote("q")
    assert (pred.answer, mw.details(pred).stop_reason) == ("a", "budget")


@pytest.mark.parametrize(
    "build",
    [
        lambda dear: mw.Cascade([qa(), dear], accept=lambda args, pred: pred.answr),
        lambda dear: mw.Cascade([mw.Vote(qa(), 2, key=lambda pred: pred.answr), dear]),
        lambda dear: mw.Cascade([mw.BestOfN(qa(), 2, lambda args, pred: pred.answr, 1), dear]),
        lambda dear: mw.Aggregate(qa(), 2, 2, key=lambda pred: pred.answr),
    ],
)
async def test_a_typo_in_the_users_own_function_is_raised_and_buys_nothing_more(build):
    cheap, dear = use({"answer": "1"}), FakeLM({"answer": "2"})
    with pytest.raises(AttributeError, match="answr"):
        await build(qa(lm=dear))("q")
    assert (len(cheap.requests) <= 2, dear.requests) == (True, [])


async def test_a_failure_never_scores_better_than_an_answer():
    async def distance(row, pred):
        return -float(pred.answer)

    scores = []
    for replies in ["3", "5"], ["3", BROKEN], [BROKEN, BROKEN]:
        use([each if each is BROKEN else {"answer": each} for each in replies])
        evaluation = await mw.evaluate(qa(), [{"question": "q"}] * 2, distance, concurrency=1)
        scores.append([result.score for result in evaluation.results])
    assert scores == [[-3, -5], [-3, -3], [-math.inf] * 2]
    assert (evaluation.score, str(evaluation)[:8]) == (-math.inf, "no score")


async def test_a_row_that_the_metrics_model_could_not_judge_is_left_out_of_the_mean():
    use({"answer": "a"})
    judge = judge_of(lambda prompt: BROKEN if "odd" in prompt else True)
    rows = [{"question": "odd"}, {"question": "even"}]
    evaluation = await mw.evaluate(qa(), rows, judge)
    assert (evaluation.score, evaluation.failures, len(evaluation.unscored)) == (1, [], 1)
    assert "1 left unscored" in str(evaluation)
    compared = await mw.compare({"a": qa(), "b": qa()}, rows, judge, progress=False)
    assert [variant.reward for variant in compared.variants.values()] == [1, 1]
    assert "1 rows are left out" in " ".join(compared.notes)
    with pytest.raises(mw.LMError):
        await mw.tune(await mw.sample(qa(), rows, 2), judge)


def test_a_pool_waits_for_its_own_model_and_takes_nothing_from_a_fallback():
    async def main():
        spare = FakeLM({"answer": "right"}, model="spare")
        use(lambda r: Fault("rate_limit") if r.index < 3 else {"answer": "wrong"}, fallback=spare)
        pool = await mw.sample(qa(), [{"question": "q"}], 8)
        assert ({s.prediction.answer for s in pool.samples}, spare.requests) == ({"wrong"}, [])

    run_virtual("asyncio", main)


@pytest.mark.parametrize("limit", ["wait_for", "timeout", "fail_after", "trio"])
def test_a_call_that_timed_out_counts_what_it_sent(limit):
    async def main():
        timed(*[(9, "1")] * 3, price=(1, 1))
        call = mw.BestOfN(qa(), 3, as_number)("q")
        try:
            if limit == "wait_for":
                await asyncio.wait_for(call, 1)
            elif limit == "timeout":
                async with asyncio.timeout(1):
                    await call
            else:
                with anyio.fail_after(1):
                    await call
        except TimeoutError as error:
            return mw.details(error).usage

    usage = run_virtual("trio" if limit == "trio" else "asyncio", main)
    assert (usage.requests, usage.unmetered, usage.estimated_cost > 0) == (3, 3, True)


async def test_a_bill_with_an_unpriced_part_is_not_shown_as_whole():
    use({"answer": "1"}, cache=True)
    await qa()("cached")

    async def twice(question):
        await qa(lm=other)("cached")
        return await qa()(question)

    other = None
    assert "cost unknown" in str(await mw.evaluate(twice, [{"question": "a"}], as_number))
    other = FakeLM({"answer": "1"}, price=(9, 9))
    assert "at least $" in str(await mw.evaluate(twice, [{"question": "b"}], as_number))
