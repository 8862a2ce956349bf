"""`tune` on pools of recorded samples: its accuracy, its honesty, its requests and its speed."""

import argparse
import json
import math
import random
import time
import tracemalloc
from pathlib import Path
from statistics import fmean

import anyio
import trio
import trio.testing
from harness import table

import manyways as mw
from manyways import blocking, lowlevel
from manyways.testing import Confident, FakeLM

# From the notes that come with the pools: (strategy, stops early) and the scores at N = 4, 8, 16.
REFERENCE = {
    ("vote", True): (56.8, 58.5, 58.1),
    ("best-of-n", False): (62.0, 65.1, 67.4),
    ("weighted-vote", False): (62.1, 65.5, 67.7),
    ("weighted-vote", True): (None, None, 66.7),
}
# The pools give no prompts or prices, so these stand in.
PROMPT_TOKENS, PRICES, JUDGE_PRICE = 200, [(0.1, 0.4), (0.2, 1.2)], (0.05, 0.2)


class Recorded:
    """Gives each question's samples in an order that `shuffle` sets. A token takes 5 ms."""

    def __init__(self, name: str, pools: list[dict], price: tuple[float, float]) -> None:
        self.description = lowlevel.ModelDescription(name=name, price=price)
        self.pools, self.requests, self.dollars = pools, 0, 0.0
        self.orders = [range(16)] * len(pools)

    def shuffle(self, run: int, size: int) -> None:
        """Of the first `size` samples. A shuffle is used in all its rotations, for less noise."""
        draw, turn = random.Random(f"{self.description.name} {run // size}"), run % size
        shuffles = [draw.sample(range(size), size) for _ in self.pools]
        self.orders = [order[turn:] + order[:turn] for order in shuffles]

    async def complete(self, request: lowlevel.Request) -> lowlevel.Reply:
        row = int(request.messages[-1].text)
        index = self.orders[row][request.rollout[-1] if request.rollout else 0]
        tokens = await self.bill(PROMPT_TOKENS, self.pools[row]["tokens"][index])
        answer = self.pools[row]["answers"][index] or ""
        return lowlevel.Reply(text=answer, reasoning=f"{row} {index}", tokens=tokens)

    async def bill(self, prompt: int, completion: int) -> lowlevel.Tokens:
        """The provider's own count, in which a cancelled request is billed in full."""
        tokens = lowlevel.Tokens(prompt=prompt, completion=completion)
        self.requests += 1
        self.dollars += self.description.cost(tokens)
        await trio.sleep(completion / 200)
        return tokens


class Judges(Recorded):
    """One request stands for the six judges."""

    async def complete(self, request: lowlevel.Request) -> lowlevel.Reply:
        row, index = map(int, request.messages[-1].text.split())
        tokens = await self.bill(6 * (PROMPT_TOKENS + self.pools[row]["tokens"][index]), 120)
        return lowlevel.Reply(text=str(self.pools[row]["approvals"][index]), tokens=tokens)


class Case:
    def __init__(self, lines: list[dict]) -> None:
        self.rows = [{"messages": str(n), "truth": line["truth"]} for n, line in enumerate(lines)]
        by_model = [line.get("models", {"gemini": line}) for line in lines]
        self.models = [
            Recorded(name, [each[name] for each in by_model], price)
            for name, price in zip(by_model[0], PRICES, strict=False)
        ]
        self.modules = {lm.description.name: mw.Chat(lm=lm) for lm in self.models}
        self.judges, self.reward = Judges("judges", lines, JUDGE_PRICE), None
        if "approvals" in lines[0]:
            judge = mw.Chat(lm=self.judges)

            async def approvals(args: dict, pred: mw.Prediction) -> float:
                return int((await judge(pred.reasoning)).text) / 6

            self.reward = approvals

    def total(self, name: str) -> float:
        return sum(getattr(lm, name) for lm in (*self.models, self.judges))

    async def sample(self) -> mw.Pool:
        return await mw.sample(self.modules, self.rows, 16, reward_fn=self.reward, progress=False)


def tune(pool: mw.Pool, metric) -> mw.Report:
    """Off the virtual clock, whose loop would spin and slow the thread that computes."""
    return blocking.tune(pool, metric)


async def is_right(row: dict, pred: mw.Prediction) -> bool:
    return pred.answer == row["truth"]


