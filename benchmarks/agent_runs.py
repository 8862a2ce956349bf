"""Replay recorded runs of coding agents through the real BestOfN, on a virtual clock.

Each line of the file has an `agent`, a `task` and its `runs`, each with `passed`, `seconds` and
`usd`. Every order of a task's runs is replayed, so the figures are exact. The check is the
benchmark's own tests, which makes the share solved a ceiling for any real check.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from statistics import fmean

import trio
import trio.testing
from harness import table

import manyways as mw


class Recorded(mw.Module):
    """Gives the runs in order. One that is cancelled is billed for the time that it ran."""

    def __init__(self, runs: Sequence[dict]) -> None:
        self.runs = iter(runs)
        self.cost = 0.0

    async def forward(self) -> mw.Prediction:
        run = next(self.runs)
        started = trio.current_time()
        try:
            await trio.sleep(run["seconds"])
        finally:
            share = (trio.current_time() - started) / run["seconds"] if run["seconds"] else 1
            self.cost += (run["usd"] or 0) * share
        return mw.Prediction(passed=run["passed"])


async def passed(args: dict, pred: mw.Prediction) -> int:
    return pred.passed


async def replay(tasks: list[list[dict]], attempts: int, concurrency: int) -> list[float]:
    """The share solved, and the mean seconds and dollars."""
    figures = []
    for runs in tasks:
        for order in permutations(runs, attempts):
            agent = Recorded(order)
            started = trio.current_time()
            pred = await mw.BestOfN(agent, attempts, passed, 1, concurrency=concurrency)()
            figures.append([pred.passed, trio.current_time() - started, agent.cost])
    return [fmean(column) for column in zip(*figures, strict=True)]


async def main(agents: dict[str, list[list[dict]]]) -> None:
    rows = []
    for name, tasks in agents.items():
        attempts = min(map(len, tasks))
        once, seconds, cost = await replay(tasks, 1, 1)
        solved, *raced = await replay(tasks, attempts, attempts)
        _, *in_turn = await replay(tasks, attempts, 1)
        times = [f"{each[0] / seconds:.2f}" for each in (raced, in_turn)]
        costs = [f"{each[1] / cost:.2f}" if cost else "" for each in (raced, in_turn)]
        rows.append([name, f"{once:.1%}", f"{solved:.1%}", *times, *costs])
    head = ["Time, raced", "Time, in turn", "Cost, raced", "Cost, in turn"]
    table(["Agent", "One run solves", "The best solves", *head], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The folder with the .jsonl files.")
    found = defaultdict(list)
    for path in sorted(parser.parse_args().folder.glob("*.jsonl")):
        for record in map(json.loads, path.read_text("utf-8").splitlines()):
            found[record["agent"]].append(record["runs"])
    trio.run(main, found, clock=trio.testing.MockClock(autojump_threshold=0))
