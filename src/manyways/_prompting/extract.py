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
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_ANNOUNCED = re.compile(r"####|\banswer\b[\s*]*(?:is\b|:)", re.I)
_LETTER = r"[\s*_(\[$:]{0,9}(?:\\text\w*\{\(?)?([A-J])(?![\w'\u2019])"
# "A" and "I" are also words.
_LETTER += r"(?!(?<=[AI]) (?!(?:because|since|as|is|and)\b)[a-z])"
_NAMED_CHOICE = re.compile(
    rf"(?i:\b(?:answer|option|choice)\b[\s*]*(?:is\b|:)(?: option)?){_LETTER}"
)
_LONE_CHOICE = re.compile(
    rf"\A{_LETTER}(?=[.):*\]}}]|\s*\Z)|^{_LETTER}[.)*\] ]*\Z|\(([A-J])\)", re.M
)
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
    text = _FRACTION.sub(r"\1/\2", (boxed(text) or text).replace("{,}", ",").replace(",\\!", ","))
    *before, after = _ANNOUNCED.split(text)
    announced = _NUMBER.findall(after.strip().partition("\n")[0]) if before else []
    found = announced[-1:] if "=" in after else announced[:1]
    for written in found or _NUMBER.findall(text)[-1:]:
        top, _, bottom = re.sub(r"[\\$]", "", written).partition("/")
        digits, _, power = top.lower().partition("e")
        value, divisor = read_number(digits), read_number(bottom or "1")
        if value is not None and divisor:
            value = value.scaleb(int(power)) if power else value
            value = value / divisor if bottom else value
            return int(value) if value == value.to_integral_value() else float(value)
    return None


def choice(text: str) -> str | None:
    """A letter from A to J."""
    text = (boxed(text) or text).strip()
    found = _NAMED_CHOICE.findall(text) or ["".join(each) for each in _LONE_CHOICE.findall(text)]
    return str(found[-1]) if found else None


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
