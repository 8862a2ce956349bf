"""Users' programs under strict mypy and strict pyright. test_docs.py also runs them."""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import manyways as mw

pytestmark = pytest.mark.timeout(600)

PROGRAMS = sorted((Path(__file__).parent / "frozen").glob("typed_*.py"))

# Each marked line must be reported, which shows that the names are more than Any.
MISTAKES = """\
import manyways as mw
import manyways.blocking as dspy

qa = mw.Predict("question -> answer")


def gives_text(args: dict[str, object], pred: mw.Prediction) -> str:
    return "good"


mw.BestOfN(qa, 3, gives_text)  # wrong
mw.Vote(qa, "3")  # wrong
mw.LM("m", api="grpc")  # wrong
mw.Limits(rpm=5)  # wrong
mw.configure(lm="gpt-6-luna")  # wrong
print(qa(question="Why?").answer)  # wrong
print(mw.details(qa.sync("Why?")).rewards)  # wrong
dspy.BestOfN(qa, 3)  # wrong
dspy.batch(qa, [], concurency=2)  # wrong
print(dspy.evaluate(qa, [], lambda row, pred: 1).scores)  # wrong
with dspy.stream(qa, question="Why?") as events:
    for event in events:
        print(event.prediction)  # wrong


class Sum(mw.Signature):
    question: str = mw.InputField()
    total: int = mw.OutputField()


def is_even(args: dict[str, object], pred: Sum) -> bool:
    return pred.total % 2 == 0


typed = mw.Predict[Sum](Sum)
best = mw.BestOfN(typed, 3, is_even)
print(best.sync("1 + 1").total + 1, mw.details(best.sync("1 + 1")).reward)
print(best.sync("1 + 1").totl)  # wrong
text: str = mw.Vote(best, 3).sync("1 + 1").total  # wrong
mw.BestOfN(typed, 3, lambda args, pred: pred.totl == 2)  # wrong
print(dspy.Refine(dspy.ChainOfThought[Sum](Sum), 3, is_even)("1 + 1").totl)  # wrong
"""

# Checked and not run: the frozen programs that run these import DSPy, which has no types.
EXTRAS = """\
from collections.abc import Callable
from typing import assert_type

import ray.data

import manyways as mw
import manyways.blocking
from manyways.ray import connect, map_rows


def job(program: Callable[..., object], rows: ray.data.Dataset) -> None:
    module = assert_type(mw.from_dspy(program, models={"openai/own": mw.LM("m")}), mw.Module)
    assert_type(manyways.blocking.from_dspy(program)("Why?"), mw.Prediction)
    connect(num_cpus=2)
    assert_type(map_rows(module, rows, concurrency=8, actors=2), ray.data.Dataset)
"""


def mypy(folder):
    # Most of the time goes to our dependencies, which the check of the source has already read.
    cache = Path(__file__).parent.parent / ".mypy_cache"
    output = check(folder, "mypy", "--strict", "--cache-dir", cache, "--output", "json", ".")
    errors = [json.loads(line) for line in output.splitlines() if line]
    return [(e["file"], e["line"], e["message"]) for e in errors]


def pyright(folder):
    (folder / "pyrightconfig.json").write_text('{"typeCheckingMode": "strict"}')
    output = check(folder, "pyright", "--outputjson", "--pythonpath", sys.executable)
    errors = json.loads(output)["generalDiagnostics"]
    return [(Path(e["file"]).name, e["range"]["start"]["line"] + 1, e["message"]) for e in errors]


def check(folder, *command):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stderr
    return done.stdout


@pytest.mark.parametrize("checker", [mypy, pyright])
@pytest.mark.slow
def test_programs_pass_and_mistakes_are_caught(checker, tmp_path):
    for program in PROGRAMS:
        shutil.copy(program, tmp_path)
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    if find_spec("ray"):
        (tmp_path / "extras.py").write_text(EXTRAS)
    # An editor completes these, and knows of each that it is exported.
    names = [f"print(mw.{name}, dspy.{name})" for name in mw.__all__]
    (tmp_path / "names.py").write_text("\n".join([*MISTAKES.splitlines()[:2], *names]))
    errors = checker(tmp_path)
    assert [error for error in errors if error[0] != "mistakes.py"] == []
    wrong = {n for n, line in enumerate(MISTAKES.splitlines(), 1) if line.endswith("# wrong")}
    assert {line for _, line, _ in errors} == wrong


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.name)
def test_the_programs_silence_no_checker(program):
    assert not re.search(r"\bcast\b|# *(type|pyright|mypy):", program.read_text("utf-8"))
