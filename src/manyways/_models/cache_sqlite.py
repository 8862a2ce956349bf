"""The cache on disk. Several processes may share the file."""

import contextlib
import logging
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import anyio.to_thread
import tenacity

from .._errors import ConfigurationError

T = TypeVar("T")

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"mnyw")
_BUSY_SECONDS = 10
# A hit renews its entry at most this often, so that reading seldom writes.
_RENEW_SECONDS = 3600

_log = logging.getLogger("manyways")

# A fork waits for this, since a child would inherit SQLite's own locks in whatever state.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class SQLiteStore:
    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        self._path = Path(path).expanduser().absolute()
        self._max_bytes = max_bytes
        self._connections: dict[int, sqlite3.Connection] = {}  # by process: none survives a fork
        self._opened = False
        self._warned = False

    async def get(self, key: str) -> bytes | None:
        return await self._run(self._get, key)

    async def put(self, key: str, value: bytes) -> None:
        if len(value) <= self._max_bytes:
            await self._run(self._put, key, value)

    async def _run(self, work: Callable[..., T], *args: Any) -> T | None:
        def run() -> T:
            with _lock:
                return work(self._connection(), *args)

        try:
            return await anyio.to_thread.run_sync(run, abandon_on_cancel=True)
        except (sqlite3.Error, OSError) as error:
            if not self._opened and not _is_busy(error):
                raise ConfigurationError(
                    f"Cannot open the cache {self._path}: {error}. Name another file."
                ) from None
            # A full disk must not lose a reply that is already paid for.
            if not self._warned:
                self._warned = True
                _log.warning("The cache %s failed (%s); carrying on without it", self._path, error)
            return None

    def _get(self, db: sqlite3.Connection, key: str) -> bytes | None:
        rows = db.execute("SELECT reply, used FROM replies WHERE key = ?", (key,)).fetchall()
        if not rows:
            return None
        if time.time() - rows[0][1] > _RENEW_SECONDS:
            with contextlib.suppress(sqlite3.OperationalError):
                db.execute("UPDATE replies SET used = ? WHERE key = ?", (time.time(), key))
        return bytes(rows[0][0])

    def _put(self, db: sqlite3.Connection, key: str, value: bytes) -> None:
        oldest = "DELETE FROM replies WHERE key = (SELECT key FROM replies ORDER BY used LIMIT 1)"
        with _transaction(db):
            db.execute("REPLACE INTO replies VALUES (?, ?, ?)", (key, value, time.time()))
            while _bytes_used(db) > self._max_bytes and db.execute(oldest).rowcount:
                pass

    def _connection(self) -> sqlite3.Connection:
        if os.getpid() not in self._connections:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            db = sqlite3.connect(
                self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare(db)
            except BaseException:
                db.close()
                raise
            weakref.finalize(self, _close, db)
            self._connections[os.getpid()] = db
            self._opened = True
        return self._connections[os.getpid()]

    # Switching to WAL does not wait for other processes as other statements do.
    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: _is_busy(error)),
        stop=tenacity.stop_after_delay(_BUSY_SECONDS),
        wait=tenacity.wait_fixed(0.02),
        reraise=True,
    )
    def _prepare(self, db: sqlite3.Connection) -> None:
        if not _pragma(db, "application_id"):
            with _transaction(db):
                if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                    db.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, reply BLOB, used REAL)")
                    db.execute("CREATE INDEX replies_by_use ON replies (used)")
                    db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if _pragma(db, "application_id") != _APPLICATION_ID:
            raise ConfigurationError(f"{self._path} is not a manyways cache. Name another file.")
        version = _pragma(db, "user_version")
        if version != FORMAT_VERSION:
            raise ConfigurationError(
                f"The cache {self._path} has format {version}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade manyways, or name another file."
            )
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")

    def __reduce__(self) -> tuple[Any, ...]:
        return SQLiteStore, (self._path, self._max_bytes)


@contextlib.contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _close(db: sqlite3.Connection) -> None:
    with _lock:
        db.close()


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchall()[0][0])


def _bytes_used(db: sqlite3.Connection) -> int:
    return (_pragma(db, "page_count") - _pragma(db, "freelist_count")) * _pragma(db, "page_size")


def _is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
