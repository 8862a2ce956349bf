"""Many calls, half of them cancelled at random moments, against a faulty provider. Linux only."""

import argparse
import asyncio
import contextlib
import gc
import os
import random
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import anyio
from harness import served, table

import manyways as mw
from manyways.testing import Request, ToolCall

SLOTS, CALLERS = 16, 32
chance = random.Random(0)
judge = mw.Predict("claim -> holds: bool")


async def reply(request: Request) -> Any:
    if "barrier" in request.prompt:  # answered only once every slot holds such a request
        _waiting.append(request)
        while len(_waiting) < SLOTS:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    elif "tools" in request.body:
        first = len(request.messages) == 2
        return (
            [ToolCall("look"), ToolCall("think")] if first else ToolCall("finish", {"answer": ""})
        )
    return {"answer": "x" * 300, "holds": request.index % 2 == 0}


_waiting: list[Request] = []


async def look() -> None:
    await anyio.sleep(0.03)


def think() -> bool:
    return bool(judge.sync("from a tool").holds)


def judged(args: dict[str, Any], pred: mw.Prediction) -> bool:
    return bool(judge.sync(pred.answer).holds)


MODULES = (
    mw.Predict("question -> answer"),
    mw.BestOfN(mw.Predict("question -> answer"), 3, judged, 1),
    mw.ReAct("question -> answer", tools=[look, think]),
)


async def one_call(outcomes: Counter[str], lm: mw.LM) -> None:
    async def call() -> None:
        with mw.context(lm=lm), contextlib.suppress(mw.LMError):
            await module("q")

    # A few calls end before their moment comes, so aim at a little over half.
    (how,) = chance.choices(["none", "scope", "Task.cancel"], [36, 32, 32])
    module = chance.choice(MODULES)
    # From a fraction of a millisecond, while it queues or connects, to well into its later steps.
    moment = 10 ** chance.uniform(-4, -0.3)
    if how == "scope":
        with anyio.move_on_after(moment) as scope:
            await call()
        outcomes[how if scope.cancelled_caught else "finished"] += 1
        return
    task = asyncio.create_task(call())
    if how == "Task.cancel":
        await asyncio.wait([task], timeout=moment)
        task.cancel()
    await asyncio.wait([task])
    outcomes[how if task.cancelled() else task.result() or "finished"] += 1


async def run_calls(count: int, outcomes: Counter[str], lms: list[mw.LM]) -> None:
    async def caller() -> None:
        for number in numbers:
            await one_call(outcomes, lms[number % 2])

    numbers = iter(range(count))
    await asyncio.gather(*(caller() for _ in range(CALLERS)))


def sockets() -> int:
    found = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found += os.readlink(f"/proc/self/fd/{name}").startswith("socket:")
    return found


def memory() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


async def soak(url: str, calls: int) -> dict[str, int]:
    limits, outcomes, sizes = mw.Limits(concurrency=SLOTS), Counter[str](), []
    lms = [
        mw.LM("vllm/m", base_url=url, limits=limits, stream=s, max_retries=8) for s in (True, False)
    ]
    before = sockets()
    for _ in range(10):
        await run_calls(calls // 10, outcomes, lms)
        sizes.append((f"{memory():.1f}", sys.getallocatedblocks()))
    table(list(outcomes), [list(outcomes.values())])
    resident, blocks = zip(*sizes, strict=True)
    table(
        ["After each tenth", *map(str, range(1, 11))],
        [["Python's memory blocks", *blocks], ["Resident MiB", *resident]],
    )
    tasks, ask = len(asyncio.all_tasks()) - 1, mw.Predict("question -> answer", lm=lms[1])
    async with asyncio.timeout(60):
        await asyncio.gather(*(ask("barrier") for _ in range(SLOTS)))
    await lms[0].aclose()
    return {"tasks": tasks, "sockets": sockets() - before}


def main(calls: int) -> None:
    with served(keep=False, latency=0.02, fault_rate=0.1, replies=reply) as server:
        left = asyncio.run(soak(server.url, calls))
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    for thread in others:
        thread.join(5)
    left["threads"] = threading.active_count() - 1
    if any(left.values()):
        raise SystemExit(f"Left behind: {left}")
    print(f"Nothing was left: no task, socket or thread, and all {SLOTS} slots still work.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000)
    main(parser.parse_args().calls)
