"""BM25: keyword search over texts held in memory, or read from a folder."""

import heapq
import logging
import math
import os
import re
import textwrap
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from .._checks import whole_number
from .._errors import ConfigurationError
from .._text import encoding_of

_K1 = 1.5
_B = 0.75
# Scripts written without spaces are matched character by character.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+")
_ACCENT = re.compile("[\u0300-\u036f]")

SUFFIXES = (".txt", ".md", ".markdown", ".rst")
PASSAGE_CHARACTERS = 1200
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")

_log = logging.getLogger("manyways")


class BM25:
    """A retriever that needs no service: `mw.configure(retriever=mw.BM25(texts))`.

    Calling it with a `query` gives the `k` passages that best match the query's words.

    Args:
        texts: The passages to search.
    """

    _tool_name = "search"

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = [] if isinstance(texts, str | os.PathLike) else list(texts)
        if not self._texts or not all(isinstance(text, str) for text in self._texts):
            raise ConfigurationError(
                "BM25 takes a list of one or more strings; for files, use BM25.from_folder(path)."
            )
        counts = [Counter(_words(text)) for text in self._texts]
        average = sum(words.total() for words in counts) / len(counts) or 1
        postings: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        for index, words in enumerate(counts):
            damping = _K1 * (1 - _B + _B * words.total() / average)
            for word, count in words.items():
                postings[word].append((index, count * (_K1 + 1) / (count + damping)))
        self._postings = dict(postings)

    @classmethod
    def from_folder(cls, path: str | os.PathLike[str]) -> Self:
        """Index the .txt, .md, .markdown and .rst files below a folder.

        They are cut into passages of about 1,200 characters, each headed by its path. A binary file
        or a broken link is skipped with a warning.

        Args:
            path: The folder. Its subfolders are included, and hidden files are not.
        """
        return cls(read_passages(path))

    # As a tool, it is described to the model by this docstring, so that is in cache keys.
    def __call__(self, query: str, k: int = 3) -> list[str]:
        """Search for the k passages that best match a query's words, best first."""
        scores: defaultdict[int, float] = defaultdict(float)
        for word in dict.fromkeys(_words(query)):
            postings = self._postings.get(word, ())
            rarity = math.log(1 + (len(self._texts) - len(postings) + 0.5) / (len(postings) + 0.5))
            for index, weight in postings:
                scores[index] += rarity * weight
        best = heapq.nsmallest(whole_number("k", k), scores, key=lambda i: (-scores[i], i))
        return [self._texts[index] for index in best]

    def __repr__(self) -> str:
        return f"BM25(<{len(self._texts)} texts>)"


def _words(text: str) -> list[str]:
    plain = _ACCENT.sub("", unicodedata.normalize("NFKD", text.casefold()))
    return _WORD.findall(unicodedata.normalize("NFC", plain))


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