def find(report: mw.Report, strategy: str, early: bool, n: int) -> mw.Setting:
    return next(
        each
        for each in report.settings
        if (each.strategy, each.N, each.threshold) == (strategy, n, None)
        and (strategy != "weighted-vote" or early != ("confidence=None" in each.code))
    )


def against_reference(report: mw.Report) -> None:
    lines = []
    for (strategy, early), scores in REFERENCE.items():
        for n, wanted in zip((4, 8, 16), scores, strict=True):
            if wanted:
                found = find(report, strategy, early, n)
                ours = 100 * found.score
                lines.append([found.label, f"{ours:.1f}", f"{wanted}", f"{ours - wanted:+.2f}"])
    table(["Setting", "tune", "Reference", "Difference"], lines)


async def against_real_runs(case: Case, report: mw.Report, runs: int) -> None:
    gaps = []
    for setting in report.frontier:
        before, scores, seconds = case.total("dollars"), [], []

        async def call(row: dict, module=setting.module, scores=scores, seconds=seconds) -> None:
            start = trio.current_time()
            scores.append(await is_right(row, await module(row["messages"])))
            seconds.append(trio.current_time() - start)

        for run in range(runs):
            for lm in case.models:
                lm.shuffle(run, 16)
            async with trio.open_nursery() as calls:
                for row in case.rows:
                    calls.start_soon(call, row)
        cost = (case.total("dollars") - before) / len(scores)
        ratios = setting.cost / cost, setting.seconds / fmean(seconds)
        gaps.append([100 * (setting.score - fmean(scores)), *(100 * (x - 1) for x in ratios)])
    worst = [f"{max(column, key=abs):+.2f}" for column in zip(*gaps, strict=True)]
    heads = ["Frontier settings", "Worst score, points", "Worst cost, %", "Worst time, %"]
    table(heads, [[len(gaps), *worst]])


async def against_compare(lines: list[dict]) -> None:
    case = Case(lines)
    await case.sample()
    ours, (module,) = case.total("requests"), case.modules.values()
    variants = {}
    for n in range(2, 17):
        # With a threshold and one attempt at a time, which is the fewest requests for `compare`.
        variants[f"best {n}"] = mw.BestOfN(module, n, case.reward, 1, concurrency=1)
        variants[f"vote {n}"] = mw.Vote(module, n)
        variants[f"weighted {n}"] = mw.Vote(module, n, reward_fn=case.reward)
    await mw.compare(variants, case.rows, is_right, concurrency=50, progress=False)
    theirs = case.total("requests") - ours
    table(["sample", "compare", "Ratio"], [[f"{ours:,}", f"{theirs:,}", f"{theirs / ours:.1f}"]])


async def with_no_signal(pools: int, size: int) -> None:
    """Every answer differs and the reward is noise, so each setting's true score is the same."""
    claimed, naive = [], []
    for seed in range(pools):
        draw, lines = random.Random(seed), []
        for _ in range(size):
            chance = draw.random()
            answers = [f"{'yes' if draw.random() < chance else 'no'}{n}" for n in range(16)]
            approvals = [draw.randrange(7) for _ in answers]
            lines.append({"truth": "", "answers": answers, "approvals": approvals})
            lines[-1]["tokens"] = [100] * 16
        report = tune(await Case(lines).sample(), lambda row, pred: "yes" in pred.answer)
        once = report.settings[0].score
        claimed.append(100 * (report.best().score - once))
        naive.append(100 * (report.frontier[-1].score - once))
    figures = [f"{pools} of {size} rows", f"{fmean(claimed):+.2f}", f"{fmean(naive):+.2f}"]
    table(["Pools", "Gain that best claims, points", "Gain of the highest scorer"], [figures])


async def at_scale(lines: list[dict], size: int) -> None:
    figures = []
    for count in size, 10 * size:
        rows = (lines * count)[:count]
        case = Case([line | {"models": {"small": line, "large": line}} for line in rows])
        pool, start = await case.sample(), time.perf_counter()
        settings = len((tune(pool, is_right)).settings)
        seconds = time.perf_counter() - start
        tracemalloc.start()
        tune(pool, is_right)
        figures.append(
            [count, settings, f"{seconds:.1f}", tracemalloc.get_traced_memory()[1] >> 20]
        )
        tracemalloc.stop()
    table(["Questions", "Settings", "Seconds", "Peak MB, beside the pool"], figures)


