"""A side effect happens once: through double clicks, kills, reruns and modules around the agent."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import command, qa
from redis_server import MISSING, PROGRAM, RedisServer
from refund_worker import FINISH, Till, reply

import manyways.blocking as mw
from manyways._agent import stores
from manyways._runtime import sqlite
from manyways.testing import FakeLM, Fault, ToolCall

FROZEN = Path(__file__).parent / "frozen"
FROZEN_CALL = "a55b5afda967a0106077b646b8b2ea93"
FROZEN_TIME = 1_798_728_723
KILLED = [-signal.SIGKILL]
NEEDS_REDIS = [pytest.mark.redis, pytest.mark.skipif(not PROGRAM, reason=MISSING)]
ORDERS = [f"order-{number}" for number in range(200)]


class Workers:
    def __init__(self, process):
        self._process = process

    def start(self, **job):
        self.send(json.dumps(job, default=str))

    def send(self, line):
        print(line, file=self._process.stdin, flush=True)

    def read(self):
        return json.loads(self._process.stdout.readline())

    def finish(self):
        """What the workers have reported, and last their exit codes."""
        reports = [self.read()]
        while not isinstance(reports[-1], list):
            reports.append(self.read())
        return reports

    def run(self, **job):
        self.start(**job)
        return self.finish()


@pytest.fixture(scope="module")
def workers():
    line = [sys.executable, "-c", "import refund_worker; refund_worker.serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=FROZEN.parent, start_new_session=True, **pipes) as process:
        yield Workers(process)
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def till(tmp_path):
    return Till(tmp_path)


@pytest.fixture
def cache():
    return Path(os.environ["MANYWAYS_CACHE_DIR"])


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=NEEDS_REDIS)])
def store(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path / "runs.sqlite"
        return
    with RedisServer() as server:
        yield server.url


def pause(function, *args):
    with pytest.raises(mw.Paused) as caught:
        function(*args)
    return caught.value


def approval(agent, question):
    """The arguments with which `resume` approves the agent's first call."""
    paused = pause(agent, question)
    return {"state": paused.state, "decisions": {paused.calls[0].id: True}}


def rows_of(orders):
    return [{"question": order} for order in orders]


def once(orders):
    return dict.fromkeys(orders, 1)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def is_after_payment(request):
    return request.messages[-1]["role"] == "tool"


def test_no_thread_can_connect_while_the_stores_file_is_being_made(till, tmp_path, monkeypatch):
    """Closing the new file would drop the locks that such a connection has taken."""

    def watched(path, *args, **options):
        if path == store:
            with ThreadPoolExecutor(1) as pool:
                is_free = pool.submit(try_to_lock).result()
            seen.append(is_free)
        return real_open(path, *args, **options)

    def try_to_lock():
        is_free = sqlite._lock.acquire(blocking=False)
        if is_free:
            sqlite._lock.release()
        return is_free

    store = tmp_path / "runs.sqlite"
    seen = []
    real_open = os.open
    monkeypatch.setattr(os, "open", watched)
    agent = till.agent(approval=True, store=store)
    agent.resume(**approval(agent, "A"))
    assert seen == [False]


@pytest.mark.slow
def test_twenty_approvals_over_two_workers_pay_once(workers, till, store, tmp_path):
    agent = till.agent(approval=True, store=store)
    click = approval(agent, "A")
    job = {"folder": tmp_path, "store": store, "workers": 2, "clicks": 10, **click}
    workers.start(hold="before paying", **job)
    assert Counter(workers.read() for _ in range(20)) == {"before paying": 1, "InProgress": 19}
    workers.send("")
    assert workers.finish() == ["done", [0, 0]]
    *late, codes = workers.run(**job)
    assert (len(late), set(late) - {"InProgress"}, codes) == (20, {"done"}, [0, 0])
    assert agent.resume(**click).answer == "done"
    assert till.payments() == [("A", *click["decisions"])]


@pytest.mark.slow
def test_a_resumed_run_killed_at_every_step(workers, tmp_path):
    outcomes = set()
    for number in itertools.count(1):
        folder = tmp_path / str(number)
        folder.mkdir()
        till = Till(folder)
        agent = till.agent(approval=True, store=folder / "runs.sqlite")
        click = approval(agent, "A")
        *reports, codes = workers.run(folder=folder, store=agent.store, die_at=number, **click)
        if codes != KILLED:
            break
        paid = len(till.payments())
        outcome = "done"
        try:
            pred = agent.resume(**click)
        except mw.Paused as paused:
            [call] = paused.calls
            outcome = "interrupted" if call.interrupted else "waiting"
            # A person looks at the books, and approves the call only if it is not there.
            pred = agent.resume(paused.state, {call.id: not paid})
        assert pred.answer == "done"
        assert till.payments() == [("A", *click["decisions"])]
        outcomes.add((reports[0], paid, outcome))
    assert (reports, codes) == (["done"], [0])
    assert outcomes == {
        ("write", 0, "done"),
        ("before paying", 0, "interrupted"),
        ("after paying", 1, "interrupted"),
        ("write", 1, "interrupted"),
        ("later request", 1, "done"),
        ("write", 1, "done"),
    }


