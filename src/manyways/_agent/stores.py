"""Where agents' runs are saved: a SQLite file for one machine, or Redis for several.

A store keeps records by id, and lets one owner at a time hold each. An owner that has died holds
nothing. Only the latest owner can save, so one that was wrongly taken for dead can do no harm. The
methods block, and raise OSError or sqlite3.Error if the store cannot be reached.
"""

import atexit
import contextlib
import math
import os
import sqlite3
import threading
import time
from pathlib import Path
from typing import Any, Protocol

import filelock

from .._files import cache_folder
from .._runtime.redis import SCHEMES, Redis, Url
from .._runtime.sqlite import Database, Layout, transaction

FAILURES = (OSError, sqlite3.Error)
_KEPT_SECONDS = 30 * 86400
_PRUNE_EVERY_SECONDS = 3600
_LAYOUT = Layout(
    name="store of runs",
    tag=b"mnyr",
    version=1,
    tables=(
        "CREATE TABLE runs (id TEXT PRIMARY KEY, record TEXT, owner TEXT, saved REAL)",
        "CREATE INDEX runs_by_age ON runs (saved)",
    ),
    durable=True,
    private=True,  # It holds inputs and tools' results.
)

# The number changes with the layout of the hash, so that two releases never misread each other.
_KEY = "manyways:run:1:{}"
_LEASE_SECONDS = 5
_TIMEOUT_SECONDS = 5
_SCRIPT = f"""
local step, owner = ARGV[1], ARGV[2]
if step == 'load' then return redis.call('HGET', KEYS[1], 'record') end
local now = tonumber(redis.call('TIME')[1])
local holder, lease = unpack(redis.call('HMGET', KEYS[1], 'owner', 'lease'))
if holder ~= owner and (step ~= 'claim' or (holder and tonumber(lease) >= now)) then return 0 end
if step == 'release' then redis.call('HDEL', KEYS[1], 'owner', 'lease') return 1 end
redis.call('HSET', KEYS[1], 'owner', owner, 'lease', now + {_LEASE_SECONDS})
if step == 'save' then redis.call('HSET', KEYS[1], 'record', ARGV[3]) end
redis.call('EXPIRE', KEYS[1], {_KEPT_SECONDS})
return 1
"""


class Store(Protocol):
    def load(self, record_id: str) -> str | None:
        """It changes nothing, and creates no file."""

    def claim(self, record_id: str) -> str | None:
        """A name for the new owner, or None if another holds the record."""

    def save(self, record_id: str, owner: str, record: str) -> bool:
        """False if another owner has taken the record over."""

    def release(self, record_id: str, owner: str) -> None: ...


_stores: dict[tuple[str, int], Store] = {}


def open_store(location: str | None) -> Store:
    """A process has one store for a location, since only that knows the records that it holds."""
    location = location or str(cache_folder() / "runs.sqlite")
    key = location, os.getpid()
    # Threads that race here all get the first one, which functools.cache does not promise.
    return _stores.get(key) or _stores.setdefault(key, _new_store(location))


def _new_store(location: str) -> Store:
    if location.startswith(SCHEMES):
        return RedisStore(Url(location))
    return SQLiteStore(Path(location))


