"""XLSX: the sheet that holds the table, with each cell as the sheet shows it."""

import contextlib
import datetime
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

from ..._checks import import_extra
from ..._errors import InputError
from ..._runtime.row import Row
from .tables import SAMPLE, Record, find_header, to_rows
from .text import Options

# How a workbook writes a control character, such as a carriage return.
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff])_")
# The parts of a number format: quoted or escaped text, padding, brackets, or one character.
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|(?i:general)|[Ee][-+]|.', re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARE |= {"=": operator.eq, "<>": operator.ne}
_DIGITS = ("0", "#", "?")
_SHEET_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


class _Table(NamedTuple):
    header: Record
    records: Iterator[Record]
    has_several_lines: bool


def read_workbook(options: Options) -> Iterator[Row | InputError]:
    with contextlib.ExitStack() as stack:
        book = _open(options, stack, values=True)
        formulas = cache(partial(_open, options, stack, values=False))
        tables = []
        for sheet in book.worksheets:
            is_visible = sheet.sheet_state == "visible"
            if sheet.title == options.sheet or (is_visible and not options.sheet):
                records = _records(sheet, formulas)
                sample = list(islice(records, SAMPLE))
                header = find_header(sample, options)
                if header:
                    tables.append(_Table(header, chain(sample, records), len(sample) > 1))
        # A cover sheet, or one of notes, does not count beside one with the columns or a table.
        tables = [t for t in tables if t.header.has(options.wanted)] or tables
        tables = [t for t in tables if t.header.width > 1 and t.has_several_lines] or tables
        if len(tables) > 1 or (options.sheet and options.sheet not in book.sheetnames):
            raise InputError(f"{options.path} has the sheets {book.sheetnames}. Name the sheet.")
        for table in tables:
            yield from to_rows(table.records, table.header, options, ragged=True)


def _open(options: Options, stack: contextlib.ExitStack, *, values: bool) -> Any:
    openpyxl = import_extra("openpyxl", "xlsx")
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles that we do not read
            book = openpyxl.load_workbook(options.path, read_only=True, data_only=values)
    except Exception as error:  # zip and XML errors have no common base
        raise InputError(f"Cannot read {options.path} as a workbook: {error}") from None
    stack.callback(book.close)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record them wrongly, which would hide rows
    return book


def _records(sheet: Any, formulas: Callable[[], Any]) -> Iterator[Record]:
    written = None
    for line, cells in enumerate(sheet.iter_rows(), 1):
        problem = None
        # Only a second reading tells a formula that was never worked out from a styled blank.
        blanks = [c for c in cells if c.value is None and c.data_type == "n" and hasattr(c, "row")]
        if blanks:
            written = written or enumerate(formulas()[sheet.title].iter_rows(), 1)
            twins = next(row for number, row in written if number == line)
            unsaved = [c.coordinate for c in blanks if twins[c.column - 1].data_type == "f"]
            if unsaved:
                problem = (
                    f"the formula in {unsaved[0]} has no saved value. Open the workbook in a "
                    "spreadsheet program, and save it."
                )
        yield Record(line, [cell_text(cell) for cell in cells], problem)


