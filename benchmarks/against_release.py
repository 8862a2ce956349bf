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
RELEASE = "cb02b89"
CASES = {"One call": 1, "BestOfN(4), all four made": 4}


async def milliseconds(url: str, attempts: int, calls: int) -> float:
    from clients import KEY, MODEL, SIGNATURE

    import manyways as mw

    async def never(args: object, pred: object) -> float:
        return 0

    lm = mw.LM(MODEL, base_url=url, api_key=KEY)
    module: mw.Module = mw.Predict(SIGNATURE, lm=lm)
    if attempts > 1:
        module = mw.BestOfN(module, attempts, never, 1)

    async def caller(count: int) -> None:
        for number in range(count):
            await module(f"Question {number}")

    callers = 32 // attempts
    await asyncio.gather(*(caller(3) for _ in range(callers)))  # opens the connections
    each, started = max(1, calls // 32), time.process_time()
    await asyncio.gather(*(caller(each) for _ in range(callers)))
    return (time.process_time() - started) / (each * callers) * 1000


def main(commit: str, calls: int, rounds: int) -> None:
    from harness import served, table

    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, served(False, latency=0.01) as server:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")

        def measure(home: Path, attempts: int) -> float:
            code = (
                f"import sys; sys.path[:0] = {[str(home / 'src'), str(ROOT / 'benchmarks')]!r}\n"
                "import asyncio, against_release as a\n"
                f"print(asyncio.run(a.milliseconds({server.url!r}, {attempts}, {calls})))"
            )
            return float(subprocess.check_output([sys.executable, "-c", code]))

        rows = []
        for name, attempts in CASES.items():
            # In turns, so that drift falls on both.
            pairs = [
                (measure(Path(folder), attempts), measure(ROOT, attempts)) for _ in range(rounds)
            ]
            before, after = map(statistics.median, zip(*pairs, strict=True))
            rows.append([name, before, after, statistics.median(b / a for a, b in pairs)])
    table(["", f"{commit} (ms)", "This checkout (ms)", "Median ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--calls", type=int, default=2048, help="requests in each round")
    parser.add_argument("--rounds", type=int, default=7)
    main(**vars(parser.parse_args()))
