"""Images and PDFs as inputs."""

import base64
import binascii
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import core_schema

from ._errors import InputError
from ._text import shorten

_PDF = "data:application/pdf"
_MOST_PDF_BYTES = 50_000_000
_KINDS = {
    "png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "gif": re.compile(rb"GIF8[79]a"),
    "webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


class _Attachment:
    __slots__ = ("url",)
    url: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Attachment) and self.url == other.url

    def __hash__(self) -> int:
        return hash(self.url)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({shorten(self.url, 60)!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        kind = File if issubclass(cls, File) else Image
        return core_schema.no_info_plain_validator_function(partial(_only, kind))


class Image(_Attachment):
    """A PNG, JPEG, GIF or WebP image, as an input.

    Args:
        source: A path, a URL or bytes. A file is read immediately, and a web address is passed on
            for the provider to fetch.
    """

    __slots__ = ()

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
            self.url = source
            return
        data = _read(source, "image")
        kind = next((name for name, magic in _KINDS.items() if magic.match(data)), None)
        if kind is None:
            what = source if isinstance(source, str | os.PathLike) else "The data"
            raise InputError(f"{shorten(str(what), 100)} is not a PNG, JPEG, GIF or WebP image.")
        self.url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


class File(_Attachment):
    """A PDF, as an input.

    Args:
        source: A path or bytes, of at most 50 MB. A file is read immediately.
    """

    __slots__ = ()

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
            raise InputError("A PDF cannot be given by URL. Download it, and pass its bytes.")
        data = _read(source, "PDF")
        if b"%PDF-" not in data[:1024]:
            what = source if isinstance(source, str | os.PathLike) else "The data"
            raise InputError(f"{shorten(str(what), 100)} is not a PDF. Pass other files as text.")
        if len(data) > _MOST_PDF_BYTES:
            raise InputError(f"The PDF is over {_MOST_PDF_BYTES // 10**6} MB. Split it.")
        self.url = f"{_PDF};base64,{base64.b64encode(data).decode()}"


def is_pdf(url: str) -> bool:
    return url.startswith(_PDF)


def _only(kind: type, value: object) -> object:
    # Text may come from a stranger, so it is never taken for a path or an address.
    if not isinstance(value, kind):
        sources = "path, URL or bytes" if kind is Image else "path or bytes"
        raise ValueError(f"wrap the {sources} in mw.{kind.__name__}(...)")
    return value


def _read(source: str | os.PathLike[str] | bytes, kind: str) -> bytes:
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, str) and source.startswith("data:"):
            return base64.b64decode(source.partition(",")[2])
        return Path(source).expanduser().read_bytes()
    except (OSError, TypeError, ValueError, binascii.Error) as error:
        reason = shorten(str(error), 200)
        raise InputError(f"Cannot read the {kind} from a path, URL or bytes: {reason}") from None
