import json
import os
import pickle
import runpy
import shlex
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import anyio
import pydantic
import pytest
import test_docs
from helpers import command, qa, use
from refund_worker import FatalTill, Till
from refund_worker import reply as pay_each_order
from test_cli import IN_A_FUNCTION, Shell

import manyways as mw
from manyways.testing import FakeLM, Fault, Simulator

pytestmark = [
    pytest.mark.ray,
    pytest.mark.timeout(300),
    # Ray's own calls block, and the command runs in this process to save a start-up.
    pytest.mark.usefixtures("may_block"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:ray"),
]

JOB = """
import os, pydantic, manyways as mw
from beside import shout

class Reply(pydantic.BaseModel):
    text: str

mw.configure(lm=mw.LM("vllm/own", base_url="{url}"))
right = lambda row, pred: pred.answer == row["label"]
ask = mw.BestOfN(mw.Predict("question -> answer"), 2, right, 1, concurrency=1)

async def solve(question):
    if question == "odd":
        raise KeyError("odd")
    answer = (await ask(question)).answer
    return mw.Prediction(answer=answer, loud=Reply(text=shout(answer)))

async def with_pid(question):
    if question == "fatal":
        os._exit(1)
    pred = await mw.Predict("question -> answer")(f"{{question}} {{os.getpid()}}")
    return mw.Prediction(answer=pred.answer.split()[0])
"""

REFUNDS = """
import manyways as mw
from refund_worker import FatalTill

tool = mw.Tool(FatalTill({folder!r}).pay, side_effects=True)
lm = mw.LM("vllm/own", base_url="{url}")
agent = mw.ReAct("question -> answer", tools=[tool], lm=lm, store={folder!r} + "/runs.sqlite")
"""


@pytest.fixture(scope="module")
def ray():
    ray = pytest.importorskip("ray", reason='Ray is missing; run: pip install ".[ray]"')
    import manyways.ray

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("OPENAI_API_KEY", "the-workers-key")
        patch.setenv("RAY_worker_niceness", "0")  # Or the tests beside these starve the workers.
        patch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)
        manyways.ray.connect(
            num_cpus=2,
            object_store_memory=100 * 2**20,
            log_to_driver=False,
            # Each process takes over a second to import Ray, so none starts before it is needed.
            _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
        )
    yield ray
    ray.shutdown()


def questions(ray, texts, blocks=None, **more):
    return ray.data.from_items(
        [{"Question": text, **more} for text in texts], override_num_blocks=blocks
    )


def by_question(dataset):
    return {row["Question"]: row for row in dataset.take_all()}


def echo(request):
    question = request.prompt.removeprefix("question: ")
    faults = {"bad": Fault("bad_request"), "locked": Fault("bad_key")}
    return faults.get(question, {"answer": question, "sizes": [1], "place": {"city": "Oslo"}})


def test_a_missing_ray_is_named():
    code = "import sys; sys.modules['ray'] = None; import manyways.ray"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[ray]"' in done.stderr


def test_an_actor_waits_out_an_outage_only_for_the_patience_that_it_was_given():
    pytest.importorskip("ray")
    from manyways._runtime.row import Row
    from manyways.ray._pool import RowActor

    use(lambda request: Fault("server_error") if request.index else {"answer": "a"}, max_retries=0)
    actor = RowActor(pickle.dumps((qa(), {}, ())), [], patience=0)
    first = anyio.run(actor.run, 0, Row(question="q"), None).failure
    second = anyio.run(actor.run, 1, Row(question="r"), None).failure
    assert first is None
    assert "after 0 s of an outage" in second.message


def test_a_private_ray_keeps_to_this_machine(ray):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    # That process asks the clouds' metadata addresses, whatever the settings.
    assert "dashboard" not in ray._private.worker._global_node.all_processes


class Place(pydantic.BaseModel):
    city: str


class Located(mw.Signature):
    question: str = mw.InputField()
    answer: str = mw.OutputField()
    sizes: list[int] = mw.OutputField()
    place: Place = mw.OutputField()


