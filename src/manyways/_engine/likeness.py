"""How alike values are, and what several of them have in common.

Votes, tournaments, `--match` and `tune` all compare values here. A value is a *record* if it has
named fields, as a dict, a pydantic model or a dataclass does. Records are compared field by field,
lists and sets item by item, and anything else as a whole.
"""

import copy
import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias, TypeVar

import pydantic
import pydantic_core

from .._prediction import Prediction
from .._prompting.messages import show
from .._prompting.notation import normalize, tidy
from .._signature.fields import Field

T = TypeVar("T")
# For each field of a value, by its path: the set of things that another value may share with it.
_Parts: TypeAlias = dict[tuple[Any, ...], set[Hashable]]

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_LONGEST_CACHED = 300
_ABSENT: Any = object()


class _Choice(str):
    """One of a type's allowed values, which is compared exactly as it is written."""


def same(first: Any, second: Any, declared: Field) -> bool:
    """Whether people would call two values of an output the same answer.

    Either may be the other written as text, as in a cell of a spreadsheet. A blank equals None.
    """
    if is_missing(first) or is_missing(second):
        return is_missing(first) and is_missing(second)
    choices = declared_choices([declared])

    def form(value: Any) -> Hashable:
        if choices and isinstance(value, str):
            value = read_json(value) or value
        return canonical(marked(value, choices))

    return form(first) == form(second) or form(show(first)) == form(show(second))


def declared_choices(outputs: Iterable[Field]) -> set[str]:
    """The `close_choices` in the types of these outputs."""
    return {choice for declared in outputs for choice in _choices_of_field(declared)}


def close_choices(schema: Any) -> set[str]:
    """The texts that a JSON schema tells apart and `canonical` would not, such as "m" and "M"."""
    groups = grouped(set(_allowed_texts(schema)), canonical)
    return {text for group in groups if len(group) > 1 for text in group}


def marked(value: Any, choices: Set[str]) -> Any:
    """A copy of a value in which these texts are like nothing but themselves."""
    if not choices:
        return value
    return _map_texts(value, lambda text: _Choice(text) if text in choices else text)


def unmarked(value: Any) -> Any:
    return _map_texts(value, str)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def canonical(value: Any) -> Hashable:
    """A form of a value that is equal for all the ways to write it, and can be hashed."""
    return _frozen(value, _canonical_leaf)


def exact(value: Any) -> Hashable:
    """A value as it stands, in a form that can be hashed."""
    return _frozen(value, lambda leaf: leaf)


def spelled(value: Any) -> Hashable:
    """A form of a value that is equal only if it is written in the same way."""
    return _frozen(value, repr)


def label(value: Any) -> Hashable:
    """A form of a value that people can read, for a tally."""
    return _frozen(value, _readable_leaf)


