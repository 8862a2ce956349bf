"""Seconds, dollars and right answers beside DSPy and its_hub, on recorded samples of MATH.

Every client gets each question's samples in the same order, over HTTP, and the same judges.
"""

import argparse
import asyncio
import json
import logging
import random
import re
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

from clients import KEY, dspy_with
from harness import in_fresh_process, served, table
from provider import in_tags, tags_in
from tuning import JUDGE_PRICE, PRICES, PROMPT_TOKENS

import manyways as mw
from manyways.testing import Request

# What `tune` recommends for this pool: stop at the approval of five judges in six.
N, THRESHOLD = 16, 0.833
TOKENS_A_SECOND, JUDGE_TOKENS = 200, 120
MARK = re.compile(r"#(\d+)#")


class Provider:
    """Call number n asks question n modulo the pool's size, and has its own order of samples."""

    def __init__(self, lines: list[dict]) -> None:
        self.lines, self.asked = lines, Counter()

    def sample(self, call: int, attempt: int) -> int:
        return random.Random(call).sample(range(N), N)[attempt]

    def tokens(self, call: int, sample: int) -> int:
        return self.lines[call % len(self.lines)]["tokens"][sample]

    async def __call__(self, request: Request) -> str:
        call = int(MARK.search(request.prompt)[1])
        sample = self.sample(call, self.asked[call])
        self.asked[call] += 1
        await asyncio.sleep(self.tokens(call, sample) / TOKENS_A_SECOND)
        return in_tags({"answer": str(sample)}) if tags_in(request) else str(sample)


async def client(name: str, url: str, lines: list[dict], calls: int, gap: float) -> list[float]:
    """The mean seconds, the share of right answers, and the dollars spent on judges."""
    judged = []

    def approvals(question: str, answer: str) -> float:
        line = lines[int(MARK.search(question)[1]) % len(lines)]
        prompt = 6 * (PROMPT_TOKENS + line["tokens"][int(answer)])
        judged.append((prompt * JUDGE_PRICE[0] + JUDGE_TOKENS * JUDGE_PRICE[1]) / 1e6)
        return line["approvals"][int(answer)] / 6

    async def judge(question: str, answer: str) -> float:
        score = approvals(question, answer)
        await asyncio.sleep(JUDGE_TOKENS / TOKENS_A_SECOND)
        return score

    ask = {"DSPy": dspy_best, "its_hub": its_hub_best}.get(name, ours)
    ask = ask(name, url, approvals if name == "DSPy" else judge)

    async def timed(call: int) -> tuple[float, bool]:
        await asyncio.sleep(gap * call)
        start, line = time.perf_counter(), lines[call % len(lines)]
        sample = int(await ask(f"Question #{call}#"))
        return time.perf_counter() - start, line["answers"][sample] == line["truth"]

    seconds, right = zip(*await asyncio.gather(*map(timed, range(calls))), strict=True)
    return [fmean(seconds), fmean(right), sum(judged)]


OURS = {
    "One call": None,
    "manyways, 16 concurrently": 16,
    "manyways, 3 concurrently": 3,
    "manyways, one at a time": 1,
}


def ours(name: str, url: str, judge):
    async def reward(args: dict, pred: mw.Prediction) -> float:
        return await judge(args["messages"], pred.answer)

    module = mw.Chat(lm=mw.LM("vllm/simulated", base_url=url, limits=mw.Limits(1024)))
    if OURS[name]:
        module = mw.BestOfN(module, N, reward, THRESHOLD, concurrency=OURS[name])

    async def ask(question: str) -> str:
        return (await module(question)).answer

    return ask


def dspy_best(name: str, url: str, approvals):
    def reward(args: dict, pred) -> float:
        time.sleep(JUDGE_TOKENS / TOKENS_A_SECOND)
        return approvals(args["question"], pred.answer)

    dspy = dspy_with(url, 256)
    best = dspy.asyncify(dspy.BestOfN(dspy.Predict("question -> answer"), N, reward, THRESHOLD))

    async def ask(question: str) -> str:
        return (await best(question=question)).answer

    return ask


def its_hub_best(name: str, url: str, judge):
    import its_hub

    class Judges(its_hub.AbstractOutcomeRewardModel):
        def score(self, messages, **options):
            raise NotImplementedError

        async def ascore(self, messages, **options):
            return await asyncio.gather(*(judge(q.content, a.content) for q, a in messages))

    lm = its_hub.OpenAICompatibleLanguageModel(url, KEY, "simulated", max_concurrency=1024)
    best = its_hub.BestOfN(Judges(), its_hub.LMOrchestrator(max_concurrency=1024))

    async def ask(question: str) -> str:
        return (await best.ainfer(lm, question, N))["content"]

    logging.getLogger("asyncio").disabled = True  # It reports the session that ends with us.

    return ask


def main(folder: Path, calls: int, gap: float) -> None:
    text, rows = (folder / "math-judged.jsonl").read_text("utf-8"), []
    lines = [json.loads(line) for line in text.splitlines()]
    for name in *OURS, "DSPy", "its_hub":
        provider = Provider(lines)
        with served(replies=provider) as server:
            seconds, right, dollars = in_fresh_process(client, name, server.url, lines, calls, gap)
        # Each request that arrived is billed in full, whether or not it was cancelled.
        sent = Counter(int(MARK.search(request.prompt)[1]) for request in server.requests)
        for call, count in sent.items():
            for attempt in range(count):
                written = provider.tokens(call, provider.sample(call, attempt))
                dollars += (PROMPT_TOKENS * PRICES[0][0] + written * PRICES[0][1]) / 1e6
        rows.append([name, seconds, 1000 * dollars / calls, f"{right:.0%}", sent.total() / calls])
    table(["Client", "Seconds", "Dollars for 1,000", "Right answers", "Samples"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--gap", type=float, default=0.3, help="the seconds between calls")
    main(**vars(parser.parse_args()))
