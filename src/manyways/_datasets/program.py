"""Everything that decides a program's answers: its parts, their settings, and the user's code.

It follows the user's functions to the values and helpers that they name. Whatever the code itself
changes, such as a counter or a log, is its state and is left out. So is anything that comes from an
installed package. The entries are hashed into fingerprints, so a change here needs a new version.
"""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import os
import re
import sys
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import pydantic

from .._models.params import merge
from .._modules.description import ModuleDescription, Part, describe, is_part, walk, with_inner
from .._modules.module import Module, as_module, is_ours
from .._modules.retrieve import Retrieve
from .._protocols import Model, is_model
from .._runtime.scope import ambient_lm, nearest_retriever
from .._signature.fields import Field
from .._strategies.judge import Judge
from .._strategies.tournament import Tournament
from .saved_rows import is_plain
from .syntax import Path, local_names, summarize

_MISSING: Any = object()
_LONGEST_SHOWN = 60
_DEEPEST = 30
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD")
_CONTAINERS = (list, dict, set, deque, bytearray)
# Strategies do not steer the modules that these settings call.
_JUDGING = ("reward_fn", "judge", "accept", "key")
_WORDS = {"reward_fn": "reward", "params": "parameters", "desc": "description", "N": "N"}


class _Steered(NamedTuple):
    """The models and parameters that the strategies around a part give to it."""

    models: Sequence[Model] = ()
    params: Mapping[str, Any] = {}


class _Found(NamedTuple):
    """A value that code names, where it is kept, and the object to which a method is bound."""

    value: Any
    place: Hashable
    path: Path
    owner: Any = None


