import asyncio
import contextvars
import copy
import gc
import multiprocessing
import pickle
import threading

import anyio
import pytest
from helpers import (
    as_number,
    every_loop,  # noqa: F401
    gather,
    qa,
    statuses,
    use,
)

import manyways as mw
import manyways.blocking as blocking
from manyways._runtime.bridge import _Bridge
from manyways.testing import FakeLM, Simulator


def echo(request):
    return {"answer": request.prompt.removeprefix("question: ")}


async def test_chain_of_thought_reasons_first():
    lm = use({"answer": "4", "reasoning": "2+2"})
    pred = await mw.ChainOfThought("question -> answer").acall("sum?")
    assert list(pred) == [("reasoning", "2+2"), ("answer", "4")]
    assert list(lm.requests[0].schema["properties"]) == ["reasoning", "answer"]


async def test_instructions_demos_and_params():
    lm = use({"answer": "x"}, max_tokens=9, top_p=0.5)
    demos = [{"question": "1+1", "answer": "2"}]
    await qa(instructions="Be brief.", demos=demos, max_completion_tokens=5)(question="q")
    request = lm.requests[0]
    assert request.messages[0]["content"].startswith("Be brief.")
    assert [m["content"] for m in request.messages[1:3]] == ["question: 1+1", '{"answer": "2"}']
    assert (request.body["max_tokens"], request.body["top_p"]) == (5, 0.5)
    assert "temperature" not in request.body


async def test_the_nearest_model_wins():
    own, strategy, block, default = (FakeLM({"answer": str(n)}) for n in range(4))
    mw.configure(lm=default)

    async def answer(predict, lm=None):
        return (await mw.BestOfN(predict, 1, as_number, lm=lm)(question="q")).answer

    with mw.context(lm=block):
        assert await answer(qa(lm=own), strategy) == "0"
        assert await answer(qa(), strategy) == "1"
        assert await answer(qa()) == "2"
    assert await answer(qa()) == "3"


async def test_setting_up_wrongly():
    with pytest.raises(mw.ConfigurationError, match=r"No model is configured.*mw\.configure"):
        await mw.BestOfN(qa(), 3, as_number)(question="q")
    with pytest.raises(mw.ConfigurationError, match=r"mw\.LM\('gpt-6-luna'\)"):
        mw.configure(lm="gpt-6-luna")


class Async(mw.Module):
    def __init__(self):
        self.step = qa()

    async def forward(self, topic, /, suffix="!"):
        return mw.Prediction(answer=(await self.step(topic)).answer + suffix)


class AsyncByOtherName(mw.Module):
    async def aforward(self, topic, suffix="!"):
        return mw.Prediction(answer=(await qa()(topic)).answer + suffix)


class Plain(mw.Module):
    def forward(self, topic, *, suffix="!"):
        return mw.Prediction(answer=qa().sync(topic).answer + suffix)


class Blocking(blocking.Module):
    def forward(self, topic, suffix="!"):
        return mw.Prediction(answer=blocking.Predict("question -> answer")(topic).answer + suffix)


def bare(topic, suffix="!"):
    return Async()(topic, suffix)


@pytest.mark.parametrize("module", [Async(), AsyncByOtherName(), Plain(), Blocking(), bare])
async def test_every_kind_of_program_fits_a_strategy(module):
    lm, seen = use(echo), []
    best = mw.BestOfN(module, 2, lambda args, pred: seen.append(args) or 0)
    pred = await best("hi")
    assert (pred.answer, mw.details(pred).usage.requests) == ("hi!", 2)
    assert seen == [{"topic": "hi", "suffix": "!"}] * 2
    assert [request.body["temperature"] for request in lm.requests] == [1.0, 1.0]
    with pytest.raises(mw.InputError, match="Did you mean 'topic'"):
        await best(topik="hi")


async def test_details_of_a_users_module():
    class Program(mw.Module):
        async def forward(self):
            await qa()("0")
            return await mw.BestOfN(qa(), 2, as_number)("5")

    use(echo)
    details = mw.details(await Program()())
    assert (details.usage.requests, details.reward, len(details.attempts)) == (3, 5, 2)
    assert details.calls[0].reply == '{"answer": "0"}'


