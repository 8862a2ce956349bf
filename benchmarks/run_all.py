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
    *("labels", "metered_client", "workspaces", "agent_runs"),
)
# The subfolder of recorded data that each of these reads.
RECORDED = {
    "gsm8k": "gsm8k",
    "pools": "pools",
    "tuning": "pools",
    "peers": "pools",
    "labels": "confidence",
    "agent_runs": "agent-runs",
}


def main(names: list[str], data: Path | None, plots: Path | None) -> None:
    arguments = {name: [str(data / folder)] for name, folder in RECORDED.items()} if data else {}
    if plots:
        for name, file in ("latency", "latency.png"), ("spending", "load.png"), ("cpu", "cpu.png"):
            arguments[name] = ["--plot", str(plots / file)]
    failed = []
    for name in names or NAMES:
        print(f"## {name}\n", flush=True)
        if name in RECORDED and not data:
            print("Left out: it needs --data FOLDER.\n")
        elif subprocess.call([sys.executable, HERE / f"{name}.py", *arguments.get(name, ())]):
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"only these, of: {', '.join(NAMES)}")
    folders = ", ".join(sorted(set(RECORDED.values())))
    parser.add_argument("--data", type=Path, help=f"a folder of recorded data, with: {folders}")
    parser.add_argument("--plots", type=Path, help="a folder in which to save the plots")
    main(**vars(parser.parse_args()))