class Inventory:
    """What a program is made of, found without running it.

    Attributes:
        entries: A short value or a hash for each thing that matters, by what it is in words.
        models: The names of the models that answer.
        named_models: Those models themselves.
        parts: The modules, tools and judges, including those that only code names.
        on_default_model: For each predictor that uses the default model, the parameters that
            override that model's.
        surely_uses_default: Whether one of them is a predictor that can be seen, and not a guess
            about code that builds its own.
    """

    def __init__(self, root: Any) -> None:
        self._state: set[Hashable] = set()
        self._packages: set[str] = set()
        self._secrets = {value for name, value in os.environ.items() if _SECRET.search(name)}
        # One function may read what a later one changes, so the first pass only finds the state.
        for _ in range(2):
            self.entries: dict[str, str] = {}
            self.models: dict[str, None] = {}
            self.named_models: list[Model] = []
            self.parts: list[Part] = []
            self.on_default_model: list[Mapping[str, Any]] = []
            self.surely_uses_default = False
            self._seen: dict[Hashable, Any] = {}
            self._names: dict[str, int] = {}
            self._setting("the program", root, _Steered())
            if not self.models:  # Its code may reach the default model in a way that we cannot see.
                self._answered_by("the program", _Steered())

    def _note(self, label: str, data: Any, *, shown: bool = False) -> None:
        text = json.dumps(data, sort_keys=True)
        if not shown or len(text) > _LONGEST_SHOWN:
            text = "#" + hashlib.sha256(text.encode()).hexdigest()[:12]
        self.entries[self._numbered(label)] = text

    def _numbered(self, name: str) -> str:
        count = self._names[name] = self._names.get(name, 0) + 1
        return name if count == 1 else f"{name} {count}"

    def _is_new(self, key: Hashable, value: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value  # It is held, so that its id cannot pass to another object.
        return is_new

    def _part(self, part: Part, steered: _Steered, holder: str = "", built_in: bool = False) -> str:
        kind = type(part).__name__.lstrip("_")
        if not self._is_new((id(part), *map(id, steered.models)), part):
            return kind
        self.parts.append(part)
        about = describe(part)
        name = self._name_of(part, about, holder)
        settings = dict(about.settings)
        own = settings.pop("lm", ())
        steered = _Steered(own or steered.models, _params(steered.params, settings))
        if "fields" in settings:
            self._answered_by(name, steered)
            self.surely_uses_default |= not steered.models
        elif not own:
            for model in about.models:
                self._model(name, model)
        if built_in:  # Our own prompts may be reworded in any release.
            return kind
        for key, child in about.children.items():
            judges = isinstance(part, Judge | Tournament) and key in ("check", "_referee")
            self._part(child, _Steered() if judges else _around(about, steered), name, judges)
        if isinstance(part, Retrieve):
            settings.update(k=part.k, retriever=nearest_retriever())
        for key, value in sorted(settings.items()):
            is_state = key.startswith("self.") and (id(part), key.split(".")[1]) in self._state
            if not (is_state or _is_unset(value)):
                label = f"the {_WORDS.get(key, key.removeprefix('self.'))} of {name}"
                self._setting(label, value, _Steered() if key in _JUDGING else steered)
        return kind

    def _name_of(self, part: Part, about: ModuleDescription, holder: str) -> str:
        if "desc" in about.settings:
            return f"the tool {about.settings.get('name')}"
        is_helper = is_ours(type(part)) and not callable(part)  # An `Attempts` or a `Critic`.
        return holder if is_helper else self._numbered(type(part).__name__.lstrip("_"))

    def _setting(self, label: str, value: Any, steered: _Steered) -> None:
        if callable(value) and not is_part(value):
            self._packages.add(_package(_unwrapped(value)))
        data = self._data(value, steered)
        self._note(label, data, shown=is_plain(value))

    def _answered_by(self, name: str, steered: _Steered) -> None:
        default = ambient_lm()
        if not steered.models:
            self.on_default_model.append(steered.params)
        for model in steered.models or filter(None, [default]):
            self._model(name, model)

    def _model(self, name: str, model: Model) -> None:
        about = model.description
        self.models[about.name] = None
        self.named_models.append(model)
        self._note(f"the model of {name}", about.name, shown=True)
        if about.decides:
            self._note(f"the decisions API of {name}'s model", True, shown=True)
        for key, value in sorted(about.params.items()):
            self._note(f"the {key} of {name}'s model", value, shown=True)

    def _data(self, value: Any, steered: _Steered, depth: int = 0) -> Any:
        """Any value as JSON. The parts and functions in it get entries of their own."""

        def inner(item: Any) -> Any:
            return self._data(item, steered, depth + 1)

        if isinstance(value, str) and value in self._secrets and len(value) >= 16:
            return None  # A key is changed often, and changes no answer.
        if value is None or isinstance(value, str | int | float):
            return value
        if id(value) in self._state or depth > _DEEPEST:
            return None
        if is_model(value):
            self._model("the code", value)
            return None
        if is_part(value):
            return self._part(value, steered)
        if isinstance(value, Field):
            return [value.desc, _type_of(value), inner(value.default)]
        if isinstance(value, dict):
            return [[inner(key), inner(item)] for key, item in list(value.items())]
        if isinstance(value, list | tuple | deque):
            return [inner(item) for item in list(value)]
        if isinstance(value, set | frozenset):  # Each process has its own order.
            return sorted(json.dumps(inner(item)) for item in list(value))
        if isinstance(value, re.Pattern):
            return [str(value.pattern), value.flags]
        if isinstance(value, functools.partial):
            return inner([value.func, value.args, value.keywords])
        if isinstance(value, range) or is_plain(value):
            return str(value.tolist() if hasattr(value, "tolist") else getattr(value, "url", value))
        if _package(type(value)) in ("pandas", "polars") and hasattr(value, "to_numpy"):
            return str(value.to_numpy().tolist())
        return self._code(value, steered, depth)

    def _code(self, value: Any, steered: _Steered, depth: int) -> Any:
        """The same for a function, a class, or an object of some class."""
        if inspect.ismethod(value):
            return self._function(_unwrapped(value.__func__), value.__self__, steered)
        if isinstance(_unwrapped(value), FunctionType):
            return self._function(_unwrapped(value), None, steered)
        if inspect.isbuiltin(value) and not isinstance(value.__self__, ModuleType | None):
            return [value.__name__, self._data(value.__self__, steered, depth + 1)]
        kind = value if isinstance(value, type) else type(value)
        if issubclass(kind, Module | Judge) and is_ours(kind):  # The code builds its own modules.
            if self._is_new(("built", *map(id, steered.models)), None):
                self._answered_by("the code", steered)
        elif is_ours(kind) and callable(value):  # The texts of a BM25.
            return self._data(getattr(value, "_texts", None), steered, depth + 1)
        if not self._holds_settings(value) or not self._is_new(id(value), value):
            return None
        if isinstance(value, type) and issubclass(value, pydantic.BaseModel):
            return _type_of(Field(annotation=value))
        found = [self._attribute(value, name) for name in _members(value)]
        return [
            [each.path[-1], self._named(each, steered, depth + 1)]
            for each in found
            if each.value is not _MISSING and each.place not in self._state
        ]

    def _function(self, function: Any, owner: Any, steered: _Steered) -> Any:
        if not isinstance(function, FunctionType):
            return None
        if is_ours(function):  # Only what the user gave it, such as the column of --match.
            held = [_contents(cell) for cell in function.__closure__ or ()]
            given = [each for each in held if isinstance(each, str) or is_part(each)]
            return self._data(given, steered)
        name = function.__name__
        if not self._is_users(function) or not self._is_new((id(function), id(owner)), function):
            return name
        summary = summarize(function)
        self._note(f"the code of {name}", summary.digest)
        roots = _roots(function, owner)
        for path in summary.changes:
            self._note_change(roots, path)
        for path in summary.reads:
            found = self._resolve(roots, path)
            if found and found.place not in self._state and id(found.value) not in self._state:
                self._note_read(name, found, steered)
        if owner is not None and "super" in function.__code__.co_names:
            for base in type(owner).__mro__:
                self._function(vars(base).get(name), owner, steered)
        return name

    def _note_read(self, reader: str, found: _Found, steered: _Steered) -> None:
        data = self._named(found, steered, 0)
        is_code = inspect.isroutine(found.value) or is_part(found.value)
        if not is_code and (data is not None or found.value is None):
            self._note(f"{'.'.join(found.path)} (read by {reader})", data)

    def _note_change(self, roots: Mapping[str, _Found], path: Path) -> None:
        found = self._resolve(roots, path)
        if found is None:
            return
        if isinstance(found.value, _CONTAINERS) or hasattr(found.value, "to_numpy"):
            self._state.add(id(found.value))
        # An object of the user's own is followed through its methods, which say what they change.
        if found.path == path and not self._holds_settings(found.value):
            self._state.add(found.place)

    def _named(self, found: _Found, steered: _Steered, depth: int) -> Any:
        if found.owner is not None and isinstance(_unwrapped(found.value), FunctionType):
            return self._function(_unwrapped(found.value), found.owner, steered)
        return self._data(found.value, steered, depth)

    def _resolve(self, roots: Mapping[str, _Found], path: Path) -> _Found | None:
        """The value at a path, or as far along it as the user's own objects reach."""
        found = roots.get(path[0])
        if found is None:
            return None
        for name in path[1:]:
            is_package = isinstance(found.value, ModuleType) and not self._is_users(found.value)
            if is_package and _package(found.value) != "manyways":
                return None
            if not (is_package or self._holds_settings(found.value)):
                break
            inner = self._attribute(found.value, name)
            found = inner._replace(path=(*found.path, name))
        return found

    def _attribute(self, holder: Any, name: str) -> _Found:
        """It runs no property, since that is the user's code, and follows that code instead."""
        value = inspect.getattr_static(holder, name, _MISSING)
        if isinstance(holder, ModuleType):
            return _Found(value, (id(vars(holder)), name), (name,))
        place = id(holder), name
        if isinstance(value, MemberDescriptorType):
            value = getattr(holder, name, _MISSING)
        if isinstance(value, staticmethod):
            return _Found(value.__func__, place, (name,))
        computed = inspect.getattr_static(type(holder), name, None)
        if isinstance(computed, property | functools.cached_property):
            code = computed.fget if isinstance(computed, property) else computed.func
            return _Found(code, place, (name,), holder)
        is_own = not isinstance(holder, type) and name in getattr(holder, "__dict__", ())
        is_method = isinstance(value, classmethod) or not (is_own or isinstance(holder, type))
        return _Found(value, place, (name,), holder if is_method else None)

    def _holds_settings(self, value: Any) -> bool:
        if isinstance(value, SimpleNamespace | argparse.Namespace):
            return True
        if isinstance(value, (FunctionType, *_CONTAINERS)) or is_model(value):
            return False
        return self._is_users(value if isinstance(value, ModuleType | type) else type(value))

    def _is_users(self, code: Any) -> bool:
        package = _package(code)
        if package == "manyways" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None)
        paths = getattr(sys.modules.get(package), "__path__", ())
        return package in self._packages or not _INSTALLED.search(str(file or list(paths)))