async def test_each_call_gets_a_fresh_prediction():
    shared = mw.Prediction(answer="1")
    pred = await mw.BestOfN(lambda: shared, 1, as_number)()
    assert (pred == shared, pred is shared, mw.details(shared).reward) == (True, False, None)


async def test_a_module_must_return_a_prediction_but_a_function_may_return_anything():
    class Forgetful(mw.Module):
        def forward(self):
            return "3"

    with pytest.raises(mw.ConfigurationError, match=r"Forgetful\.forward returned a str"):
        await mw.BestOfN(Forgetful(), 3, as_number)()
    assert await mw.BestOfN(lambda: "3", 3, as_number)() == mw.Prediction(answer="3")


async def test_plain_code_keeps_context_variables_both_ways():
    tenant, seen = contextvars.ContextVar("tenant"), []

    def reward(args, pred):
        seen.append((tenant.get(), threading.current_thread() is threading.main_thread()))
        tenant.set("inner")
        return float(qa().sync(question="1").answer)

    tenant.set("outer")
    with mw.context(lm=FakeLM(lambda request: {"answer": "1" if tenant.get() == "inner" else "0"})):
        assert mw.details(await mw.BestOfN(qa(), 1, reward)(question="q")).reward == 1
    assert seen == [("outer", False)]


async def test_100_calls_whose_plain_rewards_call_a_judge_do_not_deadlock():
    use(echo, limits=mw.Limits(concurrency=4))
    everyone = threading.Barrier(100)

    def reward(args, pred):
        everyone.wait(60)
        return Plain().sync(pred.answer, suffix="").answer == args["question"]

    best = mw.BestOfN(qa(), 1, reward, 1)
    preds = await gather(*(best(question=str(i)) for i in range(100)))
    assert [(mw.details(p).passed, mw.details(p).usage.requests) for p in preds] == [
        (True, 2)
    ] * 100


async def test_a_cancelled_call_leaves_plain_code_behind_and_cancels_its_judge():
    asked, release, unwound = anyio.Event(), threading.Event(), threading.Event()

    async def never(request):
        asked.set()
        await anyio.sleep_forever()

    judge_lm = FakeLM(never)

    def reward(args, pred):
        try:
            while True:
                try:
                    qa(lm=judge_lm).sync(question="q")
                except Exception:
                    continue
        finally:
            release.wait(60)
            unwound.set()

    use(echo)
    async with anyio.create_task_group() as group:
        group.start_soon(mw.BestOfN(qa(), 1, reward), "q")
        await asked.wait()
        group.cancel_scope.cancel()
    assert not unwound.is_set()
    release.set()
    assert await anyio.to_thread.run_sync(unwound.wait, 60)
    assert [request.status for request in judge_lm.requests] == ["disconnected"]


async def test_a_call_cancelled_as_plain_code_hands_back_a_coroutine_does_not_warn(
    monkeypatch, recwarn
):
    close, lm, kept = _Bridge.close, use({"answer": "a"}), []
    with anyio.CancelScope() as scope:
        monkeypatch.setattr(_Bridge, "close", lambda bridge: (close(bridge), scope.cancel()))
        try:
            await mw.lowlevel.invoke(lambda: qa()("q"))
        except anyio.get_cancelled_exc_class() as cancelled:
            kept += [cancelled, kept]  # a cycle, whose members are finalised in no set order
            raise
    await anyio.to_thread.run_sync(int)  # the idle thread lets go of its last result
    del kept
    gc.collect()
    assert (scope.cancelled_caught, lm.requests) == (True, [])
    assert [str(warning.message) for warning in recwarn] == []


async def forgets_then_reads(args, pred):
    return qa()(question="q").answer == "x"


async def forgets_then_tests(args, pred):
    return 1.0 if qa()(question="q") else 0.0


def forgets_in_plain_code(args, pred):
    return qa()(question="q")["answer"] == "x"


