"""When two predictions give the same answer."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Hashable, Mapping, Set
from typing import Any

import pydantic

from .._errors import note_source
from .._prediction import Prediction
from .._prompting.messages import is_chat
from .._runtime.invoke import invoke
from .._text import read_number

_DECORATED = re.compile(
    r"""(\*\*?|__|`+|\$\$?|["'])(?P<a>.+)\1|\\(?:boxed|text)\{(?P<b>.+)\}|\\[(\[](?P<c>.+)\\[)\]]"""
    r"|\((?P<d>\w)\)|(?P<e>.*[^.])\.|\\?\$(?P<f>[\d.,]+)"
)
_LONGEST_DECORATED = 300


async def answer_of(
    pred: Prediction | None, key: Callable[[Any], Any] | None = None
) -> tuple[Hashable] | None:
    """The answer that a prediction votes for, in a form that can be compared and hashed.

    The answer comes in a tuple of one item, because None can be an answer. A prediction with no
    answer gives None.

    Args:
        pred: The prediction.
        key: A function that picks the answer from the prediction. By default the answer is every
            output except `reasoning`, ignoring case and decoration such as `**`.
    """
    if pred is None:
        return None
    if key is not None:
        try:
            answer = await invoke(key, pred)
        except Exception as error:
            note_source(error, "key")
            raise
        return None if answer is None or _is_blank(answer) else (_hashable(answer, fold=False),)
    if is_chat(pred):
        if pred.tool_calls and pred.finish_reason != "length":
            return (tuple(sorted(_call(each["function"]) for each in pred.tool_calls)),)
        outputs = {} if pred.answer is None else {"answer": pred.answer}
    else:
        outputs = {name: value for name, value in pred if name != "reasoning"} or vars(pred)
    if all(map(_is_blank, outputs.values())):
        return None
    values = [_hashable(outputs[name], fold=True) for name in sorted(outputs)]
    return (values[0] if len(values) == 1 else tuple(values),)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _call(function: Mapping[str, str]) -> tuple[str, str]:
    with contextlib.suppress(ValueError):
        return function["name"], json.dumps(json.loads(function["arguments"]), sort_keys=True)
    return function["name"], function["arguments"]


def _hashable(value: Any, fold: bool) -> Hashable:
    if isinstance(value, Prediction | pydantic.BaseModel):
        value = dict(iter(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return frozenset((key, _hashable(item, fold)) for key, item in value.items())
    if isinstance(value, list | tuple | Set):
        return (frozenset if isinstance(value, Set) else tuple)(_hashable(v, fold) for v in value)
    if fold and type(value) is str:
        return _plain(value.strip())
    return value if isinstance(value, Hashable) else repr(value)


def _plain(text: str) -> str:
    while len(text) < _LONGEST_DECORATED:
        found = _DECORATED.fullmatch(text)
        if not found:
            break
        text = next(filter(None, found.groupdict().values())).strip()
    number = read_number(text)
    if number is None or re.match(r"0\d", text):  # with a zero in front it is a code, such as 007
        return text.casefold()
    digits = f"{number:f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
