"""Outputs as JSON, with what JSON forgets about them, and how to get the same values back."""

import contextlib
import dataclasses
import json
import math
import sys
import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from ._jsonable import json_or_repr
from ._prediction import Prediction
from ._protocols import Json
from ._signature.fields import Field

_SEQUENCES: dict[str, Any] = {k.__name__: k for k in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {k.__name__: k for k in (dict, OrderedDict, Counter)}
_MODEL_PARTS = ("__dict__", "__pydantic_extra__", "__pydantic_private__")


def readable(value: Any, *, sort_sets: bool = False) -> Any:
    """Any value as JSON, with no iterator in it used up."""

    def safe(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: safe(member) for key, member in item.items()}
        if isinstance(item, list | tuple):
            return [safe(member) for member in item]
        if sort_sets and isinstance(item, set | frozenset):  # each process has its own order
            return sorted((readable(member, sort_sets=True) for member in item), key=json.dumps)
        return f"<{type(item).__name__}>" if isinstance(item, Iterator) else item

    try:
        return json_or_repr(safe(value))
    except Exception:  # a cycle, or a serialiser that raises
        if isinstance(value, dict) and len(value) > 1:
            return {k: v for item in value.items() for k, v in readable(dict([item])).items()}
        mark = "<no JSON form>"
        return dict.fromkeys(map(str, value), mark) if isinstance(value, dict) else mark


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def type_of(value: Any) -> Any:
    """None for plain JSON. It is taken from the value, as a user's own module declares no types."""
    kind = type(value)
    if kind in (str, int, bool, type(None)) or (kind is float and math.isfinite(value)):
        return None
    if kind is Prediction or kind in _MAPPINGS.values():
        items = value if kind is Prediction else value.items()
        pairs = [[None if type(k) is str else name_of(type(k)), type_of(v)] for k, v in items]
        return [kind.__name__, *pairs] if kind is not dict or any(map(any, pairs)) else None
    if kind in _SEQUENCES.values():
        kinds = [type_of(item) for item in value]
        return [kind.__name__, *kinds] if kind is not list or any(kinds) else None
    state = _state(value)
    if state is not None:
        return ["object", name_of(kind), readable(state), type_of(state)]
    return name_of(kind)


def stored_outputs(pred: Prediction | None) -> Json:
    """A prediction's `outputs`, and their `types` if any is not plain JSON."""
    if pred is None:
        return {"outputs": None}
    kinds = {name: _try_type(value) for name, value in pred}
    types = {name: kind for name, kind in kinds.items() if kind}
    outputs = {"outputs": readable(vars(pred))}
    return {**outputs, "types": types} if types else outputs


def _try_type(value: Any) -> Any:
    try:
        return type_of(value)
    except RecursionError:
        return "a cycle"


def _state(value: Any) -> list[Any] | None:
    """What an object holds, which its serialisers may hide and its validators would change."""
    if isinstance(value, pydantic.BaseModel):
        held = {k: v for k, v in vars(value).items() if k in type(value).model_fields}
        others = [getattr(value, part, None) for part in _MODEL_PARTS[1:]]
        return [held, *others, sorted(value.model_fields_set)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        held = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return [held | getattr(value, "__dict__", {})]
    return [value._asdict()] if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _from_state(kind: Any, state: list[Any]) -> Any:
    held = state[0]
    if issubclass(kind, tuple):
        return kind(**held)
    is_model = issubclass(kind, pydantic.BaseModel)
    names = kind.model_fields if is_model else [f.name for f in dataclasses.fields(kind)]
    if not held.keys() >= set(names):
        raise ValueError("The class has gained a field.")
    if is_model:
        held = dict(zip(_MODEL_PARTS, state, strict=False), __pydantic_fields_set__=set(state[-1]))
    value = object.__new__(kind)
    for name, part in held.items():
        object.__setattr__(value, name, part)
    return value


class Rebuilder:
    """It uses only classes that the program has already defined; a file never causes an import."""

    def __init__(self, declared: Mapping[str, Field]) -> None:
        self._declared = declared
        self._classes: dict[str, type | None] = {
            name_of(kind): kind
            for field in declared.values()
            for kind in _classes_in(field.adapter.core_schema)
        }
        self._adapters: dict[str, pydantic.TypeAdapter[Any]] = {}

    def prediction(self, stored: Json) -> Prediction | None:
        """What `stored_outputs` was given."""
        outputs = stored["outputs"]
        if outputs is None:
            return None
        kinds = stored.get("types", {})
        typed = {name: self._output(name, outputs[name], kind) for name, kind in kinds.items()}
        return Prediction(**outputs | typed)

    def _output(self, name: str, value: Any, kind: Any) -> Any:
        """The value as the type that it had, or else as the one that is declared now."""
        with contextlib.suppress(Exception):
            return self._rebuild(value, kind)
        if name in self._declared and self._declared[name].annotation is not Any:
            with contextlib.suppress(ValueError):
                return self._declared[name].adapter.validate_json(json.dumps(value))
        warnings.warn(
            f"The output {name!r} cannot be rebuilt from the checkpoint, so restored rows hold "
            "it as it was stored, in JSON types.",
            stacklevel=2,
        )
        return value

    def _rebuild(self, value: Any, kind: Any) -> Any:
        if kind is None:
            return value
        if isinstance(kind, str):
            return self._leaf(value, kind)
        name, *kinds = kind
        if name == "object":
            return _from_state(self._class(kinds[0]), self._rebuild(*kinds[1:]))
        if name in _SEQUENCES:
            return _SEQUENCES[name](map(self._rebuild, value, kinds))
        pairs = zip(value.items(), kinds, strict=True)
        members = {self._key(k, key): self._rebuild(v, item) for (k, v), (key, item) in pairs}
        return _MAPPINGS[name](members) if name in _MAPPINGS else Prediction(**members)

    def _key(self, key: str, kind: str | None) -> Any:
        try:
            return self._rebuild(key, kind)
        except ValueError:  # JSON has turned a number into text
            return self._rebuild(json.loads(key), kind)

    def _leaf(self, value: Any, name: str) -> Any:
        kind = self._class(name)
        if name.startswith("numpy:"):
            return sys.modules["numpy"].array(value) if isinstance(value, list) else kind(value)
        if hasattr(kind, "get_secret_value"):
            raise ValueError("Only its mask was stored.")
        if name not in self._adapters:
            config: Any = {"val_json_bytes": "base64"} if kind is bytes else None
            self._adapters[name] = pydantic.TypeAdapter(kind, config=config)
        return self._adapters[name].validate_json(json.dumps(value))

    def _class(self, name: str) -> Any:
        name = name.replace("manyways._strategies.reward:", "manyways._engine.reward:")  # 0.1.0's
        if name not in self._classes:
            self._classes[name] = next((k for k in _loaded_classes() if name_of(k) == name), None)
        if self._classes[name] is None:
            raise ValueError(f"There is no class {name}.")
        return self._classes[name]


def _classes_in(schema: Any) -> Iterator[type]:
    if isinstance(schema, type):
        yield schema
    elif isinstance(schema, dict | list | tuple):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from _classes_in(part)


def _loaded_classes() -> Iterator[type]:
    """The newest first among siblings, since a notebook defines a class again and again."""
    pending = [object]
    seen = set[int]()
    while pending:
        kind = pending.pop()
        yield kind
        unseen = [sub for sub in type.__subclasses__(kind) if id(sub) not in seen]
        seen.update(map(id, unseen))
        pending += unseen
