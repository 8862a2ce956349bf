"""Each strategy in manyways and in its peers, written the best way that we found."""

import asyncio
import time
from typing import Any

from clients import KEY, MODEL, Ask, answer_type, asking, dspy_with, messages, sdk_client
from provider import REASONING

import manyways as mw

SIGNATURE = "question -> answer"
WIDTH = 256


def passes(args: Any, pred: Any) -> float:
    return float(pred.answer == "pass")


def search(query: str) -> str:
    """Search the notes."""
    return f"A note on {query}: " + "nothing was settled that day. " * 8


def our_module(strategy: str, url: str, concurrency: int = 8, **limits: Any) -> mw.Module:
    mw.configure(lm=mw.LM(MODEL, base_url=url, api_key=KEY, limits=mw.Limits(WIDTH, **limits)))
    attempt = mw.ChainOfThought(SIGNATURE)
    return {
        "BestOfN": mw.BestOfN(attempt, 8, passes, 1, concurrency=concurrency),
        "MultiChainComparison": mw.MultiChainComparison(
            SIGNATURE,
            M=5,
            concurrency=concurrency,
            comparison_template="{question}\n\n{attempts_text}",  # DSPy shows the question too
        ),
        "Refine": mw.Refine(attempt, 4, passes, 1),
        "ReAct": mw.ReAct(SIGNATURE, tools=[search]),
    }[strategy]


def ours(strategy: str, url: str, concurrency: int = 8) -> Ask:
    return asking(our_module(strategy, url, concurrency))


def ours_sequential(strategy: str, url: str) -> Ask:
    return ours(strategy, url, concurrency=1)


def with_dspy(strategy: str, url: str) -> Ask:
    # Refine reads the trace.
    dspy = dspy_with(url, WIDTH, trace=strategy == "Refine")
    attempt, compare = dspy.ChainOfThought(SIGNATURE), dspy.MultiChainComparison(SIGNATURE, M=5)

    async def comparison(question: str) -> Any:
        # DSPy leaves the attempts to its user, who can run them concurrently.
        attempts = await asyncio.gather(*(attempt.acall(question=question) for _ in range(5)))
        return await dspy.asyncify(compare)(attempts, question=question)

    program = {
        "BestOfN": dspy.asyncify(dspy.BestOfN(attempt, 8, passes, 1)),
        "MultiChainComparison": comparison,
        "Refine": dspy.asyncify(dspy.Refine(attempt, 4, passes, 1)),
        "ReAct": dspy.ReAct(SIGNATURE, [search], max_iters=5).acall,
    }[strategy]
    return asking(program)


def by_hand(strategy: str, url: str, requests_per_minute: float | None = None) -> Ask:
    """The OpenAI SDK on aiohttp, with a fan-out that cancels its losers and keeps to the quota."""
    client, turn, due = sdk_client(url, WIDTH, aiohttp=True, max_retries=20), asyncio.Lock(), 0.0
    answer = answer_type(confidence=False)

    async def attempt(prompt: str) -> str:
        nonlocal due
        if requests_per_minute:
            async with turn:
                await asyncio.sleep(due - time.monotonic())
                due = max(due, time.monotonic() - 0.5) + 60 / requests_per_minute
        completion = await client.chat.completions.parse(
            model=MODEL, messages=messages(prompt), response_format=answer
        )
        return completion.choices[0].message.parsed.answer

    async def best_of_8(question: str) -> str:
        tasks = [asyncio.create_task(attempt(question)) for _ in range(8)]
        try:
            for task in asyncio.as_completed(tasks):
                if (result := await task) == "pass":
                    break
            return result
        finally:
            for task in tasks:
                task.cancel()

    async def comparison(question: str) -> str:
        attempts = await asyncio.gather(*(attempt(question) for _ in range(5)))
        return await attempt("\n".join([question, *(f"{REASONING} {each}" for each in attempts)]))

    return {"BestOfN": best_of_8, "MultiChainComparison": comparison}[strategy]
