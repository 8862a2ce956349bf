import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

PROGRAM = """
import asyncio, importlib.resources, manyways as mw
from manyways.testing import Simulator, local_model

assert "site-packages" in mw.__file__
assert importlib.resources.files(mw).joinpath("py.typed").is_file()
with Simulator(pass_rate=0.5, latency=0.01) as sim:
    best = mw.BestOfN(mw.Predict("q -> a"), 8, lambda _, pred: pred.a == "pass", 1, lm=sim.lm())
    print(asyncio.run(best("x")).a, best.sync("y").a)
try:
    local_model().__enter__()
except mw.ConfigurationError as error:
    print(error)
"""


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_version_is_the_changelogs_latest():
    import manyways

    headings = [
        line for line in (ROOT / "CHANGELOG.md").read_text("utf-8").splitlines() if "## " in line
    ]
    assert headings[0] == f"## {manyways.__version__}"


def test_importing_is_light():
    code = "import json, sys, manyways, manyways.blocking; print(json.dumps(list(sys.modules)))"
    loaded = {name.partition(".")[0] for name in json.loads(run(sys.executable, "-c", code).stdout)}
    heavy = (
        "openai httpx click rich typer matplotlib numpy pandas genai_prices sqlite3 trio starlette"
    )
    assert loaded & set(heavy.split()) == set()


@pytest.mark.slow
def test_making_a_model_leaves_httpx_whole_for_the_host_program():
    code = "import manyways; manyways.LM('m'); import httpx; print(type(httpx.main).__name__)"
    assert run(sys.executable, "-c", code).stdout.strip() == "Command"


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path):
    copy, python = tmp_path / "copy", tmp_path / "venv/bin/python"
    shutil.copytree(ROOT / "src", copy / "src")
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, copy)
        (target,) = tmp_path.glob("manyways-*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]:
            run(*git, *step, cwd=copy)
        target = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(python, "-m", "pip", "install", "--no-compile", target)
    done = run(python, "-W", "error", "-c", PROGRAM, cwd=tmp_path)
    assert (done.stdout.splitlines()[0], done.stderr) == ("pass pass", "")
    assert 'pip install ".[local]"' in done.stdout


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("__init__.py", '    "Vote",\n', "", "manyways.Vote:"),
        ("blocking.py", '    "Budget",\n', "", "blocking.Budget:"),
        ("_modules/module.py", "def sync(", "def wait(", "manyways.BestOfN.sync:"),
        ("_strategies/vote.py", "  confidence: ", "  certainty: ", "Vote.__init__(confidence):"),
        # **params would take it, and send it to the provider.
        ("_models/lm.py", "max_retries: int = 4,", "", "LM.__init__(max_retries):"),
        ("_usage.py", "    unmetered: int = 0\n", "", "Usage.unmetered:"),
        ("_modules/retrieve.py", "k: int = 3", "k: int", "Retrieve.__init__(k):"),
        ("_modules/retrieve.py", "k: int = 3", "k: int = 3, more: bool = False", None),
    ],
)
@pytest.mark.slow
def test_the_api_check_fails_on_a_removal_only(file, old, new, named, tmp_path):
    for folder in "src", ".ci":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    changed = tmp_path / "src/manyways" / file
    source = changed.read_text("utf-8")
    assert old in source
    changed.write_text(source.replace(old, new), "utf-8")
    done = subprocess.run([sys.executable, tmp_path / ".ci/api.py"], capture_output=True, text=True)
    assert (done.returncode, (named or "") in done.stderr) == (1 if named else 0, True), done.stderr


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ("@pytest.mark.ray\ndef test_c(): pytest.skip()", "test_c was skipped"),
        ("pytest.skip(allow_module_level=True)", "test_more.py was skipped"),
        ("def test_c(): pytest.skip()", None),
    ],
)
@pytest.mark.slow
def test_ci_fails_when_a_redis_or_ray_test_is_skipped(more, problem, tmp_path):
    shutil.copy(ROOT / ".ci/no_skips.py", tmp_path / "conftest.py")
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n redis\n ray")
    (tmp_path / "test_both.py").write_text(
        "import pytest\n@pytest.mark.redis\n@pytest.mark.ray\ndef test_a(): pass"
    )
    (tmp_path / "test_more.py").write_text(f"import pytest\n{more}")
    command = [sys.executable, "-m", "pytest", "-n", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, (problem or "") in done.stdout) == (1 if problem else 0, True)
