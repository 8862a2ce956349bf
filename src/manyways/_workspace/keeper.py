"""Runs one command, and ends every process that it started.

`python keeper.py PARENT SCRATCH COMMAND...` is a small process between us and the command. It ends
the command's whole tree when the command exits, when it gets SIGTERM, and when we are killed, which
no code in our own process could notice. On Linux it adopts orphans, so a daemon cannot leave the
tree. Elsewhere the tree is the command's process group.

It imports nothing from manyways, so that it starts in a few milliseconds.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable

GRACE_SECONDS = 1.0
CANNOT_RUN = 127
# A process that is stuck in the kernel, or that belongs to another user, does not die.
_GIVE_UP_SECONDS = 5.0
_POLL_SECONDS = 0.02
_PR_SET_CHILD_SUBREAPER = 36


def parents() -> dict[int, int]:
    """The parent of each living process. It is empty where there is no /proc."""
    found = {}
    with contextlib.suppress(FileNotFoundError):
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
                state, parent = file.read().rpartition(b")")[2].split()[:2]
                if state != b"Z":
                    found[int(name)] = int(parent)
    return found


def descendants(roots: Iterable[int], table: dict[int, int]) -> list[int]:
    found: list[int] = []
    generation = set(roots)
    while generation:
        generation = {pid for pid, parent in table.items() if parent in generation} - set(found)
        found += generation
    return found


def end(find: Callable[[], list[int]]) -> None:
    """Ask the processes that `find` returns to stop, and kill those that outlast the grace."""
    started = time.monotonic()
    asked = set[int]()
    while (living := find()) and time.monotonic() < started + _GIVE_UP_SECONDS:
        is_late = time.monotonic() > started + GRACE_SECONDS
        for pid in living:
            with contextlib.suppress(OSError):
                if is_late:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    os.kill(pid, signal.SIGTERM)
        asked.update(living)
        time.sleep(_POLL_SECONDS)


class _Tree:
    """The command and all that it has started."""

    def __init__(self, command: list[str]) -> None:
        self.exit_code: int | None = None
        if sys.platform == "linux":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # Python ignores these two signals, and the command would inherit that.
        ignored = signal.SIGPIPE, signal.SIGXFSZ
        self._pid = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=ignored)

    def reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return True
                if pid == self._pid:
                    self.exit_code = os.waitstatus_to_exitcode(status)
        return False

    def living(self) -> list[int]:
        has_children = self.reap()
        if sys.platform == "linux":
            return descendants([os.getpid()], parents()) if has_children else []
        with contextlib.suppress(OSError):
            os.killpg(self._pid, 0)
            return [-self._pid]
        return []


def main(parent: int, scratch: str, command: list[str]) -> int:
    stops = []
    signal.signal(signal.SIGTERM, lambda number, frame: stops.append(number))
    # It is opened now, because another keeper may remove the scratch folder before it is read.
    sites = os.open(os.path.join(scratch, "sites"), os.O_RDONLY)
    try:
        tree = _Tree(command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return CANNOT_RUN
    while tree.reap() and tree.exit_code is None and not stops and os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    # A command that exits with 0 because it was told to stop has not succeeded.
    code = -signal.SIGTERM if tree.exit_code is None else tree.exit_code
    end(tree.living)
    tree.reap()
    if os.getppid() != parent:
        _clear_up(scratch, sites)
    return code if code >= 0 else 128 - code


def _clear_up(scratch: str, sites: int) -> None:
    """Do what our parent would have done, had it not been killed."""
    import runpy
    import shutil
    from pathlib import Path

    installs = runpy.run_path(str(Path(__file__).with_name("installs.py")))
    with open(sites, "rb") as file:
        folders = installs["sites_in"](file.read())
    installs["repoint"](folders, Path(scratch), Path(os.environ["MANYWAYS_FOLDER"]))
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
