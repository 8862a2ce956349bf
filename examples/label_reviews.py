"""Label 240 short reviews, with a guarantee that 95% of the labels are right.

The reviews are put together from phrases, so their true moods are known by construction, and that
key plays the expert. With --sheet review.csv, you do: check the rows, and run it again.
It writes moods.csv, moods.html and its checkpoints in the current folder.
"""

import argparse
from typing import Literal

from pick_model import run

import manyways as mw

THINGS = [
    *("kettle", "backpack", "phone", "lamp", "chair", "printer"),
    *("jacket", "camera", "keyboard", "blender", "watch", "speaker"),
]
PHRASES = {
    "positive": [
        "I love this {}.",
        "An excellent {}, highly recommended.",
        "The best {} that I have ever had.",
        "A great {} at a fair price.",
        "Very happy with my new {}.",
        "This {} is wonderful.",
        "The {} is well made and looks beautiful.",
        "Five stars for this {}.",
        "The {} has not let me down once.",
        "I cannot fault the {}.",
    ],
    "negative": [
        "I hate this {}.",
        "A terrible {}, and a waste of money.",
        "The worst {} that I have ever had.",
        "The {} broke on the first day.",
        "Very disappointed with my new {}.",
        "This {} is awful.",
        "The {} is badly made and looks ugly.",
        "Do not buy this {}.",
        "The {} went straight back to the shop.",
        "I wanted to like the {}, but could not.",
    ],
}
MOODS = {
    phrase.format(thing): mood
    for thing in THINGS
    for mood, phrases in PHRASES.items()
    for phrase in phrases
}


class Mood(mw.Signature):
    """Say whether the review is positive or negative."""

    review: str = mw.InputField()
    mood: Literal["positive", "negative"] = mw.OutputField()


def answer_key(review: str) -> mw.Prediction:
    return mw.Prediction(mood=MOODS[review])


async def main(sheet: str | None, limit: int) -> None:
    examples = [
        {"review": "The soup was cold and the waiter was rude.", "mood": "negative"},
        {"review": "Fresh bread and very good coffee.", "mood": "positive"},
    ]
    cheap = mw.Predict(Mood, demos=examples, logprobs=True, temperature=0)
    rows = [{"review": review} for review in MOODS][:limit]
    labels = await mw.label(
        cheap, rows, expert=sheet or answer_key, checkpoint="moods.jsonl", concurrency=4
    )
    print(labels)
    labels.export("moods.csv")
    labels.save("moods.html")
    if not labels.waiting:
        moods = [(each.prediction, MOODS[each.inputs["review"]]) for each in labels]
        right = sum(pred is not None and pred.mood == mood for pred, mood in moods)
        print(f"\nBy the whole key, {right} of the {len(labels)} labels are right.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sheet", help="a .csv or .xlsx file in which to check the rows yourself")
    parser.add_argument("--limit", type=int, default=len(MOODS), help="use only this many reviews")
    run(main, parser)