async def by_field(lines: list[dict], runs: int) -> None:
    """Each four questions become the four fields of one record."""
    records = []
    for start in range(len(lines)):
        four = [lines[(start + 37 * n) % len(lines)] for n in range(4)]
        answers = zip(*(line["answers"] for line in four), strict=True)
        records.append(
            {
                "truth": dict(zip("abcd", (line["truth"] for line in four), strict=True)),
                "answers": [json.dumps(dict(zip("abcd", each, strict=True))) for each in answers],
                "tokens": four[0]["tokens"],
            }
        )

    async def share_right(row: dict, pred: mw.Prediction) -> mw.Score:
        checks = {
            name: value == row["truth"][name] for name, value in json.loads(pred.text).items()
        }
        return mw.Score(fmean(checks.values()), checks=checks)

    case = Case(records)
    pool, start = await case.sample(), time.process_time()
    report = tune(pool, share_right)
    print(f"{len(records)} records took {time.process_time() - start:.1f} s of CPU.\n")
    figures = []
    for setting in (each for each in report.settings if each.N in (1, 8)):
        scores = []
        for run in range(runs):
            case.models[0].shuffle(run, 16)
            scores.append((await mw.evaluate(setting.module, case.rows, share_right)).score)
        figures.append([setting.label, f"{100 * setting.score:.1f}", f"{100 * fmean(scores):.1f}"])
    table(["Setting", "Fields right, by tune", "By real runs"], figures)


async def on_confidence(path: Path, cheap: str, strong: str) -> None:
    """One recorded answer of each model, with its probability and its bill."""
    text = await anyio.Path(path).read_text("utf-8")
    lines = [json.loads(line) for line in text.splitlines()]

    def recorded(name: str) -> mw.Module:
        def reply(request) -> Confident:
            line = lines[int(request.prompt.split()[-1])][name]
            return Confident({"right": bool(line["right"])}, math.exp(line["logprob"]))

        dollars = fmean(line[name]["usd"] for line in lines)
        lm = FakeLM(reply, logprobs=True, price=lambda tokens: dollars)
        return mw.Predict("question -> right: bool", lm=lm)

    rows = [{"question": str(n)} for n in range(len(lines))]
    pool = await mw.sample({name: recorded(name) for name in (cheap, strong)}, rows, 1)
    print(f"{path.stem}\n\n{tune(pool, lambda row, pred: pred.right)}\n")


def read(folder: Path) -> dict[str, list[dict]]:
    return {
        path.stem: [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        for path in sorted(folder.glob("*.jsonl"))
    }


async def main(options: argparse.Namespace) -> None:
    for name, lines in read(options.folder).items():
        case = Case(lines)
        report = tune(await case.sample(), is_right)
        print(f"{name}\n\n{report}\n")
        if options.pages:
            report.save(options.pages / f"{name}.html")
        if "real" in options.parts:
            # With few questions, the real runs need more orders to be as exact.
            await against_real_runs(case, report, options.runs * max(1, 150 // len(lines)))
        if case.reward and "reference" in options.parts:
            against_reference(report)
        if case.reward and "requests" in options.parts:
            await against_compare(lines)
        if case.reward and "scale" in options.parts:
            await at_scale(lines, options.size)
        if case.reward and "fields" in options.parts:
            await by_field(lines, options.runs)
    if "confidence" in options.parts:
        mmlu = options.folder.parent / "confidence/mmlu.jsonl"
        await on_confidence(mmlu, "gpt-4o-mini", "gpt-4o")
    if "null" in options.parts:
        await with_no_signal(options.pools, options.size // 3)


if __name__ == "__main__":
    parts = ["reference", "real", "requests", "scale", "fields", "confidence", "null"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=16, help="real runs of each row and setting")
    parser.add_argument("--pools", type=int, default=30, help="pools with no better setting")
    parser.add_argument("--size", type=int, default=300, help="questions in the timed pool")
    parser.add_argument("--pages", type=Path, help="a folder in which to save the reports")
    trio.run(main, parser.parse_args(), clock=trio.testing.MockClock(autojump_threshold=0))
