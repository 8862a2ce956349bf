"""A burst of calls against a per-minute quota that is enforced by the second."""

import argparse
import asyncio
import importlib.util
import time
from collections.abc import Awaitable, Callable
from typing import Any

import openai
from clients import dspy_as_installed
from harness import Server, quota_used, served, table
from provider import in_tags

import manyways as mw

Ask = Callable[[str], Awaitable[Any]]
PER_MINUTE = 3000
TOKENS_A_CALL = 500
# An SDK client that is collected tries to close itself on whichever loop is running then.
KEPT: list[openai.AsyncOpenAI] = []


def ours(server: Server, **limits: Any) -> Ask:
    return mw.Predict("question -> answer", lm=server.lm(**limits))


def sdk(server: Server) -> Ask:
    client = openai.AsyncOpenAI(base_url=server.url, api_key="none")
    KEPT.append(client)
    return lambda question: client.chat.completions.create(
        model="simulated", messages=[{"role": "user", "content": question}]
    )


def with_dspy(server: Server) -> Ask:
    return dspy_as_installed(server.url, width=100, signature="question -> answer")


async def burst(ask: Ask, calls: int) -> tuple[int, float]:
    # From about 350 to 650 tokens, so that no fixed guess fits them.
    questions = [f"{i} " + "word " * (240 + i * 37 % 240) for i in range(calls)]
    start = time.perf_counter()
    results = await asyncio.gather(*map(ask, questions), return_exceptions=True)
    return sum(isinstance(result, Exception) for result in results), time.perf_counter() - start


def measure(meter: str, limit: int, connect: Callable[[Server], Ask], calls: int) -> list[object]:
    replies = in_tags({"answer": "pass"}) if connect is with_dspy else None
    with served(latency=0.25, burst=1, replies=replies, **{f"{meter}_per_minute": limit}) as server:
        lost, seconds = asyncio.run(burst(connect(server), calls))
    refused = sum(request.status == "refused" for request in server.requests) / len(server.requests)
    used = quota_used(server.requests, meter, limit)
    return [lost, f"{used:.1%}", f"{refused:.1%}", f"{seconds:.1f}"]


def main(calls: int, peers: bool) -> None:
    rows = []
    for meter, limit in ("requests", PER_MINUTE), ("tokens", PER_MINUTE * TOKENS_A_CALL):
        given = {f"{meter}_per_minute": limit}
        clients: dict[str, Callable[[Server], Ask]] = {
            "manyways, limit given": lambda server, given=given: ours(server, **given),
            "manyways, learning from headers": ours,
        }
        if peers:
            clients |= {"OpenAI SDK": sdk, "DSPy": with_dspy}
        rows += [[meter, name, *measure(meter, limit, c, calls)] for name, c in clients.items()]
    table(["Binding", "Client", "Calls lost", "Quota used", "429s", "Seconds"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=700)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    arguments = parser.parse_args()
    if arguments.peers and not importlib.util.find_spec("dspy"):
        parser.error("DSPy is not installed: run `pip install dspy`, or pass --no-peers")
    main(arguments.calls, arguments.peers)