def _params(outer: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
    temperature = settings.get("temperature")
    if isinstance(temperature, list):
        temperature = None if None in temperature else temperature[0]
    own = {} if temperature is None else {"temperature": temperature}
    return merge(outer, {**own, **(settings.get("params") or {})})


def _around(about: ModuleDescription, steered: _Steered) -> _Steered:
    """A strategy runs its module through an `Attempts`, which has the model and temperature."""
    for child in about.children.values():
        settings = {} if callable(child) else describe(child).settings
        if "N" in settings:
            return _Steered(settings.get("lm") or steered.models, _params(steered.params, settings))
    return steered


def _is_unset(value: Any) -> bool:
    """A setting that is not used is left out, so that a later release may add one."""
    return value is None or (isinstance(value, str | list | dict) and not value)


def _type_of(field: Field) -> str:
    # The schema has the descriptions that a model reads, and no validator's address.
    with contextlib.suppress(Exception):
        return json.dumps(field.adapter.json_schema(), sort_keys=True)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(field.annotation))


def _unwrapped(value: Any) -> Any:
    """A function without its decorators."""
    is_wrapper = inspect.getattr_static(value, "__wrapped__", None) is not None
    return inspect.unwrap(value) if is_wrapper and not isinstance(value, type) else value


def _package(code: Any) -> str:
    while isinstance(code, functools.partial):
        code = code.func
    name = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", "")
    return str(name).partition(".")[0]