def test_results_and_errors_are_columns_of_one_type_in_every_block(ray):
    best = mw.BestOfN(mw.Predict(Located), 8, lambda row, pred: pred.answer == row["answer"], 1)
    rows = questions(ray, [None] * 32 + ["a", "bad"], blocks=1, answer="a")
    with Simulator(replies=echo) as sim, mw.context(lm=sim.lm(price=(1, 1))):
        done = mw.ray.map_rows(best, rows, concurrency=8).materialize()
    blocks = ray.get(done.to_arrow_refs())
    assert (len(blocks), blocks[0].schema) == (2, blocks[1].schema)
    good, bad, empty = map(by_question(done).get, ["a", "bad", None])
    assert (good["answer"], good["output_answer"], good["sizes"]) == ("a", "a", [1])
    assert json.loads(good["place"]) == {"city": "Oslo"}
    assert (good["reward"], good["stop_reason"], good["error"]) == (1, "threshold", None)
    assert (good["requests"], good["cost"] > 0) == (1, True)  # nothing speculative at a block's end
    assert (bad["output_answer"], bad["error"][:7], bad["requests"]) == (None, "LMError", 8)
    assert "Missing input 'question'" in empty["error"]


def test_one_quota_for_all_actors_and_rows_at_once_in_each(ray):
    async def open_gate(request):
        pids.add(request.prompt)
        await gate.wait_for(lambda: len(pids) == 2)
        return {"answer": "a"}

    async def module(question):
        await wait(str(os.getpid()))
        return mw.Prediction(answer=(await ask(question)).answer, pid=os.getpid())

    async def reply(request):
        nonlocal most
        most = max(most, sum(r.status == "open" for r in sim.requests))
        await sim.wait_for(lambda: most >= 5)
        await anyio.sleep(0.02)  # the provider's latency
        return {"answer": "a"}

    most, pids = 0, set()
    with Simulator(replies=reply) as sim, Simulator(replies=open_gate) as gate:
        ask, wait = qa(lm=sim.lm(limits=mw.Limits(5))), qa(lm=gate.lm())
        rows = questions(ray, map(str, range(192)))
        done = mw.ray.map_rows(module, rows, concurrency=16, actors=2).take_all()
    assert {(row["answer"], row["error"]) for row in done} == {("a", None)}
    assert (len({row["pid"] for row in done}), most) == (2, 5)


def test_an_actor_killed_half_way_leaves_every_row_exactly_once(ray):
    async def module(question):
        return await qa()(f"{question} {os.getpid()}")

    def reply(request):
        _, question, pid = request.prompt.split()
        if request.index == 250:
            os.kill(int(pid), signal.SIGKILL)
        return {"answer": question}

    texts = [str(n) for n in range(300)]
    with Simulator(replies=reply) as sim, mw.context(lm=sim.lm()):
        done = mw.ray.map_rows(module, questions(ray, texts), concurrency=8, actors=1).take_all()
    assert Counter((row["Question"], row["answer"]) for row in done) == {(t, t): 1 for t in texts}
    assert 300 < len(sim.requests) <= 300 + 4 * 32


@pytest.mark.release
def test_a_block_that_is_run_again_pays_nothing_twice(ray, tmp_path):
    orders = [*map(str, range(100)), "fatal", *["same"] * 99]
    tool = mw.Tool(FatalTill(tmp_path).pay, side_effects=True)
    agent = mw.ReAct("question -> answer", tools=[tool], store=tmp_path / "runs.sqlite")
    with Simulator(replies=pay_each_order) as sim, mw.context(lm=sim.lm()):
        rows = questions(ray, orders, blocks=1)
        done = mw.ray.map_rows(agent, rows, concurrency=4, actors=1).take_all()
    assert Counter(row["Question"] for row in done) == Counter(orders)
    check_payments(Till(tmp_path), [(row["Question"], row["error"]) for row in done])


