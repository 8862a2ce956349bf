"""How sure a model was of each output, from the log-probabilities of its tokens.

A token may span a value's quote, or hold half a character, so everything here goes by bytes.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._protocols import Logprob, Reply
from .._text import fold_name
from .json_text import find_json

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_PART = re.compile(rb"(?P<key>%s)\s*+:|%s|[\[\]{}]|[^\s,\[\]{}\"]++" % (_STRING, _STRING), re.S)
_GOES_ON = re.compile(rb"[\w.]")


class _Value(NamedTuple):
    """Where a value was written. There may be spaces between its key's `colon` and its `start`."""

    depth: int
    key: str
    colon: int
    start: int
    end: int


def of_fields(reply: Reply, allowed: Mapping[str, Sequence[Any]]) -> dict[str, float]:
    """The confidence of each field that the reply spells out.

    `allowed` has each field's possible values, or none if they cannot be listed.
    """
    written = b"".join(each.token for each in reply.logprobs)
    values = _values_in(written, reply.text, allowed)
    found = {}
    for name, members in allowed.items():
        value = values.get(name) or values.get(fold_name(name))
        if value is None:
            continue
        share = _share(reply.logprobs, written, value, members)
        if share is not None:
            found[name] = share
        elif written[value.start] == ord('"') and value.end - value.start > 2:
            found[name] = _probability(reply.logprobs, value.start + 1, value.end - 1)
        else:
            found[name] = _probability(reply.logprobs, value.start, value.end)
    return found


def of_text(reply: Reply, text: str) -> float | None:
    """The probability of this text, where the reply last has it as words of its own."""
    written = b"".join(each.token for each in reply.logprobs)
    pattern = re.escape(text.strip().encode(errors="replace"))
    matches = list(re.finditer(rb"(?<!\w)%s(?!\w)" % pattern, written))
    if not (pattern and matches):
        return None
    return _probability(reply.logprobs, *matches[-1].span())


def _values_in(written: bytes, text: str, names: Mapping[str, Any]) -> dict[str, _Value]:
    """The outermost value of each key in the answer's object, by its exact and its folded name."""
    # Some servers also list the tokens of the thinking that came before the text.
    begins = max(0, written.rfind(text.encode(errors="replace")))
    try:
        objects = find_json(written[begins:].decode(errors="surrogateescape"))
    except ValueError:
        return {}
    for found in reversed(objects):
        spelled = found.encode(errors="surrogateescape")
        start = written.rfind(spelled)
        ordered = sorted(_members(written, start, start + len(spelled)), reverse=True)
        values = {fold_name(value.key): value for value in ordered}
        values |= {value.key: value for value in ordered if value.key in names}
        if any(name in values or fold_name(name) in values for name in names):
            return values
    return {}


def _members(written: bytes, start: int, end: int) -> Iterator[_Value]:
    """Every value that has a key in this stretch of JSON, at any depth."""
    key: re.Match[bytes] | None = None
    open_brackets: list[tuple[re.Match[bytes] | None, int]] = []
    for part in _PART.finditer(written, start, end):
        if part["key"]:
            key = part
            continue
        begins = part.start()
        if part[0] in (b"{", b"["):
            open_brackets.append((key, begins))
            key = None
        elif part[0] in (b"}", b"]"):
            key, begins = open_brackets.pop()
        if key:
            name = key["key"][1:-1].decode(errors="replace")
            yield _Value(len(open_brackets), name, key.end(), begins, part.end())
        key = None


def _within(tokens: Sequence[Logprob], start: int, end: int) -> Iterator[tuple[int, Logprob]]:
    """The tokens that overlap these bytes, each with the position at which it begins."""
    position = 0
    for each in tokens:
        if position < end and position + len(each.token) > start:
            yield position, each
        position += len(each.token)


def _probability(tokens: Sequence[Logprob], start: int, end: int) -> float:
    return math.exp(sum(each.logprob for _, each in _within(tokens, start, end)))


def _share(
    tokens: Sequence[Logprob], written: bytes, value: _Value, members: Sequence[Any]
) -> float | None:
    """The answer's share among the allowed values. None if the model considered no other.

    A server may report probabilities from before it held the model to the schema. They are then
    low for every allowed value, and only their ratio says anything.
    """
    choices = _Choices(written[value.start : value.end], members)
    if choices.answer not in choices.spellings:
        return None
    share = 1.0
    contested = False
    # The token after the value counts too, since it is what tells 1 from 10.
    for position, chosen in _within(tokens, value.colon, value.end + 1):
        before = written[value.colon : position]
        lead = written[position : value.colon]
        was_open = choices.still_open(before)
        is_open = choices.still_open(before + chosen.token[len(lead) :])
        in_favour = 0.0
        against = 0.0
        for token, logprob in (dict(chosen.top) | {chosen.token: chosen.logprob}).items():
            if not token.startswith(lead):
                continue
            leads_to = choices.still_open(before + token[len(lead) :])
            if leads_to and choices.answer not in leads_to:
                against += math.exp(logprob)
            elif leads_to and leads_to <= is_open:
                in_favour += math.exp(logprob)
        if against:
            contested = True
            share *= in_favour / (in_favour + against)
        elif is_open != was_open:
            share *= min(in_favour, 1.0)
    return share if contested else None


class _Choices:
    """A field's allowed values, as JSON spells them."""

    def __init__(self, answer: bytes, members: Sequence[Any]) -> None:
        escaped = b"\\u" in answer
        exact = {json.dumps(member, ensure_ascii=escaped).encode() for member in members}
        # "Good" is evidence for "good", unless the two are different values.
        self._ignores_case = len({each.lower() for each in exact}) == len(exact)
        self.spellings = set(map(self._folded, exact))
        self.answer = self._folded(answer)

    def still_open(self, begun: bytes) -> set[bytes]:
        """The values that could be meant, once this much has been written after the colon."""
        begun = self._folded(begun.lstrip())
        return {
            each
            for each in self.spellings
            if each.startswith(begun)
            or (begun.startswith(each) and not _GOES_ON.match(begun, len(each)))
        }

    def _folded(self, spelling: bytes) -> bytes:
        return spelling.lower() if self._ignores_case else spelling
