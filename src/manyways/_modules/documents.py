"""A folder of text files -> passages."""

import logging
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from .._errors import ConfigurationError
from .._text import encoding_of

SUFFIXES = (".txt", ".md", ".markdown", ".rst")
PASSAGE_CHARACTERS = 1200
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")

_log = logging.getLogger("manyways")


def read_passages(folder: str | os.PathLike[str]) -> list[str]:
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise ConfigurationError(f"{root} is not a folder.")
    passages = []
    for path in _files(root, [root.resolve()]):
        if path.suffix.lower() not in SUFFIXES:
            _log.info("Not indexed: %s does not end in %s", path, ", ".join(SUFFIXES))
            continue
        text = _read(path)
        if len(_CONTROL.findall(text)) > len(text) / 50:
            _log.warning("Not indexed: %s is not text", path)
        else:
            passages += [f"[{path.relative_to(root).as_posix()}] {part}" for part in _split(text)]
    if not passages:
        raise ConfigurationError(f"{root} holds no text in {', '.join(SUFFIXES)} files.")
    return passages


def _files(folder: Path, trees: list[Path]) -> Iterator[Path]:
    """A link is followed unless it leads into one of the `trees`, or above the first."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        _log.warning("Not indexed: %s cannot be listed: %s", folder, error.strerror)
        return
    for path in paths:
        if path.is_file():
            yield path
        elif not path.is_dir():
            _log.warning("Not indexed: %s is a broken link, or not a file", path)
        elif not path.is_symlink():
            if path.resolve() not in trees:
                yield from _files(path, trees)
        else:
            real = path.resolve()
            if any(map(real.is_relative_to, trees)) or trees[0].is_relative_to(real):
                _log.info("Not indexed: %s leads back into or above the folder", path)
            else:
                trees.append(real)
                yield from _files(path, trees)


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None
    return data.decode(encoding_of(data), "replace")


def _split(text: str) -> Iterator[str]:
    """Whole paragraphs, joined while they fit."""
    passage = ""
    for paragraph in re.split(r"\n\s*\n", "\n".join(text.splitlines()).strip()):
        long = len(paragraph) > PASSAGE_CHARACTERS
        pieces = [paragraph]
        if long:
            pieces = textwrap.wrap(paragraph, PASSAGE_CHARACTERS, replace_whitespace=False)
        for piece in pieces:
            if passage and len(passage) + len(piece) > PASSAGE_CHARACTERS:
                yield passage
                passage = ""
            passage = f"{passage}\n\n{piece}" if passage else piece
    if passage:
        yield passage
