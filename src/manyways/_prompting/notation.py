r"""One way to write a short text that has many: `**\dfrac{3}{8}**` and `3 / 8` are both 3/8.

This rewrites notation and does no algebra, so `x + 1` and `1 + x` stay different.
"""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from .._text import read_number

_LONGEST = 300
_DECORATED = re.compile(
    r"""(\*\*?|`+|\$\$?|["'])(?P<a>.+)\1|\\[(\[](?P<b>.+)\\[)\]]"""
    r"|\((?P<c>\w)\)|(?P<d>.*[^. ])[.。]|\$(?P<e>[\d.,]+)"
)
# A command, a URL or a path, where case and spacing mean what they say.
_LITERAL = re.compile(r"[a-z][\w.-]+ (?:.* )?(?:--?[A-Za-z]|[./~]\S|\.$)|\w+://|[.~]*/\w")
# A milliwatt is not a megawatt, and a megabit is not a megabyte.
_CASED_UNIT = re.compile(r"(\d ?(?:m[WVJΩ]|mPa|[MGT]b))")
_SYMBOLS = {
    re.compile(pattern): symbol
    for pattern, symbol in {
        r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3}(?!\d))": ",",
        r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-z])|\\!": "",
        r"\\(?:[ ,;:]|q?quad)": " ",
        r"\\(?=[$%&#])": "",
        r"\^\s*(?:\{\\circ\}|\\circ)": "°",
        r"\\(?:cdot|times)(?![a-z])|[\u00d7·]": "*",
        r"\\leq?(?![a-z])|≤": "<=",
        r"\\geq?(?![a-z])|≥": ">=",
        r"\\neq?(?![a-z])|≠": "!=",
        r"\\pi(?![a-z])": "π",
        r"\\infty": "∞",
        "\u2212": "-",
        "\u2044": "/",
        "[\u2018\u2019]": "'",
        "[\u201c\u201d]": '"',
    }.items()
}
# A command's argument is a group with no other inside it, or else one character.
_ARGUMENT = r"\s*(\{[^{}]*\}|\w)"
_STYLE = re.compile(r"\\(?:boxed|[fm]box|text\w*|math(?:rm|bf|it)|operatorname)\s*\{([^{}]*)\}")
_FRACTION = re.compile(rf"\\[cdt]?frac{_ARGUMENT}{_ARGUMENT}")
_ROOT = re.compile(r"(?:\\sqrt|√)\s*(\{[^{}]*\}|\([^()]*\)|\d+|\w)")
_SCRIPT = re.compile(r"(?<=[\^_])\{([^{}]*)\}")
_ATOM = re.compile(r"\d+(?:\.\d+)?|\w|sqrt\([^()]*\)")
_RAISED = re.compile("[⁻⁰¹²³⁴-⁹]+")
_LOWERED = re.compile("[₀-₉]+")
_VULGAR = re.compile("(?=[¼-¾⅐-⅞])")
_RATIO = re.compile(r"(-?)(?:([1-9]\d{0,8}) )?([1-9]\d{0,8})/([1-9]\d{0,8})")
# A space means something only between two letters or two digits.
_SPACE = re.compile(r"((?<=[^\W\d]) (?=[^\W\d])|(?<=\d) (?=\d))| ")


def tidy(text: str) -> str:
    """A text in lower case, without its markup, and with a number written in one way."""
    text = "\n".join(text.strip().splitlines())
    if not _is_short(text):
        return text
    text = _without_latex(text)
    while found := _DECORATED.fullmatch(text):
        text = next(filter(None, found.groupdict().values())).strip()
    if _LITERAL.match(text):
        return text
    number = read_number(text)
    # With a zero in front it is a code, such as 007.
    if number is not None and not re.match(r"[-+]?0\d", text):
        return _digits(number)
    return "".join(
        part if _CASED_UNIT.fullmatch(part) else part.casefold() for part in _CASED_UNIT.split(text)
    )


def normalize(text: str) -> str:
    """What is left of a text once its notation and spacing are set aside. It is not for reading."""
    text = tidy(text)
    if text.isalnum() or not _is_short(text) or _LITERAL.match(text):
        return text
    text = _SPACE.sub(r"\1", text)
    found = _RATIO.fullmatch(text)
    if not found:
        return text
    sign, whole, top, bottom = found.groups()
    value = Fraction(int(top), int(bottom))
    # A pair that is not in lowest terms, such as 120/80 or 24/1, is seldom meant as a number.
    if value.denominator != int(bottom) or bottom == "1":
        return text
    value += int(whole or 0)
    if 10**12 % value.denominator:
        return f"{sign}{value}"
    return sign + _digits(Decimal(value.numerator) / value.denominator)


def _without_latex(text: str) -> str:
    """A line with its LaTeX and special characters as one would type them in plain text."""
    if not text.isascii():
        # Unicode's own normal form would turn 10² into 102, and 1½ into 11/2.
        text = _RAISED.sub(r"^{\g<0>}", _LOWERED.sub(r"_{\g<0>}", _VULGAR.sub(" ", text)))
        text = unicodedata.normalize("NFKC", text)
    if not text.isascii() or "\\" in text or "{" in text:
        for pattern, symbol in _SYMBOLS.items():
            text = pattern.sub(symbol, text)
        before = None
        while text != before:  # Each pass rewrites the innermost groups.
            before = text
            text = _STYLE.sub(r"\1", text)
            text = _SCRIPT.sub(lambda found: f"{_grouped(found[1])} ", text)
            text = _ROOT.sub(_root, text)
            text = _FRACTION.sub(_fraction, text)
    return " ".join(text.split())


def _is_short(text: str) -> bool:
    """Longer text may be code or prose, where case, spacing and backslashes mean what they say."""
    return len(text) < _LONGEST and "\n" not in text


def _root(found: re.Match[str]) -> str:
    inside = found[1]
    if inside[0] in "({":
        inside = inside[1:-1]
    return f"sqrt({inside})"


def _fraction(found: re.Match[str]) -> str:
    top, bottom = (part.strip("{} ") for part in found.groups())
    if re.search(r".[-+/]|\\", top):
        top = f"({top})"
    # The spaces keep the 1 of a mixed number apart from the top of its fraction.
    return f" {top}/{_grouped(bottom)} "


def _grouped(text: str) -> str:
    text = text.strip()
    return text if _ATOM.fullmatch(text.removeprefix("-")) else f"({text})"


def _digits(number: Decimal) -> str:
    digits = f"{number:f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
