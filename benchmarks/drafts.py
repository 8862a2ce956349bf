"""The CPU that `partials` takes for a long reply, in a reader that keeps up with every piece."""

import argparse
import asyncio
import json
import time

from harness import table

import manyways as mw
from manyways import lowlevel


class Writer:
    description = lowlevel.ModelDescription(name="writer")

    def __init__(self, size: int) -> None:
        self.text = json.dumps(
            {"answer": "A line of a long reply, of no interest.\n" * (size // 41)}
        )

    async def complete(self, request: lowlevel.Request) -> lowlevel.Reply:
        for at in range(0, len(self.text), 16):
            request.on_text(self.text[at : at + 16])
            await asyncio.sleep(0)
        return lowlevel.Reply(text=self.text)


async def main(size: int) -> None:
    rows = []
    for each in size // 10, size:
        start = time.process_time()
        async with mw.partials(mw.Predict("question -> answer", lm=Writer(each)), "?") as drafts:
            count = len([None async for _ in drafts])
        rows.append([each, count, time.process_time() - start])
    report = [
        [f"{n:,}", count, f"{cpu:.2f} s", f"{cpu / rows[0][2]:.1f}"] for n, count, cpu in rows
    ]
    table(["Characters", "Drafts", "CPU", "Ratio"], report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000)
    asyncio.run(main(parser.parse_args().size))
