import json
import os
import pty
import signal
import subprocess
import sys
import threading

import anyio
import pytest
from helpers import command

from manyways.testing import Fault, Simulator

SIGNATURE = "question -> answer"
PROGRAM = """
import manyways as mw

quick = mw.Predict("question -> answer")
careful = mw.BestOfN(quick, 2, lambda row, pred: pred.answer == row["label"], 1)

def length(row, pred):
    return len(pred.answer)
"""


class Shell:
    def __init__(self, folder):
        self.folder, self.sim = folder, Simulator(replies=self.reply)
        self.hanging = threading.Event()
        (folder / "job.py").write_text(PROGRAM)
        self.rows("a", "bbb")

    async def reply(self, request):
        question = request.prompt.removeprefix("question: ")
        if question == "hang":
            self.hanging.set()
            await anyio.sleep_forever()
        faults = {"bad": Fault("bad_request"), "locked": Fault("bad_key")}
        return faults.get(question, {"reasoning": "r", "answer": question, "passes": True})

    def rows(self, *questions):
        (self.folder / "in.csv").write_text("question,label\n" + ",a\n".join([*questions, ""]))

    def arguments(self, arguments, model=True):
        named = ["--model", "vllm/m", "--base-url", self.sim.url] if model else []
        return ["bench", *arguments, "-o", "out.json", *named]

    def start(self, *arguments, stdin=subprocess.DEVNULL):
        line = [sys.executable, "-m", "manyways", *self.arguments(arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(line, cwd=self.folder, stdin=stdin, **pipes)

    def run(self, *arguments, model=True):
        return command(self.folder, *self.arguments(arguments, model))

    def figure(self, name):
        variants = json.loads((self.folder / "out.json").read_text())["variants"]
        return {label: variant[name] for label, variant in variants.items()}


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    with shell.sim:
        yield shell


def test_one_program(shell):
    code, output = shell.run("job.py:careful", "in.csv", "-o", "out.html", "--price", "1", "2")
    assert code == 0
    assert output.index("At most 24 requests") < output.index("Speed-up")
    assert shell.figure("reward") == {"sequential": 0.5, "concurrent": 0.5, "hedged": 0.5}
    assert (shell.folder / "out.html").read_text("utf-8").count("<svg") == 4


def test_several_programs_and_a_metric(shell):
    # --model beats the default that a file sets.
    (shell.folder / "other.py").write_text(f"{PROGRAM}\nmw.configure(lm=None)")
    shell.run("job.py:quick", "job.py:careful", "in.csv", "--metric", "other.py:length")
    assert shell.figure("reward") == {"quick": 2, "careful": 2}


def test_strategies_and_sizes_for_a_signature(shell):
    strategies = [f"--strategy={name}" for name in ("predict", "vote", "best-of-n")]
    code, output = shell.run(SIGNATURE, "in.csv", *strategies, "-n1", "-n3", "--match", "label")
    assert (code, "they see the true answer" in " ".join(output.split())) == (0, True)
    sizes = {"predict": None, "vote N=1": 1, "vote N=3": 3, "best-of-n N=1": 1, "best-of-n N=3": 3}
    assert shell.figure("N") == sizes
    assert set(shell.figure("reward").values()) == {0.5}


def test_a_judge_picks_and_the_truth_scores(shell):
    shell.rows("wrong")
    arguments = SIGNATURE, "in.csv", "--strategy", "best-of-n", "-n", "2", "--judge", "Right."
    assert "only the judge's opinion" in shell.run(*arguments)[1]
    assert set(shell.figure("reward").values()) == {1}
    assert "only the judge's" not in shell.run(*arguments, "--match", "label")[1]
    assert set(shell.figure("reward").values()) == {0}


@pytest.mark.parametrize("arguments", [[], ["job.py:careful", "in.csv"]])
def test_with_no_model_it_simulates(shell, arguments, monkeypatch):
    monkeypatch.setattr("manyways._experiments.compare._LATENCY", 0.001)
    code, output = shell.run(*arguments, "--limit", "1", model=False)
    assert (code, output.count("simulator stands in")) == (0, 2)
    assert shell.figure("calls") == {"sequential": 1, "concurrent": 1, "hedged": 1}


@pytest.mark.slow
def test_a_dry_run_and_a_refusal_send_nothing(shell):
    code, output = shell.run("job.py:careful", "in.csv", "--dry-run")
    assert (code, "At most 24 requests" in output) == (0, True)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    with shell.start("job.py:careful", "in.csv", stdin=terminal) as process:
        output, code = process.communicate()[0], process.returncode
    os.close(keyboard)
    os.close(terminal)
    assert (code, "Start?" in output, shell.sim.requests) == (130, True, [])


@pytest.mark.parametrize(
    ("last", "options", "code", "calls"),
    [("bad", [], 1, 2), ("locked", [], 3, 1), ("b", ["--budget-requests", "3"], 4, 1)],
)
def test_what_was_measured_is_kept_however_it_ends(shell, last, options, code, calls):
    shell.rows("a", last)
    arguments = "job.py:quick", "job.py:careful", "in.csv", "--concurrency", "1"
    assert shell.run(*arguments, *options)[0] == code
    assert shell.figure("calls") == {"quick": calls, "careful": calls}


@pytest.mark.slow
def test_an_interrupted_run_reports_its_whole_rounds(shell):
    shell.rows("a", "hang")
    with shell.start("job.py:careful", "in.csv", "--concurrency", "1") as process:
        assert shell.hanging.wait(60)
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    assert (process.returncode, "stopped early, after 1 of 2" in output) == (130, True)
    assert set(shell.figure("calls").values()) == {1}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["job.py:careful"], "then a file of rows"),
        (["job.py:quick", "in.csv"], "no concurrent attempts"),
        (["job.py:careful", "in.csv", "-o", "nowhere/out.html"], "Cannot write"),
        (["job.py:careful", "in.csv", "-o", "out.pdf"], ".html or .json"),
        (["job.py:careful", "in.csv", "--match", "truth"], "no column 'truth'"),
        (["job.py:careful", "in.csv", "--map", "q=label"], "no input 'q'"),
        (["job.py:careful", "missing.csv"], "missing.csv"),
        (["job.py:careful", "job.py:careful", "in.csv"], "given twice"),
        ([], "need a program"),
    ],
)
def test_mistakes_are_named_and_cost_nothing(shell, arguments, words):
    code, output = shell.run(*arguments)
    assert (code, words in output, shell.sim.requests) == (2, True, []), output
