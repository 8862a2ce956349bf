"""`manyways serve` beside its_hub's server: added latency, calls a second and memory.

The simulator, each server and the clients run in separate processes. Both servers run on uvicorn
with uvloop and httptools, and log nothing for a call. It reads /proc, so it needs Linux.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median

import aiohttp
import uvloop
from harness import served, table

# The size of the vote, and the model's seconds. With so fast a model, the CPU is the limit.
CASES = (1, 0.02), (5, 0.02), (5, 0.2)
ANSWER = "The answer is 42."
# Its default allows only 32 requests at a time, so that limit is lifted. It also gets the
# settings that `manyways serve` gives to the garbage collector and to uvicorn.
ITS_HUB = """
import gc, sys, uvicorn
from its_hub.core.gateway import ITSGateway
from its_hub.core.orchestrator import LMOrchestrator
from its_hub.integration.iaas.app import _state, app
_state.gateway = ITSGateway(orchestrator=LMOrchestrator(max_concurrency=-1))
gc.collect()
gc.freeze()
gc.set_threshold(50_000)
uvicorn.run(app, port=int(sys.argv[1]), access_log=False, timeout_keep_alive=75, ws="none")
"""
numbers = itertools.count()


@contextlib.asynccontextmanager
async def running(
    who: str, n: int, upstream: str, session: aiohttp.ClientSession
) -> AsyncIterator[tuple[str, int]]:
    """A server that holds a vote of n. It gives the base URL and the process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ours = f"-m manyways serve chat --model m --base-url {upstream} --port {port} -q"
    ours += f" --strategy vote -n {n} --extract number"
    arguments = ours.split() if who == "manyways" else ["-c", ITS_HUB, str(port)]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stderr=subprocess.PIPE
    )
    try:
        while b"running on" not in await process.stderr.readuntil():
            pass
        if who == "its_hub":
            settings = {"endpoint": upstream, "api_key": "k", "model": "m", "budget": n}
            settings |= {"alg": "self-consistency", "regex_patterns": [r"(\d+)"]}
            async with session.post(f"http://127.0.0.1:{port}/configure", json=settings):
                pass
        yield f"http://127.0.0.1:{port}/v1", process.pid
    finally:
        process.kill()
        await process.wait()


async def ask(session: aiohttp.ClientSession, url: str) -> float:
    messages = [{"role": "user", "content": f"What is six times seven? ({next(numbers)})"}]
    body, start = {"model": "m", "messages": messages}, time.perf_counter()
    async with session.post(f"{url}/chat/completions", json=body) as response:
        assert (await response.json())["choices"][0]["message"]["content"] == ANSWER
    return time.perf_counter() - start


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


async def measure(who: str, n: int, latency: float, clients: int, seconds: float) -> list[float]:
    async def client() -> int:
        calls = 0
        while time.perf_counter() < start + seconds:
            await ask(session, url)
            calls += 1
        return calls

    async def list_models() -> None:
        async with session.get(f"{url}/models") as response:
            await response.read()

    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
    with served(keep=False, latency=latency, sigma=0, replies=ANSWER) as upstream:
        async with session, running(who, n, upstream.url, session) as (url, pid):
            await ask(session, url)
            pairs = range(round(1 / latency))
            added = [await ask(session, url) - await ask(session, upstream.url) for _ in pairs]
            # Connections are opened before the clock starts.
            await asyncio.gather(*(ask(session, url) for _ in range(clients // 5)))
            await asyncio.gather(*(list_models() for _ in range(clients)))
            start, cpu = time.perf_counter(), cpu_seconds(pid)
            calls = sum(await asyncio.gather(*(client() for _ in range(clients))))
            rate, cpu = calls / (time.perf_counter() - start), cpu_seconds(pid) - cpu
            return [1000 * median(added), rate, 1000 * cpu / calls, peak_megabytes(pid)]


async def main(clients: int, seconds: float) -> None:
    rows = []
    for (n, latency), who in itertools.product(CASES, ("manyways", "its_hub")):
        added, rate, cpu, memory = await measure(who, n, latency, clients, seconds)
        figures = f"{added:.1f}", round(rate), f"{cpu:.1f}", round(memory)
        rows.append([n, round(1000 * latency), who, *figures])
    head = "Idle: ms added", "Calls a second", "CPU ms a call", "Peak MB"
    table(["Vote of", "Model's ms", "Server", *head], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=8, help="of load, for each row")
    uvloop.run(main(**vars(parser.parse_args())))
