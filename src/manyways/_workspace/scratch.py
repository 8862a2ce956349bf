"""Where copies are kept, and clearing up after a process that was killed."""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path

import filelock

from .._errors import ConfigurationError
from .._files import cache_folder

# A thread that is still writing can refill a folder while it is being emptied.
_TRIES = 10


class Scratch:
    """A private folder that is removed with this object, or else by the next one that is made.

    Its owner holds a lock inside it, which the system releases however the owner ends.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        home = (cache_folder() / "workspaces").resolve()
        try:
            home.mkdir(parents=True, exist_ok=True)
            # Without this lock, a new folder could be swept away before its owner had locked it.
            with filelock.FileLock(home / "lock"):
                (home / ".gitignore").write_text("*\n")  # It may be inside the user's folder.
                _sweep(home)
                self.path = Path(tempfile.mkdtemp(prefix="", dir=home))
                lock = filelock.FileLock(self.path / "lock", thread_local=False)
                lock.acquire()
        except OSError as error:
            raise ConfigurationError(
                f"Cannot make copies in {home}: {error.strerror}. Set MANYWAYS_CACHE_DIR to a "
                "folder that can be written."
            ) from None
        weakref.finalize(self, _release, self.path, lock, self.pid)

    def new_path(self) -> Path:
        return self.path / os.urandom(6).hex()


def discard(folder: Path) -> None:
    """Remove a part of a scratch folder, while the caller goes on.

    If the process exits first, the rest goes with the scratch folder.
    """
    threading.Thread(target=_remove, args=(folder,), name="manyways-remove", daemon=True).start()


def _remove(folder: Path) -> None:
    for _ in range(_TRIES):
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
        # Some tools, such as Go's, leave folders that cannot be written.
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)


def _sweep(home: Path) -> None:
    for folder in filter(Path.is_dir, home.iterdir()):
        # A timeout means that its owner is alive. It is an OSError too.
        with contextlib.suppress(OSError), filelock.FileLock(folder / "lock", timeout=0):
            _remove(folder)


def _release(folder: Path, lock: filelock.BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has the finaliser too.
        _remove(folder)
        lock.release()
