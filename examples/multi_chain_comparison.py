"""MultiChainComparison: three concurrent chains of reasoning, then a call that weighs them."""

from pick_model import run

import manyways as mw

TEMPLATE = "{question}\n\n{M} people tried this.\n\n{attempts_text}\n\nGive the right answer."


async def main() -> None:
    compare = mw.MultiChainComparison("question -> answer", M=3, comparison_template=TEMPLATE)
    print(compare, end="\n\n")
    with mw.context(cache=False):
        pred = await compare(question="Which is heavier, a horse or a cat?")
    for attempt in compare.get_attempts():
        print(f"Attempt {attempt.index + 1}: {attempt.prediction or attempt.error}")
    print(f"\nReasoning: {pred.reasoning}\nAnswer: {pred.answer}")


if __name__ == "__main__":
    run(main)
