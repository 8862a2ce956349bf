"""One private copy of a folder, and the commands that run in it."""

import contextlib
import errno
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import anyio.to_thread

from .._errors import ConfigurationError, InputError
from .._runtime.loops import to_the_end
from .._text import printable
from . import keeper
from .folder import Folder, Snapshot
from .scratch import discard

T = TypeVar("T")

_MOST_BYTES_READ = 8 * 2**20
_END_CHARACTERS = 4000
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


async def off_loop(function: Callable[..., T], *args: Any) -> T:
    """Do work on files in a thread. It is never left running, so it cannot outlive a clean-up."""
    # It has a limiter of its own, because a clean-up must not queue behind the user's threads.
    run = partial(anyio.to_thread.run_sync, function, *args, limiter=anyio.CapacityLimiter(1))
    return await to_the_end(run)


class Copy:
    """A copy of `tree`, which is the snapshot's own or that with a patch."""

    def __init__(self, folder: Folder, base: Snapshot, tree: str) -> None:
        self.folder = folder
        self.is_closed = False
        # Whether our own process has been told the path, so that a thread may be using it.
        self.is_known = False
        self._base = base
        self._tree = tree
        self._store = base.store
        self._home = self._store.scratch.new_path()
        self._log = self._home / "output"
        self._keeper: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_counted = False
        # Some tools name a project after its folder.
        self._root = self._home / "copy" / (folder.root.name or "root")
        self.path = self._root / folder.path.relative_to(folder.root)

    @property
    def ran_command(self) -> bool:
        return self._keeper is not None

    def fill(self) -> None:
        self._is_counted = True
        self._store.installs.copy_opened()
        self._store.check_out(self._tree, self._base, self._root, self._home / "index")
        self.path.mkdir(parents=True, exist_ok=True)

    def require(self, program: str) -> None:
        """Raise unless the program can be run here."""
        if shutil.which(self.path / program if os.sep in program else program):
            return
        advice = "It is not on the PATH. A command is a program and its arguments, with no shell."
        if os.sep in program:
            advice = "There is no such executable file."
            if shutil.which(self.folder.path / program):
                advice = "Git ignores it, so copies lack it. Name its folder in share= (--share)."
        raise ConfigurationError(f"Cannot run {program!r}. {advice}")

    async def run(
        self, command: Sequence[str], env: Mapping[str, str], log: Path | None = None
    ) -> int:
        """Run a command, and return its exit code. If this is cancelled, `stop` ends it."""
        self._log = log or self._log
        run = partial(self._run, command, env)
        limiter = anyio.CapacityLimiter(1)
        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=limiter)

    def output(self) -> str:
        """What the command printed. The copy's path is left out, since it will soon be gone."""
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - _MOST_BYTES_READ))
            text = file.read().decode(errors="replace").replace(str(self.path), ".")
            text = text.replace(str(self._root), os.path.relpath(self._root, self.path))
            return printable(_COLOURS.sub("", re.sub("\r\n?", "\n", text)))
        return ""

    def has_changed(self) -> bool:
        return self._tree_now() != self._tree

    def patch(self) -> str:
        return self.folder.patch(self._base, self._tree_now())

    def stop(self) -> None:
        """End the processes that are at work here."""
        with self._lock:
            self.is_closed = True
        if self._keeper:
            self._keeper.terminate()
            self._keeper.wait()
        if self.is_known:
            keeper.end(partial(_working_in, self._home, set()))

    def close(self) -> None:
        self.stop()
        if self._is_counted:
            self._store.installs.copy_closed()
        while self._home.is_dir():
            trash = self._store.scratch.new_path()
            self._home.rename(trash)
            if self.is_known:
                # A thread cannot be stopped, and would make its folders again. With a file in their
                # place, it gets an error.
                with contextlib.suppress(FileExistsError):
                    self._home.touch(exist_ok=False)
                keeper.end(partial(_working_in, trash, set()))
            discard(trash)

    def _tree_now(self) -> str:
        self.stop()  # Nothing may write while the files are read.
        return self._store.tree_of(self._root, self._home / "index", self._tree, self._base)

    def _in_copy(self, argument: str) -> str:
        """An agent that is told the folder's own path, even in its task, would edit that."""
        covered = self._root / self._base.covers.relative_to(self.folder.root)

        def moved(match: re.Match[str]) -> str:
            there = f"{covered}{match[1] or ''}"
            is_ignored = os.path.lexists(match[0]) and not os.path.lexists(there)
            return match[0] if is_ignored else there

        original = re.escape(str(self._base.covers))
        return re.sub(rf"""(?<![\w.-]){original}(?!\.?[\w-])(/[^\s'":]*)?""", moved, argument)

    def _run(self, command: Sequence[str], env: Mapping[str, str]) -> int:
        paths = filter(None, [str(self._store.site), env.get("PYTHONPATH")])
        ours = {
            "PWD": str(self.path),
            "PYTHONPATH": os.pathsep.join(paths),
            "MANYWAYS_FOLDER": str(self.folder.root),
            "MANYWAYS_COPY": str(self._root),
        }
        if any((self._root / name / "pyvenv.cfg").exists() for name in self.folder.share):
            ours["UV_NO_SYNC"] = "1"  # `uv run` would install the copy in the user's environment.
        start = [sys.executable, "-I", "-S", keeper.__file__, str(os.getpid())]
        with self._lock:
            if self.is_closed:
                return keeper.CANNOT_RUN
            with self._log.open("wb") as log, _explained(command):
                self._keeper = subprocess.Popen(
                    [*start, self._store.scratch.path, *map(self._in_copy, command)],
                    cwd=self.path,
                    env={**env, **ours},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        return self._keeper.wait()


@contextlib.asynccontextmanager
async def opened(folder: Folder, base: Snapshot, tree: str) -> AsyncIterator[Copy]:
    copy = await off_loop(Copy, folder, base, tree)
    try:
        await off_loop(copy.fill)
        yield copy
    finally:
        await off_loop(copy.close)


def end_of(output: str) -> str:
    return output.strip()[-_END_CHARACTERS:]


def in_seconds(limit: float) -> str:
    return "in 1 second" if limit == 1 else f"in {limit:g} seconds"


@contextlib.contextmanager
def _explained(command: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise InputError(f"An argument for {command[0]} has a null character.") from None
    except OSError as error:
        if error.errno != errno.E2BIG:
            raise
        raise InputError(
            f"The arguments for {command[0]} are too long for this system. Put the text in a "
            "file in the folder, and name that."
        ) from None


def _working_in(folder: Path, found: set[int]) -> list[int]:
    """Our own descendants that work in a folder, with theirs. `found` keeps those now orphaned."""
    table = keeper.parents()
    found.intersection_update(table)
    for pid in keeper.descendants([os.getpid()], table):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cwd").readlink().is_relative_to(folder):
                found.add(pid)
    found.update(keeper.descendants(found, table))
    return list(found)
