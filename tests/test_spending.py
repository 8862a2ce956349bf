import contextlib
import random

import anyio
import pytest
from helpers import (
    Stopwatch,
    as_number,
    gather,
    qa,
    run_virtual,
    statuses,
    timed,
    use,
    virtual_clock,  # noqa: F401
    virtual_options,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import manyways as mw
from manyways.testing import FakeLM, Fault, ToolCall

on_asyncio = pytest.mark.parametrize(
    "anyio_backend", [("asyncio", virtual_options("asyncio"))], ids=["asyncio"]
)


def lottery(pass_rate, seconds=1.0, **options):
    async def reply(request):
        chance = random.Random(f"{request.prompt} {request.body['seed']}")
        await anyio.sleep(seconds * chance.lognormvariate(0, 0.5))
        return {"reasoning": "", "answer": str(int(chance.random() < pass_rate))}

    return use(reply, seed=0, **options)


async def judged(args, pred):
    await qa()(f"judge {args}")
    return float(pred.answer)


async def serve(module, callers, calls):
    async def caller():
        for question in questions:
            await module(str(question))

    clock, questions = Stopwatch(), iter(range(calls))
    await gather(*(caller() for _ in range(callers)))
    return clock()


def flat(concurrency):
    return mw.BestOfN(qa(), 8, as_number, 1, concurrency=concurrency)


def nested(concurrency):
    inner = mw.BestOfN(qa(), 2, judged, 1, concurrency=concurrency)
    return mw.BestOfN(inner, 3, as_number, 1, concurrency=concurrency)


@pytest.mark.parametrize(
    ("build", "limits"),
    [
        (flat, {"concurrency": 8}),
        (flat, {"requests_per_minute": 480}),
        (flat, {"tokens_per_minute": 30_000}),
        (nested, {"concurrency": 8}),
    ],
)
@pytest.mark.slow
@on_asyncio
async def test_a_saturated_service_pays_what_the_sequential_run_pays(build, limits, anyio_backend):
    spent = []
    for concurrency in 1, 8:
        lm = lottery(0.5, limits=mw.Limits(**limits))
        spent.append((await serve(build(concurrency), 24, 200), len(lm.requests)))
    assert spent[1][0] <= 1.1 * spent[0][0]
    assert spent[1][1] <= 1.05 * spent[0][1]


async def test_an_idle_service_gets_the_whole_fan_out_also_on_exactly_n_slots():
    lm, clock = timed(*[(9, "0")] * 7, (1, "1"), limits=mw.Limits(concurrency=8)), Stopwatch()
    await flat(8)("q")
    assert (clock(), len(lm.requests)) == (1, 8)


async def test_needed_requests_go_first_and_a_queued_one_is_promoted():
    async def reply(request):
        order.append(f"{request.prompt[-1]}{request.body['seed']}")
        await anyio.sleep(1)
        return {"answer": "0"}

    async def later(seconds, question):
        await anyio.sleep(seconds)
        await qa()(question)

    order = []
    use(reply, seed=0, limits=mw.Limits(concurrency=1))
    await gather(mw.BestOfN(qa(), 3, as_number, 1)("a"), later(0.5, "b"), later(1.5, "c"))
    assert order == ["a0", "b0", "a1", "c0", "a2"]


async def test_attempts_that_could_not_be_sent_are_hardly_begun():
    timed(*[(1, "1")] * 50, limits=mw.Limits(concurrency=1))
    pred = await mw.BestOfN(qa(), 50, as_number, 1, concurrency=50)("q")
    assert len(mw.details(pred).attempts) < 15


async def test_with_no_threshold_every_attempt_is_needed():
    async def a_little_later():
        await anyio.sleep(0.5)
        await qa()("other")

    lm = timed(*[(1, "0")] * 4, limits=mw.Limits(concurrency=1))
    await gather(mw.BestOfN(qa(), 4, as_number)("q"), a_little_later())
    assert ["other" in request.prompt for request in lm.requests] == [False] * 4 + [True]


@pytest.mark.parametrize("ordered", [False, True])
async def test_a_hedge_adds_an_attempt_when_one_is_slow_or_falls_short(ordered):
    timed((1, "0"), (9, "0"), (0.5, "0"), (1, "1"), (1, "1"))
    attempts = mw.details(
        await mw.BestOfN(qa(), 5, as_number, 1, hedge=2, ordered=ordered)("q")
    ).attempts
    assert [round(a.started - attempts[0].started, 3) for a in attempts] == [0, 1, 3, 3.5]


@pytest.mark.parametrize(("pass_rate", "low", "high"), [(0.9, 1.02, 1.2), (0.15, 1.2, 1.7)])
@pytest.mark.slow
@on_asyncio
async def test_auto_hedging_learns_the_pass_rate(pass_rate, low, high, anyio_backend):
    sent = []
    for options in {"concurrency": 1}, {"hedge": "auto"}:
        lm = lottery(pass_rate)
        await serve(mw.BestOfN(qa(), 8, as_number, 1, **options), 1, 200)
        sent.append(len(lm.requests))
    assert low < sent[1] / sent[0] < high


async def test_ordered_waits_for_earlier_attempts_and_cancels_later_ones():
    lm, clock = timed((3, "0"), (2, "2"), (1, "3"), (9, "4"), (1, "5")), Stopwatch()
    pred = await mw.BestOfN(qa(), 5, as_number, 1, ordered=True, concurrency=4)("q")
    last = mw.details(pred).attempts[3]
    assert (pred.answer, clock(), len(lm.requests)) == ("2", 3, 4)
    assert (last.status, round(last.ended - last.started, 3)) == ("cancelled", 1)


async def test_a_cascade_calls_the_strong_model_only_if_needed():
    cheap, strong = FakeLM(lambda r: {"answer": r.prompt[-1]}), FakeLM({"answer": "9"})
    cascade = mw.BestOfN(qa(), 4, as_number, 1, lm=[cheap, cheap, strong], concurrency=1)
    assert [(await cascade(q)).answer for q in "10"] == ["1", "9"]
    assert (len(cheap.requests), len(strong.requests)) == (3, 1)


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize("fault", ["bad_key", "disconnect"])
async def test_a_broken_model_ends_only_its_own_attempts(fault, concurrency):
    broken, working = FakeLM(Fault(fault)), FakeLM({"answer": "0"})
    for lms in [broken, broken, working], [working, broken]:
        best = mw.BestOfN(qa(), 3, as_number, 1, lm=lms, concurrency=concurrency)
        assert statuses(await best("q")).count("completed") == 1
    with pytest.raises(mw.LMError):
        await mw.BestOfN(qa(), 3, as_number, 1, lm=[broken, FakeLM(Fault(fault))])("q")


async def test_a_request_budget_returns_the_best_so_far_and_counts_from_zero():
    lm, budget = timed(*[(1, str(i)) for i in range(8)]), mw.Budget(requests=3)
    for _ in range(2):
        with mw.context(budget=budget):
            pred = await mw.BestOfN(qa(), 8, as_number, 99)("q")
            with pytest.raises(mw.BudgetExceeded, match="requests=3"):
                await mw.BestOfN(qa(), 8, as_number, 99)("q")
        assert (pred.answer, mw.details(pred).stop_reason) == ("2", "budget")
    assert len(lm.requests) == 6


async def test_speculation_leaves_half_for_the_judges():
    lm = timed(*[(1, "1")] * 8)
    with mw.context(budget=mw.Budget(requests=8)):
        pred = await mw.BestOfN(qa(), 8, judged, 1)("q")
    assert mw.details(pred).passed
    assert sum("judge" not in request.prompt for request in lm.requests) == 4


async def test_with_no_money_for_a_judge_the_first_answer_comes_unjudged():
    timed(*[(1, "1")] * 8)
    for strategy in mw.BestOfN, mw.Refine:
        with mw.context(budget=mw.Budget(requests=1)):
            details = mw.details(await strategy(qa(), 8, judged, 1)("q"))
        assert (details.reward, details.passed, details.stop_reason) == (None, False, "budget")


async def test_budgets_nest_and_an_inner_one_ends_only_its_attempt():
    async def program(question):
        with mw.context(budget=mw.Budget(requests=1)):
            if (pred := await qa()(question)).answer == "0":
                await qa()(question)
            return pred

    timed((1, "0"), (1, "1"))
    with mw.context(budget=mw.Budget(requests=2)), mw.context(budget=mw.Budget(requests=50)):
        assert (await mw.BestOfN(program, 2, as_number, 1, concurrency=1)("q")).answer == "1"
        with pytest.raises(mw.BudgetExceeded, match="requests=2"):
            await qa()("q")


@pytest.mark.parametrize("cap", [{"tokens": 2000}, {"cost": 2000}])
async def test_a_race_stops_within_one_request_of_a_cap_on_tokens_or_cost(cap):
    use({"answer": "0"}, price=(1e6, 1e6))
    with mw.context(budget=mw.Budget(**cap)):
        details = mw.details(await mw.BestOfN(qa(), 50, as_number, 1)("q"))
    assert 2000 - 2 * details.calls[0].usage.cost < details.usage.cost <= 2000


class Search:
    """Code that records its cost as it ends."""

    bill = 0

    async def __call__(self, question):
        await anyio.sleep(1)
        self.bill += 2
        mw.record_cost(2)
        return "0"


class TwoAtATime(mw.Module):
    def __init__(self, module):
        self.module = module
        self.places = anyio.Semaphore(2)

    async def forward(self, question):
        async with self.places:
            await self.module(question)
            return await self.module(question)


@pytest.mark.parametrize("nested", [False, True])
async def test_code_that_has_recorded_a_cost_reserves_as_much_while_it_runs(nested):
    async def call():
        with contextlib.suppress(mw.BudgetExceeded):
            await module("q")

    search = Search()
    module = mw.BestOfN(search, 8, as_number, 1)
    if nested:
        module = TwoAtATime(module)
    with mw.context(budget=mw.Budget(cost=9)), anyio.fail_after(60):
        await mw.BestOfN(search, 1, as_number)("first")
        await gather(*(call() for _ in range(4)))
    assert search.bill == 8


async def test_reserving_a_recorded_cost_delays_rows_and_refuses_none_that_fit():
    async def seldom_paid(question):
        await anyio.sleep(1)
        mw.record_cost(2 if question == "0" else 0)
        return "0"

    rows = [{"question": str(n)} for n in range(20)]
    with mw.context(budget=mw.Budget(cost=7)):
        results = await mw.batch(seldom_paid, rows, concurrency=8)
    assert [result.error for result in results] == [None] * 20


async def test_code_that_records_a_cost_does_not_wait_for_the_code_around_it():
    async def outer(question):
        mw.record_cost(2)
        return await mw.BestOfN(Search(), 1, as_number)(question)

    with mw.context(budget=mw.Budget(cost=8)), anyio.fail_after(60):
        for _ in range(2):
            assert mw.details(await mw.BestOfN(outer, 1, as_number)("q")).usage.cost == 4


async def test_a_cost_cap_needs_a_price():
    lm = use({"answer": "0"})
    with mw.context(budget=mw.Budget(cost=1)), pytest.raises(mw.ConfigurationError, match="price="):
        await qa()("q")
    assert lm.requests == []


async def test_a_deadline_returns_the_best_so_far():
    async def slow_on_9(args, pred):
        await anyio.sleep(100 * (pred.answer == "9"))
        return float(pred.answer)

    lm, clock = timed((1, "1"), (2, "2"), (1, "9"), (50, "5")), Stopwatch()
    with mw.context(budget=mw.Budget(seconds=10)):
        pred = await mw.BestOfN(qa(), 4, slow_on_9, 5)("q")
    assert (pred.answer, mw.details(pred).stop_reason, clock()) == ("2", "budget", 10)
    assert lm.requests[3].status == "disconnected"


async def test_a_deadline_holds_in_the_limiter_and_in_tools():
    use(ToolCall("sleep_forever"), limits=mw.Limits(requests_per_minute=1))
    for module in mw.ReAct("q -> a", tools=[anyio.sleep_forever]), qa():
        clock = Stopwatch()
        with mw.context(budget=mw.Budget(seconds=3)), pytest.raises(mw.BudgetExceeded):
            await module("q")
        assert clock() == 3


async def test_other_strategies_under_a_budget():
    def reply(request):
        return ToolCall("search") if "tools" in request.body else {"reasoning": "", "answer": "0"}

    use(reply)
    for module in (
        mw.ReAct("q -> answer", 9, tools=[mw.Tool(anyio.lowlevel.checkpoint, name="search")]),
        mw.MultiChainComparison("q -> answer", M=3),
        mw.Vote(qa(), 9),
    ):
        with mw.context(budget=mw.Budget(requests=3)):
            pred = await module("q")
        details = mw.details(pred)
        assert (pred.answer, details.stop_reason, details.usage.requests) == ("0", "budget", 3)


@pytest.mark.parametrize(("N", "reason"), [(2, "finished"), (3, "budget")])
async def test_a_users_own_prediction_says_that_the_budget_cut_it_short(N, reason):
    class Shouter(mw.Module):
        async def forward(self, question):
            best = await mw.BestOfN(qa(), N, as_number, 9)(question)
            return mw.Prediction(answer=best.answer.upper())

    use({"answer": "1"})
    with mw.context(budget=mw.Budget(requests=2)):
        assert mw.details(await Shouter()("q")).stop_reason == reason


async def test_a_tight_budget_is_not_all_spent_before_the_judges():
    timed(*[(1, "1")] * 8)
    with mw.context(budget=mw.Budget(requests=8)):
        assert mw.details(await mw.BestOfN(qa(), 8, judged)("q")).reward == 1


async def test_a_speculative_judge_that_holds_a_lock_cannot_starve_the_needed_one():
    async def reward(args, pred):
        async with lock:
            return float((await judge("x")).answer)

    lock, judge = anyio.Semaphore(2), qa(lm=FakeLM({"answer": "1"}))
    timed((2, "1"), *[(1, "1")] * 7)
    with mw.context(budget=mw.Budget(requests=10)), anyio.fail_after(60):
        assert mw.details(await mw.BestOfN(qa(), 8, reward, 1)("q")).passed


async def test_a_budget_inside_an_attempt_does_not_hold_it_back():
    async def program(question):
        with mw.context(budget=mw.Budget(requests=1)):
            return await qa()(question)

    timed((9, "0"), (1, "1"))
    clock = Stopwatch()
    await mw.BestOfN(program, 2, as_number, 1)("q")
    assert clock() == 1


async def test_settled_tokens_make_room_for_more_speculation():
    timed((60, "0"), (1, "0"), (1, "1"), max_tokens=256)
    clock = Stopwatch()
    with mw.context(budget=mw.Budget(tokens=1600)):
        await mw.BestOfN(qa(), 3, as_number, 1)("q")
    assert clock() == 2


async def test_a_request_refused_at_the_door_costs_no_tokens():
    use([Fault("overloaded"), {"answer": "x"}], max_tokens=16_000)
    with mw.context(budget=mw.Budget(tokens=10_000)):
        assert mw.details(await qa()("q")).usage.unmetered == 0


async def test_an_outer_strategy_reports_that_an_inner_one_ran_out():
    use({"answer": "0"})
    best = mw.BestOfN(mw.BestOfN(qa(), 4, as_number, 1), 2, as_number, 1, concurrency=1)
    with mw.context(budget=mw.Budget(requests=5)):
        assert mw.details(await best("q")).stop_reason == "budget"


async def test_auto_hedging_does_not_learn_from_cache_hits():
    timed(*[(1, "1")] * 8, cache=True)
    best = mw.BestOfN(qa(), 8, as_number, 1, hedge="auto")
    for _ in range(40):
        await best("same")
    assert mw.details(await best("new")).usage.requests <= 2


BACKENDS = st.sampled_from(["asyncio", "trio"])
OUTCOMES = st.sampled_from(
    ["0", "1", "2", "3", "not a number", Fault("bad_request"), Fault("bad_key")]
)
PLANS = st.lists(st.tuples(st.integers(0, 6), OUTCOMES), min_size=1, max_size=8)
OPTIONS = st.fixed_dictionaries(
    {"concurrency": st.integers(1, 8), "hedge": st.sampled_from([None, 0, 1.5, "auto"])}
)


@settings(max_examples=200)
@pytest.mark.slow
@given(
    BACKENDS,
    PLANS,
    OPTIONS,
    st.sampled_from([None, 1, 3]),
    st.none() | st.integers(1, 3),
    st.integers(1, 9),
)
def test_ordered_equals_the_sequential_run(backend, plan, options, threshold, fail_count, slots):
    async def outcome(options):
        timed(*plan, limits=mw.Limits(concurrency=slots))
        best = mw.BestOfN(qa(), len(plan), as_number, threshold, fail_count, **options)
        try:
            details = mw.details(pred := await best("q"))
        except Exception as error:
            return repr(error)
        winner = [a.prediction for a in details.attempts].index(pred)
        return winner, pred, details.reward, details.stop_reason

    ordered = run_virtual(backend, outcome, options | {"ordered": True})
    assert ordered == run_virtual(backend, outcome, {"concurrency": 1})


@settings(max_examples=100)
@given(
    BACKENDS,
    OPTIONS,
    st.integers(1, 6),
    st.integers(0, 30),
    st.lists(st.floats(0, 9), min_size=1, max_size=6),
    st.integers(),
)
@pytest.mark.slow
def test_no_limit_is_passed_and_nothing_is_left_behind(
    backend, options, slots, cap, patience, seed
):
    chance, starts = random.Random(seed), []

    async def reply(request):
        starts.append(anyio.current_time())
        last = "last" in request.prompt
        await anyio.sleep(100 if last else chance.uniform(0, 2))
        faults = [] if last else [Fault("server_error"), Fault("bad_request"), "junk"]
        return chance.choice([{"answer": "0"}, {"answer": "0"}, {"answer": "1"}, *faults])

    async def call(seconds):
        with anyio.move_on_after(seconds), contextlib.suppress(mw.Error):
            await best("q")

    async def main():
        before = len(anyio.get_running_tasks())
        with mw.context(budget=mw.Budget(requests=cap)):
            await gather(*map(call, patience))
        assert len(anyio.get_running_tasks()) == before
        assert len(lm.requests) <= cap
        assert all(
            b - a >= 0.19 * (j - 3) for i, a in enumerate(starts) for j, b in enumerate(starts[i:])
        )
        clock = Stopwatch()
        await gather(*(qa()("last") for _ in range(slots)))
        assert clock() < 103
        assert max(crowds, default=0) <= slots

    crowds = []

    async def watched(request):
        crowds.append(sum(r.status == "open" for r in lm.requests))
        return await reply(request)

    lm = use(watched, limits=mw.Limits(concurrency=slots, requests_per_minute=300))
    best = mw.BestOfN(mw.BestOfN(qa(), 3, judged, 1, **options), 3, as_number, 1)
    run_virtual(backend, main)


@pytest.mark.parametrize(
    "build",
    [
        lambda: mw.Budget(requests=1.5),
        lambda: mw.Budget(seconds=-1),
        lambda: mw.context(budget=5).__enter__(),
        lambda: mw.BestOfN(qa(), 2, as_number, hedge=True),
        lambda: mw.BestOfN(qa(), 2, as_number, hedge="fast"),
    ],
)
def test_bad_settings(build):
    with pytest.raises(mw.ConfigurationError, match="must be"):
        build()


async def test_a_spent_budget_does_not_hide_why_the_attempts_failed():
    use({"answer": "a"})

    async def misspelt(args, pred):
        return pred.answr == "a"

    with (
        mw.context(budget=mw.Budget(requests=2)),
        pytest.raises(
            mw.BudgetExceeded, match=r"requests=2 .* AttributeError: .*'answr'"
        ) as caught,
    ):
        await mw.BestOfN(qa(), 4, misspelt, 1)("q")
    assert isinstance(caught.value.__cause__, AttributeError)
