"""What the benchmarks share: a simulator in its own process, a load generator, and tables."""

import asyncio
import contextlib
import gc
import math
import multiprocessing
import os
import ssl
import statistics
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import anyio

import manyways as mw
from manyways.testing import Request, Simulator


@dataclass
class Server:
    url: str
    # Filled in when the server stops.
    requests: list[Request] = field(default_factory=list)
    bill: float = 0
    # The ids of each batch job's entries.
    jobs: list[list[str]] = field(default_factory=list)

    def lm(self, **limits: Any) -> mw.LM:
        # With a seed, attempt i of a question gets the same draw in every run.
        return mw.LM("vllm/simulated", base_url=self.url, seed=0, limits=mw.Limits(**limits))


def _serve(pipe: Connection, options: dict[str, Any]) -> None:
    gc.set_threshold(700, 10, 10**9)  # A full collection would delay every reply.
    if certificate := options.pop("certificate", None):
        options["tls"] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        options["tls"].load_cert_chain(certificate)
    with options.pop("kind", Simulator)(**options) as sim:
        pipe.send(sim.url)
        keep = pipe.recv()
    pipe.send((sim.requests if keep else [], sim.bill, [list(job.entries) for job in sim.jobs]))


@contextlib.contextmanager
def served(keep: bool = True, **options: Any) -> Iterator[Server]:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_serve, args=(theirs, options), daemon=True)
    process.start()
    server = Server(ours.recv())
    try:
        yield server
    finally:
        ours.send(keep)
        server.requests, server.bill, server.jobs = ours.recv()
        process.join()


@contextlib.contextmanager
def trusted_certificate() -> Iterator[str]:
    """A certificate for `served`, which the processes started in this block will trust."""
    import trustme

    authority = trustme.CA()
    with (
        authority.cert_pem.tempfile() as trust,
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as certificate,
        mock.patch.dict(os.environ, SSL_CERT_FILE=trust),
    ):
        yield certificate


def _answer(
    pipe: Connection, function: Callable[..., Coroutine[Any, Any, Any]], *args: Any
) -> None:
    async def main() -> None:
        pipe.send(await function(*args))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # peers' clients complain as they are dropped

    asyncio.run(main())


def in_fresh_process(function: Callable[..., Coroutine[Any, Any, Any]], *args: Any) -> Any:
    """Await a function where no other client's objects or threads can slow it."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_answer, args=(theirs, function, *args))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join()


@dataclass
class Run:
    latencies: dict[int, float] = field(default_factory=dict)
    # Not the predictions: collecting garbage around thousands of them would stall the callers.
    sent: list[int] = field(default_factory=list)
    seconds: float = 0

    @property
    def mean(self) -> float:
        return statistics.fmean(self.latencies.values())

    @property
    def p99(self) -> float:
        return statistics.quantiles(self.latencies.values(), n=100, method="inclusive")[-1]

    @property
    def requests(self) -> float:
        """For each call, cancelled ones included."""
        return statistics.fmean(self.sent)


async def drive(module: mw.Module, lms: Sequence[mw.LM], calls: int) -> Run:
    """One caller for each model given, each taking the next question when its last is answered."""
    run, numbers = Run(), iter(range(calls))

    async def caller(lm: mw.LM) -> None:
        with mw.context(lm=lm):
            for number in numbers:
                start = time.perf_counter()
                pred = await module(str(number))
                run.latencies[number] = time.perf_counter() - start
                run.sent.append(mw.details(pred).usage.requests)

    start = time.perf_counter()
    async with anyio.create_task_group() as group:
        for lm in lms:
            group.start_soon(caller, lm)
    run.seconds = time.perf_counter() - start
    return run


def best_of_8(**options: Any) -> mw.BestOfN:
    def passes(args: dict[str, Any], pred: mw.Prediction) -> bool:
        return bool(pred.answer == "pass")

    return mw.BestOfN(mw.Predict("question -> answer"), 8, passes, 1, **options)


def quota_used(requests: Sequence[Request], meter: str, per_minute: float) -> float:
    """The share of what the quota allowed from the first request to the last, burst included."""
    admitted = [request for request in requests if request.status != "refused"]
    spent = len(admitted) if meter == "requests" else sum(request.tokens for request in admitted)
    return spent / (per_minute / 60 * (1 + requests[-1].arrived - requests[0].arrived))


def table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in head, ["---"] * len(head), *rows:
        print("|", " | ".join(map(_cell, row)), "|")
    print(flush=True)


def _cell(value: object) -> str:
    """Two digits, which is all that this noise allows; three where the first is a 1."""
    if not isinstance(value, float) or not math.isfinite(value):
        return str(value)
    digits = 3 if f"{abs(value):e}".startswith("1") else 2
    return f"{float(f'{value:.{digits}g}'):,g}" if value < 1e6 else f"{value:,.0f}"


def bars(path: Path, panels: Mapping[str, Mapping[str, float]]) -> None:
    """One bar chart for each title, with ours in colour."""
    from matplotlib.figure import Figure

    height = 0.8 + 0.3 * max(map(len, panels.values()))
    figure = Figure(figsize=(9, height), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, values) in zip(row, panels.items(), strict=True):
        names = sorted(values, key=lambda name: -values[name])
        colours = ["C0" if name == "manyways" else "silver" for name in names]
        drawn = axes.barh(names, [values[name] for name in names], color=colours)
        axes.bar_label(drawn, fmt="%.2f", padding=3)
        axes.set(title=title, xticks=[], xmargin=0.15, frame_on=False)
        axes.tick_params(length=0)
    figure.savefig(path, dpi=110)
