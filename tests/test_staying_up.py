"""Outages, slow models and noisy neighbours, on a virtual clock."""

import json

import anyio
import httpx
import pytest
from helpers import (
    URL,
    Stopwatch,
    as_number,
    gather,
    qa,
    use,
    virtual_clock,  # noqa: F401
)
from wire_samples import check_request, response

import manyways as mw
from manyways.testing import FakeLM, Fault


def taking(seconds):
    async def reply(request):
        await anyio.sleep(seconds)
        return {"answer": "1"}

    return reply


def rows(count):
    return [{"question": str(n)} for n in range(count)]


async def timed_call(at, tenant=None):
    await anyio.sleep(at)
    clock = Stopwatch()
    try:
        with mw.context(tenant=tenant):
            await qa()("live")
    except mw.QueueFullError:
        return "refused"
    return clock()


async def test_live_calls_go_ahead_of_a_batch_which_uses_the_rest():
    lm, clock = use(taking(0.3), limits=mw.Limits(8, max_queue=20)), Stopwatch()
    results, *seconds = await gather(
        mw.batch(qa(), rows(310)), *(timed_call(n + 0.05) for n in range(10))
    )
    assert max(seconds) <= 0.6
    assert not any(result.error for result in results)
    assert len(lm.requests) * 0.3 / 8 / clock() > 0.95


async def test_a_batch_makes_progress_while_live_calls_fill_the_quota():
    async def batch():
        await mw.batch(qa(), rows(3))
        return clock()

    clock = Stopwatch()
    use(taking(1), limits=mw.Limits(1))
    assert (await gather(batch(), *(timed_call(0) for _ in range(100))))[0] <= 31


@pytest.mark.parametrize("max_queue", [None, 20])
async def test_a_tenant_waits_only_for_its_turn_and_the_noisy_one_is_refused(max_queue):
    use(taking(0.3), limits=mw.Limits(8, max_queue=max_queue))
    quiet, *noisy = await gather(
        timed_call(0.1, "quiet"), *(timed_call(0, "noisy") for _ in range(128))
    )
    assert (quiet, noisy.count("refused")) == (0.5, 101 if max_queue else 0)


async def test_an_agent_carries_on_in_another_format_and_refunds_once():
    def refund(order: int):
        refunds.append(order)
        return "refunded"

    def first(request):
        if "refunded" in request.content.decode():
            return httpx.Response(503)
        return response("responses", False, call=("refund", '{"order": 7}'))

    def second(request):
        check_request("anthropic", body := json.loads(request.content))
        assert ("refunded" in str(body), "OPAQUE" in str(body)) == (True, False)
        return response("anthropic", False, call=("finish", '{"a": "done"}'))

    def lm(name, api, handle, **options):
        client = httpx.AsyncClient(transport=httpx.MockTransport(handle))
        return mw.LM(name, base_url=URL, api=api, http_client=client, **options)

    refunds, both = [], lm("one", "responses", first, fallback=lm("two", "anthropic", second))
    pred = await mw.ReAct("q -> a", tools=[mw.Tool(refund, side_effects=True)], lm=both)("q")
    calls = [(call.model, call.status) for call in mw.details(pred).calls]
    assert calls == [("one", "completed"), ("one", "failed"), ("two", "completed")]
    assert (pred.a, refunds) == ("done", [7])


@pytest.mark.parametrize("fault", ["disconnect", "overloaded", "no_credit", "bad_key"])
async def test_a_dead_model_is_skipped_and_is_used_again_when_it_recovers(fault):
    clock, spare = Stopwatch(), FakeLM({"answer": "spare"})
    first = use(
        lambda request: Fault(fault) if clock() < 60 else {"answer": "first"}, fallback=spare
    )
    answers = []
    for second in range(80):
        answers.append((await qa()("q")).answer)
        assert clock() == second
        await anyio.sleep(1)
    assert (set(answers[:60]), set(answers[70:])) == ({"spare"}, {"first"})
    assert sum(request.status == "refused" for request in first.requests) <= 10


@pytest.mark.parametrize("fault", ["bad_request", "context_overflow"])
async def test_a_bad_request_does_not_fall_back(fault):
    use(Fault(fault), fallback=(spare := FakeLM({"answer": "spare"})))
    with pytest.raises(mw.LMError):
        await qa()("q")
    assert spare.requests == []


async def test_when_both_fail_the_first_gets_its_retries():
    use([Fault("overloaded")] * 2 + [{"answer": "first"}], fallback=FakeLM(Fault("bad_key")))
    assert (await qa()("q")).answer == "first"


def down_between(start, end, fault="overloaded", poison=()):
    async def reply(request):
        if start <= clock() < end or request.prompt.split()[1] in poison:
            failed.append(clock())
            return Fault(fault)
        await anyio.sleep(1)
        return {"answer": "1"}

    clock, failed = Stopwatch(), []
    return use(reply), failed


@pytest.mark.parametrize("fault", ["overloaded", "disconnect"])
@pytest.mark.parametrize("concurrency", [1, 16])
@pytest.mark.parametrize("end", [9, 28, 300])
async def test_a_batch_waits_out_an_outage(fault, concurrency, end, capsys):
    lm, failed = down_between(3, end, fault)
    results = await mw.batch(qa(), rows(5 * concurrency), concurrency=concurrency, progress=True)
    assert [result.error for result in results] == [None] * len(results)
    assert sum(time > 11 for time in failed) <= 5 + end / 10
    assert len(lm.requests) - len(failed) <= len(results) + 1
    assert end == 9 or "waiting out an outage: LMError" in capsys.readouterr().err


