"""How much of a cost cap a batch spends, and what a generous cap costs it in time."""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from harness import Server, served, table

import manyways as mw
from manyways.testing import Request

SETTINGS: list[Mapping[str, Any]] = [{}, {"max_tokens": 8000}]


def long_or_short(request: Request) -> dict[str, str]:
    """Replies of 400 tokens at the median, with a long tail."""
    tokens = random.Random(request.prompt).lognormvariate(6, 0.8)
    return {"answer": "word" * min(int(tokens), 7000)}


async def job(url: str, rows: int, cap: float | None, **options: Any) -> float:
    lm = mw.LM("vllm/m", base_url=url, price=(1, 5), **options)
    questions = [{"question": f"q{number}"} for number in range(rows)]
    started = time.perf_counter()
    with mw.context(lm=lm, budget=mw.Budget(cost=cap)):
        await mw.batch(mw.Predict("question -> answer"), questions)
    return time.perf_counter() - started


def run(
    rows: int, cap: float | None, way: str, options: Mapping[str, Any], job_seconds: float = 0
) -> tuple[Server, float]:
    """The provider's record, and the seconds that the batch took."""
    simulator = served(keep=False, replies=long_or_short, latency=0.2, batch_seconds=job_seconds)
    with simulator as server, tempfile.TemporaryDirectory() as folder:
        batch_api = folder if way == "Batch API" else False
        seconds = asyncio.run(job(server.url, rows, cap, batch_api=batch_api, **options))
    return server, seconds


def measure(rows: int, rounds: int, way: str, options: Mapping[str, Any]) -> list[object]:
    free = []
    capped = []
    for _ in range(rounds):
        server, seconds = run(rows, None, way, options, job_seconds=2)
        cost = server.bill
        free.append(seconds)
        server, seconds = run(rows, 10 * cost, way, options, job_seconds=2)
        capped.append(seconds)
    slowdown = statistics.median(capped) / statistics.median(free)
    cells = [way, options.get("max_tokens", "none"), with_jobs(slowdown, server)]
    for cap in cost / 10, cost / 2:
        server, _ = run(rows, cap, way, options)
        cells.append(with_jobs(server.bill / cap, server))
    print(*cells, file=sys.stderr)  # It takes minutes.
    return cells


def with_jobs(ratio: float, server: Server) -> str:
    return f"{ratio:.2f} (jobs: {len(server.jobs)})" if server.jobs else f"{ratio:.2f}"


def main(rows: int, rounds: int) -> None:
    head = ["Sent", "max_tokens", "Time, cap of ten times", "Spent of a tenth", "Spent of a half"]
    ways = "Live", "Batch API"
    table(head, [measure(rows, rounds, way, options) for way in ways for options in SETTINGS])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
