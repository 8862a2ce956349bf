import asyncio
import contextlib
import gc
import itertools
import logging
import random
import socket
import sys
import threading
from urllib.parse import urlsplit

import anyio
import pytest
from helpers import (
    every_loop,  # noqa: F401
    gather,
    passes,
    qa,
    server_tls,
)

import manyways as mw
from manyways.testing import FakeLM, Fault, Simulator


async def hang(request):
    await anyio.sleep_forever()


def count(sim, status):
    return sum(request.status == status for request in sim.requests)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_server_sees_the_losers_hang_up(stream, connection_kind):
    async def reply(request):
        if request.body["seed"] != 2:
            await anyio.sleep_forever()
        await sim.wait_for(lambda: len(sim.requests) == 5)
        return {"answer": "pass"}

    with Simulator(replies=reply) as sim:
        lm = sim.lm(seed=0, stream=stream)
        await mw.BestOfN(qa(), 8, passes, 1, concurrency=5, lm=lm)("q")
        await sim.wait_for(lambda: count(sim, "disconnected") == 4 and sim.connections == 1)
        assert len(sim.requests) == 5


async def test_an_anyio_scope_closes_every_connection():
    with Simulator(replies=hang) as sim:
        async with anyio.create_task_group() as group:
            group.start_soon(mw.MultiChainComparison("q -> a", M=8, lm=sim.lm()), "q")
            await sim.wait_for(lambda: len(sim.requests) == 8)
            group.cancel_scope.cancel()
        await sim.wait_for(lambda: sim.connections == 0 and count(sim, "open") == 0)
        assert count(sim, "disconnected") == 8


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncio_timeout_closes_every_connection(anyio_backend):
    async def expire_once_all_are_sent(limit):
        await sim.wait_for(lambda: len(sim.requests) == 8)
        limit.reschedule(0)

    async def call():
        async with asyncio.timeout(None) as timeout:
            tasks.append(asyncio.create_task(expire_once_all_are_sent(timeout)))
            await mw.BestOfN(qa(), 8, passes, 1, lm=sim.lm())("q")

    with Simulator(replies=hang) as sim:
        tasks = []
        with pytest.raises(TimeoutError):
            await call()
        await sim.wait_for(lambda: sim.connections == 0 and count(sim, "open") == 0)
        assert (count(sim, "disconnected"), tasks[0].done()) == (8, True)


async def by_scope(call, turns):
    async with anyio.create_task_group() as group:
        group.start_soon(call)
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        group.cancel_scope.cancel()


async def by_task_cancel(call, turns):
    task = asyncio.create_task(call())
    for _ in range(turns):
        await asyncio.sleep(0)
    while not task.done():  # again and again, also while it cleans up
        task.cancel()
        await asyncio.sleep(0)
    assert task.cancelled() or task.result()


@pytest.mark.parametrize(
    ("anyio_backend", "cancel"),
    [
        ("asyncio", by_scope),
        ("trio", by_scope),
        ("asyncio", by_task_cancel),
        (("asyncio", {"use_uvloop": True}), by_task_cancel),
    ],
)
@pytest.mark.slow
async def test_a_storm_of_cancellations_over_tls_leaves_the_client_whole(
    anyio_backend, cancel, connection_kind, tmp_path, monkeypatch
):
    async def reply(request):
        if "last" in request.prompt:  # answered only if all 16 slots still work
            await sim.wait_for(lambda: sum("last" in r.prompt for r in sim.requests) == 16)
        return {"answer": "pass"}

    # Calls are cancelled after every number of the loop's turns, twice, in a random order.
    delays = [*range(80)] * 2
    random.Random(0).shuffle(delays)
    with Simulator(replies=reply, tls=server_tls(tmp_path, monkeypatch)) as sim:
        lm = sim.lm(limits=mw.Limits(concurrency=16), max_retries=0)
        ask, best = qa(lm=lm), mw.BestOfN(qa(), 8, passes, 1, lm=lm)
        calls = [lambda: best("q"), *[lambda: ask("q")] * 9]
        while delays:
            await gather(*(cancel(call, delays.pop()) for call in calls))
        assert [p.answer for p in await gather(*(ask("last") for _ in range(16)))] == ["pass"] * 16
        await lm.aclose()
        await sim.wait_for(lambda: sim.connections == 0)
    gc.collect()  # a socket left to the collector would warn


async def test_connections_are_reused_until_closed():
    with Simulator() as sim:
        async with sim.lm() as lm, sim.lm(stream=True) as streaming:
            for model in [lm, streaming] * 3:
                await qa(lm=model)("q")
                assert sim.connections == 1
        await sim.wait_for(lambda: sim.connections == 0)
        assert (await qa(lm=lm)("q")).answer == "pass"