async def test_an_endless_outage_stops_the_batch_with_no_failed_row():
    down_between(3, 1e9)
    clock = Stopwatch()
    with pytest.raises(mw.LMError, match="after 100 s of an outage") as caught:
        await mw.batch(qa(), rows(1000), concurrency=4, patience=100)
    assert (len(caught.value.results), 100 < clock() < 120) == (12, True)
    assert not any(result.error for result in caught.value.results)


@pytest.mark.parametrize("concurrency", [1, 64])
@pytest.mark.parametrize("poison", [["5"], ["3", "4", "5", "9"]])
async def test_rows_that_always_draw_a_500_fail_alone(concurrency, poison):
    down_between(0, 0, "server_error", poison)
    clock = Stopwatch()
    results = await mw.batch(qa(), rows(10), concurrency=concurrency)
    assert ([str(result.index) for result in results if result.error], clock() < 50) == (
        poison,
        True,
    )
    with pytest.raises(mw.Error, match="max_errors=1"):
        await mw.batch(qa(), rows(10), concurrency=concurrency, max_errors=1)


async def test_a_slow_model_finishes_by_default_and_a_timeout_is_retried_once():
    use(taking(500))
    assert (await qa()("q")).answer == "1"
    lm = use(taking(500), timeout=10)
    with pytest.raises(mw.LMTimeoutError):
        await mw.BestOfN(qa(), 8, as_number, 1)("q")
    assert len(lm.requests) == 16
    lm = use(taking(500), timeout=10)
    with pytest.raises(mw.LMTimeoutError, match="Raise timeout="):
        await mw.batch(qa(), rows(1000), concurrency=10)
    assert len(lm.requests) <= 50


class Stalling(httpx.AsyncByteStream):
    def __init__(self, *deltas):
        self.deltas = list(deltas)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.deltas:
            await anyio.sleep_forever()
        return b"data: %s\n\n" % json.dumps({"choices": [{"delta": self.deltas.pop(0)}]}).encode()


@pytest.mark.parametrize(
    ("delta", "seconds"), [({"content": "So"}, 60), ({"role": "assistant"}, 600)]
)
async def test_a_stream_may_think_in_silence_but_not_stop_once_it_writes(delta, seconds):
    def handle(request):
        return httpx.Response(
            200, headers={"content-type": "text/event-stream"}, stream=Stalling(delta)
        )

    client, clock = httpx.AsyncClient(transport=httpx.MockTransport(handle)), Stopwatch()
    with pytest.raises(mw.LMTimeoutError):
        await qa(lm=mw.LM("m", base_url=URL, http_client=client, max_retries=0))("q")
    assert clock() == seconds


async def test_a_spent_quota_leaves_time_for_what_is_paid_for_and_all_is_counted(capsys):
    async def reply(request):
        await anyio.sleep({0: 1, 1: 99}.get(request.index, 3))
        return Fault("no_credit") if request.index == 0 else {"answer": "1"}

    lm, clock = use(reply, limits=mw.Limits(8)), Stopwatch()
    with pytest.raises(mw.RateLimitError) as caught:
        await mw.batch(qa(), rows(100), progress=True)
    assert (len(caught.value.results), clock()) == (len(lm.requests) - 2, 6)
    assert len(lm.requests) <= 9
    assert f" {len(lm.requests)} requests" in capsys.readouterr().err


async def test_a_reward_has_limits_of_its_own():
    async def run_tests(args, pred):
        running.append(None)
        crowds.append(len(running))
        try:
            await anyio.sleep(100 if args["question"] == "hangs" else 1)
        finally:
            running.pop()
        return 0

    running, crowds = [], []
    use({"answer": "1"})
    best = mw.BestOfN(qa(), 8, mw.limited(run_tests, concurrency=3, timeout=5), 1)
    await gather(*(best("q") for _ in range(10)))
    assert (len(crowds), max(crowds)) == (80, 3)
    with pytest.raises(mw.Error, match="timeout of 5 s"):
        await best("hangs")


async def test_attempts_share_one_copy_of_their_prompt():
    use({"answer": "0"})
    calls = mw.details(await mw.BestOfN(qa(), 8, as_number, 1, temperature=[0, 1])("q")).calls
    assert len({id(call.messages[-1]["content"]) for call in calls}) == 1
    assert sorted(call.request["temperature"] for call in calls) == [0] + [1] * 7
    assert calls[0].response["choices"][0]["message"]["content"] == '{"answer": "0"}'


async def test_a_cached_answer_is_returned_while_its_model_is_down():
    spare = FakeLM({"answer": "spare"})
    use([{"answer": "own"}, Fault("server_error")], cache=True, fallback=spare)
    assert [(await qa()(text)).answer for text in "aba"] == ["own", "spare", "own"]


async def test_in_an_outage_cached_rows_finish_and_no_row_gets_anothers_request():
    async def reply(request):
        return Fault("server_error") if 1 <= clock() < 100 else {"answer": request.prompt[-1]}

    async def rows():
        for text, seconds in ("a", 0), ("b", 1), ("a", 30):
            await anyio.sleep(seconds)
            yield {"question": text}

    clock = Stopwatch()
    use(reply, cache=True)
    first, waited, cached = await mw.batch(qa(), rows())
    assert (cached.seconds, waited.seconds > 99, first.usage.requests) == (0, True, 1)
    asked = {call.messages[-1]["content"] for call in mw.details(waited.prediction).calls}
    assert asked == {"question: b"}
