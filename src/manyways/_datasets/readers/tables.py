"""CSV and TSV: work out the separator, find the header below any title, and name the cells."""

import contextlib
import csv
import re
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice, pairwise, zip_longest
from typing import Any, NamedTuple

from ..._errors import InputError
from ..._runtime.row import Row
from ..._text import fold_name
from .text import MAX_ROW_CHARACTERS, Options, lines

_SEPARATORS = ",;\t|"
_NONE = "\x1f"  # for a file of one column, whose cells may hold any of the others
_DECLARED = re.compile(r'"?sep=(.)"?\W*', re.I)

SAMPLE = 60

_NAME = re.compile(r"[^\W\d][\w-]*")
_LABEL = re.compile(r"[^\W\d][\w ()/#%-]{0,40}")
_NUMBER = re.compile(r"[-+$€£]?\d[\d\s.,:/%T-]*")
# How a line about the file begins.
_NOTE = re.compile(r".*:|(export|generat|creat|prepar|print|download|updat)ed( (by|on|at))?", re.I)
# Shape alone cannot tell "name,city" from "Anna,Oslo".
_COLUMN_WORDS = re.compile(
    "id|name|title|text|question|answer|prompt|input|output|label|category|type|description|"
    "comment|review|content|message|body|subject|query|response|context|sentence|word|source|"
    "target|translation|summary|score|value|price|amount|date|email|url|city|country|status",
    re.I,
)


class Record(NamedTuple):
    line: int
    cells: list[str]
    # Why it cannot be a row.
    problem: str | None = None

    @property
    def width(self) -> int:
        return next((i for i in range(len(self.cells), 0, -1) if self.cells[i - 1].strip()), 0)

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def likeness(self) -> int:
        """How much it looks like a header: 2 for plain names, 1 for short labels, else 0."""
        return sum(all(map(kind.fullmatch, self.filled)) for kind in (_NAME, _LABEL))

    @property
    def column_words(self) -> int:
        """How many cells end in a word that columns are often called, as "Full name" does."""
        words = (re.findall(r"[^\W_]+", cell) for cell in self.filled)
        return sum(0 < len(w) < 4 and bool(_COLUMN_WORDS.fullmatch(w[-1])) for w in words)

    def has(self, names: Sequence[str]) -> bool:
        return bool(names) and set(map(fold_name, names)) <= set(map(fold_name, self.cells))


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
    # A space after each separator. Quotes may hide it, or hold a separator that has none.
    later_cells = [cell for record in sample for cell in record.cells[1:] if cell]
    padded = [cell.startswith(" ") for cell in later_cells if separator not in cell]
    if sum(padded) > 0.8 * len(padded):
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
        while piece := again.popleft() if again else next(text, ""):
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


def find_header(sample: Sequence[Record], options: Options) -> Record | None:
    records = [record for record in sample if record.width]
    if options.header_line:
        return next((record for record in records if record.line >= options.header_line), None)
    named = next((record for record in records[:12] if record.has(options.wanted)), None)
    if named:
        return named
    if not records:
        return None
    counts = Counter(record.width for record in records[len(records) // 2 :])
    usual = max(counts, key=lambda width: (counts[width], width))
    blank_after = {a.line for a, b in pairwise(sample) if a.width and not b.width}
    if len(records) > 2 and blank_after >= {record.line for record in records[:-1]}:
        blank_after.clear()  # double spacing
    for i, record in enumerate(records):
        below = [r for r in records[i + 1 :] if r.width >= usual]
        if not below or not _is_title(record, below, usual, record.line in blank_after, options):
            break
    return record


def _is_title(
    record: Record, below: Sequence[Record], usual: int, set_off: bool, options: Options
) -> bool:
    """In doubt it is the header, since taking it for a title would lose a row unseen."""
    rival = below[0]
    narrow = record.width < usual
    worded = bool(rival.likeness) and rival.column_words > record.column_words
    heads_numbers = bool(rival.likeness) and _heads_numbers(rival, below[1:])
    if len(record.filled) == 1 and (narrow or usual > 2):
        first, *others = rival.filled
        is_sentence = first[0].isupper() and others and all(c[0].islower() for c in others)
        is_lone_name = record.column_words or (record.likeness and is_sentence and not set_off)
        return worded or heads_numbers or not is_lone_name or len(record.cells) > 2
    first, *others = record.filled
    is_note = len(others) == 1 and bool(_NOTE.fullmatch(first) or _NUMBER.fullmatch(others[0]))
    if record.column_words and not is_note:
        return worded and (narrow or set_off)
    if narrow or set_off or is_note:
        if worded or heads_numbers:
            return True
        if narrow:
            return is_note or not record.likeness or (set_off and record.likeness < 2)
        if is_note and not record.column_words:
            if not rival.likeness:  # a second note, or the first row
                return any(r.likeness and r.column_words == len(r.filled) for r in below[1:6])
            raise options.error(
                record.line,
                f"this line or line {rival.line} is the header. Name the header's line.",
            )
    return record.likeness < 2 and worded and rival.column_words == len(rival.filled)


def _heads_numbers(record: Record, below: Sequence[Record]) -> bool:
    """Whether one of its labels stands above a column of nothing but numbers."""
    for i, cell in enumerate(record.cells):
        column = [r.cells[i].strip() for r in below if i < r.width and r.cells[i].strip()]
        if cell.strip() and column and all(map(_NUMBER.fullmatch, column)):
            return True
    return False


def to_rows(
    records: Iterable[Record], header: Record, options: Options, *, ragged: bool = False
) -> Iterator[Row | InputError]:
    """With `ragged`, a cell past the header is in a column with no name, and is not a mistake."""
    names = _names(header, options)
    usual_length = len(names) if all(names) else None
    broken = 0
    for record in records:
        line, cells, problem = record
        if len(cells) == usual_length and cells[0].strip() and line > header.line and not problem:
            broken = 0
            yield Row(zip(names, cells))  # noqa: B905 (the check would double its time)
            continue
        if record.problem and record.line == header.line:
            raise options.error(record.line, record.problem)
        if record.line <= header.line or not (record.width or record.problem):
            continue
        if record.problem:
            broken = 0 if ragged else record.line
            yield options.error(record.line, record.problem)
        elif broken and len(record.cells) < header.width:
            yield options.error(record.line, f"it seems to be the rest of line {broken}.")
        elif record.width > len(names) and not ragged:
            yield options.error(
                record.line,
                f"it has {record.width} cells, and the header on line {header.line} has "
                f"{len(names)}. Quote a cell that holds the separator, or name the header's line.",
            )
        else:
            broken = 0
            pairs = enumerate(zip_longest(names, record.cells, fillvalue=""), 1)
            yield Row((name or f"column_{i}", c) for i, (name, c) in pairs if name or c.strip())


def _names(header: Record, options: Options) -> list[str]:
    written = [" ".join(cell.replace("\ufeff", "").split()) for cell in header.cells]
    for name, count in Counter(filter(None, written)).items():
        if count > 1:
            raise options.error(header.line, f"the header has {name!r} twice. Rename one.")
    options.headers.update({name.lower(): name for name in written if name.lower() not in written})
    lowered = Counter(name.lower() for name in written)
    return [name.lower() if lowered[name.lower()] == 1 else name for name in written]
