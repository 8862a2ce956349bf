"""How often `label` misses its target, and what it saves, beside the `bargain` package.

The folder holds recorded confidences: mmlu.jsonl and triviaqa.jsonl (Zellinger and Thomson), and
binary.jsonl (Zeighami et al.). The statistics are replayed by the class that `label` itself uses.
"""

import argparse
import asyncio
import json
import math
import random
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness import served, table

import manyways as mw
from manyways._label.audit import Audit
from manyways.testing import Confident, Request

TARGET = 0.95
CERTAINTY = 0.9
CHEAP = "gpt-4o-mini"
EXPERT = "gpt-4o"
PRICES = {CHEAP: (0.15, 0.6), EXPERT: (2.5, 10.0)}
# The numbers of thresholds that bargain may try. Its default is 20, and it is given the best.
THRESHOLDS = (10, 20, 50, 100)
PARTS = ("recorded", "made-up", "dollars", "scale")


class Case(NamedTuple):
    name: str
    confidences: list[float]
    wrong: list[bool]


class Trial(NamedTuple):
    spared: float
    missed: bool


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def between_models(name: str, rows: list[dict[str, Any]], cheap: str, expert: str | None) -> Case:
    """With no expert, the right answers stand for a person's."""
    confidences = [math.exp(row[cheap]["logprob"]) for row in rows]
    if expert:
        wrong = [row[cheap]["answer"] != row[expert]["answer"] for row in rows]
    else:
        wrong = [not row[cheap]["right"] for row in rows]
    return Case(f"{name}: {cheap}, then {expert or 'the right answers'}", confidences, wrong)


def recorded(folder: Path) -> Iterator[Case]:
    for name in "MMLU", "TriviaQA":
        rows = read(folder / f"{name.lower()}.jsonl")
        for cheap, expert in (CHEAP, EXPERT), ("llama3.1-8b", "llama3.1-405b"), (EXPERT, None):
            yield between_models(name, rows, cheap, expert)
    for task in read(folder / "binary.jsonl"):
        pairs = list(zip(task["p_true"], task["label"], strict=True))
        wrong = [(p >= 0.5) != bool(label) for p, label in pairs]
        yield Case(task["task"], [max(p, 1 - p) for p, _ in pairs], wrong)


def made_up(real: Case) -> Iterator[Case]:
    total = len(real.wrong)
    yield Case("Constant", [1.0] * total, real.wrong)
    yield Case("Reversed", [1 - each for each in real.confidences], real.wrong)
    yield Case("Tied, in tenths", [round(each, 1) for each in real.confidences], real.wrong)
    yield Case("The wrong rows are the surest", list(map(float, real.wrong)), real.wrong)
    too_many = math.floor(total * (1 - TARGET)) + 12
    wrong = [index < too_many for index in range(total)]
    yield Case("Constant, and just under the target", [1.0] * total, wrong)


def trial(case: Case, kept: list[int]) -> Trial:
    right = len(case.wrong) - sum(case.wrong[row] for row in kept)
    return Trial(len(kept) / len(case.wrong), right / len(case.wrong) < TARGET)


def ours(case: Case, seed: int) -> Trial:
    keys = [str(row) for row in range(len(case.wrong))]
    audit = Audit(keys, case.confidences, TARGET, CERTAINTY, seed)
    asked = set(audit.for_expert({row for row in audit.rows if case.wrong[row]}))
    return trial(case, [row for row in range(len(keys)) if row not in asked])


class Recording:
    """Both of bargain's models. The cheap answer is 0, and the expert's is 1 if it differs."""

    def __init__(self, case: Case, seed: int) -> None:
        # bargain breaks ties by position, so each trial has the rows in a new order.
        self.rows = random.Random(seed).sample(range(len(case.wrong)), len(case.wrong))
        self._confidences = np.array(case.confidences)[self.rows]
        self._wrong = np.array(case.wrong)[self.rows]

    def reset(self) -> None:
        pass

    def get_preds_and_scores(self, places: Any, records: Any) -> tuple[Any, Any]:
        return np.zeros(len(places), int), self._confidences[np.array(places, int)]

    def is_answer_correct(self, places: Any, records: Any, answers: Any) -> Any:
        return ~self._wrong[places]

    def get_pred(self, records: Any, places: Any) -> Any:
        return self._wrong[places].astype(int)


def bargain(case: Case, seed: int, thresholds: int) -> Trial:
    from BARGAIN import BARGAIN_A

    both = Recording(case, seed)
    method = BARGAIN_A(both, both, TARGET, 1 - CERTAINTY, thresholds, verbose=False, seed=seed)
    with warnings.catch_warnings(action="ignore"):
        _, asked = method.process(both.rows, return_oracle_usage=True)
    return trial(case, [row for row, was in zip(both.rows, asked, strict=True) if not was])


def spared(trials: list[Trial]) -> float:
    return statistics.fmean(each.spared for each in trials)


def missed(trials: list[Trial]) -> str:
    return f"{statistics.fmean(each.missed for each in trials):.1%}"


