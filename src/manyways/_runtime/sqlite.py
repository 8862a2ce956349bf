"""A SQLite file of ours, which several threads and processes may share."""

import contextlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tenacity

from .._errors import ConfigurationError

_BUSY_SECONDS = 10

# A fork waits for this, since a child would inherit SQLite's own locks in whatever state.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One kind of file. `tag` is four bytes that tell it from any other database."""

    name: str
    tag: bytes
    version: int
    tables: tuple[str, ...]
    # Whether each write must survive a power cut, and not only a crash.
    durable: bool
    # Whether only its owner may read it. Its log inherits that.
    private: bool = False


class Database:
    def __init__(self, path: Path, layout: Layout) -> None:
        self.path = path
        self.has_opened = False
        self._layout = layout
        # By process, since no connection survives a fork.
        self._connections: dict[int, sqlite3.Connection] = {}

    @contextlib.contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        with _lock:
            if os.getpid() not in self._connections:
                self._connections[os.getpid()] = self._open()
                self.has_opened = True
            yield self._connections[os.getpid()]

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self._layout.private:
            # Closing the file drops every lock that this process has on it. So only a new file is
            # opened, and only under `_lock`, which keeps other threads from having connected.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        db = sqlite3.connect(
            self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            self._prepare(db)
        except BaseException:
            db.close()
            raise
        weakref.finalize(self, _close, db)
        return db

    # Switching to WAL does not wait for other processes as other statements do.
    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: is_busy(error)),
        stop=tenacity.stop_after_delay(_BUSY_SECONDS),
        wait=tenacity.wait_fixed(0.02),
        reraise=True,
    )
    def _prepare(self, db: sqlite3.Connection) -> None:
        layout = self._layout
        tag = int.from_bytes(layout.tag)
        if not pragma(db, "application_id"):
            with transaction(db):
                if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                    for statement in layout.tables:
                        db.execute(statement)
                    db.execute(f"PRAGMA application_id = {tag}")
                    db.execute(f"PRAGMA user_version = {layout.version}")
        if pragma(db, "application_id") != tag:
            raise ConfigurationError(
                f"{self.path} is not a manyways {layout.name}. Name another file."
            )
        version = pragma(db, "user_version")
        if version != layout.version:
            raise ConfigurationError(
                f"The {layout.name} {self.path} has format {version}, and this release reads "
                f"format {layout.version}. Upgrade manyways, or name another file."
            )
        db.execute("PRAGMA journal_mode = WAL")
        db.execute(f"PRAGMA synchronous = {'FULL' if layout.durable else 'NORMAL'}")


@contextlib.contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchall()[0][0])


def is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _close(db: sqlite3.Connection) -> None:
    with _lock:
        db.close()
