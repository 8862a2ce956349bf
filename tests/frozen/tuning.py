"""A program that draws a pool, tunes on it and exports it, in Python and with the command."""

import json
import subprocess
import sys
from pathlib import Path

import manyways.blocking as mw

small = mw.Predict("question -> answer", lm=mw.LM("gpt-6-luna", price=(1, 2)))
large = mw.Predict("question -> answer", lm=mw.LM("gpt-6", price=(10, 20)))
rows = [{"question": "Why?", "truth": "pass"}, {"question": "How?", "truth": "pass"}]


def brief(args, pred):
    return len(pred.answer) < 10


def metric(row, pred):
    return pred.answer == row["truth"]


modules = {"small": small, "large": large}
pool = mw.sample(modules, rows, N=3, reward_fn=brief, checkpoint="pool.jsonl", progress=False)
assert (len(pool.samples), pool.usage.requests, len(pool.rows)) == (12, 12, 2)
first = pool.samples[0]
assert (first.row, first.model, first.attempt, first.reward) == (0, "small", 0, 1)
assert (first.prediction.answer, first.error, first.judge_usage.requests) == ("pass", None, 0)

report = mw.tune(pool, metric)
assert {each.strategy for each in report.settings} == {
    "once",
    "best-of-n",
    "vote",
    "weighted-vote",
    "cascade",
}
choice = report.best(max_cost=1, max_seconds=60)
assert (choice.model, choice.strategy, choice.N, choice.samples) == ("small", "once", 1, 1)
assert choice.interval[0] <= choice.score == 1
assert (choice.code, choice.module(question="When?").answer) == ("small", "pass")
assert report.frontier[0].cost == report.best(min_score=0.5).cost > 0
assert (report.unit, report.pass_at_k["large"][3]) == ("dollars", 1)
assert choice.code in str(report)
report.save("report.html")

loaded = mw.Pool.load("pool.jsonl")
assert loaded.export("chat.jsonl", "chat", min_reward=1) == 2
assert loaded.export("pairs.jsonl", "pairs") == 0
assert loaded.export("samples.csv", "samples") == 12

Path("rows.csv").write_text("question,truth\nWhy?,pass\n")
command = [sys.executable, "-m", "manyways", "tune", "question -> answer", "rows.csv"]
options = "--model gpt-6-luna --model gpt-6 --price 1 2 --match truth -n 2 -o p.jsonl -o r.json -q"
subprocess.run([*command, *options.split()], check=True, capture_output=True)
saved = json.loads(Path("r.json").read_text())
assert (saved["format"], saved["unit"], saved["best"]["score"]) == (1, "dollars", 1)
assert saved["frontier"][0] in saved["settings"]
