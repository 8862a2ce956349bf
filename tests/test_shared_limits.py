"""Each Limits object is a worker of its own, so most fleets here live in one process.

The store keeps real time. Tests wait for events, and assert only that nothing came too soon.
"""

import copy
import gc
import json
import logging
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
import redis
from fleet import Model, calling, turned_down, until
from helpers import URL, completion, gather, passes, qa
from redis_server import MISSING, PROGRAM, RedisServer, Relay

import manyways as mw
from manyways._limits.limits import pickled_into
from manyways._limits.shared import worker
from manyways._limits.shared.ledger import Ledger
from manyways.testing import FakeLM, Fault

pytestmark = [pytest.mark.redis, pytest.mark.skipif(not PROGRAM, reason=MISSING)]
# A thread talks to the store, so the loop matters only in how a waiter is woken or cancelled.
on_both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def relay(server):
    with Relay(server) as relay:
        yield relay


@pytest.fixture
def quick_renewal(monkeypatch):
    monkeypatch.setattr(worker, "RENEWAL_SECONDS", 0.05)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def workers_in(server):
    with redis.Redis("127.0.0.1", server.port) as client:
        state = json.loads(client.get("manyways:quota:1:default"))
    return [each for each in state["workers"].values() if each["expires"] > each["heard"]]


@on_both_loops
async def test_slots_are_shared(relay):
    model = Model()
    async with calling(model) as call:
        for _ in range(3):
            call(model.worker(relay.url, 5), times=10)
        await model.holds(5)
        await turned_down(relay)
    assert (model.most, len(model.arrivals)) == (5, 30)


async def test_requests_are_shared(server):
    model, start = Model(open=True), time.monotonic()
    asks = [model.worker(server.url, requests_per_minute=1200) for _ in range(3)]
    await gather(*(ask("q") for ask in asks for _ in range(12)))
    assert time.monotonic() - start >= (36 - 14) / 20  # alone, each would fit in its burst of 14


async def test_tokens_are_reserved_for_all_and_settled(relay):
    model = Model()
    a, b = (model.worker(relay.url, tokens_per_minute=6e4, max_tokens=10**6) for _ in range(2))
    async with calling(model) as call:
        call(a)
        await model.holds(1)
        call(b)
        await turned_down(relay, 1)
        assert len(model.held) == 1
    assert len(model.arrivals) == 2  # unsettled, the second would have waited 1,000 s


async def test_a_429_pauses_every_worker(relay):
    model, start = Model(open=True), time.monotonic()
    lm = FakeLM(
        [Fault("rate_limit", retry_after=1)], limits=mw.Limits(shared=relay.url), max_retries=0
    )
    with pytest.raises(mw.RateLimitError):
        await qa(lm=lm)("q")
    await until(lambda: b'"header_reports": [[' in relay.sent)
    await model.worker(relay.url)("q")
    assert model.arrivals[0][0] - start >= 1


async def test_what_one_learns_from_headers_holds_for_all(relay):
    headers = {"x-ratelimit-limit-requests": "60", "x-ratelimit-remaining-requests": "0"}
    transport = httpx.MockTransport(lambda request: completion(headers=headers))
    model, start = Model(open=True), time.monotonic()
    async with httpx.AsyncClient(transport=transport) as client:
        lm = mw.LM("vllm/m", base_url=URL, http_client=client, limits=mw.Limits(shared=relay.url))
        await qa(lm=lm)("q")
    await until(lambda: b'"header_reports": [[' in relay.sent)
    await model.worker(relay.url)("q")
    assert model.arrivals[0][0] - start >= 1


@on_both_loops
async def test_speculation_takes_only_what_is_spare_across_the_fleet(relay):
    async def fails(args, pred):
        return 0

    model = Model()
    best = mw.BestOfN(model.worker(relay.url, 4), 8, fails, 1)
    async with calling(model) as call:
        call(best, "best")
        await model.holds(4)  # an idle fleet has all to spare
        call(model.worker(relay.url, 4), "needed", times=2)
        await until(lambda: relay.sent.count(b"true]]}") > 2)
        for arrivals in 5, 6:
            model.held[1].set()  # a speculative attempt ends, and more of them are waiting
            await until(lambda count=arrivals: len(model.arrivals) >= count)
        assert model.asked == ["best"] * 4 + ["needed"] * 2


