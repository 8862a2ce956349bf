"""Find and read the JSON in a reply, whole or not. A repair keeps the value that was written."""

import contextlib
import json
import re
from bisect import bisect
from functools import partial
from itertools import islice
from typing import Any

import pydantic_core

from .._text import shorten, whole_characters

MAX_DEPTH = 100
MAX_OBJECTS = 1000

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)(?:_\w+)?"
_THINK = re.compile(
    rf"<{_TAG}>|\[THINK\]|◁think▷|<\|channel\|?>(?:thought|analysis)"
    r"|<\|(?i:(?:begin|start)_(?:of_)?(?:thought|thinking)|think)\|>"
)
_END_THINK = re.compile(
    rf"</{_TAG}>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>"
    r"|<\|(?i:end_(?:of_)?(?:thought|thinking)|/think)\|>"
)
# What comes just before an object that is part of some code, or a sentence's example.
_QUOTING = re.compile(
    r"(?:(?:[=(]|=>)\s*|(?:^\s*(?:case|def|if|for)\b.*:|\blambda\b.*:|\b(?:return|yield|else)"
    r"|\b(?:e\.g\.|for (?:example|instance)|such as|(?<!be )like)[,:]?)[ \t`]*)\Z|"
    r"\b(?:For (?:example|instance)|E\.g\.)[,:]?[ \t`]*\Z",
    re.M,
)
# Code that goes on after an object, or a sentence that the object is in the middle of.
_CODE_GOES_ON = re.compile(r"\s*\)|[ \t]*;")
_SENTENCE_BEGUN = re.compile(r"\w(?<!\bis) `?\Z")
_SENTENCE_GOES_ON = re.compile(r"`?,? [a-z]")
_CODE_FENCE = re.compile(r"^```(?!json)\w+\n(.*?)(?:^```|\Z)", re.M | re.S | re.I)
_LANDMARK = re.compile(
    rf"(?P<open>{_THINK.pattern})|(?P<close>{_END_THINK.pattern})"
    r"|\{\s*+(?:[\"'}]|\w{1,64}+\s*+:|\Z)|\[\s*+\{"
)
# What is left of a string that an unescaped quote ended too soon.
_LEFT_OVER = re.compile(r'[^{"]*+"[^{}]*+\}')
_STRUCTURE = re.compile(rf'{_STRING}|[\[\]{{}}"]', re.DOTALL)
_REPAIRABLE = re.compile(rf"{_STRING}|(?<![\[{{,]),(?=\s*+[\]}}])", re.DOTALL)
_PLAIN_ESCAPES = re.compile(r'\\["\\]|\\n(?![a-z])')
_ANSWER_AFTER_THOUGHT = re.compile(rf'(?:{_END_THINK.pattern})\s*+(?:```\w*+\s*+)?(?=\{{\s*+")')

# Models often forget to escape backslashes, as in "\frac{1}{2} \times \d+".
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|.)", re.DOTALL)
_WORD = re.compile(r"[a-z]+")
_MATH = re.compile(r"\$(?!\s|\\n)[^$]{1,200}(?<!\s)\$(?!\d)|\$\\n[^$]{1,200}\$(?!\$)")
# An escape which shows that its writer knows how to write them.
_WELL_ESCAPED = re.compile(r"\\\\|\\[nt](?![a-z])")

# LaTeX commands that begin like a JSON escape. The first kind spells nothing likely after a tab
# or a line break; the second might ("\tan" is also a tab and "an"), so it needs other evidence.
_SURELY_LATEX = re.compile(
    r"(?:times|theta|tfrac|tbinom|tilde|triangle(?:left|right|q)?|therefore|tanh(?=[ ({\\])"
    r"|text(?:bf|it|rm|tt|sf|sc|style|degree)|(?:text|tag)(?= ?\{)|tan(?=[(\\^])"
    r"|right(?:arrow|leftharpoons)?|rangle|rceil|rfloor|rbrace|rvert|rho"
    r"|nabla|notin|newline|nonumber|nexists|nsubseteq|nleq|ngeq|(?<= \\)neq(?= [^=:]|\\))(?![a-z])"
)
_MAYBE_LATEX = re.compile(r"(?:tanh?|tau|to|top|text|tt|rm|nu|ne|neq|neg|ni|nmid|not)(?![a-z.])")