def cell_text(cell: Any) -> str:
    """What the same cell would hold in a CSV file, except that dates are never ambiguous."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _formatted(value, cell.number_format or "General")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, datetime.time | datetime.timedelta):
        return _clock(value, cell.number_format)
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), str(value))


def _clock(value: datetime.time | datetime.timedelta, pattern: str) -> str:
    if isinstance(value, datetime.time):
        has_seconds = value.second or "s" in pattern.lower()
        return value.isoformat("auto" if has_seconds else "minutes")
    minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
    sign = "-" if value.days < 0 else ""
    text = f"{sign}{minutes // 60}:{minutes % 60:02}"
    return f"{text}:{seconds:02}" if seconds or "s" in pattern.lower() else text


def _general(value: float) -> str:
    return str(int(value)) if value % 1 == 0 and abs(value) < 1e16 else f"{value:.15g}"


def _formatted(value: float, pattern: str) -> str:
    """A number in a sheet's format, such as `0.0%` or `"$"#,##0.00;("$"#,##0.00)`."""
    if pattern in ("General", "@"):
        return _general(value)
    tokens, sign = _section(value, pattern)
    places = [place for place, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        words = [_general(abs(value)) if t.lower() == "general" else _literal(t) for t in tokens]
        text = "".join(words).strip()
        return sign + text if text else _general(value)  # A hidden number is still data.
    start = places[0]
    end = places[-1] + 1
    if tokens[start - 1 : start] == ["."]:
        start -= 1
    while end < len(tokens) and tokens[end] in ",123456789/":
        end += 1
    number = Decimal(_general(abs(value))) * 100 ** tokens.count("%")
    before = "".join(map(_literal, tokens[:start]))
    after = "".join(map(_literal, tokens[end:]))
    digits = _digits(number, tokens[start:end])
    if not digits.strip("0."):
        sign = ""
    return f"{sign}{before}{digits}{after}".strip()


def _section(value: float, pattern: str) -> tuple[list[str], str]:
    """The part of a format that applies to a value, and the sign that it does not write itself."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(pattern):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    sign = "-" if value < 0 else ""
    if _CONDITION.search(pattern):
        for section in sections:
            condition = _CONDITION.search("".join(section))
            if condition is None or _COMPARE[condition[1]](value, float(condition[2])):
                return section, sign
    elif value < 0 and len(sections) > 1:
        # Colour alone may mark a negative number, and text has no colour.
        is_marked = any(mark in _literal(token) for token in sections[1] for mark in "-\u2212(")
        return sections[1], "" if is_marked or not sections[1] else sign
    elif value == 0 and len(sections) > 2 and "-" not in map(_literal, sections[2]):
        # Accountants show zero as a dash, which would read as a missing value.
        return sections[2], ""
    return sections[0], sign


def _literal(token: str) -> str:
    if token.startswith("[$"):  # It holds a currency's sign and a locale, as in [$€-407].
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "_", "*")):
        return ""
    return token[1:] if token.startswith("\\") else token.strip('"')


def _digits(number: Decimal, tokens: list[str]) -> str:
    pattern = "".join(tokens)
    if "/" in tokens and "?" in tokens:
        return _fraction(number, pattern)
    if scientific := re.fullmatch(r"([0#.]+)[Ee][-+](0+)", pattern):
        mantissa, exponent = scientific.groups()
        power = number.adjusted() if number else 0
        return f"{_digits(number.scaleb(-power), list(mantissa))}E{power:+0{len(exponent) + 1}}"
    while tokens[-1] == ",":  # Each comma at the end shows the number in thousands.
        tokens = tokens[:-1]
        number = number.scaleb(-3)
    point = tokens.index(".") if "." in tokens else len(tokens)
    decimals = [token for token in tokens[point:] if token in _DIGITS]
    rounded = _SHEET_ROUNDING.quantize(number, Decimal(1).scaleb(-len(decimals)))
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = _whole_part(whole, tokens[:point])
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    return f"{whole}.{fraction}" if fraction else whole


def _whole_part(digits: str, tokens: list[str]) -> str:
    """Digits fill their places from the right, around any text, as in `000-00-0000`."""
    if "," in tokens:
        return f"{int(digits):,}"
    left = list(digits.zfill(tokens.count("0")))
    shown = []
    for token in reversed(tokens):
        if token not in _DIGITS:
            shown.append(_literal(token))
        elif left:
            shown.append(left.pop())
    return "".join([*left, *reversed(shown)])


def _fraction(number: Decimal, pattern: str) -> str:
    above, _, below = pattern.partition("/")
    whole = int(number) if " " in above else 0
    rest = Fraction(number) - whole
    if below.isdigit() and int(below):
        denominator = int(below)
    else:
        denominator = rest.limit_denominator(10 ** max(1, len(below)) - 1).denominator
    numerator = round(rest * denominator)
    if numerator % denominator == 0:
        return str(whole + numerator // denominator)
    return f"{whole or ''} {numerator}/{denominator}".strip()
