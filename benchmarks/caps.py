"""How much of a cost cap a batch spends, and what a generous cap costs it in time."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from harness import served, table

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


def run(rows: int, cap: float | None, way: str, options: Mapping[str, Any]) -> tuple[float, float]:
    """The provider's bill, and the seconds that the batch took."""
    simulator = served(keep=False, replies=long_or_short, latency=0.2, batch_seconds=5)
    with simulator as server, tempfile.TemporaryDirectory() as folder:
        batch_api = folder if way == "Batch API" else False
        seconds = asyncio.run(job(server.url, rows, cap, batch_api=batch_api, **options))
    return server.bill, seconds


def main(rows: int, rounds: int) -> None:
    shares = []
    times = []
    for way in "Live", "Batch API":
        for options in SETTINGS:
            name = [way, options.get("max_tokens", "none")]
            free = []
            capped = []
            for _ in range(rounds):
                cost, seconds = run(rows, None, way, options)
                free.append(seconds)
                capped.append(run(rows, 10 * cost, way, options)[1])
            without = statistics.median(free)
            under = statistics.median(capped)
            times.append([*name, without, under, f"{under / without:.2f}"])
            caps = [cost / 10, cost / 2]
            shares.append([*name, *(f"{run(rows, c, way, options)[0] / c:.3f}" for c in caps)])
    table(["Sent", "max_tokens", "Spent of a cap of a tenth", "Spent of a cap of half"], shares)
    table(["Sent", "max_tokens", "Seconds, no cap", "Seconds, cap of ten times", "Ratio"], times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
