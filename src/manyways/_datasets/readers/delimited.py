"""CSV and TSV: work out the separator and the quoting."""

import contextlib
import csv
import re
from collections import deque
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..._errors import InputError
from ..._runtime.row import Row
from .options import MAX_ROW_CHARACTERS, Options
from .table import SAMPLE, Record, find_header, to_rows
from .text import lines

_SEPARATORS = ",;\t|"
_NONE = "\x1f"  # for a file of one column, whose cells may hold any of the others
_DECLARED = re.compile(r'"?sep=(.)"?\W*', re.I)


class _Guess(NamedTuple):
    dialect: dict[str, Any]
    header: Record
    has_wanted: bool
    # The share of the rows below the header that have its number of cells.
    fit: float

    @property
    def score(self) -> tuple[bool, bool, float, int]:
        return self.has_wanted, self.header.likeness > 0, self.fit, self.header.likeness


def read_delimited(options: Options) -> Iterator[Row | InputError]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with contextlib.closing(lines(options)) as text:
        declared = _DECLARED.fullmatch(next(text, ""))
    separator = options.separator or (declared[1] if declared else None)
    tried = (_guess(options, each) for each in separator or (*_SEPARATORS, _NONE))
    guesses = [guess for guess in tried if guess]
    if guesses and not separator:
        guesses = [g for g in guesses if len(g.header.cells) > 1 or g.dialect["delimiter"] == _NONE]
        guesses = _likeliest(guesses, options)
    if guesses:
        yield from to_rows(_records(options, guesses[0].dialect), guesses[0].header, options)


def _likeliest(guesses: list[_Guess], options: Options) -> list[_Guess]:
    *tables, single = guesses
    tables = [guess for guess in tables if _beats_one_column(guess, single.header)]
    if not tables or (single.has_wanted and not any(guess.has_wanted for guess in tables)):
        return [single]
    tables.sort(key=lambda guess: guess.score, reverse=True)
    tied = [g for g in tables if g.score == tables[0].score]
    tabs = [g for g in tied if g.dialect["delimiter"] == "\t"]
    if tabs and options.path.suffix.lower() != ".csv":
        return tabs
    if len(tied) > 1:
        names = " and ".join(repr(guess.dialect["delimiter"]) for guess in tied)
        raise options.error(tied[0].header.line, f"{names} both fit. Name the separator.")
    return tables


def _beats_one_column(guess: _Guess, top: Record) -> bool:
    """A lone name above sentences with commas in them is itself the header, and not a title."""
    if guess.header.line <= top.line or guess.has_wanted:
        return True
    reads_as_prose = top.likeness == 2 and "skipinitialspace" in guess.dialect
    return guess.fit > 0.8 and guess.header.likeness >= top.likeness and not reads_as_prose


def _guess(options: Options, separator: str) -> _Guess | None:
    dialect: dict[str, Any] = {"delimiter": separator}
    sample = _sample(options, dialect)
    splits = any(len(record.cells) > 1 for record in sample)
    if separator == "\t" and splits and not _is_quoted_properly(options, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # many programs write TSV with no quoting at all
        sample = _sample(options, dialect)
    # A space after every separator; a quoted cell hides whether it has one.
    later_cells = [cell for record in sample for cell in record.cells[1:] if cell]
    padded = [cell.startswith(" ") for cell in later_cells if separator not in cell]
    if padded and all(padded):
        dialect["skipinitialspace"] = True
        sample = _sample(options, dialect)
    header = find_header(sample, options)
    if header is None:
        return None
    below = [record for record in sample if record.line > header.line and record.width]
    fitting = [header.width <= len(r.cells) and r.width <= len(header.cells) for r in below]
    return _Guess(dialect, header, header.has(options.wanted), sum(fitting) / max(1, len(fitting)))


def _sample(options: Options, dialect: dict[str, Any]) -> list[Record]:
    # Lenient, since under a wrong separator any quote looks misplaced.
    with contextlib.closing(_records(options, {**dialect, "strict": False})) as records:
        return list(islice(records, SAMPLE))


def _is_quoted_properly(options: Options, dialect: dict[str, Any]) -> bool:
    with contextlib.closing(lines(options)) as text:
        try:
            return all(True for _ in csv.reader(text, strict=True, **dialect))
        except csv.Error:
            return False


def _records(options: Options, dialect: dict[str, Any]) -> Generator[Record, None, None]:
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        for piece in iter(lambda: again.popleft() if again else next(text, ""), ""):
            taken.append(piece)
            yield piece

    with contextlib.closing(lines(options)) as text:
        line = 1
        while True:
            try:
                for cells in csv.reader(feed(), **{"strict": True, **dialect}):
                    declared = line == 1 and _DECLARED.fullmatch(dialect["delimiter"].join(cells))
                    if not declared and cells != ["\x1a"]:  # the end-of-file mark of DOS
                        yield Record(line, cells)
                    line += len(taken)
                    taken.clear()
                return
            except csv.Error as error:
                problem = 'a quote is out of place or never closed. Inside quotes, write " as "".'
                if "limit" in str(error):
                    problem = f"a cell is over {MAX_ROW_CHARACTERS:,} characters long."
            yield Record(line, [], problem)
            # An open quote swallows the good rows below it, so read those again.
            again.extendleft(reversed(taken[1:]))
            line += 1
            taken.clear()
