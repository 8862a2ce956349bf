"""The CPU that `lm.openai_client()` adds to a request of the OpenAI SDK."""

import argparse
import asyncio
import statistics
import time
from typing import Any

import openai
from harness import in_fresh_process, served, table

import manyways as mw

QUESTION = "A train leaves at nine and covers 240 km at 80 km/h. When does it arrive? " * 10
ANSWER = "It covers 80 km in an hour, so it needs three. " * 6
WIDTH = 8
WAYS = ("chat", "chat, streamed", "responses", "responses, streamed")


async def request(client: openai.AsyncOpenAI, way: str) -> None:
    turns: Any = [{"role": "user", "content": QUESTION}]
    options: Any = {"model": "simulated", "stream": "streamed" in way}
    if way.startswith("chat"):
        reply = await client.chat.completions.create(messages=turns, **options)
    else:
        reply = await client.responses.create(input=turns, **options)
    if options["stream"]:
        async for _ in reply:
            pass


async def cpu(url: str, way: str, requests: int, rounds: int) -> dict[str, float]:
    """Each client's median milliseconds for a request. They take turns, so drift falls on all."""
    lm = mw.LM("vllm/simulated", base_url=url, price=(1, 5))
    clients = {
        "SDK": openai.AsyncOpenAI(base_url=url, api_key="unused"),
        "ours": lm.openai_client(),
    }
    times: dict[str, list[float]] = {name: [] for name in clients}
    each = max(1, requests // WIDTH)

    async def caller(client: openai.AsyncOpenAI) -> None:
        for _ in range(each):
            await request(client, way)

    with mw.context(budget=mw.Budget(cost=1000), tenant="acme"):
        for _ in range(1 + rounds):  # The first opens the connections.
            for name, client in clients.items():
                start = time.process_time()
                await asyncio.gather(*(caller(client) for _ in range(WIDTH)))
                times[name].append((time.process_time() - start) / (each * WIDTH) * 1000)
    return {name: statistics.median(runs[1:]) for name, runs in times.items()}


def main(requests: int, rounds: int) -> None:
    rows = []
    with served(False, replies=ANSWER, latency=0.01, first_token=0) as server:
        for way in WAYS:
            sdk, ours = in_fresh_process(cpu, server.url, way, requests, rounds).values()
            rows.append([way, sdk, ours, f"{ours / sdk - 1:+.0%}"])
    table(["CPU for a request (ms)", "The SDK alone", "Metered", "Added"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=41)
    main(**vars(parser.parse_args()))
