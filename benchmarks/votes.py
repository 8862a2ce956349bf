"""A split vote of 16 and a judged best of 8, beside its_hub, on the simulator."""

import argparse
import asyncio
import json
import random
import time
from statistics import fmean

import its_hub
from harness import table

import manyways as mw
from manyways.testing import Request, Simulator

ITS_HUB_VOTES = {
    "its_hub": its_hub.SelfConsistency,
    "its_hub, adaptive": its_hub.AdaptiveSelfConsistency,
    "its_hub, beta": its_hub.BetaSelfConsistency,
}


def reply(request: Request) -> str:
    """Three answers in five are "a". A judge approves of half of what it sees."""
    draw = random.Random(request.index)
    if "response_format" in request.body:
        good = draw.random() < 0.5
        return json.dumps({"passes": good, "score": 10 * good, "reasoning": ""})
    answer = "a" if draw.random() < 0.6 else "b"
    return answer if "Vote" in request.prompt else f"{answer} {request.index}"


async def measure(who: str, task: str, calls: int, latency: float, full: bool) -> list[float]:
    """On a full quota, all the calls start together, and four requests fit."""
    with Simulator(latency=latency / 10 if full else latency, replies=reply) as sim:
        places = 4 if full else 64
        if who in ITS_HUB_VOTES:
            lm = its_hub.OpenAICompatibleLanguageModel(sim.url, "key", "m", max_concurrency=places)
            voting = task == "Vote"
            # The model has the limit. The orchestrator's own can hang once requests are cancelled.
            unlimited = its_hub.LMOrchestrator(max_concurrency=-1)
            method = its_hub.BestOfN(its_hub.LLMJudge(lm), unlimited)
            if voting:
                method = ITS_HUB_VOTES[who](orchestrator=unlimited)

            async def call(question: str) -> str:
                return (await method.ainfer(lm, question, 16 if voting else 8))["content"]
        else:
            lm = sim.lm(limits=mw.Limits(concurrency=places))
            method = mw.BestOfN(mw.Chat(lm=lm), 8, mw.Judge("It is right.", lm=lm), 1)
            if task == "Vote":
                method = mw.Vote(mw.Chat(lm=lm), 16, schedule=who, concurrency=16)

            async def call(question: str) -> str:
                return (await method(question)).text

        answers = []

        async def timed(number: int) -> float:
            start = time.perf_counter()
            answers.append(await call(f"{task} {number}"))
            return time.perf_counter() - start

        await timed(-1)
        before = len(sim.requests)
        if full:
            seconds = await asyncio.gather(*map(timed, range(10 * calls)))
        else:
            seconds = [await timed(number) for number in range(calls)]
        await (lm.close() if who in ITS_HUB_VOTES else lm.aclose())
        requests = (len(sim.requests) - before) / len(seconds)
        return [fmean(seconds), requests, answers.count("a") / len(answers)]


async def main(calls: int, latency: float) -> None:
    rows = []
    tasks = {"Vote": ["fast", "frugal", *ITS_HUB_VOTES], "Judged": ["manyways", "its_hub"]}
    for task, names in tasks.items():
        for who in names:
            *idle, _ = await measure(who, task, calls, latency, full=False)
            _, requests, right = await measure(who, task, calls, latency, full=True)
            rows.append([task, who, *idle, requests, f"{right:.0%}" if task == "Vote" else ""])
    heads = "Idle: seconds", "Idle: requests", "Full quota: requests", "Full quota: answers a"
    table(["Task", "Who", *heads], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=30)
    parser.add_argument("--latency", type=float, default=0.2)
    asyncio.run(main(**vars(parser.parse_args())))
