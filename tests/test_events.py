import json
from types import SimpleNamespace

import anyio
import pytest
from helpers import as_number, gather, qa, timed, use, virtual_clock  # noqa: F401

import manyways as mw
import manyways.blocking as blocking
from manyways.testing import FakeLM, ToolCall


async def collect(module, *args):
    async with mw.stream(module, *args) as events:
        return [event async for event in events]


async def judged(args, pred):
    await qa()("judge")
    return float(pred.answer)


async def weather(city: str):
    return "SECRET rain"


AGENT = mw.ReAct("question -> answer", tools=[weather])
STEPS = [
    {"thought": "SECRET plan", "tool": "weather", "args": {"city": "SECRET"}},
    {"thought": "", "tool": "finish", "args": {"answer": "SECRET answer"}},
]


async def test_best_of_n_tells_of_each_attempt():
    timed((1, "1"), (2, "0"), (3, "x"), (4, "5"), (9, "9"))
    events = await collect(mw.BestOfN(qa(), 5, as_number, 5), "q")
    story = [
        (e.type, e.index) for e in events if hasattr(e, "index") and e.type != "attempt_started"
    ]
    assert story == [
        *[("reward", 0), ("new_best", 0), ("attempt_finished", 0), ("reward", 1)],
        *[("attempt_finished", 1), ("attempt_finished", 2)],
        *[("reward", 3), ("new_best", 3), ("attempt_finished", 3), ("attempt_cancelled", 4)],
    ]
    assert sum(isinstance(event, mw.events.AttemptStarted) for event in events) == 5
    delta = next(event for event in events if event.type == "text_delta")
    assert (delta.path, delta.text) == (
        ("BestOfN", "attempt[0]", "Predict[0]", "fake[0]"),
        '{"answer": "1"}',
    )
    *_, last = [json.loads(event.to_json()) for event in events]
    assert (last["type"], last["prediction"], last["usage"]["requests"]) == (
        "result",
        {"answer": "5"},
        5,
    )
    assert events[-1].prediction.answer == "5"


async def test_feedback_thoughts_tool_calls_and_observations():
    use([{"answer": "0"}, {"predict": "higher"}, {"answer": "1"}, *STEPS], tool_calling="text")
    events = await collect(mw.Refine(qa(), 2, as_number, 1), "q") + await collect(AGENT, "q")
    wanted = ("feedback", "thought", "tool_call", "observation")
    assert [getattr(e, "text", None) or e.args for e in events if e.type in wanted] == [
        "predict: higher",
        "SECRET plan",
        {"city": "SECRET"},
        "SECRET rain",
    ]


async def test_leaving_the_block_cancels_and_an_error_is_raised_as_itself():
    lm = timed((1, "0"), (9, "0"))
    async with mw.stream(mw.BestOfN(qa(), 2, as_number), question="q") as events:
        async for event in events:
            if event.type == "reward":
                break
    assert sorted(request.status for request in lm.requests) == ["answered", "disconnected"]
    use(KeyError())
    with pytest.raises(KeyError):
        await collect(qa(), "q")


async def test_a_slow_reader_loses_the_oldest_events_and_is_told():
    use({"answer": "0"})
    async with mw.stream(mw.BestOfN(qa(), 210, as_number), "q") as events:
        await anyio.sleep(60)
        dropped, *rest = [event async for event in events]
    assert (dropped.type, dropped.count, len(rest), rest[-1].type) == (
        "dropped",
        52,
        1000,
        "result",
    )


def test_the_blocking_face_and_a_judge_in_a_thread():
    use({"answer": "1"})
    best = mw.BestOfN(qa(), 1, lambda args, pred: float(qa().sync("judge").answer))
    with blocking.stream(best, question="q") as events:
        paths = [event.path[2:] for event in events if event.type == "request_finished"]
    assert paths == [("Predict[0]", "fake[0]"), ("reward[1]", "Predict[0]", "fake[0]")]


