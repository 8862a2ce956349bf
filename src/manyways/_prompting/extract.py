"""Find the answer in free text. Where it cannot be read with certainty, each gives None."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# "This answer is ..." talks about an answer, and does not give one.
_ANNOUNCED = r"(?<!this )(?<!that )\b{}\b[\s*]*(?:is\b|:)|答案\s*[是为:\uff1a]"

# Numbers. We find the whole of what is written as one number, and only then try to read it.
_SIGNS = str.maketrans("\u2212\u2013\uff0d\uff0e\u066b\u066c\uff0f\u2044\u2019", "---..,//'")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|['\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_TIMES_TEN = re.compile(r"(?<=\d) ?(?:[x\u00d7*·]|\\times|\\cdot) ?10\^\{?([-+]?\d+)\}?")
_NEGATIVE = re.compile(r"(?:\bnegative |负)(?=\d)", re.I)
_WRITTEN = re.compile(
    r"""
    (?:
        (?:√|sqrt)[{(]?|frac\{|\}\{|[π)]/  # It may be the inside of something larger.
        # It is not the end of a name or a unit. Only some scripts put a space before a number.
      | (?<![\dA-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f_^])
        (?<!\d[.,]|[\^_][{-])(?<!\^\{-)
    )
    (?:(?<![)}])-\\?\$?)?
    (?:(?<![\w.])\.)?\d++
    (?:
        (?:[.,:^]|[ ]?/[ ]?|[eE][-+]?|分之|[万亿億千百])\d++
      | [ ]\d{3}(?!\d)  # Thousands, perhaps.
      | (?:[ -]|[ ]and[ ])\d++/\d++  # A mixed number.
      | -\d++-\d++  # A date.
    )*+
    (?:  # What follows may change its value.
        \^(?!\{?\\circ)|[²³¹⁰⁴-⁻万亿億百만억]|千(?![克米])|[kKM]\b
      | [ ]?(?:π|√[{(]?[\d.]*|\\(?=pi\b|sqrt|[dt]?frac))
      | [ ](?i:hundred|thousand|[mb]illion|trillion|and[ ]a[ ](?:half|third|quarter))
    )?
    """,
    re.VERBOSE,
)
_MIXED = re.compile(r"(-?)(?:(\d+) (?:and )?)?(\d+(?:\.\d+)?) ?/ ?(\d+)")
_DECIMAL_POINT = re.compile(
    r"-?(?:(?!0)\d{1,3}(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d+)?(?:[eE][-+]?\d{1,2})?"
)
# 3,4 may be two numbers, so a comma is a decimal mark only where it could be little else.
_DECIMAL_COMMA = re.compile(r"-?(?:\d{1,3}(?:\.\d{3})+(?:,\d+)?|0,\d+)")
_PRICE = re.compile(r"(?<![\d.,])(\d+),(\d\d?)(?=\s?(?:[€%]|eur|kr\b|zł))", re.I)
_LONGEST_NUMBER = 1000
# What may stand beside the number in a box: a variable's name, a unit, a sign of money.
_BESIDE = re.compile(r"^\w+\s*=|\\(?:text|mathrm)\{[^{}\d]*\}|\^\{?\\circ\}?|\\?[$%]|\\[ ,!;]|\.$")
_NUMBER_ANNOUNCED = re.compile(r"####(?= *[-$\d])|" + _ANNOUNCED.format("answer"), re.I)
_CLAUSE_END = re.compile(r"[\n。\uff0c]|[.,;] | \(")
_ANOTHER_NUMBER = re.compile(r" ?(?:[-+*\u00d7÷]|or|to) ?\$?\d")

# Choices.
_MARKUP = r"[\s*_(\[$:]{0,9}(?:\\text\w*\{\(?)?"
# "A" and "I" are also words.
_LETTER = r"([A-J])(?![\w'\u2019])(?!(?<=[AI]) (?!(?:because|since|as|is|and|or)\b)[a-z])"
_CHOICE_ANNOUNCED = [
    re.compile(_ANNOUNCED.format(word), re.I) for word in ("answer", "(?:option|choice)")
]
_STATED = re.compile(
    rf"(?:[\s*:,]*(?i:option|choice|letter|therefore|thus|[a-z]+ly)\b,?){{0,3}}{_MARKUP}"
    rf"(?:{_LETTER}|([a-j])(?=[)*]|\.?\s*\Z))"
)
_ANOTHER_LETTER = re.compile(
    rf"[)*\]}}$ ]*(?:[,/&+]|,? ?(?:and|or)\b){_MARKUP}{_LETTER}|[^\n.]*\b(?:and|or) \(?[A-J]\)"
)
_IN_BRACKETS = re.compile(r"\(([A-J])\)")
# The ways to give a choice without announcing it, the surest first.
_UNANNOUNCED = [
    re.compile(rf"^{_MARKUP}{_LETTER}[.)*\]}} ]*\Z", re.M),
    re.compile(rf"^{_MARKUP}{_LETTER}(?=[.):*\]}}])", re.M),
    _IN_BRACKETS,
]

# Code.
_FENCED = re.compile(r"^( *)(`{3,}|~{3,})([^`\n]*)\n(.*?)^ *\2[`~]*[ \r]*$", re.M | re.S)
_OUTPUT = ("text", "txt", "plaintext", "output", "console")
_SHELL = ("bash", "sh", "shell", "zsh", "powershell")
_DEFINITION = re.compile(
    r"^(?:\w+ ){0,3}(?:def|class|function|func|fn|fun|struct) (\w+)"
    r"|^(?:\w+ ){1,2}(\w+) = (?:async )?(?:function\b|(?:\([^()\n]*\)|\w+) =>)"
    r"|^(?:[\w:<>*&\[\]]+ ){1,4}\*?(\w+)\([^()]*\)\s*\{",
    re.M,
)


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
    text = _VULGAR.sub(lambda found: " " + unicodedata.normalize("NFKC", found[0]), text)
    text = _THOUSANDS.sub(",", text.translate(_SIGNS))
    text = _FRACTION.sub(r"\1/\2", text)
    text = _TIMES_TEN.sub(r"e\1", text)
    text = _PRICE.sub(r"\1.\2", _NEGATIVE.sub(" -", text))
    value = _value(_written_number(text))
    if value is None:
        return None
    return int(value) if value == value.to_integral_value() else float(value)


def _written_number(text: str) -> str:
    if _BOX.search(text):  # A box that holds a formula has no number to give.
        return _BESIDE.sub("", boxed(text) or "").strip()
    *before, after = _NUMBER_ANNOUNCED.split(text)
    if before:
        clause = _CLAUSE_END.split(after.strip(), maxsplit=1)[0].rpartition("=")[2]
        if found := _WRITTEN.search(clause):
            return "" if _ANOTHER_NUMBER.match(clause, found.end()) else found[0]
    everything = _WRITTEN.findall(text)
    return everything[-1] if everything else ""


def _value(written: str) -> Decimal | None:
    written = re.sub(r"\\?\$", "", written)
    if len(written) > _LONGEST_NUMBER or not re.match(r"-?\.?\d", written):
        return None
    if _DECIMAL_POINT.fullmatch(written):
        return Decimal(written.replace(",", ""))
    if _DECIMAL_COMMA.fullmatch(written):
        return Decimal(written.replace(".", "").replace(",", "."))
    mixed = _MIXED.fullmatch(written)
    if not mixed or not int(mixed[4]):
        return None
    sign, whole, top, bottom = mixed.groups()
    size = int(whole or 0) + Decimal(top) / int(bottom)
    return -size if sign else size


def choice(text: str) -> str | None:
    """The one letter from A to J that is given as the answer."""
    text = (boxed(text) or text).strip()
    for announcement in _CHOICE_ANNOUNCED:
        *before, after = announcement.split(text)
        if before:  # The last statement stands, even if it names no letter.
            return _stated_choice(after)
    for form in _UNANNOUNCED:
        found = list(form.finditer(text))
        if found:
            several = len({each[1] for each in found}) > 1
            return None if several or _ANOTHER_LETTER.match(text, found[-1].end()) else found[0][1]
    return None


def _stated_choice(text: str) -> str | None:
    if found := _STATED.match(text):
        return None if _ANOTHER_LETTER.match(text, found.end()) else (found[1] or found[2]).upper()
    sentence = re.split(r"\n|\. ", text.strip(), maxsplit=1)[0]
    letters = set(_IN_BRACKETS.findall(sentence))
    if len(letters) != 1 or re.search(r"\bnot\b|n't\b", sentence):
        return None
    return str(letters.pop())


def code(text: str) -> str | None:
    """The last fenced block of a program, with any earlier block that defines what it uses.

    Blocks that show a program's output, or how to run or call it, are passed over.
    """
    blocks = _program_blocks(text)
    definitions = [{"".join(names) for names in _DEFINITION.findall(block)} for block in blocks]
    chosen: list[str] = []
    defined: set[str] = set()
    used: set[str] = set()
    for block, names in reversed(list(zip(blocks, definitions, strict=True))):
        words = set(re.findall(r"\w+", block))
        is_example = not names and any(words & others for others in definitions)
        if (not chosen and not is_example) or names & (used - defined):
            chosen.insert(0, block)
            defined |= names
            used |= words
    return "\n\n".join(chosen) or None


def _program_blocks(text: str) -> list[str]:
    """The fenced blocks of the kind that is most likely to be the program."""
    kinds: list[list[str]] = [[], [], [], []]
    for indent, _, info, content in _FENCED.findall(text):
        block = re.sub(f"(?m)^{indent}", "", content).rstrip()
        language = info.strip().lower()
        if language in _OUTPUT:
            kinds[3].append(block)
        elif language in _SHELL:
            kinds[1].append(block)
        elif language or _DEFINITION.search(block):
            kinds[0].append(block)
        else:
            kinds[2].append(block)
    return next(filter(None, kinds), [])


EXTRACTORS: Mapping[str, Callable[[str], Any]] = {
    "boxed": boxed,
    "number": number,
    "choice": choice,
    "code": code,
}