@on_both_loops
async def test_a_fan_out_does_not_wait_for_the_store_attempt_by_attempt(relay):
    model = Model(open=True)
    ask = model.worker(relay.url)
    await ask("the first also loads the script")
    model.open, asks = False, relay.asks
    relay.open.clear()
    async with calling(model) as call:
        call(mw.BestOfN(ask, 8, passes, 1))
        await anyio.wait_all_tasks_blocked()
        relay.open.set()
        await model.holds(8)
        assert relay.asks - asks <= 2


async def test_a_busy_worker_gives_up_slots_to_one_with_fewer(relay):
    model = Model()
    async with calling(model) as call:
        call(model.worker(relay.url, 6), "busy", times=40)
        await model.holds(6)
        call(model.worker(relay.url, 6), "light", times=7)
        await until(lambda: relay.sent.count(b'"in_flight": 0') > 3)
        for arrivals in range(7, 13):
            model.held[0].set()
            await until(lambda count=arrivals: len(model.arrivals) >= count)
        assert model.asked[6:9] == ["light"] * 3
        assert model.asked[6:].count("light") in (3, 4)


async def test_a_busy_worker_does_not_take_the_whole_rate(server):
    model = Model(open=True)
    busy, light = (model.worker(server.url, requests_per_minute=600) for _ in range(2))
    async with anyio.create_task_group() as group:
        for _ in range(100):
            group.start_soon(busy, "busy")
        await until(lambda: len(model.arrivals) > 7)
        await gather(*(light("light") for _ in range(3)))
        group.cancel_scope.cancel()
    assert model.asked.count("busy") < 50


async def test_quotas_are_told_apart_by_name_and_database(server):
    model = Model()
    async with calling(model) as call:
        for ending in "", "?quota=a", "?quota=b", "/1?quota=a":
            call(model.worker(server.url + ending, 1))
        await model.holds(4)
    assert model.most == 4


async def test_where_workers_disagree_the_strictest_holds(relay, caplog):
    model = Model()
    async with calling(model) as call:
        call(model.worker(relay.url, 2))
        await model.holds(1)
        call(model.worker(relay.url, 50), times=5)
        await model.holds(2)
        await turned_down(relay)
        assert model.most == 2
    assert 1 <= len(warnings_in(caplog)) <= 2
    assert all("different limits" in text and "?quota=" in text for text in warnings_in(caplog))


async def test_a_request_costs_one_round_trip(relay, monkeypatch):
    monkeypatch.setattr(worker, "RENEWAL_SECONDS", 60)
    monkeypatch.setattr(worker, "LINGER_SECONDS", 60)
    ask = Model(open=True).worker(relay.url)
    await ask("the first also loads the script")
    before = relay.trips
    for _ in range(20):
        await ask("q")
    assert relay.trips - before == 20


async def test_a_long_request_keeps_its_slot(relay, monkeypatch, quick_renewal):
    monkeypatch.setattr(worker, "LEASE_SECONDS", 1)
    model = Model()
    async with calling(model) as call:
        call(model.worker(relay.url, 1))
        await model.holds(1)
        call(model.worker(relay.url, 1))
        await until(lambda: time.monotonic() > model.arrivals[0][0] + 2)
    assert model.most == 1


HOLDER = """
import sys, time
# Its clocks are a day ahead, which must not lengthen its lease.
time.time = lambda real=time.time: real() + 86400
time.monotonic = lambda real=time.monotonic: real() + 86400
import manyways as mw
from manyways._limits.shared import worker
from manyways.testing import FakeLM

def reply(request):
    print("holding", flush=True)
    sys.stdin.read()
    return {"answer": "x"}

worker.LEASE_SECONDS, worker.RENEWAL_SECONDS = float(sys.argv[2]), 0.1
lm = FakeLM(reply, limits=mw.Limits(1, shared=sys.argv[1]))
mw.Predict("question -> answer", lm=lm).sync("q")
"""


@pytest.mark.parametrize(("ending", "lease"), [("killed", 1), ("exits", 3600)])
def test_the_slots_of_a_worker_that_ends_come_back(ending, lease, relay):
    async def wait_in_line():
        async with calling(model) as call:
            call(model.worker(relay.url, 1))
            await turned_down(relay)
            assert not model.arrivals
            await anyio.to_thread.run_sync(
                holder.kill if ending == "killed" else holder.stdin.close
            )
            await model.holds(1)

    model, pipes = Model(), dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "error", "-c", HOLDER, relay.url, str(lease)]
    with subprocess.Popen(command, **pipes) as holder:
        assert holder.stdout.readline() == b"holding\n"
        anyio.run(wait_in_line)
        assert (holder.stderr.read(), holder.wait()) == (b"", -9 if ending == "killed" else 0)


