"""The client's CPU for a call, in this checkout and at an earlier commit, side by side."""

import argparse
import asyncio
import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
RELEASE = "cb069ac"
CASES = {"One call": 1, "BestOfN(4), all four made": 4}


async def take_turns(url: str, attempts: int, calls: int) -> None:
    """For each line on standard input, make the calls and print the CPU of one in milliseconds."""
    from clients import KEY, MODEL, SIGNATURE

    import manyways as mw

    async def never(args: object, pred: object) -> float:
        return 0

    lm = mw.LM(MODEL, base_url=url, api_key=KEY)
    module: mw.Module = mw.Predict(SIGNATURE, lm=lm)
    if attempts > 1:
        module = mw.BestOfN(module, attempts, never, 1)
    callers, each = 32 // attempts, max(1, calls // 32)

    async def caller() -> None:
        for number in range(each):
            await module(f"Question {number}")

    for _ in sys.stdin:
        started = time.process_time()
        await asyncio.gather(*(caller() for _ in range(callers)))
        print((time.process_time() - started) / (each * callers) * 1000, flush=True)


def start(home: Path, url: str, attempts: int, calls: int) -> "subprocess.Popen[str]":
    code = (
        f"import sys; sys.path[:0] = {[str(home / 'src'), str(ROOT / 'benchmarks')]!r}\n"
        "import asyncio, against_release as a\n"
        f"asyncio.run(a.take_turns({url!r}, {attempts}, {calls}))"
    )
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe, text=True)


def turn(client: "subprocess.Popen[str]") -> float:
    assert client.stdin
    assert client.stdout
    print(file=client.stdin, flush=True)
    return float(client.stdout.readline())


def main(commit: str, calls: int, rounds: int) -> None:
    from harness import served, table

    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, served(False, latency=0.01) as server:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")

        rows = []
        for name, attempts in CASES.items():
            with (
                start(Path(folder), server.url, attempts, calls) as old,
                start(ROOT, server.url, attempts, calls) as new,
            ):
                # The turns are short, so that the machine's changes of speed fall on both. The
                # first is left out, because it opens the connections and loads the price list.
                pairs = [(turn(old), turn(new)) for _ in range(1 + rounds)][1:]
            before, after = map(statistics.mean, zip(*pairs, strict=True))
            rows.append([name, before, after, after / before])
    table(["", f"{commit} (ms)", "This checkout (ms)", "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--calls", type=int, default=256, help="requests in each round")
    parser.add_argument("--rounds", type=int, default=40)
    main(**vars(parser.parse_args()))
