"""Replay recorded model answers to GSM8K (Cobbe et al., 2021) through BestOfN and Vote."""

import argparse
import asyncio
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any

from harness import table

import manyways as mw
from manyways.testing import FakeLM, Request

FILE = "example_model_solutions.jsonl"
# Strongest first, since ties go to the answer seen first.
MODELS = ("175b_verification", "6b_verification", "175b_finetuning", "6b_finetuning")


def final_answer(solution: str) -> str:
    _, found, answer = solution.rpartition("\nA: ")
    answer = answer.strip().replace(",", "") if found else "no answer"
    # 20.50 and 20.5 are one answer, to a reader and to Vote.
    return answer.rstrip("0").removesuffix(".") if "." in answer else answer


async def main(folder: Path) -> None:
    rows = [json.loads(line) for line in (folder / FILE).read_text("utf-8").splitlines()]
    truths = [final_answer(row["ground_truth"]) for row in rows]
    answers = [[final_answer(row[model]["solution"]) for model in MODELS] for row in rows]

    async def replay(request: Request) -> dict[str, str]:
        await asyncio.sleep(random.random() / 100)  # replies come back out of order
        return {"answer": answers[int(request.prompt.split()[-1])][request.body["seed"]]}

    async def is_true(args: dict[str, Any], pred: mw.Prediction) -> bool:
        return bool(pred.answer == truths[args["number"]])

    mw.configure(lm=FakeLM(replay, seed=0))
    solve, results, report = mw.Predict("number: int -> answer"), {}, []
    for name, module in {
        "One sample": solve,
        "BestOfN(4), sequential": mw.BestOfN(solve, 4, is_true, 1, concurrency=1),
        "BestOfN(4)": mw.BestOfN(solve, 4, is_true, 1),
        "Vote(2)": mw.Vote(solve, 2, confidence=None),
        "Vote(3)": mw.Vote(solve, 3, confidence=None),
        "Vote(4)": mw.Vote(solve, 4, confidence=None),
        "Vote(4), confidence 0.85": mw.Vote(solve, 4, confidence=0.85),
    }.items():
        preds = await asyncio.gather(*map(module, range(len(rows))))
        results[name] = [pred.answer for pred in preds]
        solved = sum(got == truth for got, truth in zip(results[name], truths, strict=True))
        samples = sum(mw.details(pred).usage.requests for pred in preds) / len(rows)
        report.append([name, solved, f"{solved / len(rows):.1%}", samples])
    table(["Strategy", "Solved", "Accuracy", "Samples a question"], report)

    solvable = [any(row[model]["is_correct"] for model in MODELS) for row in rows]
    if [got == truth for got, truth in zip(results["BestOfN(4)"], truths, strict=True)] != solvable:
        raise SystemExit("BestOfN did not solve exactly the questions marked as solvable.")
    for n in 2, 3, 4:
        if results[f"Vote({n})"] != [Counter(a[:n]).most_common(1)[0][0] for a in answers]:
            raise SystemExit(f"Vote({n}) differs from the full majority.")
    print(f"BestOfN solved exactly the {sum(solvable)} solvable; Vote matched the full majority.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"the folder that holds {FILE}")
    folder = parser.parse_args().folder
    if not (folder / FILE).is_file():
        parser.error(f"there is no {FILE} in {folder}")
    asyncio.run(main(folder))