def _members(value: Any) -> list[str]:
    """The attributes of a class or an object that is used whole, as by calling or passing it."""
    if isinstance(value, ModuleType):
        return []
    if callable(value) and not isinstance(value, type):
        return ["__call__"]  # Its code names the attributes that matter.
    kind = value if isinstance(value, type) else type(value)
    names = {*vars(kind), *getattr(value, "__dict__", ())}
    special = ["__doc__"] if dataclasses.is_dataclass(kind) else ["__doc__", "__init__"]
    wanted = [name for name in names if not name.startswith(("__", "_abc", "model_"))]
    return sorted(wanted) + (special if isinstance(value, type) else [])


def _roots(function: FunctionType, owner: Any) -> dict[str, _Found]:
    """What each of the names in a function's code stands for, apart from its local variables."""
    code = function.__code__
    names = function.__globals__
    hidden = local_names(code)
    roots = {n: _Found(v, (id(names), n), (n,)) for n, v in list(names.items()) if n not in hidden}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        roots[name] = _Found(_contents(cell), id(cell), (name,))
    for name, default in _defaults(function).items():
        roots[name] = _Found(default, (id(function), name), (name,))
    if owner is not None and code.co_argcount:
        roots[code.co_varnames[0]] = _Found(owner, None, (code.co_varnames[0],))
    return {name: found for name, found in roots.items() if not name.startswith("__")}


def _defaults(function: FunctionType) -> dict[str, Any]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    pairs = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    return dict(pairs) | (function.__kwdefaults__ or {})


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _MISSING


def all_models(*modules: Module) -> list[Model]:
    """The default model, and any that a part of these programs holds or wraps."""
    held = [lm for module in modules for found in walk(module) for lm in found.description.models]
    return with_inner([ambient_lm(), *held])


def reachable_models(*modules: Module) -> list[Model]:
    """Those of `all_models`, and the ones that the user's functions name. It is slower."""
    named = [lm for module in modules for lm in Inventory(module).named_models]
    return with_inner([*all_models(*modules), *named])


def models_of(code: Any) -> list[Model]:
    """The models that a module or a reward holds; or if it holds none, the default one."""
    parts = walk(code if is_part(code) else as_module(code))
    return [lm for found in parts for lm in found.description.models] or all_models()


def has_answering_model(*modules: Module) -> bool:
    """Whether there is a default model, or one for some predictor or attempt."""
    parts = (found for module in modules for found in walk(module))
    return ambient_lm() is not None or any(f.description.settings.get("lm") for f in parts)


def program_name(module: Module) -> str:
    """Its repr, unless that holds an address, which differs from run to run."""
    return repr(module) if " at 0x" not in repr(module) else type(module).__name__


def may_read_any_column(module: Module) -> bool:
    """Whether it may have a reward, for lines from before 0.3.0, which do not say what was read."""
    abouts = [found.description for found in walk(module)]
    has_code = any(about.runs is None for about in abouts)
    return has_code or any(callable(v) for about in abouts for v in about.settings.values())