@pytest.mark.parametrize("store", [pytest.param("redis", marks=NEEDS_REDIS)], indirect=True)
def test_a_killed_worker_holds_a_run_in_redis_until_its_lease_ends(workers, till, store, tmp_path):
    import redis

    agent = till.agent(approval=True, store=store)
    click = approval(agent, "A")
    job = {"folder": tmp_path, "store": store, "only": "later request", "die_at": 1}
    assert workers.run(**job, **click) == ["later request", KILLED]
    with redis.Redis.from_url(store) as client:
        [key] = client.keys()
        assert 29 < client.ttl(key) / 86400 <= 30
        client.hincrby(key, "lease", 600)  # However slow this machine is, the lease still runs.
        with pytest.raises(mw.InProgress):
            agent.resume(**click)
        client.hincrby(key, "lease", -606)
    assert (agent.resume(**click).answer, till.orders()) == ("done", once("A"))


@pytest.mark.parametrize("store", [pytest.param("redis", marks=NEEDS_REDIS)], indirect=True)
def test_a_row_waits_for_a_killed_workers_lease(workers, till, store, tmp_path):
    import redis

    job = {"folder": tmp_path, "store": store, "rows": rows_of("A")}
    assert workers.run(only="later request", die_at=1, **job) == ["later request", KILLED]
    with redis.Redis.from_url(store) as client:
        [key] = client.keys()
        client.hset(key, "lease", client.time()[0] + 1)
    assert workers.run(**job) == [[0]]
    [line] = lines_of(tmp_path / "out.jsonl")
    assert (line["error"], till.orders()) == (None, once("A"))


@pytest.mark.slow
def test_a_batch_killed_at_every_step(workers, till, tmp_path):
    job = {"folder": tmp_path, "store": tmp_path / "runs.sqlite", "rows": rows_of(ORDERS)}
    kills = [(name, 15) for name in ("first request", "before paying", "after paying")]
    kills += [("later request", 15), *(("write", number) for number in range(40, 46))]
    for name, number in kills:
        assert workers.run(only=name, die_at=number, **job) == [name, KILLED]
    assert workers.run(**job) == [[0]]
    paid = till.orders()
    decisions = {}
    for line in lines_of(tmp_path / "out.jsonl"):
        order = ORDERS[line["index"]]
        if "paused" in line:
            [call] = line["paused"]["calls"]
            assert (call["interrupted"], paid[order] <= 1) == (True, True)
            decisions[call["id"]] = not paid[order]
        else:
            assert (line["outputs"], paid[order]) == ({"answer": "done"}, 1)
    assert set(decisions.values()) == {True, False}
    assert len(decisions) <= 4 * len(kills)  # Only the rows in flight can be interrupted.
    assert workers.run(decisions=decisions, **job) == [[0]]
    assert [line["error"] for line in lines_of(tmp_path / "out.jsonl")] == [None] * 200
    assert till.orders() == once(ORDERS)


@pytest.mark.parametrize("loses_store", [False, True])
def test_a_batch_rerun_after_an_outage(till, tmp_path, loses_store):
    def down(request):
        return Fault("server_error") if is_after_payment(request) else reply(request)

    rows = rows_of(ORDERS[:10])
    options = {"checkpoint": tmp_path / "out.jsonl", "patience": 0}
    with contextlib.suppress(mw.LMError):
        mw.batch(till.agent(replies=down), rows, **options)
    assert till.payments()
    agent = till.agent(store=tmp_path / "empty.sqlite" if loses_store else None)
    results = mw.batch(agent, rows, **options)
    assert [result.prediction.answer for result in results] == ["done"] * 10
    assert till.orders() == once(ORDERS[:10])


def test_a_batch_rerun_after_each_budget_stop_with_its_rows_in_a_new_order(till, tmp_path):
    rows = rows_of(f"{order}a {order}b" for order in ORDERS[:10])
    paid = []
    for _ in range(20):
        with contextlib.suppress(mw.BudgetExceeded), mw.context(budget=mw.Budget(requests=8)):
            mw.batch(till.agent(), rows, concurrency=4, checkpoint=tmp_path / "out.jsonl")
        paid.append(len(till.payments()))
        rows = rows[:0:-1] + rows[:1]
    assert 0 < paid[0] < 20
    assert till.orders() == once(order + part for order in ORDERS[:10] for part in "ab")


