"""Find the answer in free text. Where it cannot be read with certainty, each gives None."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# "This answer is ..." talks about an answer, and does not give one.
_NOT_GIVEN = r"(?<!this )(?<!that )(?<!wrong )(?<!incorrect )"
_ANSWER_IS = (
    rf"{_NOT_GIVEN}\b(?:answer|antwort|réponse|respuesta|resposta|risposta|ответ)\b"
    r"""[\s*"]*(?:(?:is|ist|est?|[éè])\b|:)|<answer>|(?:答案|答え|정답)\s*[是为は은:\uff1a]"""
)

# Numbers. We find the whole of what is written as one number, and only then try to read it.
_SIGNS = str.maketrans("\u2212\u2013\uff0d\uff0e\u066b\u066c\uff0f\u2044\u2019", "---..,//'")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|['\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_TIMES_TEN = re.compile(r"(?<=\d) ?(?:[x\u00d7*·]|\\times|\\cdot) ?10\^\{?([-+]?\d+)\}?")
_NEGATIVE = re.compile(r"(?:\b(?:negative|minus) |负|-[€£¥₹])(?=\d)", re.I)
_SCALE = (
    r"(?i:hundred|thousand|lakh|crore|(?:[mb]|tr)il+[ijh]?(?:[oóõã]|ard)|mil\b|mille\b"
    r"|тыс|млн|млрд|миллион|миллиард)"
)
_WRITTEN = re.compile(
    r"""
    (?:
        (?:√|sqrt)[{(]?|frac\{|\}\{|[π)]/|[A-Za-z][-(]  # It may be the inside of something larger.
        # It is not the end of a name or a unit. Only some scripts put a space before a number.
      | (?<![\dA-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f_^])
        (?<!\d[.,]|[\^_][{-])(?<!\^\{-)
    )
    (?:(?<![)}])-\\?\$?)?
    (?:(?<![\w.])\.)?\d++
    (?:
        (?:[.,:_x]|[eE][-+]?|分之|[万亿億千百])\d++
      | [ ]\d{3}(?!\d)  # Thousands, perhaps.
      | [ ]\d++/\d++  # A mixed number.
        # A sum, a range, a date or a choice of numbers.
      | [ ]{0,2}(?:[-+*/^\u00d7÷±]|\*\*|\\times|\\pm|to|or|and)[ ]?\$?\d++
    )*+
    (?:  # What follows may change its value.
        \^(?!\{?\\circ)|[²³¹⁰⁴-⁻万亿億百만억]|千(?![克米])|(?:[kKMBixy]|bn)\b
      | [ .]?(?:π|√[{(]?[\d.]*|\\(?=pi\b|sqrt|[dt]?frac|overline))
      | (?<=\.\d{3})(?<!\.\d{3}\.\d{3})[ ]?(?:€|(?i:eur))  # The point may mark thousands.
      | [ ](?:SCALE|and[ ]a[ ](?:half|third|quarter))
    )?
    """.replace("SCALE", _SCALE),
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
_BESIDE = re.compile(
    rf"^\w+\s*=|\\(?:text|mathrm)\{{(?! *{_SCALE})[^{{}}\d]*\}}(?:\^\d)?"
    r"|\^\{?\\circ\}?|\\?[$%]|\\[ ,!;]|\.$"
)
_STYLED = re.compile(r"\\(?:text|math)\w*\{([-\d.,]+)\}")
# A reply that begins with "Answer:" and goes on in words has yet to state its answer.
_LABEL = re.compile(r"\A\W*answer[\s*]*:(?=[\s*]*(?:[a-z']+ |\d+\. ))", re.I)
_NUMBER_ANNOUNCED = re.compile(r"####(?= *[-$\d])(?! *\d+\. )|" + _ANSWER_IS, re.I)
_CLAUSE_END = re.compile(r"[\n。\uff0c]|[.;] |, (?!\d)| [(\[]|</| (?:because|since) ")
_DENIED = re.compile(r"\b(?:not|none)\b|n't\b")

# Choices.
_MARKUP = r'[\s*_(\[$:"]{0,9}(?:\\text\w*\{\(?)?'
# It is not the start of a name such as C++ or D-glucose. "A" and "I" are also words.
_LETTER = (
    r"([A-J])(?![\w'\u2019#](?<![\u3040-\ud7af])|\+\+|[-.][a-z])"
    r"(?!(?<=[AI]) (?!(?:because|since|as|is|and|or)\b)[a-z])"
)
_CHOICE_ANNOUNCED = [
    re.compile(_ANSWER_IS, re.I),
    re.compile(rf"{_NOT_GIVEN}\b(?:option|choice)\b[\s*]*(?:is\b|:)|\bI (?:pick|choose)\b", re.I),
]
_STATED = re.compile(
    rf"(?:[\s*:,]*(?i:option|choice|letter|therefore|thus|[a-z]+ly)\b,?){{0,3}}{_MARKUP}"
    rf"(?:{_LETTER}|([a-j])(?=[)*]|\.?\s*\Z))"
)
_AND = r"(?:(?:and|or|as well as|und|oder|et|ou|[yoeи])\b|[和或と])"
# What takes a letter back, if it follows: a second letter, or a word against it.
_DOUBT = re.compile(
    rf"[.)*\]}}$ ]*(?:[-,;/&+、]|[,(]? ?{_AND}(?: [a-z]+ly)?){_MARKUP}(?:{_LETTER}|[a-j]\))"
    rf"|[^\n.]*\b{_AND} \(?[A-J]\)|\s+[A-J]\Z"
    r"|[.)* ]*(?:is (?:not|wrong|incorrect|false)|fails)\b"
)
_IN_BRACKETS = re.compile(r"(?<![Nn]ot )\(([A-J])\)")
# The ways to give a choice without announcing it, the surest first.
_UNANNOUNCED = [
    re.compile(rf"^{_MARKUP}{_LETTER}[.)*\]}} ]*\Z", re.M),
    re.compile(rf"^{_MARKUP}{_LETTER}(?=[.):*\]}}])", re.M),
    _IN_BRACKETS,
]

# Code.
_FENCED = re.compile(r"^( *)(`{3,}|~{3,})([^`\n]*)\n(.*?)^ *\2[`~]*[ \r]*$", re.M | re.S)
_OUTPUT = ("text", "txt", "plaintext", "output", "console", "csv")
_SHELL = ("bash", "sh", "shell", "zsh", "powershell", "cmd")
_IMPORTS = re.compile(r"(?:(?:import|from|using|#include) .*+\n*+)+")
_DEFINITION = re.compile(
    r"^(?:\w+ ){0,3}(?:def|class|function|func|fn|fun|struct) (?:\([^()\n]*\) )?(\w+)"
    r"|^(?:\w+ ){0,2}(\w+) = (?:async )?(?:function\b|lambda\b|(?:\([^()\n]*\)|\w+) =>)"
    r"|^(?:[\w:<>*&\[\]]+ ){1,4}\*?(\w+)\([^()]*\)\s*\{",
    re.M,
)


def boxed(text: str) -> str | None:
    starts = [box.end() for box in _BOX.finditer(text)]
    if not starts:
        return None
    depth = 1
    for brace in _BRACE.finditer(text, starts[-1]):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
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
        return _BESIDE.sub("", _STYLED.sub(r"\1", boxed(text) or "")).strip()
    _, *statements = _NUMBER_ANNOUNCED.split(_LABEL.sub("", text))
    for statement in reversed(statements):
        clause = _CLAUSE_END.split(statement.strip(), maxsplit=1)[0].rpartition("=")[2]
        numbers = _WRITTEN.findall(clause)
        if len(numbers) > 1 or (numbers and _DENIED.search(clause)):
            return ""
        if numbers:
            return str(numbers[0])
    numbers = _WRITTEN.findall(text)
    return numbers[-1] if numbers else ""


def _value(written: str) -> Decimal | None:
    written = written.replace("\\$", "").replace("$", "")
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
            return None if several or _DOUBT.match(text, found[-1].end()) else found[0][1]
    return None


def _stated_choice(text: str) -> str | None:
    if found := _STATED.match(text):
        return None if _DOUBT.match(text, found.end()) else (found[1] or found[2]).upper()
    sentence = re.split(r"\n|\. ", text.strip(), maxsplit=1)[0]
    letters = set(_IN_BRACKETS.findall(sentence))
    if len(letters) != 1 or _DENIED.search(sentence):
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
        if chosen:
            is_wanted = bool(names & (used - defined) or _IMPORTS.fullmatch(block))
        else:  # An example calls what another block defines, and a result calls nothing.
            is_example = any(words & others for others in definitions)
            is_result = any(definitions) and "(" not in block
            is_wanted = bool(names) or not (is_example or is_result)
        if is_wanted:
            chosen.insert(0, block)
            defined |= names
            used |= words
    return "\n\n".join(chosen) or None


def _program_blocks(text: str) -> list[str]:
    """The fenced blocks of the kind that is most likely to be the program."""
    blocks = []
    for indent, _, info, content in _FENCED.findall(text):
        language = re.split(r"\W", info.strip().lower())[0]
        blocks.append((language, re.sub(f"(?m)^{indent}", "", content).rstrip()))
    defining = {language for language, block in blocks if _DEFINITION.search(block)}
    labelled = {language for language, _ in blocks if language}
    # In order, from the surest sign of a program to the least sure.
    for languages in defining, labelled - {*_OUTPUT, *_SHELL}, _SHELL, [""], _OUTPUT:
        if found := [block for language, block in blocks if language in languages]:
            return found
    return []


EXTRACTORS: Mapping[str, Callable[[str], Any]] = {
    "boxed": boxed,
    "number": number,
    "choice": choice,
    "code": code,
}