def check_payments(till, rows):
    """Each row has paid once, but for the few that were cut off, which may not have paid."""
    finished = Counter(order for order, error in rows if error is None)
    stopped = Counter(order for order, error in rows if error)
    paused = "Paused: The agent is waiting for a decision on: pay (interrupted)."
    assert {error for _, error in rows} == {None, paused}
    assert finished <= till.orders() <= finished + stopped
    assert (till.orders()["fatal"], stopped["fatal"], stopped.total() <= 4) == (1, 1, True)


def test_a_block_that_kills_its_actor_is_not_tried_for_ever(ray, monkeypatch):
    monkeypatch.setattr("manyways.ray._data.TRIES", 2)
    (row,) = mw.ray.map_rows(lambda question: os._exit(1), questions(ray, "a"), actors=1).take_all()
    assert "died on each of 2 tries" in row["error"]


def test_workers_use_their_own_key_and_a_bad_one_stops_the_job(ray, monkeypatch):
    with Simulator(replies=lambda request: Fault("bad_key", "the-workers-key?")) as sim:
        monkeypatch.setenv("OPENAI_BASE_URL", sim.url)
        lm = mw.LM("m", api_key="the-drivers-key")
        with pytest.raises(Exception, match=r"AuthenticationError.*\[redacted\]\?"):
            mw.ray.map_rows(qa(lm=lm), questions(ray, "a"), actors=1).materialize()


def test_several_nodes_need_a_store_that_they_share(ray, tmp_path, monkeypatch):
    rows = questions(ray, "a")
    agent = mw.ReAct("question -> answer", tools=[mw.Tool(Till(tmp_path).pay, side_effects=True)])
    nodes = ray.nodes() * 2
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    with pytest.raises(mw.ConfigurationError, match="needs a store that they all reach"):
        mw.ray.map_rows(agent, rows)


def test_mistakes_are_named_before_anything_runs(ray):
    rows = questions(ray, "a")
    with pytest.raises(mw.InputError, match="no column 'text'"):
        mw.ray.map_rows(mw.Predict("text -> a"), rows)
    with pytest.raises(mw.InputError, match="from_items"):
        mw.ray.map_rows(qa(), [{"question": "a"}])
    with pytest.raises(mw.ConfigurationError, match="actors must be"):
        mw.ray.map_rows(qa(), rows, actors=0)
    with pytest.raises(mw.ConfigurationError, match="cannot be sent"):
        mw.ray.map_rows(qa(lm=FakeLM("")), rows)
    with mw.context(budget=mw.Budget(cost=1)), pytest.raises(mw.ConfigurationError, match="budget"):
        mw.ray.map_rows(qa(), rows)


