"""Refine(3) over many rows through each Batch API, with the process killed twice on the way."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import table

from manyways.testing import Simulator

PROGRAM = """
import manyways as mw

lm = mw.LM("vllm/m", base_url="{url}", api="{api}", batch_api="jobs", price=(1, 5))
reward = lambda args, pred: mw.Score(pred.answer == "pass", f"Not {{pred.answer}}.")
ask = mw.Predict("question -> answer")
solve = mw.Refine(ask, 3, reward, 1, lm=lm, temperature=[0.1, 0.2, 0.3])
"""


def run(api: str, rows: int) -> list[object]:
    with Simulator(pass_rate=0.5, batch_seconds=2) as sim, tempfile.TemporaryDirectory() as name:
        folder, started = Path(name), time.monotonic()
        (folder / "job.py").write_text(PROGRAM.format(url=sim.url, api=api))
        (folder / "in.csv").write_text("\n".join(["question", *(f"q{n}" for n in range(rows))]))
        line = [sys.executable, "-m", "manyways", "batch", "job.py:solve", "in.csv", "-qoout.jsonl"]
        for jobs in 1, 2:  # the moment that the provider has each job, perhaps before we hear so
            with subprocess.Popen(line, cwd=folder) as process:
                while len(sim.jobs) < jobs and process.poll() is None:
                    time.sleep(0.001)
                process.kill()
        subprocess.run(line, cwd=folder, check=True)
        bodies = list(itertools.chain(*(job.entries.values() for job in sim.jobs)))
        twice = len(bodies) - len(set(map(json.dumps, bodies)))
        done = len((folder / "out.jsonl").read_text().splitlines())
        sizes = ", ".join(f"{len(job.entries):,}" for job in sim.jobs)
        return [api, done, sizes, twice, round(time.monotonic() - started)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    size = parser.parse_args().rows
    head = ["Format", "Rows done", "Entries in each job", "Sent twice", "Seconds"]
    table(head, [run(api, size) for api in ("responses", "anthropic")])
