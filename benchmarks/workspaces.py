"""Workspaces with real processes: how soon a race returns, what a kill leaves, and the overhead.

It works on repositories that it makes in a temporary folder, and needs Linux.
"""

import argparse
import asyncio
import contextlib
import hashlib
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from statistics import median

import anyio
from harness import table

import manyways as mw

# Losers ignore SIGTERM, start a daemon that does too, and never stop writing.
AGENT = """
if [ "$MANYWAYS_ATTEMPT" = 3 ]; then sleep 0.3; echo 5 > answer; git commit -qam done; exit; fi
trap '' TERM
setsid sh -c 'while :; do mkdir -p "$PWD/made"; sleep 0.1; done' &
git branch mine
while :; do echo 6 > answer; git stash -q; sleep 0.1; done
"""
CHECK = ["sh", "-c", "grep -qx 5 <answer"]
STOPS = ("cancelled", "SIGINT", "SIGTERM", "SIGKILL")


def git(folder: Path, *arguments: str | Path) -> None:
    identity = "-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost"
    command = ["git", *identity, "-c", "gc.auto=0", *arguments]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def make_repository(folder: Path, files: int) -> Path:
    """Files of 4 kB, 50 to a folder. It has a stash, and staged, unstaged and untracked work."""
    draw = random.Random(0)
    words = [draw.randbytes(3).hex() for _ in range(500)]
    for number in range(files):
        path = folder / f"part{number // 50}" / f"file{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(" ".join(draw.choices(words, k=8)) + "\n" for _ in range(72)))
    answer = folder / "answer"
    answer.write_text("1\n")
    for command in "init", "add .", "commit -m first", "repack -ad":
        git(folder, *command.split())
    for number, command in enumerate(["stash", "add answer", "status"], start=2):
        answer.write_text(f"{number}\n")
        git(folder, *command.split())
    (folder / "untracked").write_text("notes\n")
    return folder


def digest(folder: Path) -> str:
    """Of every name and byte in it, and in its .git."""
    found = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        found.update(bytes(path) + (path.read_bytes() if path.is_file() else b""))
    return found.hexdigest()


def processes_in(cache: Path) -> int:
    count = 0
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            count += link.readlink().is_relative_to(cache)
    return count


def finish_deleting() -> None:
    """A copy is moved away at once, and deleted by a thread."""
    for thread in threading.enumerate():
        if thread.name == "manyways-remove":
            thread.join()


def copies_in(cache: Path) -> int:
    finish_deleting()
    return len(list(cache.glob("workspaces/*/*/copy")))


async def time_to_return(folder: Path) -> float:
    passed = anyio.Path(folder.with_suffix(".passed"))
    coder = mw.Workspace(["sh", "-c", AGENT], folder)
    tests = coder.check(["sh", "-c", f"{CHECK[-1]} && touch {shlex.quote(str(passed))}"])
    await mw.BestOfN(coder, 4, tests, 1)()
    return time.time() - (await passed.stat()).st_mtime


def returning(home: Path, cache: Path, files: int, rounds: int) -> None:
    rows = []
    for size in 50, files:
        folder = make_repository(home / f"returning-{len(rows)}", size)
        seconds = []
        left = 0
        for _ in range(rounds):
            seconds.append(asyncio.run(time_to_return(folder)))
            left += processes_in(cache) + copies_in(cache)
        rows.append([f"{size:,}", median(seconds), max(seconds), left])
    table(
        ["Files", "Seconds from the pass to the return", "Worst", "Processes or copies left"], rows
    )


async def cancel_after(folder: Path, seconds: float) -> bool:
    try:
        await asyncio.wait_for(time_to_return(folder), seconds)
    except TimeoutError:
        return True
    return False


def signal_after(folder: Path, seconds: float, name: str) -> bool:
    options = "--check", shlex.join(CHECK), "--", "sh", "-c", AGENT
    command = [sys.executable, "-m", "manyways", "race", *options]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE) as process:
        process.stderr.readline()  # Python has started.
        time.sleep(seconds)
        process.send_signal(getattr(signal, name))
        process.communicate()
    return process.returncode != 0


def stopping(home: Path, cache: Path, races: int) -> None:
    folder = make_repository(home / "stopping", 50)
    before = digest(folder)
    started = time.monotonic()
    asyncio.run(time_to_return(folder))
    longest = time.monotonic() - started
    draw = random.Random(0)
    counts = {name: Counter() for name in STOPS}
    for number in range(races):
        name = STOPS[number % len(STOPS)]
        seconds = draw.uniform(0, longest)
        if name == "cancelled":
            stopped = asyncio.run(cancel_after(folder, seconds))
        else:
            stopped = signal_after(folder, seconds, name)
        if name == "SIGKILL":
            # The next run is a whole race, as it would be for a user.
            asyncio.run(time_to_return(folder))
        changed = digest(folder) != before
        left = {"processes": processes_in(cache), "copies": copies_in(cache)}
        counts[name].update(races=1, stopped=int(stopped), changed=int(changed), **left)
    keys = "races", "stopped", "changed", "processes", "copies"
    table(
        [
            "Stopped by",
            "Races",
            "Cut short",
            "Folder or .git changed",
            "Processes left",
            "Copies left",
        ],
        [[name, *(count[key] for key in keys)] for name, count in counts.items()],
    )


def clocks() -> tuple[float, float]:
    return time.perf_counter(), sum(os.times()[:4])


def overhead(home: Path, files: int, rounds: int) -> None:
    folder = make_repository(home / "overhead", files)
    command = ["sh", "-c", "echo 5 > answer"]
    coder = mw.Workspace(command, folder)
    tests = coder.check(CHECK)
    asyncio.run(tests.verify())
    pred = coder.sync()
    finish_deleting()
    steps = {
        "git worktree add": lambda: git(folder, "worktree", "add", "--detach", home / "tree"),
        "git worktree remove": lambda: git(folder, "worktree", "remove", home / "tree"),
        "An attempt: snapshot, copy, command and patch": coder.sync,
        "The first attempt of a new Workspace": lambda: mw.Workspace(command, folder).sync(),
        "A check, in its own copy": lambda: asyncio.run(tests({}, pred)),
    }
    timings = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            before = clocks()
            step()
            wall = clocks()[0] - before[0]
            finish_deleting()  # Its CPU time counts too.
            timings[name].append([wall, clocks()[1] - before[1]])
    medians = {name: list(map(median, zip(*each, strict=True))) for name, each in timings.items()}
    bare = medians["git worktree add"][0]
    table(
        [f"With {files:,} files", "Seconds", "CPU seconds", "Times git worktree add"],
        [[name, wall, cpu, wall / bare] for name, (wall, cpu) in medians.items()],
    )


if __name__ == "__main__":
    parts = ["returning", "stopping", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--races", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary).resolve()
        os.environ["MANYWAYS_CACHE_DIR"] = str(home / "cache")
        if "returning" in options.parts:
            returning(home, home / "cache", options.files, options.rounds)
        if "stopping" in options.parts:
            stopping(home, home / "cache", options.races)
        if "overhead" in options.parts:
            overhead(home, options.files, options.rounds)