def ceiling(case: Case) -> float:
    """The best cut for someone who knows every answer, and so needs no audit."""
    order = random.Random(0).sample(range(len(case.wrong)), len(case.wrong))
    order.sort(key=lambda row: -case.confidences[row])
    errors = np.cumsum([case.wrong[row] for row in order])
    return float(np.mean(errors <= len(order) * (1 - TARGET)))


def beside_bargain(cases: list[Case], trials: int, peer_trials: int) -> None:
    lines = []
    for case in cases:
        found = [ours(case, seed) for seed in range(trials)]
        peers = [[bargain(case, seed, m) for seed in range(peer_trials)] for m in THRESHOLDS]
        peer = max(peers, key=spared)
        shares = [f"{share:.1%}" for share in (spared(found), spared(peer), ceiling(case))]
        lines.append([case.name, len(case.wrong), missed(found), *shares, missed(peer)])
    head = ["Set", "Rows", "Under the target", "Spared", "By bargain", "Ceiling", "bargain under"]
    table(head, lines)


def on_made_up(real: Case, trials: int) -> None:
    lines = []
    for case in made_up(real):
        found = [ours(case, seed) for seed in range(trials)]
        lines.append([case.name, missed(found), f"{spared(found):.1%}"])
    table(["Made-up confidences", "Under the target", "Spared"], lines)


def replay(rows: list[dict[str, Any]], request: Request) -> Confident:
    answer = rows[int(request.prompt.split()[-1]) % len(rows)][request.body["model"]]
    return Confident({"answer": answer["answer"]}, math.exp(answer["logprob"]))


async def label(url: str, count: int, checkpoint: Path, seed: int) -> mw.Labels:
    def ask(name: str, **params: Any) -> mw.Predict:
        lm = mw.LM(f"vllm/{name}", base_url=url, price=PRICES[name], **params)
        return mw.Predict("number: int -> answer", lm=lm)

    rows = [{"number": number} for number in range(count)]
    return await mw.label(
        ask(CHEAP, logprobs=True),
        rows,
        expert=ask(EXPERT),
        target=TARGET,
        certainty=CERTAINTY,
        seed=seed,
        checkpoint=checkpoint,
        progress=False,
    )


async def dollars(rows: list[dict[str, Any]], url: str, runs: int, folder: Path) -> None:
    """The simulator bills short prompts alike. The recorded cost follows each real question."""
    figures = []
    for seed in range(runs):
        checkpoint = folder / f"{seed}.jsonl"
        if seed:  # The cheap answers are the same in every run, and their cost is saved with them.
            shutil.copy(folder / "0.jsonl", checkpoint)
        labels = await label(url, len(rows), checkpoint, seed)
        asked = [rows[each.index] for each in labels if each.source == "expert"]
        spent = sum(row[CHEAP]["usd"] for row in rows) + sum(row[EXPERT]["usd"] for row in asked)
        figures.append(
            [
                1 - len(asked) / len(rows),
                1 - (labels.usage.cost or 0) / labels.as_dict()["expert_only_cost"],
                1 - spent / sum(row[EXPERT]["usd"] for row in rows),
            ]
        )
    means = np.mean(figures, axis=0)
    errors = np.std(figures, axis=0) / math.sqrt(runs)
    cells = [f"{mean:.1%} ± {100 * error:.1f}" for mean, error in zip(means, errors, strict=True)]
    head = ["Runs of mw.label", "Spared", "Dollars saved", "At the recorded cost of each call"]
    table(head, [[runs, *cells]])


async def scale(case: Case, url: str, trials: int, folder: Path) -> None:
    await label(url, 50, folder / "warm-up.jsonl", 0)
    lines = []
    for times in 1, 10:
        repeated = Case("", case.confidences * times, case.wrong * times)
        share = spared([ours(repeated, seed) for seed in range(trials)])
        started = time.process_time()
        labels = await label(url, len(repeated.wrong), folder / f"{times}-times.jsonl", 0)
        seconds = time.process_time() - started
        lines.append([len(labels), labels.as_dict()["audited"], f"{share:.1%}", seconds])
    table(["Rows", "Audited", "Spared", "CPU seconds of mw.label"], lines)


def main(folder: Path, trials: int, peer_trials: int, runs: int, parts: list[str]) -> None:
    cases = list(recorded(folder))
    if "recorded" in parts:
        beside_bargain(cases, trials, peer_trials)
    if "made-up" in parts:
        on_made_up(cases[0], trials)
    rows = read(folder / "mmlu.jsonl")
    with (
        served(keep=False, replies=partial(replay, rows)) as server,
        tempfile.TemporaryDirectory() as scratch,
    ):
        if "dollars" in parts:
            asyncio.run(dollars(rows, server.url, runs, Path(scratch)))
        if "scale" in parts:
            asyncio.run(scale(cases[0], server.url, peer_trials, Path(scratch)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of recorded confidences")
    parser.add_argument("--trials", type=int, default=1000, help="for each set")
    parser.add_argument("--peer-trials", type=int, default=200, help="for each setting of bargain")
    parser.add_argument("--runs", type=int, default=20, help="through the simulator")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    if not (options.folder / "mmlu.jsonl").is_file():
        parser.error(f"there is no mmlu.jsonl in {options.folder}")
    main(**vars(options))