@pytest.mark.parametrize(
    "reward",
    [forgets_then_reads, forgets_then_tests, forgets_in_plain_code, lambda a, p: qa()("q")],
)
async def test_a_reward_that_forgets_await_is_told_so(reward):
    use(echo)
    with pytest.raises(mw.ConfigurationError, match="await"):
        await mw.BestOfN(qa(), 1, reward, 1)(question="q")


async def test_sync_works_under_a_running_loop_as_in_a_notebook():
    with mw.context(lm=FakeLM(echo)):
        assert qa().sync("a").answer == (await qa()("a")).answer == qa().sync("a").answer == "a"


async def test_sync_is_refused_while_the_loop_has_calls_in_progress():
    async def reward(args, pred):
        return float(qa().sync("1").answer)

    use(echo)
    with pytest.raises(mw.ConfigurationError, match=r"await module\.acall"):
        await mw.BestOfN(qa(), 2, reward)(question="q")


def test_the_blocking_face_has_the_same_names_and_nests():
    assert dir(blocking) == sorted(blocking.__all__) == sorted(mw.__all__)
    use(echo)
    inner = blocking.BestOfN(mw.BestOfN(Blocking(), 2, lambda a, p: 0), 2, lambda a, p: 0)
    assert statuses(inner("x")) == ["completed"] * 2
    assert asyncio.run(inner.acall("x")).answer == inner.forward(topic="x").answer == "x!"


def test_system_exit_in_plain_code_fails_the_call_and_spares_the_loop():
    def leave(args, pred):
        raise SystemExit(3)

    use(echo)
    with pytest.raises(mw.Error, match=r"SystemExit\(3\)"):
        mw.BestOfN(qa(), 2, leave).sync("q")
    assert qa().sync("q").answer == "q"


def test_one_model_survives_many_loops():
    with Simulator() as sim:
        ask = qa(lm=sim.lm())
        for backend in "asyncio", "trio", "asyncio":
            assert anyio.run(ask, "q", backend=backend).answer == "pass"
            anyio.run(sim.wait_for, lambda: sim.connections == 0)


def ask_in_child(module):
    return module.sync("q").answer


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_modules_pickle_and_work_after_a_fork():
    with Simulator() as sim:
        best = mw.Refine(mw.ChainOfThought("q -> answer"), 1, is_pass, lm=sim.lm())
        assert best.sync("q") == copy.deepcopy(best).sync("q")
        assert pickle.loads(pickle.dumps(best)).sync("q").answer == "pass"
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(ask_in_child, (best,)) == "pass"


def is_pass(args, pred):
    return pred.answer == "pass"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_awaiting_something_cancelled_elsewhere_fails_only_that_attempt(anyio_backend):
    async def program():
        if not shared.cancelled():
            shared.cancel()
            await shared
        return mw.Prediction(answer="1")

    shared = asyncio.Future()
    assert statuses(await mw.BestOfN(program, 2, as_number)()) == ["failed", "completed"]


async def test_a_subclasss_forward_beats_its_parents_aforward():
    class Child(AsyncByOtherName):
        def forward(self):
            return mw.Prediction(answer="child")

    assert (await Child()()).answer == "child"


def test_habits_that_would_do_nothing_are_refused():
    class Post(blocking.Predict):
        def __call__(self, **kwargs):
            pass

    for habit, advice in (
        (lambda: setattr(qa(), "demos", []), "when you build"),
        (lambda: setattr(mw.BestOfN(qa(), 2, as_number), "lm", None), "when you build"),
        (lambda: qa(instruction="x"), "instructions="),
        (lambda: qa(demos=[{"question": "q", "answer": "a", "x": 1}, {"question": "q"}]), "Demo 2"),
        (lambda: mw.BestOfN(Post("q -> a"), 2, as_number), "into forward"),
    ):
        with pytest.raises(mw.ConfigurationError, match=advice):
            habit()


async def test_a_metric_may_read_columns_as_attributes():
    use({"answer": "a"})
    rows = [{"question": "q", "True Answer": "a"}, {"question": "q", "truth": "a"}]
    report = await mw.evaluate(qa(), rows, lambda row, pred: row.true_answer == pred.answer)
    assert [result.score for result in report.results] == [1, 0]
    assert "no column 'true_answer'; it has: question, truth" in str(report.results[1].error)
