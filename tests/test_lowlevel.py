"""The manual's own strategies and models, and what they get for free."""

import dataclasses
import logging

import anyio
import pytest
from helpers import Stopwatch, as_number, gather, manual, qa, statuses, timed, use, virtual_clock  # noqa: F401

import manyways as mw
from manyways import lowlevel
from manyways.testing import FakeLM, Fault, ToolCall

OWN = manual("extending.md")
BeamSearch, ShortestOf, Logged, Canned = (
    OWN[name] for name in ("BeamSearch", "ShortestOf", "Logged", "Canned")
)


def climbing(seconds=lambda request: 1, **options):
    """A model, behind the manual's wrapper, that improves on a hint's answer by one."""

    async def reply(request):
        await anyio.sleep(seconds(request))
        before = request.prompt.partition("'answer': '")[2].partition("'")[0]
        return {"answer": str(int(before or 0) + 1)}

    lm = FakeLM(reply, **{"seed": 0} | options)
    mw.configure(lm=Logged(lm))
    return lm


async def test_a_beam_search_builds_a_tree_and_the_waterfall_draws_it(caplog):
    lm, clock = climbing(), Stopwatch()
    with caplog.at_level(logging.INFO, "models"):
        pred = await BeamSearch(qa(), as_number, 9)("q")
    attempts = mw.details(pred).attempts
    assert (pred.answer, clock(), len(caplog.records)) == ("3", 3, 12)
    assert [a.parent and a.parent.index for a in attempts] == [None] * 4 + [0, 1] * 2 + [4, 5] * 2
    assert len({request.body["seed"] for request in lm.requests}) == 12
    rows = [line.partition("|")[0].rstrip() for line in str(mw.waterfall(pred)).splitlines()]
    drawn = [row for row in rows if "attempt" in row]
    first = drawn.index("  attempt 0")
    assert drawn[first + 1] in ("    attempt 4", "    attempt 6")
    assert "      attempt 8" in drawn
    assert sum("Predict (fake)" in row for row in rows) == 12


async def test_a_pass_cancels_the_rest_through_a_wrapper():
    lm = climbing(lambda request: 1 if request.body["seed"] == 2 else 50)
    pred = await BeamSearch(qa(), as_number, 1)("q")
    assert statuses(pred) == ["cancelled", "cancelled", "completed", "cancelled"]
    assert sorted(r.status for r in lm.requests) == ["answered"] + ["disconnected"] * 3


@pytest.mark.parametrize(("speculative", "place"), [(True, 1), (False, 3)])
async def test_ranks_decide_who_is_served_first(speculative, place):
    async def three(question):
        async with lowlevel.open_run() as run:
            for _ in range(3):
                run.add(qa(), {"question": question}, speculative=speculative)
            return run.result([attempt async for attempt in run][-1], "exhausted")

    async def other():
        await anyio.sleep(0.5)
        await qa()("other")

    lm = climbing(limits=mw.Limits(concurrency=1))
    await gather(three("q"), other())
    assert ["other" in request.prompt for request in lm.requests].index(True) == place


async def test_a_budget_returns_the_best_of_any_stage():
    lm = climbing()
    with mw.context(budget=mw.Budget(requests=5)):
        pred = await BeamSearch(qa(), as_number, 9)("q")
    assert (pred.answer, mw.details(pred).stop_reason, len(lm.requests)) == ("2", "budget", 5)


async def test_a_budget_that_stops_a_direct_call_is_reported_by_best():
    async def draft_then_polish(question):
        async with lowlevel.open_run() as run:
            run.add(qa(), {"question": question})
            draft = await anext(run)
            try:
                return await qa()(draft.prediction.answer)
            except mw.BudgetExceeded:
                return run.best()

    climbing()
    with mw.context(budget=mw.Budget(requests=1)):
        pred = await lowlevel.as_module(draft_then_polish)("q")
    assert (pred.answer, mw.details(pred).stop_reason) == ("1", "budget")


