"""What a batch's results hold in memory, and how long a large job takes to resume."""

import argparse
import asyncio
import gc
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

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


def resume(url: str, count: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in.csv").write_text("question\n" + "".join(f"q{n}\n" for n in range(count)))
        line = [sys.executable, "-m", "manyways", "batch", "question -> answer", "in.csv", "-q"]
        line += ["-o", "out.jsonl", "--model", "vllm/m", "--base-url", url]
        subprocess.run([*line, "--limit", "1"], cwd=folder, check=True)
        first = json.loads((folder / "out.jsonl").read_text())
        done = (first | {"index": n, "inputs": {"question": f"q{n}"}} for n in range(count - 10))
        (folder / "out.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in done))
        started = time.perf_counter()
        subprocess.run(line, cwd=folder, check=True)
        return time.perf_counter() - started


def main(rows: int) -> None:
    lines = []
    for name, pass_rate in ("All eight", 0.0), ("Until one passes, at 0.3", 0.3):
        with served(False, pass_rate=pass_rate) as server:
            sizes = [asyncio.run(kilobytes(server.url, n, min(rows, 60))) for n in (100, 50_000)]
            lines.append([name, *sizes])
    table(["Attempts of BestOfN(8)", "kB a row, 100 bytes in", "kB a row, 50 kB in"], lines)
    with served(False) as server:
        table(["Rows", "Seconds to resume, with ten left"], [[rows, resume(server.url, rows)]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    main(**vars(parser.parse_args()))
