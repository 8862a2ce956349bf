"""What racing attempts cost in handshakes to a distant provider, and in CPU for their streams."""

import argparse
import asyncio
import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from harness import best_of_8, in_fresh_process, served, table, trusted_certificate

import manyways as mw
from manyways.testing import Simulator

ROUND_TRIP, LATENCY, PASS_RATE = 0.08, 0.4, 0.8


@contextlib.contextmanager
def far_away(url: str) -> Iterator[str]:
    """The same server behind a relay that delays every byte, and the TCP handshake too."""

    async def pass_on(
        reader: asyncio.StreamReader, writer: asyncio.StreamWriter, start: float
    ) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                loop.call_at(max(loop.time(), start) + ROUND_TRIP / 2, writer.write, data)
        loop.call_at(max(loop.time(), start) + ROUND_TRIP / 2 + 0.001, writer.close)

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        start = loop.time() + ROUND_TRIP
        back, onward = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(pass_on(reader, onward, start), pass_on(back, writer, start))

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)  # writes after a hang-up
    server = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"


async def one_after_another(url: str, calls: int, pause: float, spares: bool) -> float:
    if not spares:
        from manyways._transport import pool

        pool.MOST_SPARES = 0
    best, seconds = best_of_8(lm=mw.LM("vllm/simulated", base_url=url, seed=0)), []
    for number in range(-2, calls):  # two calls open the first connections
        started = time.perf_counter()
        await best(str(number))
        seconds.append(time.perf_counter() - started)
        await asyncio.sleep(pause)
    return statistics.fmean(seconds[2:])


async def cpu(url: str, stream: bool, calls: int) -> float:
    ask = mw.Predict("question -> answer", lm=mw.LM("vllm/simulated", base_url=url, stream=stream))
    await asyncio.gather(*(ask("warm") for _ in range(8)))
    started = time.process_time()
    for _ in range(max(1, calls // 8)):
        await asyncio.gather(*(ask("q") for _ in range(8)))
    return (time.process_time() - started) / (max(1, calls // 8) * 8) * 1000


def main(calls: int) -> None:
    options = {"latency": LATENCY, "pass_rate": PASS_RATE}
    draws = [
        [Simulator(**options).draw(f"question: {n}", i) for i in range(8)] for n in range(calls)
    ]
    ideal = ROUND_TRIP + statistics.fmean(
        min((d.latency for d in each if d.passes), default=max(d.latency for d in each))
        for each in draws
    )
    rows = []
    with (
        trusted_certificate() as certificate,
        served(False, certificate=certificate, **options) as server,
        far_away(server.url) as url,
    ):
        for name, pause in ("With no pause", 0.0), ("0.3 s apart", 0.3):
            times = [
                in_fresh_process(one_after_another, url, calls, pause, s) for s in (False, True)
            ]
            rows.append([name, ideal, *(seconds / ideal for seconds in times)])
    table(["Calls", "Ideal (s)", "With no spares, over that", "With spares"], rows)

    rows, reply = [], {"answer": "word " * 240}
    for name, first_token in ("All together", None), ("Spread over 0.75 s", 0.01):
        with served(False, replies=reply, latency=0.75, sigma=0, first_token=first_token) as server:
            rows.append(
                [name, *(in_fresh_process(cpu, server.url, s, calls) for s in (False, True))]
            )
    table(["A reply of 300 tokens, in 76 events", "CPU, plain (ms)", "CPU, streamed (ms)"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=40)
    main(**vars(parser.parse_args()))