def test_a_row_that_was_cut_off_keeps_its_call_id(till, tmp_path):
    class CutOff(Till):
        def pay(self, order: str):
            super().pay(order)
            if len(self.payments()) <= 2:
                raise mw.Abort("No word from the bank.")

    agent = CutOff(tmp_path).agent()
    options = {"checkpoint": tmp_path / "out.jsonl", "concurrency": 1}
    mw.batch(agent, rows_of("A"), **options)
    [(_, call_id)] = till.payments()
    [result] = mw.batch(agent, rows_of("A"), **options)
    assert [(call.id, call.interrupted) for call in result.error.calls] == [(call_id, True)]
    # One approval is one try, however often the command that holds it is run.
    for _ in range(3):
        [result] = mw.batch(agent, rows_of("A"), decisions={call_id: True}, **options)
    assert (till.payments(), type(result.error)) == ([("A", call_id)] * 2, mw.Paused)
    agent.resume(result.error.state, {call_id: True})
    [result] = mw.batch(agent, rows_of("A"), **options)
    assert (till.payments(), result.prediction.answer) == ([("A", call_id)] * 3, "done")


def test_decisions_reach_paused_rows_that_have_moved(till, tmp_path):
    agent = till.agent(approval=True)
    path = tmp_path / "out.jsonl"
    results = mw.batch(agent, rows_of("AABC"), checkpoint=path)
    first, twin, declined, waiting = (result.error.calls[0].id for result in results)
    decisions = {first: True, twin: True, declined: "No."}
    for _ in range(2):
        results = mw.batch(agent, rows_of("NCBAA"), checkpoint=path, decisions=decisions)
        assert sorted(till.payments()) == sorted([("A", first), ("A", twin)])
    assert results[1].error.calls[0].id == waiting
    assert [(r.prediction.answer, r.restored) for r in results[2:]] == [("done", True)] * 3
    with pytest.raises(mw.ConfigurationError, match="needs the checkpoint"):
        mw.batch(agent, rows_of("A"), decisions=decisions)


def test_a_changed_program_does_not_redo_a_row_that_has_paid(till, tmp_path):
    options = {"checkpoint": tmp_path / "out.jsonl", "on_change": "redo"}
    mw.batch(till.agent(), rows_of("A"), **options)
    with pytest.warns(UserWarning, match="not run again"):
        mw.batch(till.agent(instructions="Be brief."), rows_of("AB"), **options)
    assert till.orders() == once("AB")


def test_the_command_approves_and_declines(till, tmp_path):
    (tmp_path / "in.csv").write_text("question\nA\nB\n")
    (tmp_path / "job.py").write_text(
        "from refund_worker import Till\nagent = Till('.').agent(approval=True)\n"
    )
    arguments = "batch", "job.py:agent", "in.csv", "-o", "out.jsonl"
    code, output = command(tmp_path, *arguments)
    lines = sorted(lines_of(tmp_path / "out.jsonl"), key=lambda line: line["index"])
    yes, no = (line["paused"]["calls"][0]["id"] for line in lines)
    assert (code, f'{yes}: pay {{"order": "A"}}' in output) == (1, True)
    for _ in range(2):
        code, output = command(tmp_path, *arguments, "--approve", yes, "--decline", no)
        assert (code, "2 done" in output, till.payments()) == (0, True, [("A", yes)])


def test_the_first_decision_stands(till):
    agent = till.agent(approval=True)
    paused = pause(agent, "A")
    for decision in False, True:
        pred = agent.resume(paused.state, {paused.calls[0].id: decision})
        assert "declined" in mw.details(pred).trajectory[0].observation
    assert (till.payments(), len(agent.lm.requests)) == ([], 2)


def test_a_store_that_cannot_be_written_is_an_error_before_the_tool_runs(till, tmp_path):
    (tmp_path / "file").write_text("Neither a folder nor a database.")
    for place in tmp_path / "file" / "runs.sqlite", tmp_path / "file":
        agent = till.agent(approval=True, store=place)
        with pytest.raises(mw.ConfigurationError, match="Cannot keep the agent's run in"):
            agent.resume(**approval(agent, "A"))
        with pytest.raises(mw.ConfigurationError, match="Cannot keep the agent's run in"):
            mw.batch(till.agent(store=place), rows_of("B"), checkpoint=tmp_path / "out.jsonl")
    assert till.payments() == []


