"""The checkpoint file: appended to during a run, and left with one line for each row."""

import contextlib
import json
import os
from array import array
from pathlib import Path
from typing import Self

import anyio
import anyio.to_thread
import filelock

from .._errors import ConfigurationError, Error
from .._protocols import Json
from .lines import FORMAT_VERSION, OPENING, is_done, is_kept

_KEYS = {
    "index",
    "inputs",
    "outputs",
    "reward",
    "stop_reason",
    "error",
    "usage",
    "format",
    "program",
}
_USUAL_LINE = 2048
_MAX_INDEX = 10**9


class Journal:
    """It keeps 8 bytes a row in memory: where that row's latest line starts."""

    def __init__(self, path: str | os.PathLike[str], version: int | str = FORMAT_VERSION) -> None:
        self._version = version
        self._written = self._synced = 0
        self._syncing = anyio.Lock(fast_acquire=True)
        self.path = Path(path).expanduser().resolve()
        self.replaced_path = self._beside("replaced")
        # The programs that have finished rows here, and the outputs that each gave.
        self.programs: dict[str, set[str]] = {}
        self._starts = array("q")
        self._lines = self._size = 0
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(self._beside("lock"), timeout=0, thread_local=False)
                stack.enter_context(lock)
                self._file = stack.enter_context(self.path.open("a+b", buffering=0))
                self._scan()
            except filelock.Timeout:
                raise ConfigurationError(f"Another run is writing to {self.path}.") from None
            except OSError as error:
                raise ConfigurationError(
                    f"Cannot write to {self.path}: {error.strerror}."
                ) from None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()

    def __len__(self) -> int:
        return len(self._starts)

    def get(self, index: int) -> Json | None:
        if index >= len(self._starts) or self._starts[index] < 0:
            return None
        self._file.seek(self._starts[index])  # appends still go to the end
        text = self._file.read(_USUAL_LINE)
        while b"\n" not in text and (more := self._file.read(len(text))):
            text += more
        return parse_line(text.partition(b"\n")[0])

    def append(self, index: int, line: bytes) -> None:
        try:
            written = 0
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise self._cannot_write(error) from None
        self._note(index, len(line))
        self._written += 1

    async def commit(self) -> None:
        """Wait until every line appended so far is on the disk."""
        mine = self._written
        with anyio.CancelScope(shield=True):  # a row that is in the file is also reported
            async with self._syncing:  # one sync serves all the rows written before it began
                if self._synced < mine:
                    written = self._written
                    await anyio.to_thread.run_sync(self._sync)
                    self._synced = written

    def _sync(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._cannot_write(error) from None

    def forget_from(self, index: int) -> None:
        del self._starts[index:]

    def compact(self) -> int:
        """Drop all but each row's latest line. Returns how many answers were set aside."""
        if self._lines == len(self._starts) - self._starts.count(-1):
            return 0
        temporary, set_aside, position = self._beside("tmp"), 0, 0
        try:
            with contextlib.ExitStack() as stack:
                new, old = stack.enter_context(temporary.open("wb")), None
                for text in stack.enter_context(self.path.open("rb")):
                    line = parse_line(text)
                    if (
                        line
                        and line["index"] < len(self)
                        and self._starts[line["index"]] == position
                    ):
                        new.write(text)
                    elif text.strip() and (line is None or self._is_paid_for(line)):
                        old = old or stack.enter_context(self.replaced_path.open("ab"))
                        old.write(text)
                        set_aside += 1
                    position += len(text)
                for file in filter(None, (old, new)):
                    file.flush()
                    os.fsync(file.fileno())
            temporary.chmod(self.path.stat().st_mode)
            self._file.close()
            temporary.replace(self.path)
            self._file = self._stack.enter_context(self.path.open("a+b", buffering=0))
        except OSError as error:
            temporary.unlink(missing_ok=True)
            raise self._cannot_write(error) from None
        self._scan()
        return set_aside

    def _is_paid_for(self, line: Json) -> bool:
        return self._version != FORMAT_VERSION or is_kept(line)

    def _scan(self) -> None:
        self._starts, self._lines, self._size = array("q"), 0, 0
        with self.path.open("rb") as file:
            for text in file:
                line = parse_line(text)
                torn = not line and not text.endswith(b"\n")
                ours = line or OPENING.startswith(text[: len(OPENING)].rstrip(b"\0"))
                if not self._size and not (ours and (line or torn)):
                    raise ConfigurationError(
                        f"{self.path} is not a manyways {_kind(self._version)} file. "
                        "Name another file."
                    )
                if line:
                    check_format(self.path, line["format"], self._version)
                if torn:  # the run was killed while writing it
                    self._file.truncate(self._size)
                    return
                if not text.endswith(b"\n"):
                    text += b"\n"
                    self._file.write(b"\n")
                    self._note(line["index"] if line else None, len(text))
                    return
                self._note(line["index"] if line else None, len(text))
                if line and self._version == FORMAT_VERSION and is_done(line):
                    self.programs.setdefault(line["program"], set()).update(line["outputs"])

    def _note(self, index: int | None, length: int) -> None:
        if index is not None:
            self._starts.extend(array("q", [-1]) * (index + 1 - len(self._starts)))
            self._starts[index] = self._size
        self._size += length
        self._lines += 1

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{suffix}")

    def _cannot_write(self, error: OSError) -> Error:
        return Error(
            f"Cannot write to {self.path}: {error.strerror}. The rows in it are safe; run again "
            "to resume.",
            permanent=True,
        )


def check_format(path: Path, found: object, wanted: int | str) -> None:
    if _kind(found) != _kind(wanted):
        raise ConfigurationError(
            f"{path} is a {_kind(found)} file, not a {_kind(wanted)} file. Name another file."
        )
    if found != wanted:
        raise ConfigurationError(
            f"{path} has format {found}, and this release reads format {wanted}. Upgrade "
            "manyways, or name another file."
        )


def _kind(version: object) -> str:
    return "pool" if str(version).startswith("pool-") else "results"


def parse_line(text: bytes) -> Json | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(line, dict) or type(line.get("index")) is not int or "format" not in line:
        return None
    whole = line["format"] != FORMAT_VERSION or line.keys() >= _KEYS
    return line if whole and 0 <= line["index"] < _MAX_INDEX else None