FORKS = """
import multiprocessing, sys, threading
import manyways as mw
from manyways._limits.shared import worker
from manyways.testing import FakeLM

def reply(request):
    with inside.get_lock():
        inside.value += 1
        most.value = max(most.value, inside.value)
    threading.Event().wait(0.01)
    with inside.get_lock():
        inside.value -= 1
    return {"answer": "x"}

def work():
    for _ in range(10):
        ask.sync("q")

worker.LEASE_SECONDS = 3600
fork = multiprocessing.get_context("fork")
inside, most = fork.Value("i"), fork.Value("i")
lm = FakeLM(reply, limits=mw.Limits(1, shared=sys.argv[1]), price=(0, 0))
ask = mw.Predict("question -> answer", lm=lm)
work()
children = [fork.Process(target=work) for _ in range(3)]
for child in children:
    child.start()
work()
for child in children:
    child.join()
print(most.value, [child.exitcode for child in children])
"""


def test_forked_children_are_workers_of_their_own_and_leave_at_exit(server):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKS, server.url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 [0, 0, 0]\n", "")
    assert workers_in(server) == []


def test_a_dropped_limits_leaves_and_ends_its_thread(server):
    before = set(threading.enumerate())
    anyio.run(Model(open=True).worker(server.url), "q")
    threads = [t for t in set(threading.enumerate()) - before if t.name == "manyways-quota"]
    gc.collect()
    for thread in threads:
        thread.join()
    assert workers_in(server) == []


class InMemory:
    """A store as Ray's is: the Python ledger, behind something that pickles."""

    ledger, lock = Ledger(), threading.Lock()

    def exchange(self, report):
        with self.lock:
            return self.ledger.exchange(pickle.loads(pickle.dumps(report)))

    def close(self):
        pass


@pytest.mark.parametrize("store", ["redis", "python"])
def test_pickled_copies_share_across_threads_and_loops(store, server):
    async def many(limits):
        ask = qa(lm=FakeLM(reply, limits=limits))
        return len(await gather(*(ask("q") for _ in range(20))))

    async def reply(request):
        inside.append(None)
        seen.append(len(inside))
        await anyio.sleep(0.002)
        inside.pop()
        return {"answer": "x"}

    inside, seen = [], []
    limits = mw.Limits(3, None, None, True, server.url if store == "redis" else None)
    with pickled_into(lambda limits: InMemory()):
        pickled = pickle.dumps(limits)
    copies = [pickle.loads(pickled), pickle.loads(pickle.dumps(pickle.loads(pickled)))]
    jobs = [(each, backend) for each in copies for backend in ("asyncio", "trio")]
    with ThreadPoolExecutor(4) as pool:
        done = pool.map(lambda job: anyio.run(many, job[0], backend=job[1]), jobs)
        assert list(done) == [20] * 4
    assert max(seen) <= 3
    assert bool(workers_in(server)) if store == "redis" else limits.shared is None


@on_both_loops
async def test_a_grant_for_a_cancelled_request_goes_back(relay):
    model = Model(open=True)
    a, b = (model.worker(relay.url, 1, tokens_per_minute=6e4, max_tokens=10**6) for _ in range(2))
    await a("first")
    await until(lambda: b'"answered": 1' in relay.sent)
    await b("second")  # so the answer to that report is through
    await until(lambda: relay.sent.count(b'"answered": 1') == 2)
    relay.open.clear()
    asks = relay.asks
    async with anyio.create_task_group() as group:
        group.start_soon(a, "cancelled")
        await until(lambda: relay.asks > asks)
        group.cancel_scope.cancel()
    relay.open.set()
    await b("last")
    assert model.asked == ["first", "second", "last"]