class SQLiteStore:
    """A process is known to be alive by a lock on a file, which the system frees when it dies."""

    def __init__(self, path: Path) -> None:
        self._database = Database(path, _LAYOUT)
        self._locks = path.with_name(f"{path.name}.owners")
        self._process: str | None = None
        self._held: set[str] = set()
        self._pruned = -math.inf

    def load(self, record_id: str) -> str | None:
        if not self._database.path.exists():
            return None
        with self._database.connection() as db:
            rows = db.execute("SELECT record FROM runs WHERE id = ?", (record_id,)).fetchall()
        return rows[0][0] if rows else None

    def claim(self, record_id: str) -> str | None:
        with self._database.connection() as db, transaction(db):
            self._prune(db)
            rows = db.execute("SELECT owner FROM runs WHERE id = ?", (record_id,)).fetchall()
            if rows and rows[0][0] and self._is_alive(rows[0][0]):
                return None
            owner = f"{self._own_name()}:{os.urandom(8).hex()}"
            db.execute(
                "INSERT INTO runs VALUES (?, NULL, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, saved = excluded.saved",
                (record_id, owner, time.time()),
            )
            self._held.add(owner)
        return owner

    def save(self, record_id: str, owner: str, record: str) -> bool:
        update = "UPDATE runs SET record = ?, saved = ? WHERE id = ? AND owner = ?"
        with self._database.connection() as db:
            return db.execute(update, (record, time.time(), record_id, owner)).rowcount == 1

    def release(self, record_id: str, owner: str) -> None:
        self._held.discard(owner)
        with self._database.connection() as db:
            db.execute(
                "UPDATE runs SET owner = NULL WHERE id = ? AND owner = ?", (record_id, owner)
            )

    def _own_name(self) -> str:
        if self._process is None:
            name = os.urandom(8).hex()
            self._locks.mkdir(mode=0o700, exist_ok=True)
            lock = filelock.FileLock(self._locks / name, mode=0o600, thread_local=False)
            lock.acquire()
            atexit.register(_give_up, lock, os.getpid())
            self._process = name
        return self._process

    def _is_alive(self, owner: str) -> bool:
        process = owner.partition(":")[0]
        if process == self._process:
            return owner in self._held
        return self._is_locked(self._locks / process)

    def _is_locked(self, path: Path) -> bool:
        try:
            with filelock.FileLock(path, timeout=0, mode=0o600):
                pass
        except filelock.Timeout:
            return True
        path.unlink(missing_ok=True)
        return False

    def _prune(self, db: sqlite3.Connection) -> None:
        if time.time() - self._pruned < _PRUNE_EVERY_SECONDS:
            return
        self._pruned = time.time()
        db.execute("PRAGMA secure_delete = ON")
        db.execute("DELETE FROM runs WHERE saved < ?", (time.time() - _KEPT_SECONDS,))
        for path in self._locks.glob("*"):  # Killed processes leave these behind.
            self._is_locked(path)

    def __str__(self) -> str:
        return str(self._database.path)


def _give_up(lock: filelock.BaseFileLock, process: int) -> None:
    if os.getpid() == process:  # A forked child must leave its parent's lock alone.
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


class RedisStore:
    """An owner holds a lease, which a thread renews even while a tool blocks the event loop."""

    def __init__(self, url: Url) -> None:
        expected = "store must be a path, or a URL such as 'redis://:PASSWORD@HOST:6379/0'"
        self._redis = Redis(url, _TIMEOUT_SECONDS, expected, {})
        self._script = self._redis.script(_SCRIPT)
        self._held: dict[str, str] = {}
        self._lock = threading.Lock()
        self._is_renewing = False

    def load(self, record_id: str) -> str | None:
        record = self._run(record_id, "load", "")
        return None if record is None else str(record, "utf-8")

    def claim(self, record_id: str) -> str | None:
        owner = os.urandom(8).hex()
        if not self._run(record_id, "claim", owner):
            return None
        with self._lock:
            self._held[owner] = record_id
            if not self._is_renewing:
                self._is_renewing = True
                threading.Thread(target=self._renew, name="manyways leases", daemon=True).start()
        return owner

    def save(self, record_id: str, owner: str, record: str) -> bool:
        return bool(self._run(record_id, "save", owner, record))

    def release(self, record_id: str, owner: str) -> None:
        with self._lock:
            del self._held[owner]
        self._run(record_id, "release", owner)

    def _renew(self) -> None:
        while True:
            time.sleep(1)
            with self._lock:
                held = list(self._held.items())
                self._is_renewing = bool(held)
            if not held:
                return
            with contextlib.suppress(ConnectionError):  # The next save will say so.
                for owner, record_id in held:
                    self._run(record_id, "renew", owner)

    def _run(self, record_id: str, *arguments: str) -> Any:
        return self._script(_KEY.format(record_id), arguments)

    def __str__(self) -> str:
        return str(self._redis)
