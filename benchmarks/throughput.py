"""Rows a second for BestOfN(8), at a pass rate of a half, when a per-minute quota binds."""

import argparse
import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from clients import dspy_with
from harness import in_fresh_process, served, table
from programs import SIGNATURE, WIDTH, by_hand, our_module, passes
from provider import Provider, question

import manyways as mw

PER_MINUTE = 3000
LATENCY = 0.5

Job = Callable[[list[str]], Coroutine[Any, Any, list[str]]]


def batch(url: str, rows_at_once: int) -> Job:
    module = our_module("BestOfN", url, requests_per_minute=PER_MINUTE)

    async def job(questions: list[str]) -> list[str]:
        rows = [{"question": text} for text in questions]
        results = await mw.batch(module, rows, concurrency=rows_at_once, progress=False)
        return [result.prediction.answer for result in results if result.prediction]

    return job


def fan_out(url: str, rows_at_once: int) -> Job:
    ask, room = by_hand("BestOfN", url, PER_MINUTE), asyncio.Semaphore(rows_at_once)

    async def row(text: str) -> str:
        async with room:
            return await ask(text)

    async def job(questions: list[str]) -> list[str]:
        return await asyncio.gather(*map(row, questions))

    return job


def parallel(url: str, rows_at_once: int) -> Job:
    dspy = dspy_with(url, WIDTH, num_retries=20)
    best = dspy.BestOfN(dspy.ChainOfThought(SIGNATURE), 8, passes, 1)
    run = dspy.Parallel(num_threads=rows_at_once, disable_progress_bar=True)

    async def job(questions: list[str]) -> list[str]:
        return [pred.answer for pred in run([(best, {"question": q}) for q in questions]) if pred]

    return job


async def seconds(build: Callable[[str, int], Job], url: str, at_once: int, rows: int) -> float:
    job, start = build(url, at_once), time.perf_counter()
    assert len(await job([question(number) for number in range(rows)])) == rows
    return time.perf_counter() - start


def main(rows: int) -> None:
    results: list[list[Any]] = []
    for name, build, widths in (
        ("manyways `batch`", batch, [64]),
        # DSPy does not pace requests, so its threads are tuned to the quota: 28 would just fill it.
        ("DSPy `Parallel`", parallel, [28, 32, 64]),
        ("OpenAI SDK, by hand", fan_out, [16]),
    ):
        for at_once in widths:
            provider = Provider(latency=LATENCY, sigma=0.5, pass_rate=0.5)
            with served(replies=provider, requests_per_minute=PER_MINUTE) as server:
                rate = rows / in_fresh_process(seconds, build, server.url, at_once, rows)
            refused = sum(request.status == "refused" for request in server.requests)
            ours = results[0][2] if results else rate
            served_a_row = (len(server.requests) - refused) / rows
            results.append([name, at_once, rate, ours / rate, served_a_row, refused])
    head = ["Client", "Concurrency", "Rows a second", "manyways is faster by", "Requests a row"]
    table([*head, "429s"], results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500)
    main(**vars(parser.parse_args()))
