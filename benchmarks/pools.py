"""Replay pools of recorded samples through the real strategies, on a virtual clock.

Each pool is replayed twice: a question at a time, and as an extraction task in which four questions
are the four fields of one record.
"""

import argparse
import json
import random
import warnings
from pathlib import Path
from statistics import fmean

import trio
import trio.testing
from harness import table

import manyways as mw
from manyways import lowlevel


class Recorded:
    """Gives one question's samples in a shuffled order. A token takes a millisecond."""

    description = lowlevel.ModelDescription(name="recorded")

    def __init__(self, pool: dict, draw: random.Random) -> None:
        self.pool, self.order = pool, draw.sample(range(len(pool["answers"])), len(pool["answers"]))
        self.drawn = self.judged = self.tokens = 0

    async def complete(self, request: lowlevel.Request) -> lowlevel.Reply:
        index, self.drawn = (
            self.order[request.rollout[-1] if request.rollout else 0],
            self.drawn + 1,
        )
        self.tokens += self.pool["tokens"][index]  # a cancelled sample is billed in full
        await trio.sleep(self.pool["tokens"][index] / 1000)
        answer = self.pool["answers"][index] or ""
        return lowlevel.Reply(text=answer, reasoning=str(index))

    async def approvals(self, args: dict, pred: mw.Prediction) -> float:
        self.judged += 1
        return self.pool["approvals"][int(pred.reasoning)] / 6


async def measure(rows: list[dict], shuffles: int, build) -> list[str]:
    """`build` takes a model for each of a row's pools. Every strategy gets the same shuffles."""
    figures, draw = [], random.Random(0)
    for row in rows * shuffles:
        lms = [Recorded(pool, draw) for pool in row.get("models", {"": row}).values()]
        start = trio.current_time()
        pred = await build(*lms)("?")
        counts = [sum(getattr(lm, name) for lm in lms) for name in ("drawn", "judged")]
        right, seconds = 100 * (pred.answer == row["truth"]), trio.current_time() - start
        figures.append([right, *counts, seconds, *(lm.tokens for lm in lms)])
    score, drawn, judged, seconds, *tokens = map(fmean, zip(*figures, strict=True))
    spent = " + ".join(f"{each:,.0f}" for each in tokens)
    return [f"{score:.1f}%", f"{drawn:.1f}", f"{judged:.1f}", f"{seconds:.1f}", spent]


def vote(lm: Recorded, N: int = 16, **options) -> mw.Vote:
    return mw.Vote(mw.Chat(lm=lm), N, concurrency=16, **options)


JUDGED = {
    "One sample": lambda lm: mw.Chat(lm=lm),
    "Vote(16)": vote,
    "Vote(16), weighted": lambda lm: vote(lm, reward_fn=lm.approvals),
}
REASONING = {
    "First model, once": lambda first, second: mw.Chat(lm=first),
    "Second model, once": lambda first, second: mw.Chat(lm=second),
    "First model, Vote(16), frugal": lambda first, second: vote(first),
    "First model, Vote(16), fast": lambda first, second: vote(first, schedule="fast"),
    "Cascade: Vote(2) of the first, then the second": lambda first, second: mw.Cascade(
        [vote(first, 2), mw.Chat(lm=second)]
    ),
}


FIELDS = ("first", "second", "third", "fourth")
# For each shuffle. A small pool gets as many records as a large one, since it is no less noisy.
RECORDS = 20
SIGNATURE = "document -> " + ", ".join(f"{name}: str | None" for name in FIELDS)


class Extracting:
    """Gives a record with one sample of each of four questions. A missing answer is a null."""

    description = lowlevel.ModelDescription(name="recorded")

    def __init__(self, questions: list[Recorded]) -> None:
        self.questions = questions

    async def complete(self, request: lowlevel.Request) -> lowlevel.Reply:
        attempt = request.rollout[-1] if request.rollout else 0
        answers = [each.pool["answers"][each.order[attempt]] for each in self.questions]
        return lowlevel.Reply(text=json.dumps(dict(zip(FIELDS, answers, strict=True))))


async def as_one_record(questions: list[Recorded], build) -> tuple[list[str], int]:
    pred = await build(mw.Predict(SIGNATURE, lm=Extracting(questions)))("?")
    return [pred[name] for name in FIELDS], mw.details(pred).usage.requests


async def separately(questions: list[Recorded], build) -> tuple[list[str], int]:
    preds = [await build(mw.Chat(lm=question))("?") for question in questions]
    return [pred.answer for pred in preds], sum(mw.details(pred).usage.requests for pred in preds)


EXTRACTIONS = {
    "One sample": (as_one_record, lambda module: module),
    "Vote(16) on the whole answer": (as_one_record, lambda module: mw.Vote(module, 16)),
    'Vote(16, by="field")': (as_one_record, lambda module: mw.Vote(module, 16, by="field")),
    "A separate Vote(16) on each question": (separately, lambda module: mw.Vote(module, 16)),
}


async def extract(rows: list[dict], shuffles: int, how, build) -> list[str]:
    """It uses a pool's first model. Every strategy gets the same records and the same shuffles."""
    figures = []
    draw = random.Random(0)
    for _ in range(RECORDS * shuffles):
        record = draw.choices(rows, k=len(FIELDS))
        pools = [next(iter(row.get("models", {"": row}).values())) for row in record]
        answers, requests = await how([Recorded(pool, draw) for pool in pools], build)
        right = [answer == row["truth"] for answer, row in zip(answers, record, strict=True)]
        figures.append([fmean(right), all(right), requests])
    fields, records, requests = map(fmean, zip(*figures, strict=True))
    return [f"{fields:.1%}", f"{records:.1%}", f"{requests:.1f}"]


async def main(pools: dict[str, list[dict]], shuffles: int) -> None:
    for name, rows in pools.items():
        builds = REASONING if "models" in rows[0] else JUDGED
        print(name, *rows[0].get("models", ()))
        report = [[label, *await measure(rows, shuffles, build)] for label, build in builds.items()]
        table(["Strategy", "Accuracy", "Samples", "Judged", "Seconds", "Tokens"], report)
        report = [
            [label, *await extract(rows, shuffles, *way)] for label, way in EXTRACTIONS.items()
        ]
        table(["Extraction", "Fields right", "Records right", "Requests"], report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuffles", type=int, default=20)
    parser.add_argument("--only", default="*", help="A file's name, without .jsonl.")
    options = parser.parse_args()
    found = {
        path.stem: [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        for path in sorted(options.folder.glob(f"{options.only}.jsonl"))
    }
    warnings.filterwarnings("ignore", "No two attempts agreed")
    clock = trio.testing.MockClock(autojump_threshold=0)
    trio.run(main, found, options.shuffles, clock=clock)