@pytest.fixture
def shell(ray, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # stay on loopback
    shell = Shell(tmp_path)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/beside.py").write_text("def shout(text): return text.upper()")
    with shell.sim:
        (tmp_path / "code/job.py").write_text(JOB.format(url=shell.sim.url))
        yield shell


def test_the_command_writes_the_same_file_and_resumes_it(shell):
    def steady(line):
        """Without its times and random id. Whichever row ends first describes the program."""
        trace = json.loads(json.dumps(line.get("trace")), parse_float=lambda text: 0)
        return line | {"trace": trace, "seconds": 0, "id": "", "programs": {}}

    def lines():
        return [steady(line) for line in shell.lines()]

    shell.rows("a", "bad", "odd", "d")
    assert shell.run(program="code/job.py:solve")[0] == 1
    without = lines()
    (shell.folder / "out.jsonl").unlink()
    assert shell.run("--limit", "1", program="code/job.py:solve")[0] == 0
    code, output = shell.run("--ray", "--actors", "1", program="code/job.py:solve")
    assert (code, lines()) == (1, without)
    assert ("2 done (1 earlier), 2 failed" in output, "Warning" in output) == (True, False)


def test_the_command_outlives_an_actor_and_can_be_interrupted(shell):
    def on_cue(request):
        if request.index == 30:
            os.kill(int(request.prompt.split()[-1]), signal.SIGKILL)
        if request.index == 70:
            process.terminate()

    texts, shell.before_reply = [str(n) for n in range(200)], on_cue
    shell.rows(*texts)
    options = "--ray", "--actors", "2", "--concurrency", "4"
    with shell.start(*options, program="code/job.py:with_pid") as process:
        output = process.communicate()[0]
    assert (process.returncode, "Traceback" in output) == (130, False)
    assert (len(shell.lines()) > 60, {line["error"] for line in shell.lines()}) == (True, {None})
    assert shell.run(program="code/job.py:with_pid")[0] == 0
    assert (shell.answers(), len(shell.sim.requests) <= 200 + 2 * 4) == (texts, True)


def test_the_command_pays_nothing_twice_when_an_actor_is_killed(shell):
    orders = [*map(str, range(20)), "fatal", *map(str, range(20, 39))]
    shell.rows(*orders)
    with Simulator(replies=pay_each_order) as sim:
        program = REFUNDS.format(folder=str(shell.folder), url=sim.url)
        (shell.folder / "refunds.py").write_text(program)
        options = "--ray", "--actors", "1", "--concurrency", "4"
        assert shell.run(*options, program="refunds.py:agent")[0] == 1
    errors = [line["error"] for line in shell.lines()]
    check_payments(Till(shell.folder), list(zip(orders, errors, strict=True)))


def test_a_row_that_kills_its_actor_fails_alone(shell):
    shell.rows("a", "fatal", "c")
    code, output = shell.run("--ray", "--actors", "1", program="code/job.py:with_pid")
    assert (code, shell.answers(), "died on each of 4 tries" in output) == (
        1,
        ["a", None, "c"],
        True,
    )


def test_the_command_shares_a_quota_counts_throttles_and_stops_on_a_bad_key(shell):
    async def refuse_once(request):
        written.append((shell.folder / "out.jsonl").read_text().count("\n"))
        return await shell.reply(request) if request.index else Fault("rate_limit", retry_after=0)

    written = []
    shell.rows("a", "b", "locked")
    with Simulator(replies=refuse_once) as sim:
        (shell.folder / "job.py").write_text(IN_A_FUNCTION.format(url=sim.url))
        options = "--ray", "--concurrency", "1", "--rpm", "6000"
        code, output = shell.run(*options, program="job.py:solve")
    assert (code, "401" in output) == (3, True), output
    assert ("2 done" in output, ", 1 throttled" in output) == (True, True)
    assert written == [0, 0, 1, 2]  # A row with no agent has no line until it is done.
    (quota,) = {tuple(line["outputs"]["quota"]) for line in shell.lines()}
    assert quota[1] == 6000


def test_the_command_refuses_a_budget(tmp_path):
    with (shell := Shell(tmp_path)).sim:
        code, output = shell.run("--ray", "--budget-cost", "1")
    assert (code, "cannot go with --ray" in output) == (2, True)


def test_the_manuals_page(shell, monkeypatch):
    monkeypatch.chdir(shell.folder)
    monkeypatch.setattr("manyways.ray._cluster._LEAST_ROWS", 128)  # Two rows need only one actor.
    with Simulator() as sim:
        monkeypatch.setenv("OPENAI_BASE_URL", sim.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        for name, text in test_docs.FILES.items():
            Path(name).write_text(text)
        # In this process, since a new one would start Ray Data and its own actors all over again.
        for _, name, code in test_docs.blocks(test_docs.ROOT / "docs/ray.md"):
            if name:
                Path(name).write_text(code, "utf-8")
                continue
            program, *arguments = shlex.split(code)
            if program == "python":
                runpy.run_path(*arguments, run_name="__main__")
            else:
                assert (program, command(shell.folder, *arguments)[0]) == ("manyways", 0)
    assert len(sim.requests) == 4


def test_the_frozen_program_still_runs(ray):
    program = os.path.join(os.path.dirname(__file__), "frozen", "on_ray", "pipeline.py")
    assert runpy.run_path(program)["row"]["answer"] == "pass"
