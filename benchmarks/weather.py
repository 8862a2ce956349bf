"""Live tenants and a batch share a quota while the first provider fails, recovers and resets."""

import argparse
import asyncio
import gc
import itertools
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from harness import served, table

import manyways as mw
from manyways.testing import Fault, Request

PHASES = ("healthy", "503s", "recovered", "resets", "recovered again")
LATENCY, PER_MINUTE, TENANTS = 0.3, 3000, 4


class Weather:
    def __init__(self, start: float, seconds: float) -> None:
        self.start, self.seconds = start, seconds

    def phase(self) -> int:
        return max(0, int((time.time() - self.start) / self.seconds))

    async def __call__(self, request: Request) -> Any:
        if fault := {1: "overloaded", 3: "disconnect"}.get(self.phase()):
            return Fault(fault)
        await asyncio.sleep(random.lognormvariate(0, 0.3) * LATENCY)
        return {"answer": "pass"}


def p95(seconds: list[float]) -> float:
    return statistics.quantiles([*seconds, *seconds], n=20)[-1]


async def run(first: str, second: str, weather: Weather) -> None:
    limits = mw.Limits(requests_per_minute=PER_MINUTE, max_queue=20)
    other = mw.LM("vllm/second", base_url=second, limits=limits)
    ask = mw.Predict(
        "question -> answer", lm=mw.LM("vllm/first", base_url=first, limits=limits, fallback=other)
    )
    seconds: dict[int, list[float]] = {phase: [] for phase in range(-1, len(PHASES) + 1)}
    counts, held = Counter[tuple[int, str]](), {}

    def count(pred: mw.Prediction | None) -> None:
        counts[weather.phase(), mw.details(pred).calls[-1].model if pred else "lost"] += 1

    async def tenant(name: int, until: float) -> None:
        with mw.context(tenant=name):
            while time.time() < until:
                started, phase = time.time(), weather.phase() if time.time() > weather.start else -1
                try:
                    pred = await ask("live")
                except mw.Error:
                    pred = None
                seconds[phase].append(time.time() - started)
                if phase >= 0:
                    count(pred)

    def rows() -> Iterator[dict[str, str]]:
        for number in itertools.takewhile(
            lambda _: weather.phase() < len(PHASES), itertools.count()
        ):
            yield {"question": str(number)}

    async def batch() -> None:
        async with mw.as_completed(ask, rows()) as results:
            async for result in results:
                count(result.prediction)

    async def watch() -> None:
        for phase in range(len(PHASES)):
            await asyncio.sleep(weather.start + (phase + 0.95) * weather.seconds - time.time())
            gc.collect()
            held[phase] = sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))

    await asyncio.gather(*(tenant(n, weather.start) for n in range(TENANTS)))
    end = weather.start + len(PHASES) * weather.seconds
    await asyncio.gather(batch(), watch(), *(tenant(n, end) for n in range(TENANTS)))
    idle, lines = p95(seconds[-1] or [LATENCY]), []
    for phase, name in enumerate(PHASES):
        answered = counts[phase, "first"] + counts[phase, "second"]
        used = answered / (PER_MINUTE / 60 * weather.seconds)
        lost = counts[phase, "lost"] + (phase == len(PHASES) - 1) * counts[len(PHASES), "lost"]
        by_second = counts[phase, "second"] / max(1, answered)
        slower = p95(seconds[phase] or [idle]) / idle
        lines.append([name, lost, slower, f"{used:.0%}", f"{by_second:.0%}", *held[phase]])
    head = ["The first provider", "Calls lost", "Live p95 over idle", "Quota used for answers"]
    table([*head, "From the fallback", "Memory blocks", "Open files"], lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="the length of each phase")
    length = parser.parse_args().seconds
    script = Weather(time.time() + 3 + length, length)
    with served(False, replies=script) as one, served(False, latency=LATENCY, sigma=0.3) as two:
        asyncio.run(run(one.url, two.url, script))
