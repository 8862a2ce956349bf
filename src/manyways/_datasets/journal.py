"""A file of JSON lines that one run at a time appends to, and that survives a kill at any byte."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import anyio
import anyio.to_thread
import filelock
import pydantic_core
from pydantic_core import core_schema

from .._errors import ConfigurationError, Error
from .._files import OPENING
from .._protocols import Json
from .._text import to_json

_MAX_INDEX = 10**9


class Journal:
    """Lines are known by the offset at which they start. Those set aside go to `NAME.replaced`."""

    def __init__(self, path: str | os.PathLike[str], version: int | str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.replaced_path = self._beside("replaced")
        self._version = version
        self._size = 0
        self._written = 0
        self._synced = 0
        self._syncing = anyio.Lock(fast_acquire=True)
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(self._beside("lock"), timeout=0, thread_local=False)
                stack.enter_context(lock)
                self._file = stack.enter_context(self.path.open("a+b", buffering=0))
                self._check_kind()
                self._mend_last_line()
                self._reader = stack.enter_context(self.path.open("rb"))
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

    def get(self, offset: int) -> bytes:
        self._reader.seek(offset)
        return self._reader.readline().removesuffix(b"\n")

    def append(self, line: Json) -> int:
        """Write a line without waiting for the disk, and return its offset."""
        text = encode_line(line)
        try:
            written = 0
            while written < len(text):
                written += self._file.write(text[written:])
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise self._cannot_write(error) from None
        self._size += len(text)
        self._written += 1
        return self._size - len(text)

    async def commit(self) -> None:
        """Wait until every line appended so far is on the disk."""
        mine = self._written
        with anyio.CancelScope(shield=True):  # A row that is in the file is also reported.
            async with self._syncing:  # One sync serves all the rows written before it began.
                if self._synced < mine:
                    written = self._written
                    await anyio.to_thread.run_sync(self._sync)
                    self._synced = written

    def rewrite(self, kept: Iterable[bytes], set_aside: Iterable[bytes]) -> int:
        """Replace the file, after setting some lines aside. Returns how many those were."""
        temporary = self._beside("tmp")
        count = 0
        try:
            with contextlib.ExitStack() as stack:
                old = None
                for text in set_aside:
                    old = old or stack.enter_context(self.replaced_path.open("ab"))
                    old.write(text)
                    count += 1
                new = stack.enter_context(temporary.open("wb"))
                new.writelines(kept)
                for file in filter(None, (old, new)):
                    file.flush()
                    os.fsync(file.fileno())
            temporary.chmod(self.path.stat().st_mode)
            self._file.close()
            self._reader.close()
            temporary.replace(self.path)
            self._file = self._stack.enter_context(self.path.open("a+b", buffering=0))
            self._reader = self._stack.enter_context(self.path.open("rb"))
        except OSError as error:
            temporary.unlink(missing_ok=True)
            raise self._cannot_write(error) from None
        self._size = self._file.seek(0, os.SEEK_END)
        return count

    def start_over(self) -> int:
        return self.rewrite((), (text for _, text in lines_in(self.path)))

    def _sync(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._cannot_write(error) from None

    def _check_kind(self) -> None:
        with self.path.open("rb") as file:
            first = file.readline().removesuffix(b"\n")
        line = parse_line(first)
        self._size = self._file.seek(0, os.SEEK_END)
        is_torn = len(first) == self._size and OPENING.startswith(
            first[: len(OPENING)].rstrip(b"\0")
        )
        if line:
            check_format(self.path, line["format"], self._version)
        elif not is_torn:
            raise ConfigurationError(
                f"{self.path} is not a manyways {_kind(self._version)} file. Name another file."
            )

    def _mend_last_line(self) -> None:
        """A run may have been killed while it was writing."""
        self._file.seek(max(0, self._size - 1))
        if self._file.read(1) in (b"", b"\n"):
            return
        offset, text = max(lines_in(self.path))
        if parse_line(text):
            self._size += self._file.write(b"\n")
        else:
            self._size = self._file.truncate(offset)

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{suffix}")

    def _cannot_write(self, error: OSError) -> Error:
        return Error(
            f"Cannot write to {self.path}: {error.strerror}. The rows in it are safe; run again "
            "to resume.",
            permanent=True,
        )


def lines_in(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line of a file that is not blank, with its offset."""
    offset = 0
    with path.open("rb", buffering=2**16) as file:
        for text in file:
            if not text.isspace():
                yield offset, text
            offset += len(text)


def check_format(path: Path, found: object, wanted: int | str) -> None:
    if found == wanted:
        return
    if _kind(found) != _kind(wanted):
        raise ConfigurationError(
            f"{path} is a {_kind(found)} file, not a {_kind(wanted)} file. Name another file."
        )
    raise ConfigurationError(
        f"{path} has format {found}, and this release reads format {wanted}. Upgrade manyways, or "
        "name another file."
    )


def _kind(version: object) -> str:
    return "pool" if str(version).startswith("pool-") else "results"


def encode_line(line: Json) -> bytes:
    text = to_json(line)
    if not text.isascii():  # str.splitlines() and some editors would break the line at these.
        text = text.translate({0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"})
    return f"{text}\n".encode()


def only_keys(names: Iterable[str]) -> Callable[[bytes], Any]:
    """A parser for `parse_line` that checks a whole line, but is faster as it builds only these."""
    field = core_schema.typed_dict_field(core_schema.any_schema(), required=False)
    schema = core_schema.typed_dict_schema(dict.fromkeys(("index", "format", *names), field))
    return pydantic_core.SchemaValidator(schema).validate_json


def parse_line(text: bytes, parse: Callable[[bytes], Any] = pydantic_core.from_json) -> Json | None:
    """None for a line that is damaged."""
    try:
        line = parse(text)
    except ValueError:
        try:
            line = json.loads(text)  # It is slower, but reads deeper nesting.
        except (ValueError, RecursionError):
            return None
    if not isinstance(line, dict) or type(line.get("index")) is not int or "format" not in line:
        return None
    return line if 0 <= line["index"] < _MAX_INDEX else None
