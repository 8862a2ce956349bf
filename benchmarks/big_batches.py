"""What a batch's results hold in memory, and how long a large job takes to resume."""

import argparse
import asyncio
import gc
import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any

from harness import best_of_8, served, table

import manyways as mw


async def kilobytes(url: str, size: int, count: int) -> float:
    best = best_of_8(lm=mw.LM("vllm/simulated", base_url=url))
    rows = [{"question": f"{n} {'x' * size}"} for n in range(count)]
    await mw.batch(best, rows)  # opens the connections
    tracemalloc.start()
    results = await mw.batch(best, rows)
    gc.collect()
    with_results = tracemalloc.get_traced_memory()[0]
    del results
    gc.collect()
    held = with_results - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held / count / 1000


def resume(url: str, count: int, rounds: int, source: Path | None = None) -> float:
    """The least CPU seconds of the command, with ten rows left. `source` is another checkout."""
    env = os.environ | ({"PYTHONPATH": str(source.absolute() / "src")} if source else {})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in.csv").write_text("question\n" + "".join(f"q{n}\n" for n in range(count)))
        line = [sys.executable, "-m", "manyways", "batch", "question -> answer", "in.csv", "-q"]
        line += ["-o", "out.jsonl", "--model", "vllm/m", "--base-url", url]
        run = partial(subprocess.run, cwd=folder, env=env, check=True)
        run([*line, "--limit", "2", "--concurrency", "1"])
        # Each release resumes its own lines. The first is unlike the rest, as it has the program.
        first, second = (folder / "out.jsonl").read_text().splitlines()
        saved = [first, *(moved(json.loads(second), n) for n in range(1, count - 10))]
        times = []
        for _ in range(rounds):
            with (folder / "out.jsonl").open("w") as file:
                file.write("\n".join(saved) + "\n")
                file.flush()
                os.fsync(file.fileno())  # Or the command's first sync would write it all out.
            started = children_cpu()
            run(line)
            times.append(children_cpu() - started)
        return min(times)


def moved(line: dict[str, Any], index: int) -> str:
    line.update(index=index, inputs={"question": f"q{index}"})
    if "id" in line:
        line["id"] = f"{index:016x}"
    return json.dumps(line)


def children_cpu() -> float:
    return os.times().children_user + os.times().children_system


def memory(rows: int) -> None:
    lines = []
    for name, pass_rate in ("All eight", 0.0), ("Until one passes, at 0.3", 0.3):
        with served(False, pass_rate=pass_rate) as server:
            sizes = [asyncio.run(kilobytes(server.url, n, min(rows, 60))) for n in (100, 50_000)]
            lines.append([name, *sizes])
    table(["Attempts of BestOfN(8)", "kB a row, 100 bytes in", "kB a row, 50 kB in"], lines)


def main(rows: int, rounds: int, against: Path | None, only_resume: bool) -> None:
    if not only_resume:
        memory(rows)
    with served(False) as server:
        ours = resume(server.url, rows, rounds)
        figures = {"Rows": rows, "CPU seconds to resume, with ten left": ours}
        if against:
            theirs = resume(server.url, rows, rounds, against)
            figures |= {"The other checkout": theirs, "Ratio": ours / theirs}
    table(list(figures), [list(figures.values())])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, help="a checkout of another release")
    parser.add_argument("--only-resume", action="store_true")
    main(**vars(parser.parse_args()))