def test_threads_that_open_a_store_together_get_the_same_one(tmp_path, monkeypatch):
    def slowly(path):
        both.wait()
        return object()

    both = threading.Barrier(2)
    monkeypatch.setattr(stores, "SQLiteStore", slowly)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(stores.open_store, [str(tmp_path / "runs.sqlite")] * 2)
    assert first is second


def test_nothing_is_stored_without_need(till, tmp_path, cache):
    assert till.agent()("A").answer == "done"
    script = [ToolCall("pay", {"order": "B"}), Fault("bad_request"), FINISH, FINISH]
    reader = mw.ReAct("question -> answer", tools=[till.pay], lm=FakeLM(script))
    [failed] = mw.batch(reader, rows_of("B"), checkpoint=tmp_path / "out.jsonl")
    assert reader.resume(mw.details(failed.error).state).answer == "done"
    mw.batch(reader, rows_of("B"), checkpoint=tmp_path / "out.jsonl")
    assert (till.orders(), list(cache.glob("*"))) == (once("AB"), [])


def test_the_default_store_is_for_its_owner_only(till, cache):
    agent = till.agent(approval=True)
    agent.resume(**approval(agent, "A"))
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in cache.rglob("*")}
    assert (modes["runs.sqlite"], modes["runs.sqlite-wal"]) == (0o600, 0o600)
    assert set(modes.values()) == {0o600, 0o700}


def test_runs_are_pruned_after_thirty_days(till, cache, monkeypatch):
    agent = till.agent(approval=True)
    start = time.time()
    for days, order in (0, "oldest"), (2, "recent"), (31, "newest"):
        monkeypatch.setattr(time, "time", lambda days=days: start + days * 86400)
        agent.resume(**approval(agent, order))
    with contextlib.closing(sqlite3.connect(cache / "runs.sqlite")) as db:
        kept = "".join(db.iterdump())
    assert [order in kept for order in till.orders()] == [False, True, True]


def fails_once_after_paying():
    faults = [Fault("bad_request")]
    return lambda request: faults.pop() if faults and is_after_payment(request) else reply(request)


def test_a_cascade_never_goes_past_a_payment(till):
    with pytest.raises(mw.ConfigurationError, match="More than one stage has side effects"):
        mw.Cascade([till.agent(), till.agent()], accept=lambda args, pred: False)

    def cascade(agent):  # A function hides the agent's tools from that check.
        stages = [lambda question: agent(question), qa(lm=FakeLM({"answer": "later"}))]
        return mw.Cascade(stages, accept=lambda args, pred: False)

    assert cascade(till.agent())("A").answer == "done"
    with pytest.raises(mw.LMError):
        cascade(till.agent(replies=fails_once_after_paying()))("B")
    assert till.orders() == once("AB")


def test_an_outer_agent_does_not_start_over_an_inner_one_that_paid_and_failed(till):
    def insist(request):
        has_answer = is_after_payment(request) and "done" in request.messages[-1]["content"]
        return FINISH if has_answer else ToolCall("billing", {"question": "A"})

    billing = mw.Tool(till.agent(replies=fails_once_after_paying()), name="billing")
    outer = mw.ReAct("question -> answer", tools=[billing], lm=FakeLM(insist))
    with pytest.raises(mw.LMError) as caught:
        outer("Refund A.")
    for _ in range(2):
        assert outer.resume(mw.details(caught.value).state).answer == "done"
    assert till.orders() == once("A")


def frozen_state():
    """It has paid A, and waits for a decision on B."""
    return json.loads((FROZEN / "agent-state-v2.json").read_text("utf-8"))


def test_the_frozen_state_of_version_2_resumes(till):
    agent = till.agent(approval=True)
    [call] = pause(agent.resume, frozen_state()).calls
    assert (call.id, call.args) == (FROZEN_CALL, {"order": "B"})
    pred = agent.resume(frozen_state(), {FROZEN_CALL: True})
    assert (pred.answer, till.payments()) == ("done", [("B", FROZEN_CALL)])
    assert [step.observation for step in mw.details(pred).trajectory[:2]] == ["Paid."] * 2


def test_the_frozen_store_of_format_1_knows_what_that_state_went_on_to_do(
    till, tmp_path, monkeypatch
):
    monkeypatch.setattr(time, "time", lambda: FROZEN_TIME)  # Or the run would be pruned.
    agent = till.agent(approval=True, store=shutil.copy(FROZEN / "runs-v1.sqlite", tmp_path))
    pred = agent.resume(frozen_state(), {FROZEN_CALL: True})
    assert (pred.answer, till.payments(), agent.lm.requests) == ("done", [], [])