async def test_a_rerun_has_the_same_ids_whichever_attempt_finishes_first():
    async def mend_each(question):
        async with lowlevel.open_run() as run:
            for _ in range(3):
                run.add(qa(), {"question": question})
            async for attempt in run:
                if attempt.parent is None:
                    run.add(qa(), {"question": f"mend {attempt.index}"}, parent=attempt)
            return run.best()

    lm = climbing(lambda request: 9 - request.body["seed"] % 5, cache=True)
    for _ in range(2):
        await lowlevel.as_module(mend_each)("q")
        assert len(lm.requests) == 6


async def test_attempts_have_their_own_model_parameters_and_hint():
    usual, own = use({"answer": "1"}), FakeLM({"answer": "2"})
    async with lowlevel.open_run() as run:
        run.add(qa(), {"question": "a"}, reward_fn=lambda args, pred: -5)
        run.add(qa(), {"question": "b"}, lm=own, params={"top_p": 0.5}, hint="Try two.")
        assert len([attempt async for attempt in run]) == 2
        assert (run.best().answer, run.best(run.attempts[1:]).answer) == ("1", "2")
    assert [(r.prompt, r.body["temperature"]) for r in usual.requests] == [("question: a", 1)]
    assert (own.requests[0].body["top_p"], own.requests[0].prompt[-8:]) == (0.5, "Try two.")


async def test_side_effects_need_the_authors_consent():
    lm = use([ToolCall("refund"), {"a": "done"}])
    agent = mw.ReAct("q -> a", tools=[mw.Tool(lambda: "ok", "refund", side_effects=True)])
    with pytest.raises(mw.ConfigurationError, match="'refund' has side effects"):
        await BeamSearch(agent, as_number, 1)("q")
    assert lm.requests == []
    async with lowlevel.open_run(allow_side_effects=True) as run:
        run.add(agent, {"q": "q"})
        assert (await anext(run)).prediction.a == "done"


async def test_failures_are_left_out_until_they_end_the_run():
    use(Fault("bad_request"))
    with pytest.raises(mw.LMError) as caught:
        await BeamSearch(qa(), as_number, 1, depth=1)("q")
    assert statuses(caught.value) == ["failed"] * 4

    async def refuse_first(request):
        return await anyio.sleep_forever() if request.index else Fault("bad_key")

    lm = use(refuse_first, limits=mw.Limits(concurrency=1))
    with pytest.raises(mw.AuthenticationError):
        await BeamSearch(qa(), as_number, 1)("q")
    assert len(lm.requests) <= 2


@pytest.mark.parametrize(
    "change",
    [{"inputs": "q"}, {"hint": 3}, {"parent": 0}, {"threshold": 1}, {"lm": "m"}, {"params": []}],
)
async def test_a_bad_attempt_is_refused_as_it_is_added(change):
    async with lowlevel.open_run() as run:
        with pytest.raises(mw.ConfigurationError, match="must be"):
            run.add(**{"module": qa(), "inputs": {"question": "q"}} | change)


class AsReleased(mw.Module):
    """A strategy as the manual of 0.1.0 taught it, with a number of rounds."""

    def __init__(self, module, questions=lambda question: [question]):
        self.attempts, self.questions = mw.Attempts(module, 2, as_number), questions

    async def forward(self, **inputs):
        for question in self.questions(inputs["question"]):
            async with self.attempts.start(inputs | {"question": question}) as run:
                [attempt async for attempt in run]
        return run.best()


async def test_only_a_repeated_start_on_the_same_inputs_gets_new_ids():
    lm = use({"answer": "1"}, seed=0, cache=True)
    rounds = AsReleased(qa(), lambda question: [question, "other", question])
    for _ in range(2):
        assert len(mw.details(await rounds(question="q")).attempts) == 6
    seeds = [sorted(r.body["seed"] for r in lm.requests[i : i + 2]) for i in (0, 2, 4)]
    assert (seeds[:2], len(lm.requests)) == ([[0, 1], [0, 1]], 6)
    assert len({0, 1, *seeds[2]}) == 4


@pytest.mark.parametrize("build", [AsReleased, lambda module: ShortestOf(module, 4, as_number)])
async def test_a_users_strategy_takes_positional_inputs_and_rows_with_more_columns(build):
    use({"answer": "1"})
    assert (await build(qa())("q")).answer == "1"
    rows = [{"question": "q", "truth": "1"}]
    assert (await mw.evaluate(build(qa()), rows, lambda r, p: p.answer == r["truth"])).score == 1


