r"""Repair a JSON string whose writer did not escape backslashes, as in "\frac{1}{2} \times \d+"."""

import re
from bisect import bisect

_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|.)", re.DOTALL)
_WORD = re.compile(r"[a-z]+")
_MATH = re.compile(r"\$(?!\s|\\n)[^$]{1,200}(?<!\s)\$(?!\d)|\$\\n[^$]{1,200}\$(?!\$)")
_RIGHT = re.compile(r"\\\\|\\[nt](?![a-z])")

# LaTeX commands that begin like a JSON escape. The first kind spells nothing likely after a tab
# or a line break; the second might ("\tan" is also a tab and "an"), so it needs other evidence.
_SURELY_LATEX = re.compile(
    r"(?:times|theta|tfrac|tbinom|tilde|triangle(?:left|right|q)?|therefore|tanh(?=[ ({\\])"
    r"|text(?:bf|it|rm|tt|sf|sc|style|degree)|(?:text|tag)(?= ?\{)|tan(?=[(\\^])"
    r"|right(?:arrow|leftharpoons)?|rangle|rceil|rfloor|rbrace|rvert|rho"
    r"|nabla|notin|newline|nonumber|nexists|nsubseteq|nleq|ngeq|(?<= \\)neq(?= [^=:]|\\))(?![a-z])"
)
_MAYBE_LATEX = re.compile(r"(?:tanh?|tau|to|top|text|tt|rm|nu|ne|neq|neg|ni|nmid|not)(?![a-z.])")


def escapes_well(text: str) -> bool:
    """Whether some escape in it shows that its writer knows how to write them."""
    return bool(_RIGHT.search(text))


def repair_escapes(literal: str, trusted: bool) -> str:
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