def read_json(text: str) -> Any:
    """The object or array that a whole text holds, with or without a fence. Otherwise None."""
    text = text.strip()
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1].strip()
    if not text.startswith(("{", "[")):
        return None
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        return None


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """A record's fields by name. Any other value gives None."""
    if isinstance(value, str | int | float):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Prediction | pydantic.BaseModel):
        return dict(iter(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def has_parts(value: Any) -> bool:
    return fields_of(value) is not None or isinstance(value, list | Set)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that have the same key, largest group first, and then earliest first."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return sorted(groups.values(), key=len, reverse=True)


def agreement(values: Sequence[Any], *, spelling: bool = False) -> list[float]:
    """How much each value agrees with them all, field by field.

    Args:
        values: The values to compare.
        spelling: Whether fields agree only if they are also written in the same way.
    """
    leaf = repr if spelling else _canonical_leaf
    forms = [_frozen(value, leaf) for value in values]
    counts = Counter(forms)
    examples = dict(zip(forms, values, strict=True))
    parts = {form: _parts(value, leaf) for form, value in examples.items()}
    scores = {
        form: sum(count * _overlap(parts[form], parts[other]) for other, count in counts.items())
        for form in counts
    }
    # The rounding keeps a tie from turning on the order of a sum.
    return [round(scores[form], 9) for form in forms]


def commonest_spelling(values: Sequence[Any]) -> int:
    """The position of the value that is written most like the others. A tie goes to the first."""
    if len(set(map(repr, values))) == 1:
        return 0
    scores = agreement(values, spelling=True)
    return scores.index(max(scores))


def merge(values: Sequence[Any]) -> Any:
    """The value that is made of each field's own winner. A tie goes to the earlier value.

    Raises ValueError if the winners do not make a valid model or dataclass together.
    """
    peers = grouped(values, _kind)[0]
    first = peers[0]
    if fields_of(first) is not None:
        winners = {name: merge(column) for name, column in _columns(peers).items()}
        return _rebuilt(first, {k: v for k, v in winners.items() if v is not _ABSENT})
    if isinstance(first, list | Set):
        return type(first)(_usual_items(peers))  # type: ignore[call-arg]
    return peers[commonest_spelling(peers)]


def contests(values: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The two highest counts in each of the choices that `merge` makes."""
    groups = grouped(values, _kind)
    yield top_two(map(len, groups))
    peers = groups[0]
    if fields_of(peers[0]) is not None:
        for column in _columns(peers).values():
            yield from contests(column)
    elif isinstance(peers[0], list | Set):
        for count in Counter(item for peer in peers for item in _numbered(peer)).values():
            yield top_two([count, len(peers) - count])


def top_two(counts: Iterable[int]) -> tuple[int, int]:
    ranked = [*sorted(counts, reverse=True), 0, 0]
    return ranked[0], ranked[1]


def support(value: Any, others: Sequence[Any], *, by_field: bool = False) -> int:
    """How many of the others agree with a value; or by field, with its most disputed field."""
    if by_field and fields_of(value):
        peers = [other for other in others if _kind(other) == _kind(value)]
        columns = _columns([value, *peers]).values()
        return min(support(own, rest, by_field=True) for own, *rest in columns)
    return [canonical(other) for other in others].count(canonical(value))


def paths(value: Any) -> Set[tuple[Any, ...]]:
    """The path of each field of a record, at any depth."""
    return _parts(value, type).keys()


def _choices_of_field(declared: Field) -> Set[str]:
    if declared.annotation in (..., str, Any):
        return set()
    try:
        return _choices_of_type(declared.adapter)
    except pydantic.PydanticUserError:  # A user's description may name a type that has no schema.
        return set()


@functools.lru_cache(maxsize=256)
def _choices_of_type(adapter: pydantic.TypeAdapter[Any]) -> Set[str]:
    return close_choices(adapter.json_schema())


def _allowed_texts(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for item in schema:
            yield from _allowed_texts(item)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword == "const" and isinstance(value, str):
                yield value
            elif keyword == "enum" and isinstance(value, list):
                yield from (member for member in value if isinstance(member, str))
            else:
                yield from _allowed_texts(value)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if type(value) in (str, _Choice):
        return change(value)
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_map_texts(item, change) for item in value)
    fields = fields_of(value)
    if fields is None:
        return value
    changed = {name: _map_texts(item, change) for name, item in fields.items()}
    if isinstance(value, Mapping):
        return changed
    if isinstance(value, pydantic.BaseModel):
        return value.model_copy(update=changed)
    record = copy.copy(value)
    for name, item in changed.items():
        object.__setattr__(record, name, item)  # The dataclass may be frozen.
    return record


def _frozen(value: Any, leaf: Callable[[Any], Hashable]) -> Hashable:
    if isinstance(value, str | int | float):
        return leaf(value)
    fields = fields_of(value)
    if fields is not None:
        return frozenset((name, _frozen(item, leaf)) for name, item in fields.items())
    if isinstance(value, list | tuple):
        return tuple(_frozen(item, leaf) for item in value)
    if isinstance(value, Set):
        return frozenset(_frozen(item, leaf) for item in value)
    return leaf(value) if isinstance(value, Hashable) else repr(value)


def _canonical_leaf(value: Hashable) -> Hashable:
    if type(value) is not str:
        return value
    return _canonical_text(value) if len(value) > _LONGEST_CACHED else _cached_text(value)


def _canonical_text(text: str) -> Hashable:
    parsed = read_json(text)
    if parsed is None:
        text = normalize(text)
        parsed = read_json(text)  # An interval may have lost its LaTeX, and look like an array.
    return text if parsed is None else canonical(parsed)


# A vote compares the same few answers many times.
_cached_text = functools.lru_cache(maxsize=1024)(_canonical_text)


def _readable_leaf(value: Hashable) -> Hashable:
    if isinstance(value, _Choice):
        return str(value)
    return tidy(value) if type(value) is str and read_json(value) is None else value


def _parts(value: Any, leaf: Callable[[Any], Hashable]) -> _Parts:
    fields = fields_of(value)
    if fields:
        return {
            (name, *path): part
            for name, item in fields.items()
            for path, part in _parts(item, leaf).items()
        }
    whole = _frozen(value, leaf)
    if isinstance(value, list | Set):
        # The whole is one more part, so that lists in the same order agree a little more.
        return {(): {whole, *((_frozen(item, leaf),) for item in value)}}
    return {(): {whole}}


def _overlap(one: _Parts, other: _Parts) -> float:
    """From 0 to 1: the mean, over the fields that either has, of the share that both have."""
    shared = one.keys() & other.keys()
    total = sum(len(one[path] & other[path]) / len(one[path] | other[path]) for path in shared)
    return total / len(one.keys() | other.keys())


def _kind(value: Any) -> Hashable:
    """Records or lists of one type can be merged. Any other value goes only with its equals."""
    return id(type(value)) if has_parts(value) else (canonical(value),)


def _columns(records: Sequence[Any]) -> dict[Any, list[Any]]:
    """Each field's value in every record."""
    rows = [fields_of(record) or {} for record in records]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name, _ABSENT) for row in rows] for name in names}


