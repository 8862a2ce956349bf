"""The cache on disk. Several processes may share the file."""

import contextlib
import logging
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import anyio.to_thread

from .._errors import ConfigurationError
from .._runtime.sqlite import Database, Layout, is_busy, pragma, transaction

T = TypeVar("T")

_LAYOUT = Layout(
    name="cache",
    tag=b"mnyw",
    version=1,
    tables=(
        "CREATE TABLE replies (key TEXT PRIMARY KEY, reply BLOB, used REAL)",
        "CREATE INDEX replies_by_use ON replies (used)",
    ),
    durable=False,
)
# A hit renews its entry at most this often, so that reading seldom writes.
_RENEW_SECONDS = 3600

_log = logging.getLogger("manyways")


class SQLiteStore:
    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        self._path = Path(path).expanduser().absolute()
        self._max_bytes = max_bytes
        self._database = Database(self._path, _LAYOUT)
        self._warned = False

    async def get(self, key: str) -> bytes | None:
        return await self._run(self._get, key)

    async def put(self, key: str, value: bytes) -> None:
        if len(value) <= self._max_bytes:
            await self._run(self._put, key, value)

    async def _run(self, work: Callable[..., T], *args: Any) -> T | None:
        def run() -> T:
            with self._database.connection() as db:
                return work(db, *args)

        try:
            return await anyio.to_thread.run_sync(run, abandon_on_cancel=True)
        except (sqlite3.Error, OSError) as error:
            if not self._database.has_opened and not is_busy(error):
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
        reply, used = rows[0]
        if time.time() - used > _RENEW_SECONDS:
            with contextlib.suppress(sqlite3.OperationalError):
                db.execute("UPDATE replies SET used = ? WHERE key = ?", (time.time(), key))
        return bytes(reply)

    def _put(self, db: sqlite3.Connection, key: str, value: bytes) -> None:
        oldest = "DELETE FROM replies WHERE key = (SELECT key FROM replies ORDER BY used LIMIT 1)"
        with transaction(db):
            db.execute("REPLACE INTO replies VALUES (?, ?, ?)", (key, value, time.time()))
            while _bytes_used(db) > self._max_bytes and db.execute(oldest).rowcount:
                pass

    def __reduce__(self) -> tuple[Any, ...]:
        return SQLiteStore, (self._path, self._max_bytes)


def _bytes_used(db: sqlite3.Connection) -> int:
    return (pragma(db, "page_count") - pragma(db, "freelist_count")) * pragma(db, "page_size")