async def test_the_waterfall_in_a_terminal():
    timed((2, "1"), (8, "0"), (8, "0"), limits=mw.Limits(concurrency=2))
    pred = await mw.BestOfN(qa(), 3, judged, 1, concurrency=2)("q")
    first, *_, judge = (call.usage.prompt_tokens for call in mw.details(pred).calls)
    assert str(mw.waterfall(pred)).splitlines()[1:-1] == [
        "BestOfN              |================================|   4.00 s",
        "  attempt 0          |================================|   4.00 s  reward 1, passed",
        f"    Predict (fake)   |#################               |   2.00 s  {first} + 14 tokens",
        "    reward           |                ================|   2.00 s",
        f"      Predict (fake) |                ################|   2.00 s  {judge} + 14 tokens",
        "  attempt 1          |===============================x|   4.00 s  cancelled",
        "    Predict (fake)   |###############################x|   4.00 s  cancelled",
    ]


@pytest.mark.parametrize("uptime", [127.3, 511.7, 1023.9, 65535.1])
async def test_durations_do_not_vary_with_the_machines_uptime(monkeypatch, uptime):
    # A float loses a digit where the clock passes a power of two.
    monkeypatch.setattr("manyways._runtime.loops.time", SimpleNamespace(monotonic=lambda: uptime))
    timed((2, "1"))
    (call,) = mw.details(await mw.BestOfN(qa(), 1, as_number)("q")).calls
    assert call.ended - call.started == 2


async def test_the_waterfall_shows_queueing_and_errors():
    timed((1, KeyError()), (1, KeyError()), limits=mw.Limits(concurrency=1))
    with pytest.raises(KeyError) as caught:
        await mw.BestOfN(qa(), 2, as_number)("q")
    assert "|................################|   2.00 s  queued 1.00 s, KeyError" in str(
        mw.waterfall(caught.value)
    )


def test_model_text_stays_text(tmp_path):
    hostile = '</pre><script>alert(1)</script>\x1b[2J"'
    use([ToolCall(hostile), ToolCall("finish", {"answer": hostile})])
    view = mw.waterfall(AGENT.sync(hostile))
    view.save(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text("utf-8")
    assert "question: &lt;/pre&gt;&lt;script&gt;" in page
    assert ("<script" in page + view._repr_html_(), "\x1b" in str(view)) == (False, False)


async def test_tenants_never_see_each_others_model_hints_usage_or_budget():
    async def reward(args, pred):
        return mw.Score(0, feedback=f"hint for {args['question']}.")

    async def tenant(n):
        async def reply(request):
            await anyio.sleep(1 + n % 7)
            return {"answer": str(n)}

        lm = FakeLM(reply, limits=shared)
        with mw.context(lm=lm, budget=mw.Budget(requests=2 + n % 3)):
            pred = await refine(str(n))
        assert (pred.answer, mw.details(pred).usage.requests) == (str(n), 2 + n % 3)
        hinted = f"question: {n}\n\nHint from an earlier attempt: hint for {n}."
        hinted += f"\n\nThat attempt's answer was:\nanswer: {n}"
        assert [r.prompt for r in lm.requests] == [f"question: {n}"] + [hinted] * (1 + n % 3)
        return n

    refine, shared = mw.Refine(qa(), 9, reward, 1), mw.Limits(concurrency=10)
    assert await gather(*map(tenant, range(42))) == list(range(42))


async def test_a_full_queue_refuses_at_once():
    async def call(delay):
        await anyio.sleep(delay)
        try:
            return (await best("q")).answer
        except mw.QueueFullError as error:
            return mw.details(error).usage.requests, round(anyio.current_time() - start, 3)

    timed(*[(5, "1")] * 4, limits=mw.Limits(concurrency=1, max_queue=1))
    best, start = mw.BestOfN(qa(), 4, as_number, 1), anyio.current_time()
    assert await gather(*map(call, [0, 1, 2, 6])) == ["1", "1", (0, 2), "1"]


@pytest.mark.parametrize("seconds", [None, 0.5])
async def test_a_stream_ends_with_its_block(seconds):
    timed((1, "1"))
    async with mw.stream(qa(), "q") as events:
        if seconds:
            await anyio.sleep(seconds)
    with anyio.fail_after(60):
        assert "result" not in [event.type async for event in events]
