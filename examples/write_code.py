"""Write code against its tests: concurrent Refine chains, with one test run for each answer.

This runs what the model wrote. In earnest, do that in a sandbox.
"""

import sys
from typing import Any

import anyio
from pick_model import run

import manyways as mw

TASK = "Write a Python function add(a, b) that returns their sum. Put it in a ```python block."
TESTS = "assert add(2, 3) == 5\nassert add(-1, 1) == 0"


async def run_tests(args: dict[str, Any], pred: mw.Prediction) -> mw.Score:
    if pred.answer is None:
        return mw.Score(0, "The reply had no whole block of code.")
    with anyio.move_on_after(10):
        command = [sys.executable, "-I", "-c", f"{pred.answer}\n{TESTS}"]
        done = await anyio.run_process(command, input=b"\n", check=False)
        return mw.Score(done.returncode == 0, done.stderr.decode()[-500:])
    return mw.Score(0, "The tests took over 10 seconds.")


async def chains_reward(args: dict[str, Any], pred: mw.Prediction) -> float:
    return mw.details(pred).reward or 0  # the chain has already tested this answer


async def main() -> None:
    chain = mw.Refine(mw.Chat(extract="code", max_tokens=100), 2, run_tests, threshold=1)
    pred = await mw.BestOfN(chain, 3, chains_reward, threshold=1)(TASK)
    details = mw.details(pred)
    print(f"Passed: {details.passed}, after {details.usage.requests} requests")
    print(f"Answer: {pred.answer}")


if __name__ == "__main__":
    run(main)
