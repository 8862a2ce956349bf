"""Each benchmark runs to its end at a tiny size. What it measures is not judged here."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from redis_server import MISSING, PROGRAM

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
PEERS = pytest.mark.skipif(
    not (find_spec("its_hub") and find_spec("aiohttp")),
    reason="the peers are missing; run: pip install --group bench",
)
REDIS = [pytest.mark.redis, pytest.mark.skipif(not PROGRAM, reason=MISSING)]

pytestmark = [pytest.mark.release, pytest.mark.timeout(600)]


def run(command):
    script, *arguments = command.split()
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("command", "tables"),
    [
        ("quota.py --calls 5 --no-peers", 1),
        ("against_release.py --calls 32 --rounds 1", 1),
        ("drafts.py --size 1000", 1),
        pytest.param("votes.py --calls 1 --latency 0.01", 1, marks=PEERS),
        pytest.param("trees.py --calls 4 --runs 2", 1, marks=PEERS),
        pytest.param("server.py --clients 4 --seconds 0.2", 1, marks=PEERS),
        ("racing.py --calls 1", 2),
        ("metered_client.py --requests 8 --rounds 1", 1),
        ("workspaces.py --files 50 --races 4 --rounds 1", 3),
        ("batch_api.py --rows 20", 1),
        ("caps.py --rows 20 --rounds 1", 1),
        pytest.param("dollars.py --calls 2 --latency 0.01", 2, marks=PEERS),
        ("big_batches.py --rows 20", 2),
        ("weather.py --seconds 1", 1),
        ("spending.py --scale 0.005", 3),
        ("datasets_at_scale.py --rows 100", 2),
        pytest.param("latency.py --calls 2 --latency 0.01", 2, marks=PEERS),
        pytest.param("throughput.py --rows 2", 1, marks=PEERS),
        pytest.param("cpu.py --calls 8 --rounds 1 --queued 8 --width 4", 2, marks=PEERS),
        pytest.param("startup.py --rounds 1", 1, marks=PEERS),
        pytest.param("local_model.py --rows 2 --repeats 1", 1, marks=pytest.mark.downloads),
        pytest.param("shared_quota.py --seconds 3", 3, marks=REDIS),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_a_benchmark_prints_its_tables(command, tables):
    assert run(command).count("\n| --- |") == tables


@pytest.mark.parametrize(
    ("command", "tables"),
    [
        ("pools.py --shuffles 1", 2),
        ("tuning.py --runs 1 --pools 1 --size 6 --parts reference requests scale null", 4),
        pytest.param("peers.py --calls 2 --gap 0", 1, marks=PEERS),
    ],
)
def test_a_benchmark_on_recorded_samples_prints_its_tables(command, tables, tmp_path):
    line = {"truth": "a", "answers": ["a", "b"] * 8, "tokens": [5] * 16, "approvals": [6, 1] * 8}
    (tmp_path / "math-judged.jsonl").write_text(f"{json.dumps(line)}\n" * 2)
    script, options = command.split(maxsplit=1)
    assert run(f"{script} {tmp_path} {options}").count("\n| --- |") == tables


@PEERS
def test_the_labels_benchmark_prints_its_tables(tmp_path):
    models = "gpt-4o-mini", "gpt-4o", "llama3.1-8b", "llama3.1-405b"
    line = dict.fromkeys(models, {"answer": "a", "right": 1, "logprob": -0.1, "usd": 0.001})  # noqa: RUF024
    for name, rows in ("mmlu", 60), ("triviaqa", 60), ("binary", 0):
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(line)}\n" * rows)
    printed = run(f"labels.py {tmp_path} --trials 2 --peer-trials 1 --runs 1")
    assert printed.count("\n| --- |") == 4


def test_the_replay_of_agents_gives_the_figures_of_a_case_worked_by_hand(tmp_path):
    runs = [{"passed": 1, "seconds": 10, "usd": 1}, {"passed": 0, "seconds": 30, "usd": 3}]
    (tmp_path / "runs.jsonl").write_text(json.dumps({"agent": "a", "task": "t", "runs": runs}))
    assert "| a | 50.0% | 100.0% | 0.50 | 1.25 | 1.00 | 1.25 |" in run(f"agent_runs.py {tmp_path}")


@pytest.mark.ray
@pytest.mark.skipif(not find_spec("ray"), reason='Ray is missing; run: pip install ".[ray]"')
def test_the_ray_benchmark_runs():
    assert "Ray, one actor killed" in run("ray_job.py --rows 100")


def test_a_short_soak_leaves_nothing_behind():
    assert "Nothing was left" in run("soak.py --calls 400")


def test_the_one_command_knows_every_benchmark():
    named = " ".join(run("run_all.py --help").split())
    scripts = [p.stem for p in BENCHMARKS.glob("*.py") if "__main__" in p.read_text("utf-8")]
    assert [name for name in scripts if name not in named] == []