def _numbered(items: Iterable[Any]) -> dict[Hashable, Any]:
    """Items by their canonical form. A repeated item is a new one each time that it appears."""
    seen = Counter[Hashable]()
    numbered: dict[Hashable, Any] = {}
    for item in items:
        form = canonical(item)
        seen[form] += 1
        numbered[form, seen[form]] = item
    return numbered


def _usual_items(lists: Sequence[Iterable[Any]]) -> list[Any]:
    """The items that more than half of the lists have, in the order that most of them use."""
    spellings = _columns([_numbered(items) for items in lists])
    places = [{key: place for place, key in enumerate(_numbered(items))} for items in lists]

    def order(first: Hashable, second: Hashable) -> int:
        # Any two items that most lists have are together in at least one list.
        both = [place for place in places if first in place and second in place]
        return sum(1 if place[first] > place[second] else -1 for place in both)

    kept = {}
    for key, column in spellings.items():
        present = [item for item in column if item is not _ABSENT]
        if 2 * len(present) > len(lists):
            kept[key] = present[commonest_spelling(present)]
    return [kept[key] for key in sorted(kept, key=functools.cmp_to_key(order))]


def _rebuilt(example: Any, fields: dict[Any, Any]) -> Any:
    """A record of the example's type with these fields."""
    if isinstance(example, Mapping):
        return fields
    if exact(example) == exact(fields):
        return example
    kind = type(example)
    try:
        if isinstance(example, pydantic.BaseModel) and not isinstance(example, pydantic.RootModel):
            record = kind.model_validate(fields, by_alias=False, by_name=True)
        else:
            record = kind(**fields)
    except Exception as error:  # A validator may raise anything at fields that do not fit.
        raise ValueError(f"The fields do not make a valid {kind.__name__}.") from error
    # The fields were validated once already. A validator that converts them must not do so twice.
    if exact(record) != exact(fields):
        raise ValueError(f"{kind.__name__} changed the fields that it was given.")
    return record
