import contextlib
import csv
import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import threading
from functools import partial

import anyio
import pyarrow.parquet
import pytest
from helpers import command

import manyways as mw
from manyways.testing import Confident, FakeLM, Fault, Simulator

SIGNATURE = "question -> answer"
PROGRAM = """
import manyways as mw

mw.configure(lm=mw.LM("vllm/own", base_url="{url}"))
ask = mw.Predict("question -> answer")
# One at a time, or a race would decide which attempt is cached, and which wins on a rerun.
solve = mw.BestOfN(ask, 2, lambda a, p: p.answer == a["label"], 1, concurrency=1)
"""


class Shell:
    def __init__(self, folder):
        self.folder, self.sim = folder, Simulator(replies=self.reply)
        self.before_reply = lambda request: None

    async def reply(self, request):
        self.before_reply(request)
        question = request.prompt.removeprefix("question: ")
        if question == "hang":
            await anyio.sleep_forever()
        faults = {"bad": Fault("bad_request"), "locked": Fault("bad_key")}
        return faults.get(question, {"reasoning": "r", "answer": question, "passes": True})

    def rows(self, *questions):
        with (self.folder / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["Question", "label"], *([q, q] for q in questions)])

    def arguments(self, options, program):
        model = ["--model", "vllm/m", "--base-url", self.sim.url] if "->" in program else []
        return ["batch", program, "in.csv", "-o", "out.jsonl", *model, *options]

    def start(self, *options, program=SIGNATURE, launch=("-m", "manyways"), **popen):
        line = [sys.executable, *launch, *self.arguments(options, program)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(line, cwd=self.folder, **pipes | popen)

    def run(self, *options, program=SIGNATURE):
        return command(self.folder, *self.arguments(options, program))

    def spawn(self, *options, **how):
        with self.start(*options, **how) as process:
            output = process.communicate()[0]
        assert "Traceback" not in output
        return process.returncode, output

    def lines(self):
        text = (self.folder / "out.jsonl").read_text("utf-8")
        return sorted(map(json.loads, text.splitlines()), key=lambda line: line["index"])

    def answers(self):
        return [line["outputs"] and line["outputs"]["answer"] for line in self.lines()]


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.rows("a", "b", "c")
    with shell.sim:
        (tmp_path / "job.py").write_text(PROGRAM.format(url=shell.sim.url))
        yield shell


@pytest.mark.parametrize("program", ["job.py:solve", "job:solve"])
def test_a_program_with_limit_resume_and_restart(program, shell):
    assert shell.run("--limit", "2", "--rpm", "6000", program=program)[0] == 0
    assert shell.answers() == ["a", "b"]
    code, output = shell.run("--cache", "c.db", program=program)
    assert (code, "3 done (2 earlier), 0 failed, 100% passed" in output) == (0, True)
    line = shell.lines()[2]
    assert (line["inputs"], line["reward"]) == ({"question": "c", "label": "c"}, 1)
    assert (line["stop_reason"], line["error"]) == ("threshold", None)
    code, output = shell.run("--restart", "--cache", "c.db", program=program)
    assert (code, "3 done, 0 failed" in output, shell.answers()) == (0, True, ["a", "b", "c"])
    assert shell.lines()[2]["usage"]["prompt_tokens"] == 0


@pytest.mark.parametrize(
    ("options", "stop_reason"),
    [
        (["--strategy", "vote", "-n", "5"], "agreement"),
        (["--strategy", "compare", "-n", "2"], "finished"),
        (["--strategy", "best-of-n", "--match", "label"], "threshold"),
        (["--strategy", "refine", "--judge", "is polite"], "threshold"),
    ],
)
def test_a_signature_and_a_strategy(options, stop_reason, shell):
    assert shell.run(*options, "--quiet") == (0, "")
    assert [line["stop_reason"] for line in shell.lines()] == [stop_reason] * 3


def test_the_judge_is_mw_judge_and_sees_no_other_column(shell):
    def reply(request):
        return {"reasoning": "r", "answer": "Hm.", "passes": False, "reason": "It is curt."}

    options = "--strategy", "best-of-n", "-n", "1", "--judge", "It is kind."
    run_on(shell, "question,label\nWhy?,hidden\n", reply, SIGNATURE, *options)
    assert shell.lines()[0]["attempts"][0]["feedback"] == "Not met: It is kind. It is curt."
    judge = mw.Judge("It is kind.", lm=(lm := FakeLM(reply)))
    anyio.run(judge, {"question": "Why?"}, mw.Prediction(reasoning="r", answer="Hm."))
    assert shell.sim.requests[1].prompt == lm.requests[0].prompt


def test_failed_rows_and_faults(shell):
    shell.rows("a", "bad")
    with (shell.folder / "in.csv").open("a") as file:
        file.write("too,many,cells\nd,d\n")
    code, output = shell.run()
    assert (code, shell.answers(), "line 4" in output) == (1, ["a", None, None, "d"], True)
    shell.rows("a", "locked")
    code, output = shell.run()
    assert (code, "401" in output) == (3, True)
    shell.rows("a", "b")
    assert (shell.run()[0], shell.answers()) == (0, ["a", "b"])


@pytest.mark.slow
def test_on_a_terminal_a_failure_is_written_above_the_bar(shell, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    shell.rows("bad")
    ours, theirs = os.openpty()
    with shell.start(stderr=theirs), open(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal ends
            while piece := screen.read(4096):
                shown += piece
    assert b"\x1b[2KRow 0 failed" in shown  # the bar was erased first


def test_a_budget_stops_the_run_and_the_next_one_goes_on(shell):
    shell.rows(*range(30))
    assert shell.run("--budget-requests", "20", "--concurrency", "2")[0] == 4
    assert 20 < len(shell.lines()) < 26
    assert shell.run("--budget-requests", "20")[0] == 0
    assert (shell.answers(), len(shell.sim.requests)) == ([str(n) for n in range(30)], 30)


@pytest.mark.parametrize(("second", "options"), [("y", ["--budget-requests", "1"]), ("locked", [])])
def test_the_export_of_a_stopped_run_has_todays_rows_and_no_others(second, options, shell):
    shell.rows(*"abcde")
    shell.run()
    shell.rows("x", second, "c", "z", "w", "v")
    assert shell.run("--concurrency", "1", "--export", "out.csv", *options)[0] in (3, 4)
    with (shell.folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["Question"] for row in rows] == ["x", second, "c", "z", "w", "v"]
    assert [row["answer"] for row in rows] == ["x", "", "c", "", "", ""]
    assert [row["error"] for row in rows[-2:]] == ["Not run yet."] * 2


def test_export_only_sends_nothing(shell):
    options = "--export", "out.csv", "--export-only"
    assert shell.run(*options)[0] == 2
    shell.run("--limit", "1")
    assert (shell.run(*options), len(shell.sim.requests)) == ((0, ""), 1)
    with (shell.folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["answer"] for row in csv.DictReader(file)] == ["a", "", ""]


HOLDER = """
import manyways as mw

places = "default", "critic", "tool", "attribute", "own_strategy"
lms = {{p: mw.LM(f"vllm/{{p}}", base_url="{url}", price=(0, 1), max_tokens=100) for p in places}}
lms["critic"] = mw.LM("vllm/critic", base_url="{url}", price=(0, 1000))
mw.configure(lm=lms["default"])


def ask(place=None):
    return mw.Predict("question -> answer", lm=lms.get(place))


class Holder(mw.Module):
    def __init__(self):
        self.refine = refine
        self.agent = mw.ReAct("question -> answer", tools=[mw.Tool(ask("tool"), name="ask")])
        self.attempts = mw.Attempts(ask("own_strategy"), 2)
        self.models = {{"spare": [lms["attribute"]]}}
        self.itself = self

    async def forward(self, question):
        with mw.context(lm=self.models["spare"][0]):
            await ask()(question)
        return mw.Prediction(rpm=[lm.limits.requests_per_minute for lm in lms.values()])


refine = mw.Refine(ask(), 2, lambda args, pred: 0, 1, feedback_lm=lms["critic"])
solve = Holder()
"""


def test_limits_and_the_cache_reach_every_model_that_a_program_holds(shell):
    (shell.folder / "job.py").write_text(HOLDER.format(url=shell.sim.url))
    for _ in range(2):
        options = "--rpm", "6000", "--cache", "c.db", "--restart"
        assert shell.run(*options, program="job.py:solve")[0] == 0
        assert shell.lines()[0]["outputs"]["rpm"] == [6000] * 5
    assert [request.body["model"] for request in shell.sim.requests] == ["attribute"] * 3


def test_a_dry_run_allows_for_a_dearer_feedback_model(shell):
    (shell.folder / "job.py").write_text(HOLDER.format(url=shell.sim.url))
    output = shell.run("--dry-run", program="job.py:refine")[1]
    assert ("At most 18 requests" in output, "$1.80" in output) == (True, True)


def test_a_program_that_brings_its_own_model_is_not_judged_by_its_repr(shell):
    own = f"""
import manyways as mw

class Own(mw.Module):
    async def forward(self, question):
        return await mw.Predict("question -> answer", lm=lm)(question)

    def __repr__(self):
        return "Own(question -> answer)"

lm, solve = mw.LM("vllm/own", base_url="{shell.sim.url}"), Own()
"""
    (shell.folder / "job.py").write_text(own)
    assert (shell.run(program="job.py:solve")[0], shell.answers()) == (0, ["a", "b", "c"])


def test_a_dry_run_sends_and_writes_nothing(shell):
    options = [
        "--dry-run",
        "--strategy",
        "vote",
        "-n",
        "3",
        "--price",
        "0",
        "1000",
        "--param",
        "max_tokens=100",
    ]
    code, output = shell.run(*options)
    assert (code, shell.sim.requests, list(shell.folder.glob("out*"))) == (0, [], [])
    for words in "Rows to run: 3", "--- user\nquestion: a", "At most 18 requests", "$1.80":
        assert words in output


def test_a_column_mapping_and_exports(shell):
    shell.rows("=1+1", "-5", "é,x")
    options = ["--map", "question=label", "--export", "out.csv", "--export", "out.parquet"]
    assert shell.run(*options)[0] == 0
    with (shell.folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["index"], row["answer"]) for row in rows] == [
        ("0", "'=1+1"),
        ("1", "-5"),
        ("2", "é,x"),
    ]
    table = pyarrow.parquet.read_table(shell.folder / "out.parquet").to_pydict()
    assert (table["answer"], table["index"]) == (["=1+1", "-5", "é,x"], [0, 1, 2])


@pytest.mark.parametrize(
    ("program", "options", "words"),
    [
        ("text -> a", [], "no column 'text'"),
        ("text -> a", ["--map", "text=lable"], "Did you mean 'label'"),
        (SIGNATURE, ["--map", "q=label"], "no input 'q'"),
        (SIGNATURE, ["--strategy", "best-of-n"], "--match"),
        (SIGNATURE, ["-o", "in.csv"], "JSON lines"),
        (SIGNATURE, ["--export", "in.csv"], "is the input"),
        (SIGNATURE, ["--budget-cost", "1"], "price"),
        (SIGNATURE, ["--by", "field"], "--strategy vote"),
        (SIGNATURE, ["--escalate", "large"], "Add --logprobs"),
        (SIGNATURE, ["--accept", "0.5"], "goes with --escalate"),
        ("question ->", [], "no output"),
        ("job.py:solv", [], "Did you mean 'solve'"),
        ("job.py", [], "FILE.py:NAME"),
        ("nothing.here:solve", [], "No module named"),
    ],
)
def test_mistakes_exit_with_2(program, options, words, shell):
    code, output = shell.run(*options, program=program)
    assert (code, words in output, shell.sim.requests) == (2, True, [])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interruption_keeps_the_finished_rows(stop, shell):
    shell.rows("a", "hang")
    in_the_background = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    short_grace = "import manyways._datasets.runner as runner; runner.GRACE_SECONDS = 0.2"
    launch = "-c", f"{short_grace}; from manyways._cli.main import main; main()"
    with shell.start("--concurrency", "1", launch=launch, preexec_fn=in_the_background) as process:
        anyio.run(shell.sim.wait_for, lambda: len(shell.sim.requests) == 2)
        process.send_signal(stop)
        output = process.communicate()[0]
    assert (process.returncode, shell.answers(), "Traceback" in output) == (130, ["a"], False)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_it_resumes(shell):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    shell.rows(*range(20))
    code, output = shell.spawn("--concurrency", "1", preexec_fn=fill_the_disk)
    assert (code, "Cannot write" in output, 0 < len(shell.lines()) < 20) == (3, True, True)
    assert shell.run()[0] == 0
    assert (shell.answers(), len(shell.sim.requests)) == ([str(n) for n in range(20)], 21)


@pytest.mark.slow
def test_killed_again_and_again_until_the_output_is_whole(shell):
    def kill_on_cue(request):
        if request.index == cue:
            threading.Timer(chance.uniform(0, 0.01), process.kill).start()

    shell.rows(*range(160))
    chance, kills, shell.before_reply = random.Random(0), 0, kill_on_cue
    while True:
        cue = len(shell.sim.requests) + chance.randrange(20, 50)
        with shell.start("--concurrency", "8") as process:
            process.communicate()
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL
        kills += 1
    assert (shell.answers(), kills > 1) == ([str(n) for n in range(160)], True)
    assert len(shell.sim.requests) - 160 <= 8 * kills


@pytest.mark.slow
def test_sigterm_waits_for_the_replies_that_are_paid_for(shell):
    async def reply(request):
        await anyio.to_thread.run_sync(told.wait)
        return {"answer": "kept"}

    told = threading.Event()
    with Simulator(replies=reply) as shell.sim, shell.start("--concurrency", "2") as process:
        anyio.run(shell.sim.wait_for, lambda: len(shell.sim.requests) == 2)
        process.send_signal(signal.SIGTERM)
        assert any("Stopping" in line for line in process.stdout)
        told.set()
        output = process.stdout.read()
    assert (process.returncode, shell.answers()) == (130, ["kept"] * 2)
    assert (" 2 requests" in output, len(shell.sim.requests)) == (True, 2)


def test_a_changed_program_stops_the_command_until_it_is_told_what_to_do(shell):
    shell.rows("a")
    shell.run()
    shell.rows("a", "b")
    changed = "--instructions", "Be brief."
    for more in (), ("--dry-run",):
        code, said = shell.run(*changed, *more)
        assert (code, "the instructions of Predict" in said) == (2, True)
    assert "Rows to run: 2" in shell.run(*changed, "--dry-run", "--on-change", "redo")[1]
    assert shell.run(*changed, "--on-change", "keep", "--export", "out.csv")[0] == 0
    assert len({row["program"] for row in exported(shell)}) == len(shell.sim.requests) == 2
    assert shell.run(*changed, "--on-change", "redo", "--export", "out.csv")[0] == 0
    assert ("program" in exported(shell)[0], len(shell.sim.requests)) == (False, 3)


def exported(shell):
    with (shell.folder / "out.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_dry_run_and_an_export_know_moved_and_cached_rows(shell):
    options = "--cache", "cache.db", "--price", "1", "1"
    shell.rows("c")
    shell.run(*options)
    (shell.folder / "out.jsonl").unlink()
    shell.rows("a", "b")
    shell.run(*options)
    shell.rows("new", "c", "b", "a")
    assert "cache answers: 1\nRows to run: 1" in shell.run(*options, "--dry-run")[1]
    assert shell.run(*options, "--export-only", "--export", "out.csv")[0] == 0
    found = [(row["answer"], float(row["cost"] or 0) > 0) for row in exported(shell)]
    assert found == [("", False), ("c", False), ("b", True), ("a", True)]
    assert len(shell.sim.requests) == 3


def test_a_fallback_is_at_the_base_url_and_has_limits_of_its_own(shell):
    async def reply(request):
        is_first = request.body["model"] == "m"
        return Fault("rate_limit", retry_after=100) if is_first else {"answer": "spare"}

    shell.rows("a")
    with Simulator(replies=reply) as shell.sim:
        options = "--fallback", "small", "--rpm", "6000", "--budget-seconds", "50"
        assert shell.run(*options)[0] == 0
    assert [request.body["model"] for request in shell.sim.requests] == ["m", "small"]


@pytest.mark.parametrize(
    ("program", "options", "said"),
    [
        ("mw.Vote(ask, 3, lm=mw.LM('vllm/own'))", (), "--model vllm/m would change nothing"),
        ("mw.Vote(ask, 3)", ("--param", "temperature=0.2"), "--param temperature would"),
        ("mw.Predict('question -> a', max_tokens=9)", ("--param", "max_tokens=5"), "--param max"),
        ("mw.Vote(ask, 3, temperature=None)", ("--param", "temperature=0.2"), "Rows to run"),
        ("lambda question: mw.Predict('question -> a')(question)", (), "Rows to run"),
    ],
)
def test_a_model_or_parameter_that_reaches_no_predictor_is_an_error(program, options, said, shell):
    shell.rows("a")
    opening = "import manyways as mw\nask = mw.Predict('question -> answer')\n"
    (shell.folder / "own.py").write_text(f"{opening}solve = {program}")
    line = "batch", "own.py:solve", "in.csv", "--model", "vllm/m", "--dry-run", *options
    assert said in command(shell.folder, *line)[1]


def test_no_output_overwrites_paid_work_or_the_input(shell):
    shell.rows("a")
    shell.run("--cache", "cache.csv")
    (shell.folder / "results.json").write_bytes((shell.folder / "out.jsonl").read_bytes())
    kept = [shell.folder / name for name in ("in.csv", "out.jsonl", "results.json")]
    before = {path: path.read_bytes() for path in kept}
    tune = "tune", SIGNATURE, "in.csv", "--model", "vllm/m", "--base-url", shell.sim.url
    tune += "--match", "label"
    for options in (
        ("--export-chat", "out.jsonl"),
        ("--export", "cache.csv"),
        ("--export", "in.csv"),
        ("-o", "results.json"),
        ("-o", "out.jsonl"),
    ):
        assert command(shell.folder, *tune, *options)[0] == 2
    assert shell.run("--cache", "new.csv", "--export", "new.csv")[0] == 2
    assert ({path: path.read_bytes() for path in before}, len(shell.sim.requests)) == (before, 1)


def run_on(shell, table, replies, program, *options):
    """Run the command on this table, with a model that gives these replies. Gives its output."""
    (shell.folder / "in.csv").write_text(table, "utf-8")
    with Simulator(replies=replies) as shell.sim:
        code, output = shell.run(*options, "--export", "out.csv", program=program)
    assert code == 0, output
    return output


@pytest.mark.parametrize(
    ("outputs", "column", "cell", "reply", "reward"),
    [
        ("order_id: str | None", "order_id", "", {"order_id": None}, 1),
        ("order_id: str | None", "order_id", "", {"order_id": "A1"}, 0),
        ("order_id: str | None", "order_id", "A1", {"order_id": None}, 0),
        ("count: int | None", "truth", " ", {"count": None}, 1),
        ("count: int | None", "truth", "", {"count": 0}, 0),
        ("count: int | None", "truth", "0", {"count": None}, 0),
        ("paid: bool | None", "truth", "", {"paid": False}, 0),
        ("note", "truth", "", {"note": ""}, 1),
        ("tags: list[str]", "truth", "", {"tags": []}, 1),
        ("rate: float", "truth", "3.5%", {"rate": 0.035}, 1),
        ("total: float", "truth", '"($1,200.00)"', {"total": -1200}, 1),
        ("answer", "truth", "3/8", {"answer": r"\dfrac{3}{8}"}, 1),
        ("category, urgency", "category", "bug", {"category": "Bug", "urgency": "low"}, 1),
        ("category, urgency", "category", "low", {"category": "bug", "urgency": "low"}, 0),
        ("category, urgency", "True Category", "bug", {"category": "bug", "urgency": "low"}, 1),
        ("category, urgency", "category_gold", "bug", {"category": "bug", "urgency": "low"}, 1),
        ("category, urgency", "expectedCategory", "bug", {"category": "bug", "urgency": "low"}, 1),
        ("order_id, id", "Order-ID", "A1", {"order_id": "A1", "id": "B2"}, 1),
        ("size: int, name", "size", "3.0", {"size": 3, "name": "x"}, 1),
        ("id, verdict", "valid", "yes", {"id": "7", "verdict": "yes"}, 1),
    ],
)
def test_match_compares_the_output_that_its_column_names(
    outputs, column, cell, reply, reward, shell
):
    options = "--strategy", "best-of-n", "-n", "1", "--match", column, "-q"
    table = f"ticket,{column}\nHelp,{cell}\n"
    said = run_on(shell, table, [{"reasoning": "r", **reply}], f"ticket -> {outputs}", *options)
    assert (shell.lines()[0]["reward"], said) == (reward, "")


def test_a_vote_by_field_exports_each_fields_confidence(shell):
    pairs = [("bug", "low"), ("bug", "high"), ("idea", "mid"), ("bug", "top"), ("other", "mid")]
    replies = [{"reasoning": "r", "kind": kind, "urgency": urgency} for kind, urgency in pairs]
    options = "--strategy", "vote", "-n", "5", "--by", "field"
    run_on(shell, "ticket\nHelp\n", replies, "ticket -> kind, urgency", *options)
    (row,) = exported(shell)
    assert (row["kind"], row["kind_confidence"]) == ("bug", "0.6")
    assert (row["urgency"], row["urgency_confidence"], row["confidence"]) == ("mid", "0.4", "0.4")


def test_logprobs_give_a_confidence_from_one_call_and_say_what_to_escalate(shell):
    def reply(request):
        if request.body["model"] == "large":
            return {"reasoning": "r", "answer": "large"}
        return Confident({"answer": "small"}, float(request.prompt.split()[-1]))

    table = "question\n0.99995\n0.8\n"
    said = run_on(shell, table, reply, SIGNATURE, "--logprobs", "-q")
    found = [(float(row["confidence"]), float(row["answer_confidence"])) for row in exported(shell)]
    assert found == [(0.99995, 0.99995), (0.8, 0.8)]
    assert (said, len(shell.sim.requests), "votes" in exported(shell)[0]) == ("", 2, False)

    cascade = "--logprobs", "--escalate", "large", "--restart"
    assert "Warning" not in run_on(shell, table, reply, SIGNATURE, *cascade)
    assert [(r["answer"], r["stage"]) for r in exported(shell)] == [("small", "0"), ("large", "1")]
    run_on(shell, table, reply, SIGNATURE, *cascade, "--accept", "0.7")
    assert shell.answers() == ["small", "small"]


def test_a_file_alone_means_its_program(shell):
    (shell.folder / "best.py").write_text(f"{PROGRAM.format(url=shell.sim.url)}program = solve")
    assert (shell.run(program="best.py")[0], shell.answers()) == (0, ["a", "b", "c"])


IN_A_FUNCTION = """
import manyways as mw

async def solve(question):
    lm = mw.LM("vllm/inner", base_url="{url}")
    pred = await mw.Predict("question -> answer", lm=lm)(question)
    return mw.Prediction(answer=pred.answer, quota=[id(lm.limits), lm.limits.requests_per_minute])
"""


def test_options_reach_a_model_that_is_built_inside_a_function(shell):
    (shell.folder / "job.py").write_text(IN_A_FUNCTION.format(url=shell.sim.url))
    for _ in range(2):
        options = "--rpm", "60000", "--cache", "c.db", "--restart"
        code, said = shell.run(*options, program="job.py:solve")
        assert code == 0, said
    (quota,) = {tuple(line["outputs"]["quota"]) for line in shell.lines()}
    assert (quota[1], len(shell.sim.requests)) == (60000, 3)

    said = shell.run("--restart", "--model", "vllm/m", program="job.py:solve")[1]
    assert "no request went to m. The program's own code asks inner." in said
    code, said = shell.run("--restart", "--batch-api", program="job.py:solve")
    assert (code, "Build it once" in said) == (2, True)


def test_a_dry_run_expects_the_cost_from_the_saved_rows(shell):
    def reply(request):
        return {"answer": "word " * random.Random(request.prompt).randrange(1, 40)}

    # The later rows are longer, so the first ones' mean would be far too low.
    shell.rows(*(f"{n} {'word ' * 4 * n}" for n in range(100)))
    price = "--price", "100", "100"
    with Simulator(replies=reply) as shell.sim:
        assert "Try --limit 50 first" in shell.run(*price, "--dry-run")[1]
        shell.run(*price, "--limit", "50")
        said = shell.run(*price, "--dry-run")[1]
        assert len(shell.sim.requests) == 50
        shell.run(*price)
    found = re.search(r"about \$(\S+) \(95% interval \$(\S+) to \$(\S+)\)", said)
    expected, low, high = map(float, found.groups())
    bill = sum(line["usage"]["cost"] for line in shell.lines()[50:])
    assert 0.8 * bill < low < min(bill, expected) <= max(bill, expected) < high < 1.2 * bill
    assert "--limit 50" not in said


def test_a_dry_run_with_no_price_expects_tokens(shell):
    shell.rows(*"abcdefghij")
    shell.run("--limit", "5")
    usage = shell.lines()[0]["usage"]
    tokens = 5 * (usage["prompt_tokens"] + usage["completion_tokens"])
    assert f"Expected: about {tokens} tokens" in shell.run("--dry-run")[1]


@pytest.mark.slow
def test_a_dry_run_prices_the_model_behind_an_sdk_client(shell):
    program = f"""
import manyways as mw

client = mw.LM("vllm/own", base_url="{shell.sim.url}", price=(0, 1000)).openai_client()

async def ask(question):
    messages = [dict(role="user", content=question)]
    return await client.chat.completions.create(model="own", messages=messages, max_tokens=100)

best = mw.BestOfN(ask, 4, lambda args, pred: 0, 1)
"""
    (shell.folder / "job.py").write_text(program)
    said = shell.run("--dry-run", program="job.py:best")[1]
    assert ("24 requests" in said, "$2.40" in said, shell.sim.requests) == (True, True, []), said
