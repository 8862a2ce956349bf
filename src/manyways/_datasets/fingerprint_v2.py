"""The fingerprint that 0.2.0 wrote, to compare its lines with today's program. Never change it."""

import contextlib
import dis
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .._modules.description import Part, is_part, walk
from .._modules.module import Module, is_ours
from .._protocols import is_model
from .._runtime.invoke import routine_of, source_of
from .._signature.fields import Field
from .program import all_models, program_name

# Settings that descriptions have gained since.
_LATER = ("show_reward_source", "quorum", "program")


def fingerprint_v2(module: Module) -> str:
    models = list({id(lm.description): lm for lm in all_models(module)}.values())
    parts = json.dumps([module, models], default=functools.partial(_as_data, {}))
    names = ", ".join(dict.fromkeys(lm.description.name for lm in models)) or "no model"
    digest = hashlib.sha256(parts.encode()).hexdigest()[:8]
    return f"{program_name(module)[:200]} on {names} [2:{digest}]"


def _as_data(seen: dict[int, Any], value: Any) -> Any:
    if is_model(value):
        return [value.description.name, sorted(value.description.params.items())]
    if isinstance(value, Field):
        return [value.desc, _type_of(value), value.default]
    if isinstance(value, set | frozenset):  # each process has its own order
        return sorted(map(str, value))
    if not (is_part(value) or callable(value)):
        return _without_addresses(value)
    if id(value) in seen:  # programs and functions may refer to themselves
        return None
    seen[id(value)] = value
    return _parts(value) if is_part(value) else _code(value)


def _parts(root: Part) -> list[Any]:
    # A setting that is not used is left out, so that a later release may add one.
    return [
        [
            type(part).__name__.lstrip("_"),
            sorted(pair for pair in about.settings.items() if _was_counted(part, *pair)),
        ]
        for _, part, about in walk(root)
    ]


def _was_counted(part: Part, name: str, value: Any) -> bool:
    is_new = name in _LATER and any(map(is_ours, type(part).__mro__[:2]))
    return not (is_new or _is_unset(value))


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def _type_of(field: Field) -> Any:
    # The schema has the descriptions that a model reads, and no validator's address.
    with contextlib.suppress(Exception):
        return json.dumps(field.adapter.json_schema(), sort_keys=True)
    return _without_addresses(field.annotation)


def _without_addresses(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def _code(function: Any) -> list[Any]:
    """A function's source, and the texts, numbers, modules and helpers that it names."""
    routine = inspect.unwrap(routine_of(function))
    code = getattr(routine, "__code__", None)
    if code is None:
        return []
    named = {}
    for name, cell in zip(code.co_freevars, routine.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            named[name] = cell.cell_contents
    if not is_ours(routine):
        owner = type(getattr(function, "__self__", function))
        for name in _names_in(code):
            named.setdefault(name, routine.__globals__.get(name, getattr(owner, name, None)))
    stores = ("STORE_GLOBAL", "STORE_DEREF")  # a value that the function changes is state
    assigned = {step.argval for step in dis.get_instructions(code) if step.opname in stores}
    used = [
        value
        for name, value in sorted(named.items())
        if (type(value) in (str, int, float) and name not in assigned)
        or is_part(value)
        or (inspect.isroutine(value) and getattr(value, "__module__", "") == routine.__module__)
    ]
    if isinstance(function, functools.partial):
        bound = *function.args, *function.keywords.values()
        used += [value for value in bound if type(value) in (str, int, float)]
    return ["" if is_ours(routine) else source_of(function), *used]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
