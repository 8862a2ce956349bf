"""BM25: keyword search over texts held in memory."""

import heapq
import math
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Self

from .._checks import whole_number
from .._errors import ConfigurationError
from .documents import read_passages

_K1 = 1.5
_B = 0.75
# Scripts written without spaces are matched character by character.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+")
_ACCENT = re.compile("[\u0300-\u036f]")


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