async def test_a_server_that_is_down_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        with pytest.raises(mw.LMError, match=f"Cannot connect to m at {address}"):
            await mw.BestOfN(qa(), 2, passes, lm=mw.LM("m", base_url=address, max_retries=0))("q")


async def test_an_untrusted_certificate_is_refused_at_once(tmp_path, monkeypatch):
    with Simulator(tls=server_tls(tmp_path, monkeypatch)) as sim:
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(mw.LMError, match="SSL_CERT_FILE") as caught:
            await qa(lm=sim.lm())("q")
        assert (mw.details(caught.value).usage.requests, sim.requests) == (1, [])


async def test_proxy_variables_are_honoured(monkeypatch, respx_mock):
    with Simulator() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "direct.test")
        respx_mock.route(host="direct.test").respond(404)
        respx_mock.route().pass_through()
        ask = qa(lm=mw.LM("m", base_url="http://proxied.test/v1"))
        with pytest.raises(mw.LMError, match="404"):
            await qa(lm=mw.LM("m", base_url="http://direct.test/v1"))("q")
        respx_mock.stop()
        assert (await ask("q")).answer == "pass"
        assert len(proxy.requests) == 1


async def test_the_simulator_is_seeded():
    with Simulator(pass_rate=0.3, seed=4) as sim:
        pred = await mw.BestOfN(qa(), 40, passes, concurrency=1, lm=sim.lm())("q")
        drawn = [sim.draw("question: q", i).passes for i in range(40)]
    assert [attempt.reward for attempt in mw.details(pred).attempts] == drawn
    draws = list(map(Simulator(latency=2, pass_rate=0.3).draw, itertools.repeat(""), range(4001)))
    assert sorted(draws)[2000].latency == pytest.approx(2, rel=0.05)
    assert sum(draw.passes for draw in draws) / 4001 == pytest.approx(0.3, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_simulators_faults_and_quota_are_survived(anyio_backend):
    with Simulator(fault_rate=0.3, requests_per_minute=60_000, burst=0.002, headers=False) as sim:
        ask = qa(lm=sim.lm(max_retries=30))
        assert [p.answer for p in await gather(*(ask("q") for _ in range(12)))] == ["pass"] * 12
        assert count(sim, "refused") > 0


async def test_forgotten_idle_connections_cost_one_quick_try(connection_kind, caplog):
    async def reply(request):
        await sim.wait_for(lambda: len(sim.requests) >= 8)
        return Fault("disconnect") if request.index == 8 else {"answer": "pass"}

    with Simulator(replies=reply) as sim, caplog.at_level(logging.INFO, "manyways"):
        ask = qa(lm=sim.lm(fallback=FakeLM({"answer": "not needed"})))
        await gather(*(ask("q") for _ in range(8)))
        assert (await ask("q")).answer == "pass"
        await sim.wait_for(lambda: sim.connections == 1)  # the other idle ones were closed
    assert caplog.messages == ["Retrying in 0.00 s: LMError"]


async def test_a_stalled_handshake_has_a_limit_and_is_not_billed(connection_kind, monkeypatch):
    monkeypatch.setattr("manyways._transport.connection.CONNECT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        lm = mw.LM("m", base_url=f"https://127.0.0.1:{mute.getsockname()[1]}/v1", max_retries=0)
        with pytest.raises(mw.LMError, match="Cannot connect") as caught:
            await qa(lm=lm)("q")
    assert mw.details(caught.value).usage == mw.Usage(requests=1)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's socket options")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_silent_drop_would_be_noticed_by_tcp(connection_kind, anyio_backend):
    with Simulator() as sim:
        await qa(lm=sim.lm())("q")
        found, address = [], ("127.0.0.1", urlsplit(sim.url).port)
        for each in gc.get_objects():
            with contextlib.suppress(OSError):
                if type(each) is socket.socket and each.getpeername() == address:
                    keeps = each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                    found.append(
                        (keeps, each.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT))
                    )
    assert set(found) == {(1, 8000)}


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_plain_reward_that_timed_out_keeps_its_slot_until_it_ends(anyio_backend):
    def run_tests(args, pred):
        began.append(args["question"])
        return release.wait(60)

    began, release = [], threading.Event()
    reward = mw.limited(run_tests, concurrency=1, timeout=1)
    best = mw.BestOfN(qa(), 1, reward, 1, lm=FakeLM({"answer": "a"}))
    with pytest.raises(mw.Error, match="timeout"):
        await best("first")
    async with anyio.create_task_group() as group:
        group.start_soon(best, "second")
        await anyio.wait_all_tasks_blocked()
        assert "second" not in began
        release.set()