async def test_a_model_of_ones_own_is_metered():
    mw.configure(lm=Canned())
    with mw.context(budget=mw.Budget(requests=3, cost=1)):
        pred = await mw.BestOfN(qa(), 8, lambda args, pred: 0, 1)("q")
    details = mw.details(pred)
    assert (details.stop_reason, details.usage.requests) == ("budget", 3)
    assert details.usage.cost == pytest.approx(3 * 0.00104)
    assert str(mw.waterfall(pred)).count("1,000 + 10 tokens") == 3


async def test_a_wrapper_with_its_own_description_is_not_counted_twice():
    class Twice:
        description = lowlevel.ModelDescription(name="twice")

        async def complete(self, request):
            await inner.complete(request)
            return await inner.complete(dataclasses.replace(request, params={"top_p": 0.1}))

    inner = FakeLM({"answer": "1"})
    with mw.context(budget=mw.Budget(requests=2)):
        pred = await qa(lm=Twice())("q")
    assert [call.model for call in mw.details(pred).calls] == ["fake", "fake"]
    assert "twice" in str(mw.waterfall(pred))


async def test_what_is_not_a_model_is_named():
    class Bare:
        async def complete(self, request):
            return "text"

    with pytest.raises(mw.ConfigurationError, match="needs a `description`"):
        qa(lm=Bare())
    Bare.description = lowlevel.ModelDescription(name="bare")
    with pytest.raises(mw.ConfigurationError, match=r"Bare\.complete returned a str"):
        await qa(lm=Bare())("q")


async def test_text_arrives_through_a_wrapper():
    climbing()
    async with mw.stream(qa(), "q") as events:
        texts = [event.text async for event in events if event.type == "text_delta"]
    assert "".join(texts) == '{"answer": "1"}'


def test_descriptions():
    about = lowlevel.describe(BeamSearch(mw.ChainOfThought("q, n: int -> a"), as_number, 1))
    assert (list(about.inputs), list(about.outputs)) == (["q", "n"], ["reasoning", "a"])
    assert (list(about.children), about.attempts) == (["module"], 12)
    most = [
        (qa(), 2),
        (BeamSearch(mw.Vote(qa(), 3), as_number, 1), 72),
        (mw.Refine(qa(), 3, as_number), 10),
        (mw.MultiChainComparison("q -> a", M=3), 8),
        (mw.ReAct("q -> a", 4, tools=[]), 6),
        (AsReleased(qa()), None),
        (mw.BestOfN(AsReleased(qa()), 2, as_number), None),
    ]
    assert [lowlevel.describe(module).max_requests for module, _ in most] == [n for _, n in most]


def test_a_module_may_keep_using_any_attribute_name():
    class Captioner(mw.Module):
        def __init__(self):
            self.describe = self.inputs = self.children = self.description = qa()

        def forward(self, question):
            return self.describe.sync(question)

    use({"answer": "1"})
    assert mw.Vote(Captioner(), 1).sync("q").answer == "1"


async def test_attempts_after_an_open_run_get_new_ids():
    async def both(question):
        async with lowlevel.open_run() as run:
            run.add(qa(), {"question": question})
            await anext(run)
        async with mw.Attempts(qa(), 1).start({"question": question}) as run:
            return run.result(await anext(run), "finished")

    lm = use({"answer": "1"}, cache=True)
    await lowlevel.as_module(both)("q")
    assert len(lm.requests) == 2


async def test_a_result_says_so_if_a_budget_ended_the_loop():
    async def last_of_three(question):
        async with lowlevel.open_run(concurrency=1) as run:
            for _ in range(3):
                run.add(qa(), {"question": question})
            done = [attempt async for attempt in run]
            return run.result(done[-1], "exhausted")

    use({"answer": "a"})
    for requests, reason in (2, "budget"), (3, "exhausted"):
        with mw.context(budget=mw.Budget(requests=requests)):
            assert mw.details(await lowlevel.as_module(last_of_three)("q")).stop_reason == reason
