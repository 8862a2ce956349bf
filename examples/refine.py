"""Refine: try again, and tell the model which rule it broke."""

from typing import Any

from best_of_n import Sentence
from pick_model import run

import manyways as mw


def check(args: dict[str, Any], pred: mw.Prediction) -> mw.Score:
    """The sentence must use every given word, and have 6 to 15 words."""
    words = args["words"].split(", ")
    rules = {f"Use the word {word!r}.": word in pred.sentence.lower() for word in words}
    rules["Write 6 to 15 words."] = 6 <= len(pred.sentence.split()) <= 15
    broken = [rule for rule, kept in rules.items() if not kept]
    return mw.Score(1 - len(broken) / len(rules), feedback=" ".join(broken))


async def main() -> None:
    refine = mw.Refine(mw.Predict(Sentence), N=4, reward_fn=check, threshold=1.0)
    pred = await refine(words="bread, morning, river")
    details = mw.details(pred)
    for attempt in details.attempts:
        print(f"Attempt {attempt.index + 1}: {attempt.prediction or attempt.error}")
        if attempt.reward is not None:
            print(f"  reward {attempt.reward:.2f}  {attempt.feedback or ''}")
    print(f"\nAnswer: {pred.sentence} ({details.stop_reason})")


if __name__ == "__main__":
    run(main)
