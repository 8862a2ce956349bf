"""Open a text file in whatever encoding it was saved."""

import logging
import re
from collections.abc import Generator
from functools import partial
from pathlib import Path

from ..._errors import InputError
from ..._text import MOST_BYTES_EXAMINED, encoding_of
from .options import MAX_ROW_CHARACTERS, Options

_log = logging.getLogger("manyways")
_FENCE = re.compile(r"```\w*\s*")
_STRAY = re.compile("[\udc80-\udcff]")


def lines(options: Options) -> Generator[str, None, None]:
    encoding = options.encoding
    number = 0
    fenced = False
    try:
        # Bad bytes are let through as marks, so that the error can name their line.
        with options.path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
            read_line = partial(file.readline, MAX_ROW_CHARACTERS + 1)
            for number, line in enumerate(iter(read_line, ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise options.error(
                        number, f"it is over {MAX_ROW_CHARACTERS:,} characters long."
                    )
                if not line.isascii() and _STRAY.search(line):
                    raise options.error(number, f"it is not {encoding} text. Name its encoding.")
                if number == 1:  # text copied from a chat comes in a code fence
                    line = line.lstrip("\ufeff")
                    fenced = bool(_FENCE.fullmatch(line))
                is_fence = fenced and (number == 1 or line.strip() == "```")
                yield "\n" if is_fence else line
    except LookupError:
        raise InputError(f"{encoding!r} is not a known encoding.") from None
    except UnicodeError:
        raise options.error(number + 1, f"from here on it is not {encoding} text.") from None


def detect_encoding(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(MOST_BYTES_EXAMINED)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise InputError(f"{path} is not text; it may be a workbook or an archive.")
    encoding = encoding_of(head)
    if not encoding.lower().startswith("utf"):  # a few words may fit several code pages
        _log.warning("%s is read as %s. If that is wrong, name its encoding.", path, encoding)
    return encoding
