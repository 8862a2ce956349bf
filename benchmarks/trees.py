"""TreeSearch beside treequest, BestOfN and Refine, at equal calls, on two made-up tasks."""

import argparse
import asyncio
import random
from statistics import fmean, stdev

import treequest
from harness import table
from treequest.algos.ab_mcts_a.prob_state import PriorConfig

import manyways as mw
from manyways import lowlevel

# Each gives an answer's score, from that of the answer which it improves, if there is one.
TASKS = {
    "Fresh tries pay": lambda old: (
        random.betavariate(1, 2) if old is None else old * random.uniform(0.6, 1.02)
    ),
    "Refining pays": lambda old: (
        random.uniform(0.1, 0.3) if old is None else old + random.gauss(0.08, 0.04)
    ),
}


class Player:
    description = lowlevel.ModelDescription(name="player")

    def __init__(self, task) -> None:
        self.task = task

    def play(self, old: float | None) -> tuple[float, float]:
        score = min(1, max(0, self.task(old)))
        return score, score

    async def complete(self, request: lowlevel.Request) -> lowlevel.Reply:
        question = request.messages[-1].text
        old = float(question.split()[-1]) if "Hint" in question else None
        return lowlevel.Reply(text=str(self.play(old)[0]))


async def reward(args: dict, pred: mw.Prediction) -> mw.Score:
    return mw.Score(float(pred.answer), "Do better.")


def peer(player: Player, calls: int, width: int, prior: str) -> float:
    search = treequest.ABMCTSA(dist_type=prior, prior_config=PriorConfig(dist_type=prior))
    tree = search.init_tree()
    for _ in range(calls // width):
        tree, trials = search.ask_batch(tree, width, ["play"])
        for trial in trials:
            tree = search.tell(tree, trial.trial_id, player.play(trial.parent_state))
    return treequest.top_k(tree, search, 1)[0][1]


async def main(calls: int, runs: int) -> None:
    random.seed(0)
    columns = []
    for task in TASKS.values():
        chat, scores = mw.Chat(lm=(player := Player(task))), {}
        for name, module in {
            "BestOfN": mw.BestOfN(chat, calls, reward),
            "Refine": mw.Refine(chat, calls, reward),
            "TreeSearch, 1 in flight": mw.TreeSearch(chat, calls, reward, concurrency=1),
            "TreeSearch, 4 in flight": mw.TreeSearch(chat, calls, reward),
        }.items():
            scores[name] = [mw.details(await module("Go.")).reward for _ in range(runs)]
        for width in 1, 4:
            for prior in "beta", "gaussian":
                found = [peer(player, calls, width, prior) for _ in range(runs)]
                scores[f"treequest, {prior}, {width} at a time"] = found
        columns.append(
            [f"{fmean(s):.2f} ± {2 * stdev(s) / runs**0.5:.2f}" for s in scores.values()]
        )
    table(["Best reward", *TASKS], list(zip(scores, *columns, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=32)
    parser.add_argument("--runs", type=int, default=50)
    asyncio.run(main(**vars(parser.parse_args())))
