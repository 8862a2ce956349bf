import contextlib
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from helpers import as_number, qa, use

import manyways as mw
from manyways.testing import FakeLM, Fault, ToolCall


def counting(request):
    return {"answer": str(request.index)}


@pytest.fixture(params=["memory", "sqlite"])
def cache(request, tmp_path):
    return request.param == "memory" or tmp_path / "new" / "cache.db"


async def test_a_hit_is_free_and_anything_that_differs_misses(cache):
    use(counting, cache=cache)
    first, again = await qa()("a"), await qa()("a")
    assert (first, mw.details(again).usage) == (again, mw.Usage(cost=0.0))
    assert mw.details(again).calls[0].cached
    others = [await qa()("b"), await qa(top_p=0.5)("a"), await qa(instructions="x")("a")]
    with mw.context(cache=False):
        others.append(await qa()("a"))
    assert [pred.answer for pred in others] == ["1", "2", "3", "4"]
    assert await qa()("a") == first


async def test_nested_attempts_stay_apart(cache):
    lm = use(counting, cache=cache)
    best = mw.BestOfN(mw.BestOfN(qa(), 3, as_number), 3, as_number)
    assert (await best("q")).answer == (await best("q")).answer == "8"
    assert len(lm.requests) == 9


async def test_failures_and_bad_replies_are_not_kept(cache):
    lm = use([Fault("bad_request"), "oops", "oops", "oops", {"answer": "good"}], cache=cache)
    for kind in mw.LMError, mw.ParseError:
        with pytest.raises(kind):
            await qa()("q")
    assert (await qa()("q")).answer == (await qa()("q")).answer == "good"
    assert len(lm.requests) == 5


async def test_an_agent_replays_from_the_cache_but_not_its_mistakes(cache):
    def add(a: int):
        return a + 1

    steps = [ToolCall("add", {"a": 1}), ToolCall("finish", {"answer": "2"})]
    lm = use([ToolCall("add", "{"), steps[1], *steps], cache=cache)
    for _ in range(3):
        await mw.ReAct("q -> answer", tools=[add])("q")
    assert len(lm.requests) == 4


async def test_the_oldest_replies_go_past_the_size_limit(cache):
    lm = use({"answer": "x" * 10_000}, cache=cache, cache_bytes=200_000)
    for question in [*range(40), 39, 0]:
        await qa()(str(question))
    assert len(lm.requests) == 41
    if cache is not True:
        with contextlib.closing(sqlite3.connect(cache)) as db:
            assert db.execute("PRAGMA page_count").fetchone()[0] * 4096 < 250_000


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_locked_file_does_not_stall_the_loop(tmp_path, anyio_backend):
    lm = use(counting, cache=tmp_path / "c.db")
    await qa()("a")
    with contextlib.closing(sqlite3.connect(tmp_path / "c.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        async with anyio.create_task_group() as group:
            group.start_soon(qa(), "b")
            while [request.status for request in lm.requests] != ["answered"] * 2:
                await anyio.wait_all_tasks_blocked()
            await anyio.wait_all_tasks_blocked()
            other.rollback()  # only a loop that still runs gets here in time
    assert mw.details(await qa()("b")).calls[0].cached


def test_files_that_are_not_ours_are_left_alone(tmp_path):
    (tmp_path / "notes").write_text("my notes, not a database")
    qa(lm=FakeLM(counting, cache=tmp_path / "newer")).sync("q")
    for name, statement in ("other", "CREATE TABLE t (x)"), ("newer", "PRAGMA user_version = 99"):
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as db:
            db.execute(statement)
            db.execute("PRAGMA wal_checkpoint")
    for name, cause in (
        ("notes", "Cannot open"),
        ("other", "not a manyways"),
        ("newer", "format 99"),
    ):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(mw.ConfigurationError, match=cause):
            qa(lm=FakeLM([], cache=tmp_path / name)).sync("q")
        assert (tmp_path / name).read_bytes() == before


WRITER = """
import itertools, sys, manyways as mw
from manyways.testing import FakeLM
ask = mw.Predict("question -> answer", lm=FakeLM(lambda r: {"answer": r.prompt}, cache=sys.argv[1]))
for i in itertools.count():
    ask.sync(f"{sys.argv[2]}-{i}")
    print(f"{sys.argv[2]}-{i}", flush=True)
"""


@pytest.mark.slow
def test_several_processes_and_kill_9(tmp_path):
    path, reported = tmp_path / "c.db", []
    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, "-c", WRITER, path, name] for name in "abc")
        writers = [subprocess.Popen(c, stdout=subprocess.PIPE, text=True) for c in commands]
        for writer in writers:
            stack.enter_context(writer)
            stack.callback(writer.kill)
        for writer in writers:
            reported += [writer.stdout.readline().strip() for _ in range(40)]
    ask = qa(lm=FakeLM([], cache=path))
    assert [ask.sync(q).answer for q in reported] == [f"question: {q}" for q in reported]


def test_the_frozen_sample_of_format_1_opens_whole(tmp_path):
    path = shutil.copy(Path(__file__).parent / "frozen" / "cache-v1.sqlite", tmp_path)
    use([], cache=path)
    assert qa().sync("What is the capital of Belgium?").answer == "Brussels"
    assert mw.BestOfN(qa(), 2, as_number, concurrency=1).sync("Pick a number.").answer == "7"
    agent = mw.ReAct("question -> answer", tools=[mw.Tool(lambda city: "rain", name="weather")])
    assert agent.sync("Is Oslo wet?").answer == "yes"


async def test_a_cache_that_is_turned_on_later_keeps_to_the_size_that_was_given():
    lm = use({"answer": "longer than the cache"}, cache_bytes=10)
    lm.update(cache=True)
    await qa()("Q")
    await qa()("Q")
    assert len(lm.requests) == 2
    with pytest.raises(mw.ConfigurationError, match=r"limits must be mw\.Limits"):
        lm.update(limits=5)


FORKS = """
import os, sys, threading
import manyways as mw
from manyways.testing import FakeLM

ask = mw.Predict("question -> answer", lm=FakeLM({"answer": "ok"}, cache=sys.argv[1]))
ask.sync("first")


def keep_writing():
    for number in range(10**9):
        ask.sync(str(number))


threading.Thread(target=keep_writing, daemon=True).start()
for number in range(15):
    if not (child := os.fork()):
        os._exit(ask.sync(f"child {number}").answer != "ok")
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""


@pytest.mark.slow
def test_a_fork_while_another_thread_uses_the_cache(tmp_path):
    subprocess.run([sys.executable, "-c", FORKS, tmp_path / "cache.sqlite"], check=True, timeout=60)