@pytest.mark.parametrize("max_queue", [0, 3])
@on_both_loops
async def test_max_queue_counts_only_those_for_whom_the_store_has_no_room(max_queue, server):
    async def try_to(question):
        try:
            await ask(question)
        except mw.QueueFullError:
            refused.append(question)

    model, refused = Model(), []
    ask = model.worker(server.url, 4, max_queue=max_queue)
    async with calling(model) as call:
        call(try_to, times=10)
        await model.holds(4)
        await until(lambda: len(refused) >= 6 - max_queue)
    assert (len(model.arrivals), len(refused)) == (4 + max_queue, 6 - max_queue)


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
async def test_an_outage_warns_once_keeps_to_a_share_and_ends(fault, server, caplog, quick_renewal):
    caplog.set_level(logging.INFO, "manyways")
    stop, start = (
        (server.stop, server.start) if fault == "refuses" else (server.freeze, server.thaw)
    )
    model = Model(open=True)
    other, ask = model.worker(server.url, 12), model.worker(server.url, 12)
    await other("q")
    await ask("q")
    model.open = False
    await anyio.to_thread.run_sync(stop)
    async with calling(model) as call:
        call(ask, times=20)
        await model.holds(4)
        model.held[0].set()
        await until(lambda: len(model.arrivals) >= 2 + 5)
        assert model.most == 4  # two workers: a third each
        await anyio.to_thread.run_sync(start)
        await model.holds(12)
    assert (model.most, len(model.arrivals)) == (12, 22)
    [warning] = warnings_in(caplog)
    assert server.url in warning
    assert "1/3 of the limits" in warning
    assert "is back" in caplog.text


async def test_a_worker_that_never_reached_the_store_keeps_to_a_tenth(server, caplog):
    await anyio.to_thread.run_sync(server.stop)
    model, start = Model(open=True), time.monotonic()
    ask = model.worker(server.url, 5, requests_per_minute=6000)
    await gather(*(ask("q") for _ in range(17)))
    assert (model.most, time.monotonic() - start >= (17 - 7) / 10) == (1, True)
    [warning] = warnings_in(caplog)
    assert "1/10" in warning


@on_both_loops
async def test_an_answer_that_comes_too_late_holds_up_nothing_and_grants_nothing(monkeypatch):
    class Stuck(InMemory):
        ledger = Ledger()

        def exchange(self, report):
            free.wait()
            reports.append(report)
            return super().exchange(report)

    monkeypatch.setattr(worker, "PATIENCE_SECONDS", 0.5)
    model, free, reports = Model(), threading.Event(), []
    with pickled_into(lambda limits: Stuck()):
        limits = copy.copy(mw.Limits(1))
    async with calling(model) as call:
        call(qa(lm=FakeLM(model.reply, limits=limits)), times=2)
        await model.holds(1)
        await anyio.to_thread.run_sync(free.set)
        await until(lambda: len(reports) > 3)
    assert (model.most, len(model.arrivals)) == (1, 2)


async def test_an_emptied_store_learns_the_slots_in_use_again(server, relay, quick_renewal):
    def flush():
        with redis.Redis("127.0.0.1", server.port) as client:
            client.script_flush()
            client.flushall()

    model = Model()
    async with calling(model) as call:
        call(model.worker(relay.url, 2), times=2)
        await model.holds(2)
        await anyio.to_thread.run_sync(flush)
        trips = relay.trips
        await until(lambda: relay.trips > trips + 3)
        call(model.worker(relay.url, 2))
        await turned_down(relay)
    assert model.most == 2


async def test_no_key_prompt_or_address_reaches_the_store(relay):
    headers = {"x-ratelimit-limit-requests": "600", "x-ratelimit-remaining-requests": "599"}
    transport = httpx.MockTransport(lambda request: completion(headers=headers))
    async with httpx.AsyncClient(transport=transport) as client:
        limits = mw.Limits(shared=relay.url)
        lm = mw.LM("vllm/m", base_url=URL, api_key="sk-key", http_client=client, limits=limits)
        await qa(lm=lm)("my-prompt")
    await until(lambda: b"599" in relay.sent.rpartition(b"header_reports")[2])
    assert [word for word in (b"sk-key", b"my-prompt", b"model.test") if word in relay.sent] == []


async def test_workers_with_the_same_fractional_rate_agree(server, caplog):
    limits = [mw.Limits(requests_per_minute=10_000 / 3, shared=server.url) for _ in range(2)]
    for each in limits * 2:
        await qa(lm=FakeLM({"answer": "a"}, limits=each))("q")
    assert warnings_in(caplog) == []
