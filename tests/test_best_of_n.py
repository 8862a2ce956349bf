import anyio
import pytest
from helpers import Stopwatch, as_number, gather, qa, statuses, timed, use, virtual_clock  # noqa: F401

import manyways as mw
from manyways.testing import FakeLM, Fault


async def test_the_first_to_pass_wins_and_cancels_the_rest():
    lm, clock = timed((5, "9"), (1, "0"), (2, "1"), (9, "9")), Stopwatch()
    pred = await mw.BestOfN(qa(), 4, as_number, 1)(question="q")
    details = mw.details(pred)
    assert (pred.answer, clock()) == ("1", 2)
    assert (details.reward, details.passed, details.stop_reason) == (1, True, "threshold")
    assert statuses(pred) == ["cancelled", "completed", "completed", "cancelled"]
    assert [round(a.ended - a.started, 3) for a in details.attempts] == [2, 1, 2, 2]
    assert (details.usage.requests, details.usage.unmetered) == (4, 2)
    assert sorted(r.status for r in lm.requests) == ["answered"] * 2 + ["disconnected"] * 2


async def test_queued_attempts_are_never_sent():
    lm = timed((1, "0"), (5, "0"), (1, "1"), *[(1, "1")] * 5)
    pred = await mw.BestOfN(qa(), 8, as_number, 1, concurrency=2)(question="q")
    assert (statuses(pred), len(lm.requests)) == (["completed", "cancelled", "completed"], 3)


async def test_attempts_queued_in_the_limiter_are_never_sent():
    lm = timed(*[(1, "1")] * 8, limits=mw.Limits(concurrency=1))
    await mw.BestOfN(qa(), 8, as_number, 1)(question="q")
    assert len(lm.requests) == 1


async def test_concurrency_one_is_the_sequential_run():
    lm, clock = timed((3, "0"), (2, "1"), (1, "1")), Stopwatch()
    await mw.BestOfN(qa(), 3, as_number, 1, concurrency=1)(question="q")
    assert (clock(), len(lm.requests)) == (5, 2)


@pytest.mark.parametrize(("threshold", "passed"), [(None, None), (5, False)])
async def test_with_no_pass_the_highest_reward_wins_ties_to_the_lowest_index(threshold, passed):
    timed((1, "-3"), (3, "-1.0"), (2, "-1"), (1, "x"))
    pred = await mw.BestOfN(qa(), 4, as_number, threshold)(question="q")
    details = mw.details(pred)
    assert (pred.answer, details.stop_reason, details.passed) == ("-1.0", "exhausted", passed)


async def test_fail_count_raises_the_attempts_own_error():
    errors = [KeyError(i) for i in range(3)]
    timed(*[(i + 1, error) for i, error in enumerate(errors)])
    for fail_count, index in (1, 0), (2, 1), (None, 2), (99, 2):
        with pytest.raises(KeyError) as caught:
            await mw.BestOfN(qa(), 3, as_number, 1, fail_count)(question="q")
        assert caught.value is errors[index]
        assert statuses(caught.value) == ["failed"] * (index + 1) + ["cancelled"] * (2 - index)
        assert mw.details(caught.value).usage.requests == 3


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Fault("bad_key"), mw.AuthenticationError),
        (Fault("no_credit"), mw.RateLimitError),
        (mw.Abort("stop"), mw.Abort),
    ],
)
async def test_what_no_attempt_can_mend_is_raised_at_once(fault, kind):
    lm = use(fault)
    with pytest.raises(kind):
        await mw.BestOfN(qa(), 8, as_number, 1, concurrency=1)(question="q")
    assert len(lm.requests) == 1


@pytest.mark.parametrize("bad", [None, float("nan"), "1", mw.Score(None), ZeroDivisionError()])
async def test_a_bad_reward_fails_only_its_attempt(bad):
    async def reward(args, pred):
        if pred.answer == "bad" and isinstance(bad, Exception):
            raise bad
        return bad if pred.answer == "bad" else mw.Score(0.5, feedback="so-so")

    timed((1, "bad"), (2, "good"))
    pred = await mw.BestOfN(qa(), 2, reward, 0)(question="q")
    assert (pred.answer, statuses(pred)) == ("good", ["failed", "completed"])
    assert mw.details(pred).attempts[1].feedback == "so-so"


async def test_each_reward_has_its_own_copy_of_the_inputs():
    async def reward(args, pred):
        return args.pop("question").pop()

    use({"answer": "x"})
    assert statuses(await mw.BestOfN(qa(), 3, reward)([1])) == ["completed"] * 3


