"""What calls cost on a provider with a prompt cache, in dollars and in seconds."""

import argparse
import asyncio
import json
import os
import re
import statistics
import time
from collections import Counter
from typing import Any, NamedTuple

from clients import KEY, dspy_with
from harness import in_fresh_process, served, table
from programs import passes
from provider import in_tags, tags_in

import manyways as mw
from manyways.testing import Request, Simulator, ToolCall

FIRST_TOKEN, PASS_RATE, PRICE = 0.25, 0.3, (1, 5, 0.1)
AGENT_STEPS = 8


def text(tokens: int, number: int = 0) -> str:
    """Four characters are a token. Each number gives another text from its first word on."""
    return f"#{number}# " + "The clerk wrote down what was said that day, word for word. " * (
        tokens // 15
    )


class Priced(Simulator):
    """Attempt i at question n has the same latency and outcome, whichever client words it."""

    def __init__(self, reply_tokens: int, **options: Any) -> None:
        super().__init__(
            replies=self.reply, first_token=FIRST_TOKEN, pass_rate=PASS_RATE, **options
        )
        self.filler = "x" * (4 * reply_tokens - 90)
        self.arrived, self.answered = Counter[str](), Counter[str]()

    def attempt(self, number: str, index: int) -> Any:
        drawn = super().draw(number, index)
        return drawn._replace(latency=FIRST_TOKEN + drawn.latency)

    def draw(self, prompt: str, index: int) -> Any:
        self.arrived[number := _number(prompt)] += 1
        return self.attempt(number, self.arrived[number] - 1)

    def reply(self, request: Request) -> Any:
        # First tokens come in the order of arrival.
        self.answered[number := _number(request.prompt)] += 1
        if "tools" in request.body:
            if self.answered[number] < AGENT_STEPS:
                return ToolCall("search", {"query": self.filler})
            return ToolCall("finish", {"answer": "pass"})
        fields = request.schema.get("properties") or tags_in(request)
        values = dict.fromkeys(fields, self.filler)
        values["answer"] = (
            "pass" if self.attempt(number, self.answered[number] - 1).passes else "fail"
        )
        # A client that asks for no reasoning field gets as long a reply as the others.
        return (
            values
            if request.schema
            else in_tags({"thinking": self.filler} | values if len(values) == 1 else values)
        )


def _number(prompt: str) -> str:
    return re.findall(r"#(\d+)#", prompt)[0]


def search(query: str) -> str:
    """Search the notes."""
    return text(1500).removeprefix("#0#")


def with_advice(args: Any, pred: Any) -> mw.Score:
    return mw.Score(passes(args, pred), "Check the second page again.")


def ours(program: str, url: str, cache: str, prompt_cache: Any) -> Any:
    name = "anthropic/simulated" if cache == "marked" else "simulated"
    lm = mw.LM(name, base_url=url, api_key=KEY, price=PRICE, prompt_cache=prompt_cache)
    mw.configure(lm=lm)
    attempt = mw.ChainOfThought("question -> answer")
    return {
        "BestOfN": mw.BestOfN(attempt, 8, passes, 1),
        "sequential": mw.BestOfN(attempt, 8, passes, 1, concurrency=1),
        "Refine": mw.Refine(attempt, 4, with_advice, 1),
        "ReAct": mw.ReAct("question -> answer", AGENT_STEPS, tools=[search]),
        "plain": attempt,
        "rows": mw.ChainOfThought("question -> answer", instructions=text(6000)),
    }[program]


def theirs(url: str, cache: str) -> Any:
    """DSPy's BestOfN, which is sequential, with its own cache marks where they are needed."""
    dspy = dspy_with(url, 64)
    if cache == "marked":
        marks = dspy.lm15.CacheConfig(prefix="history")
        os.environ["ANTHROPIC_API_KEY"] = KEY
        lm = dspy.LM("anthropic/claude-haiku-5-5", api_base=url, cache=False, prompt_cache=marks)
        dspy.configure(lm=lm)
    return dspy.asyncify(dspy.BestOfN(dspy.ChainOfThought("question -> answer"), 8, passes, 1))


async def calls(
    program: str, url: str, cache: str, on: Any, count: int, size: int, gap: float
) -> Any:
    module = theirs(url, cache) if program == "DSPy" else ours(program, url, cache, on)

    async def call(number: int) -> tuple[float, float]:
        await asyncio.sleep(number * gap)
        started = time.perf_counter()
        pred = await module(question=text(size, number))
        estimate = 0 if program == "DSPy" else mw.details(pred).usage.estimated_cost
        return time.perf_counter() - started, estimate

    if program == "DSPy":  # it loads its parts during its first call, which would count against it
        import dspy.clients.engines.lm15_engine  # noqa: F401
    seconds, estimates = zip(*await asyncio.gather(*map(call, range(count))), strict=True)
    return statistics.fmean(seconds), sum(estimates)


class Run(NamedTuple):
    cents: float
    seconds: float
    estimate: float


def main(count: int, latency: float) -> None:
    def run(program: str, cache: str, on: Any = "auto", size: int = 12_000, **more: Any) -> Run:
        more = {"count": count, "gap": latency / 4, "reply_tokens": 150} | more
        options = {"latency": latency, "prompt_cache": cache, "reply_tokens": more["reply_tokens"]}
        with served(False, kind=Priced, **options) as server:
            arguments = program, server.url, cache, on, more["count"], size, more["gap"]
            seconds, estimate = in_fresh_process(calls, *arguments)
        return Run(100 * server.bill / more["count"], seconds, estimate / server.bill)

    draws = [
        [Priced(150, latency=latency).attempt(str(n), i) for i in range(8)] for n in range(count)
    ]
    ideal = statistics.fmean(
        min((d.latency for d in each if d.passes), default=max(d.latency for d in each))
        for each in draws
    )
    print(json.dumps({"ideal seconds": round(ideal, 3), "first token": FIRST_TOKEN}), "\n")
    rows = []
    for cache in "marked", "automatic":
        runs = {
            "manyways, sequential": run("sequential", cache),
            "DSPy": run("DSPy", cache),
            "manyways, `prompt_cache=False`": run("BestOfN", cache, False),
            "manyways": run("BestOfN", cache),
        }
        best = min(each.cents for each in runs.values())
        for name, (cents, seconds, estimate) in runs.items():
            over = seconds / (ideal + FIRST_TOKEN)
            rows.append([cache, name, cents, cents / best, seconds, over, estimate or ""])
    head = ["Cache", "Client", "Cents a call", "Over the cheapest", "Seconds"]
    table([*head, "Over the ideal plus a first token", "Estimate over the bill"], rows)

    rows = []
    for name, program, more in (
        ("BestOfN(8), 200 tokens in", "BestOfN", {"size": 200}),
        ("One call, 12,000 tokens in", "plain", {}),
        (
            "60 rows that share 6,000 tokens",
            "rows",
            {"size": 15, "count": 60, "gap": 0, "reply_tokens": 24},
        ),
        ("Refine(4), 12,000 tokens in", "Refine", {}),
        ("ReAct, eight steps of 1,500 tokens", "ReAct", {"size": 200}),
    ):
        off, on = (run(program, "marked", setting, **more) for setting in (False, "auto"))
        rows.append([name, off.cents, on.cents, on.cents / off.cents, off.seconds, on.seconds])
    table(["Marked cache", "Cents, off", "Cents, on", "Ratio", "Seconds, off", "Seconds, on"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", dest="count", type=int, default=60)
    parser.add_argument("--latency", type=float, default=0.75, help="after the first token")
    main(**vars(parser.parse_args()))