_START = re.compile(r"(?:```\w*\s*)?(?=\{)")
_CLOSED_STRINGS = re.compile(r'(?:[^"]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
# What more text could still change: an escape with the word that it begins, or half an emoji.
_OPEN_ESCAPE = re.compile(r"(?<!\\)(\\\\)*+(\\u[dD][89abAB]\w\w)?(\\\w*)?\Z")
_TAIL = 64


class Written(float):
    """A number that remembers its digits, for a `str` or `Decimal` field."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def find_json(text: str) -> list[str]:
    """The outermost JSON objects in a reply, less those in thinking, code or an example.

    Raises ValueError if the reply stops inside one, since what is missing could change the answer.
    """
    found: list[str] = []
    position = 0
    blocks = [(*b.span(1), len(b[1].strip())) for b in islice(_CODE_FENCE.finditer(text), 100)]
    while mark := _LANDMARK.search(text, position):
        if mark["close"]:  # some servers eat the opening tag
            found = []
            position = mark.end()
        elif mark["open"]:
            closing = _END_THINK.search(text, mark.end())
            if not closing:
                raise ValueError("it ends inside its thinking")
            position = closing.end()
        elif end := _end_of_value(text, mark.start()):
            start = mark.start()
            value = text[start:end]
            in_code = any(a <= start < b and end - start < size for a, b, size in blocks)
            if not in_code and not _is_quoted(text, start, end):
                found.append(value)
            if len(found) > MAX_OBJECTS:
                raise ValueError(f"it holds more than {MAX_OBJECTS} JSON objects")
            position = end
        elif thought := _ANSWER_AFTER_THOUGHT.search(text, mark.start()):
            # Only one such restart: each costs a scan to the end of the text.
            if _ANSWER_AFTER_THOUGHT.search(text, thought.end()):
                raise ValueError("it is cut off inside a JSON object")
            found = []
            position = thought.end()
        else:
            raise ValueError("it is cut off inside a JSON object")
    if found and _LEFT_OVER.match(text, position):
        raise ValueError('it goes on after its object; inside a string, write a quote as \\"')
    return found


def _is_quoted(text: str, start: int, end: int) -> bool:
    near = max(0, start - 60)
    if _QUOTING.search(text, near, start) or _CODE_GOES_ON.match(text, end):
        return True
    return bool(_SENTENCE_BEGUN.search(text, near, start) and _SENTENCE_GOES_ON.match(text, end))


def read_if_plain(text: str) -> Any:
    """A short cut for the usual reply: valid JSON with nothing to repair. None for any other."""
    if "\\" not in _PLAIN_ESCAPES.sub("", text) and text.count("{") + text.count("[") <= MAX_DEPTH:
        with contextlib.suppress(ValueError):
            return _DECODER.decode(text)
    return None


def without_thinking(text: str) -> str:
    """A prose reply, less a leading <think> block."""
    text = text.strip()
    closing = _END_THINK.search(text)
    if _THINK.match(text):
        return text[closing.end() :].strip() if closing else ""
    # With no opening tag; but a tag between spaces is one that the prose speaks of.
    if closing and not _THINK.search(text, 0, closing.start()) and f" {closing[0]} " not in text:
        return text[closing.end() :].strip()
    return text


def read_json(text: str, enforced: bool = False) -> Any:
    """Read one JSON object or array. Raises ValueError with a reason that a model can act on."""
    text = text.strip()
    if text[:1] not in ("{", "[") or _end_of_value(text, 0) != len(text):
        raise ValueError("it is not one whole JSON object")
    try:
        return _DECODER.decode(repaired(text, enforced))
    except json.JSONDecodeError as error:
        near = shorten(error.doc[max(0, error.pos - 20) :], 60)
        raise ValueError(f"it is not valid JSON near {near!r} ({error.msg})") from None


def _end_of_value(text: str, start: int) -> int | None:
    depth = 0
    for token in _STRUCTURE.finditer(text, start):
        first = text[token.start()]
        if token.end() - token.start() == 1 and first == '"':
            return None
        if first in "[{":
            depth += 1
        elif first in "]}":
            depth -= 1
        if depth == 0:
            return token.end()
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    return None


def repaired(text: str, enforced: bool) -> str:
    """JSON with no trailing commas, and with the backslashes doubled that were meant as text."""
    trusted = enforced or bool(_WELL_ESCAPED.search(text))
    return _REPAIRABLE.sub(partial(_repair, trusted), text)


def _repair(trusted: bool, token: re.Match[str]) -> str:
    return "" if token[0] == "," else _repair_escapes(token[0], trusted)


def _repair_escapes(literal: str, trusted: bool) -> str:
    """Double the backslashes that were meant as text. Raises ValueError where that is unclear.

    A `trusted` string is left as it is, unless one of its escapes cannot have been meant.
    """
    if "\\" not in literal:
        return literal
    raw = any(map(_surely_text, _ESCAPE.finditer(literal)))
    if trusted and not raw:
        return literal
    dollars = [edge for span in _MATH.finditer(literal) for edge in span.span()]

    def repair(escape: re.Match[str]) -> str:
        after = escape.start() + 1
        if _surely_text(escape):
            return "\\" + escape[0]
        if (raw or bisect(dollars, after) % 2) and _MAYBE_LATEX.match(literal, after):
            if raw:
                return "\\" + escape[0]
            raise _unclear(literal, after)
        # Beside a stray backslash, "C:\dir\new" hardly holds a line break, but it might.
        if raw and escape[0][1] in "ntr" and _WORD.match(literal, escape.end()):
            raise _unclear(literal, after)
        return escape[0]

    return _ESCAPE.sub(repair, literal)


def _surely_text(escape: re.Match[str]) -> bool:
    # Nobody means a backspace or a form feed, so \b and \f count as text.
    if len(escape[0]) > 2 or escape[0][1] in '"\\/':
        return False
    return escape[0][1] not in "ntr" or bool(_SURELY_LATEX.match(escape.string, escape.start() + 1))


def _unclear(literal: str, at: int) -> ValueError:
    return ValueError(
        f"it is unclear whether \\{literal[at : at + 8]} starts with an escape; write a backslash "
        "as \\\\, and a line break or tab as \\u000a or \\u0009"
    )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(whole_characters(key), value) != value:
            raise ValueError(f"it gives two different values for {shorten(key, 60)!r}")
    return fields


def _constant(name: str) -> Any:
    raise ValueError(f"{name} is not a JSON number")


# strict=False lets a raw line break stand in a string.
_DECODER = json.JSONDecoder(
    strict=False, parse_float=Written, parse_constant=_constant, object_pairs_hook=_object
)


def read_partial(text: str) -> dict[str, Any]:
    """What is sure so far. Text may grow later, but a number shows only once it has ended."""
    text = without_thinking(text + ".")[:-1]  # the stop keeps spaces at the end from being stripped
    start = _START.match(text)
    if start is None:
        return {}
    text = text[start.end() :]
    closed = _CLOSED_STRINGS.match(text)
    in_string = closed is not None and closed.end() < len(text)
    escape = _OPEN_ESCAPE.search(text, max(0, len(text) - _TAIL))
    if not in_string:
        text = text.rstrip("0123456789.eE+-")
    elif escape:
        text = text[: max(escape.start(), escape.end(1))]
    try:
        if "\\" in text:
            text = repaired(text + '"', True)[:-1] if in_string else repaired(text, True)
        data: dict[str, Any] = pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return data
