"""Rerun every figure in docs/benchmarks.md, one benchmark after another."""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
NAMES = (
    *("latency", "spending", "throughput", "cpu", "startup", "local_model", "quota"),
    *("shared_quota", "datasets_at_scale", "ray_job", "soak", "gsm8k"),
    *("against_release", "dollars", "racing", "batch_api", "caps", "big_batches", "weather"),
    *("drafts", "votes", "trees", "pools", "tuning", "peers", "server"),
)
ON_POOLS = ("pools", "tuning", "peers")


def main(names: list[str], gsm8k: Path | None, pools: Path | None, plots: Path | None) -> None:
    arguments = {"gsm8k": [str(gsm8k)]} | {name: [str(pools)] for name in ON_POOLS}
    if plots:
        for name, file in ("latency", "latency.png"), ("spending", "load.png"), ("cpu", "cpu.png"):
            arguments[name] = ["--plot", str(plots / file)]
    failed = []
    for name in names or NAMES:
        print(f"## {name}\n", flush=True)
        if (name == "gsm8k" and not gsm8k) or (name in ON_POOLS and not pools):
            print("Left out: it needs --gsm8k FOLDER or --pools FOLDER.\n")
        elif subprocess.call([sys.executable, HERE / f"{name}.py", *arguments.get(name, ())]):
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"only these, of: {', '.join(NAMES)}")
    parser.add_argument("--gsm8k", type=Path, help="the folder with GSM8K's recorded answers")
    parser.add_argument("--pools", type=Path, help="the folder with pools of recorded samples")
    parser.add_argument("--plots", type=Path, help="a folder in which to save the plots")
    main(**vars(parser.parse_args()))