async def test_nested_attempts_have_their_own_seeds_and_judges_are_not_steered():
    judge_lm, lm = use({"answer": "0"}, seed=7), FakeLM({"answer": "x"}, seed=7)

    async def judged(args, pred):
        return float((await qa()("judge")).answer)

    inner = mw.BestOfN(qa(), 3, judged, temperature=0.3)
    pred = await mw.BestOfN(inner, 3, judged, lm=lm)("q")
    assert len({request.body["seed"] for request in lm.requests}) == 9
    assert {request.body["temperature"] for request in lm.requests} == {0.3}
    assert [(r.body["seed"], r.body.get("temperature")) for r in judge_lm.requests] == [
        (7, None)
    ] * 12
    assert mw.details(pred).usage.requests == 21


async def test_temperatures():
    lm = use({"answer": "0"})
    await mw.BestOfN(qa(), 1, as_number, temperature=None)("q")
    await mw.BestOfN(qa(temperature=0.2), 1, as_number)("q")
    await mw.BestOfN(qa(), 3, as_number, temperature=[0, 0.9], concurrency=1)("q")
    assert [r.body.get("temperature", "-") for r in lm.requests] == ["-", 0.2, 0, 0.9, 0.9]
    assert set(lm.requests[0].body) == {"model", "messages", "response_format"}
    with pytest.warns(UserWarning, match="attempts will be alike"):
        await mw.BestOfN(qa(temperature=0), 2, as_number)("q")


@pytest.mark.slow
async def test_one_instance_serves_1000_calls_with_nothing_mixed_up():
    async def reply(request):
        number = int(request.prompt.split()[-1])
        await anyio.sleep(1 + (number * 31 + request.body["seed"] * 17) % 13)
        return {"answer": str(number if request.body["seed"] == number % 3 else -1)}

    async def reward(args, pred):
        return pred.answer == args["question"]

    use(reply, seed=0)
    best = mw.BestOfN(qa(), 3, reward, 1)
    for i, pred in enumerate(await gather(*(best(str(i)) for i in range(1000)))):
        details = mw.details(pred)
        assert (pred.answer, details.attempts[i % 3].passed) == (str(i), True)
        assert {call.messages[-1]["content"] for call in details.calls} == {f"question: {i}"}


Dspy = type("Predict", (), {"__module__": "dspy.predict", "__call__": print})


@pytest.mark.parametrize("strategy", [mw.BestOfN, mw.Refine])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"N": 0}, "N must be a whole number, 1 or more"),
        ({"N": 2.5}, "N must be"),
        ({"reward_fn": 1.0}, "reward_fn must be a callable"),
        ({"reward_fn": None}, "reward_fn must be a callable"),
        ({"reward_fn": lambda pred: 1}, r"\(args, pred\); got a function with other"),
        ({"reward_fn": qa()}, "call the judge from inside"),
        ({"threshold": "1"}, "threshold must be a number"),
        ({"threshold": float("nan")}, "threshold must be a number"),
        ({"fail_count": 0}, "fail_count"),
        ({"lm": []}, "empty"),
        ({"module": "q -> a"}, r"Wrap a signature in mw\.Predict"),
        ({"module": mw.Predict}, "Pass an instance"),
        ({"module": mw.Module()}, "needs a forward"),
        ({"module": Dspy()}, "mw.from_dspy"),
    ],
)
def test_bad_arguments_are_refused_at_construction(strategy, change, cause):
    with pytest.raises(mw.ConfigurationError, match=cause):
        strategy(**{"module": qa(), "N": 3, "reward_fn": as_number} | change)


@pytest.mark.parametrize(
    "build",
    [
        lambda: mw.BestOfN(qa(), 1, as_number, 1),
        lambda: mw.Refine(qa(), 1, as_number, 1),
        lambda: mw.Vote(qa(), 1),
        lambda: mw.MultiChainComparison("question -> answer", qa(), M=1),
    ],
)
async def test_a_call_cancelled_as_it_leaves_the_queue_is_cancelled_and_does_not_fail(build):
    async def reply(request):
        await anyio.sleep(1)
        return {"answer": "0"}

    async def hold_the_slot_then_cancel(scope, ticks):
        await qa()("first")
        for _ in range(ticks):
            await anyio.lowlevel.checkpoint()
        scope.cancel()

    for ticks in range(8):
        use(reply, limits=mw.Limits(concurrency=1))
        async with anyio.create_task_group() as group:
            with anyio.CancelScope() as scope:
                group.start_soon(hold_the_slot_then_cancel, scope, ticks)
                await anyio.sleep(0.5)
                await build()("second")
        assert scope.cancelled_caught
