"""Find the answer in free text. Each gives the last one, or None."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from .._text import read_number

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_NUMBER = re.compile(
    r"(?<![\w.^])(?:(?<![)}])[-\u2212]\\?\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
    r"(?:[eE][-+]?\d{1,2}\b|/\d+\b)?"
)
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
# What may stand beside the number in a box: a variable's name, a unit, a sign of money.
_BESIDE = re.compile(r"^\w+\s*=|\\(?:text|mathrm)\{[^{}\d]*\}|\^\{?\\circ\}?|\\?[$%]|\\[ ,!;]|\.$")
_ANNOUNCED = re.compile(r"####(?= *[-$\d])|\banswer\b[\s*]*(?:is\b|:)", re.I)
_CLAUSE_END = re.compile(r"\n|[.,;] | \(")
_LETTER = r"[\s*_(\[$:]{0,9}(?:\\text\w*\{\(?)?([A-J])(?![\w'\u2019])"
# "A" and "I" are also words.
_LETTER += r"(?!(?<=[AI]) (?!(?:because|since|as|is|and)\b)[a-z])"
# The ways to give a choice, the surest first.
_CHOICES = [
    re.compile(rf"(?i:\banswer\b[\s*]*(?:is\b|:)(?: option)?){_LETTER}"),
    re.compile(rf"(?i:\b(?:option|choice)\b[\s*]*(?:is\b|:)){_LETTER}"),
    re.compile(rf"^{_LETTER}[.)*\] ]*\Z", re.M),
    re.compile(rf"\A{_LETTER}(?=[.):*\]}}])"),
    re.compile(r"\(([A-J])\)"),
]
_FENCED = re.compile(r"^( *)(`{3,}|~{3,})([^`\n]*)\n(.*?)^ *\2[`~]*[ \r]*$", re.M | re.S)


def boxed(text: str) -> str | None:
    starts = [box.end() for box in _BOX.finditer(text)]
    depth = 1
    for brace in _BRACE.finditer(text, starts[-1]) if starts else ():
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return text[starts[-1] : brace.start()].strip() or None
    return None


def number(text: str) -> int | float | None:
    """The number that is boxed or announced as the answer, or else the last in the text."""
    text = _FRACTION.sub(r"\1/\2", _SEPARATOR.sub(",", text))
    if _BOX.search(text):  # a box that holds a formula has no number to give
        content = _BESIDE.sub("", boxed(text) or "").strip()
        found = [content] if _NUMBER.fullmatch(content) else []
    else:
        *before, after = _ANNOUNCED.split(text)
        clause = _CLAUSE_END.split(after.strip(), maxsplit=1)[0] if before else ""
        found = _NUMBER.findall(clause.rpartition("=")[2])[:1] or _NUMBER.findall(text)[-1:]
    for written in found:
        top, _, bottom = re.sub(r"[\\$]", "", written).partition("/")
        digits, _, power = top.lower().partition("e")
        value = read_number(digits)
        divisor = read_number(bottom or "1")
        if value is not None and divisor:
            value = value.scaleb(int(power)) if power else value
            value = value / divisor if bottom else value
            return int(value) if value == value.to_integral_value() else float(value)
    return None


def choice(text: str) -> str | None:
    """A letter from A to J."""
    text = (boxed(text) or text).strip()
    found = (form.findall(text) for form in _CHOICES)
    return next((letters[-1] for letters in found if letters), None)


def code(text: str) -> str | None:
    """The content of a fenced block, other than one that shows a program's output."""
    blocks = _FENCED.findall(text)
    programs = [each for each in blocks if each[2].strip() not in ("text", "output", "console")]
    for indent, _, _, block in (programs or blocks)[-1:]:
        return re.sub(f"(?m)^{indent}", "", block).rstrip() or None
    return None


EXTRACTORS: Mapping[str, Callable[[str], Any]] = {
    "boxed": boxed,
    "number": number,
    "choice": choice,
    "code": code,
}
