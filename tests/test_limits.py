import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from helpers import CHAT, URL, Stopwatch, completion, failure, gather, qa, virtual_clock  # noqa: F401

import manyways as mw
from manyways.testing import FakeLM, Fault


def logging_lm(limits, log, seconds=1, **options):
    clock = Stopwatch()

    async def reply(request):
        log.append((clock(), request.prompt.split()[1]))
        await anyio.sleep(seconds)
        return {"answer": "x"}

    return FakeLM(reply, limits=limits, **options)


async def after(seconds, coroutine):
    await anyio.sleep(seconds)
    return await coroutine


async def test_one_quota_for_several_models_served_in_order():
    limits, log = mw.Limits(concurrency=2), []
    lms = [logging_lm(limits, log) for _ in range(2)]
    await gather(*(after(i / 100, qa(lm=lms[i % 2])(str(i))) for i in range(6)))
    assert log == [(0, "0"), (0.01, "1"), (1, "2"), (1.01, "3"), (2, "4"), (2.01, "5")]


async def test_requests_are_paced_and_retries_count():
    clock, times = Stopwatch(), []

    def reply(request):
        times.append(clock())
        return {"answer": "x"} if request.index else Fault("server_error", retry_after=0)

    ask = qa(lm=FakeLM(reply, limits=mw.Limits(requests_per_minute=30)))
    await gather(ask("a"), ask("b"))
    assert times == [0, 2, 4]


async def test_tokens_are_reserved_up_front_and_settled_after():
    log = []
    lm = logging_lm(mw.Limits(tokens_per_minute=60_000), log, seconds=2, max_tokens=50_000)
    await gather(*(qa(lm=lm)("q") for _ in range(3)))
    assert [time for time, _ in log] == [0, 2, 4]


async def test_tokens_bind_over_time():
    ask, clock = qa(lm=logging_lm(mw.Limits(tokens_per_minute=6000), [])), Stopwatch()
    preds = await gather(*(ask("word " * 100) for _ in range(100)))
    usages = [mw.details(pred).usage for pred in preds]
    tokens = sum(usage.prompt_tokens + usage.completion_tokens for usage in usages)
    assert 0.97 < tokens / (100 * clock()) < 1.02


async def test_a_cancelled_waiter_holds_nothing():
    async def gives_up():
        with anyio.move_on_after(5):
            await ask("gone")

    log = []
    ask = qa(lm=logging_lm(mw.Limits(concurrency=1, requests_per_minute=6), log))
    await gather(ask("a"), after(1, gives_up()), after(2, ask("b")))
    assert log == [(0, "a"), (10, "b")]


async def test_a_429_pauses_every_caller():
    limits, log = mw.Limits(), []
    refused = FakeLM([Fault("rate_limit", retry_after=7), {"answer": "x"}], limits=limits)
    await gather(qa(lm=refused)("a"), after(1, qa(lm=logging_lm(limits, log))("b")))
    assert log[0][0] >= 7


def announces(limit, remaining, reset="1s", meter="requests"):
    values = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"x-ratelimit-{name}-{meter}": str(value) for name, value in values.items()}


ANTHROPIC = {
    "anthropic-ratelimit-requests-limit": "6",
    "anthropic-ratelimit-requests-remaining": "0",
    "anthropic-ratelimit-requests-reset": "2020-01-01T00:01:00Z",
}


@pytest.mark.parametrize(
    ("headers", "adaptive", "wait"),
    [
        (announces(6, 0), True, 10.3),
        (announces(6, 0), False, 0),
        (announces(6, 5), True, 0),
        (announces(60, 0, meter="tokens"), True, 1.3),
        (announces(1440, 0, "24h0m0s"), True, 60.3),
        (announces(-1, -1, "0"), True, 0),
        (announces("nan", "x", "soon"), True, 0),
        (ANTHROPIC, True, 10.3),
    ],
)
async def test_headers_teach_the_limit(headers, adaptive, wait, respx_mock):
    respx_mock.post(CHAT).mock(completion(headers=headers))
    ask = qa(lm=mw.LM("vllm/m", base_url=URL, limits=mw.Limits(adaptive=adaptive)))
    await ask("a")
    clock = Stopwatch()
    await ask("b")
    assert clock() == wait


@pytest.mark.parametrize("told", ["truly", "a minute's worth", "nothing"])
@pytest.mark.slow
async def test_a_provider_that_enforces_by_the_second_loses_no_call(told, respx_mock):
    async def provider(request):
        bucket["level"] = min(10, bucket["level"] + (clock() - bucket["at"]) * 10)
        bucket["at"], admitted = clock(), bucket["level"] >= 1
        bucket["level"] -= admitted
        remaining = int(bucket["level"]) if told == "truly" else 590
        headers = {} if told == "nothing" else announces(600, remaining)
        await anyio.sleep(0.3 if admitted else 0.01)
        bucket["refused"] += not admitted
        return completion(headers=headers) if admitted else failure(429, headers=headers)

    clock, bucket = Stopwatch(), {"level": 10, "at": 0, "refused": 0}
    respx_mock.post(CHAT).mock(side_effect=provider)
    ask = qa(lm=mw.LM("vllm/m", base_url=URL))
    await gather(*(ask("q") for _ in range(300)))
    assert bucket["refused"] <= (130 if told == "nothing" else 54)
    assert clock() < (45 if told == "nothing" else 32)


def test_one_quota_across_threads_and_loops():
    lock, counts = threading.Lock(), {"now": 0, "most": 0}

    async def reply(request):
        with lock:
            counts["now"] += 1
            counts["most"] = max(counts.values())
        for _ in range(10):
            await anyio.lowlevel.checkpoint()
        with lock:
            counts["now"] -= 1
        return {"answer": "x"}

    async def many():
        return len(await gather(*(ask("q") for _ in range(50))))

    ask = qa(lm=FakeLM(reply, limits=mw.Limits(concurrency=3)))
    with ThreadPoolExecutor(4) as pool:
        done = pool.map(lambda backend: anyio.run(many, backend=backend), ["asyncio", "trio"] * 2)
        assert list(done) == [50] * 4
    assert counts == {"now": 0, "most": 3}


@pytest.mark.parametrize("name", ["concurrency", "requests_per_minute", "tokens_per_minute"])
@pytest.mark.parametrize("value", [0, -1, "5", float("nan")])
def test_bad_limits(name, value):
    with pytest.raises(mw.ConfigurationError, match=name):
        mw.Limits(**{name: value})


async def test_a_429_does_not_pace_a_daily_quota(respx_mock):
    daily = announces(1000, 970, "43m12s")
    refusal = failure(429, headers=daily | {"retry-after": "2"})
    respx_mock.post(CHAT).mock(side_effect=[refusal] + [completion(headers=daily)] * 20)
    ask, clock = qa(lm=mw.LM("vllm/m", base_url=URL)), Stopwatch()
    for _ in range(20):
        await ask("q")
    assert clock() == 2


async def test_max_queue_refuses_no_row_of_a_batch():
    ask = qa(lm=logging_lm(mw.Limits(4, max_queue=5), []))
    results = await mw.batch(ask, [{"question": "q"}] * 100)
    assert [result.error for result in results] == [None] * 100
