"""The fields of a signature, and the resolved form that both ways of writing one lead to."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

import pydantic

from .._checks import suggestion
from .._errors import ConfigurationError

_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")
_CONSTRAINTS = (
    *_BOUNDS,
    *("min_length", "max_length", "pattern", "max_digits", "decimal_places", "allow_inf_nan"),
    *("strict", "discriminator", "examples", "json_schema_extra"),
)


@dataclass(frozen=True, kw_only=True)
class Field:
    """One input or output. `...` stands for no annotation, and for no default."""

    is_input: bool = False
    annotation: Any = ...
    desc: str = ""
    default: Any = ...
    default_factory: Callable[[], Any] | None = None
    constraints: Mapping[str, Any] = field(default_factory=dict)

    @property
    def required(self) -> bool:
        return self.default is ... and self.default_factory is None

    def make_default(self) -> Any:
        return self.default_factory() if self.default_factory else copy.deepcopy(self.default)

    @cached_property
    def adapter(self) -> pydantic.TypeAdapter[Any]:
        kind: Any = str if self.annotation is ... else self.annotation
        if kind is str and not self.constraints.keys().isdisjoint(_BOUNDS):
            raise TypeError("text takes no numeric bounds; annotate the field as int or float")
        if self.constraints:
            kind = Annotated[kind, pydantic.Field(**self.constraints)]
        return pydantic.TypeAdapter(kind)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "adapter"}


def InputField(*, desc: str = "", default: Any = ..., **constraints: Any) -> Any:
    """Declare an input of a class signature.

    Args:
        desc: A description, which the model reads.
        default: The value to use when a call leaves this input out.
        **constraints: pydantic's constraints, such as `ge=0` or `max_length=100`.
    """
    return _declare(True, desc, default, constraints)


def OutputField(*, desc: str = "", default: Any = ..., **constraints: Any) -> Any:
    """Declare an output of a class signature.

    Args:
        desc: A description, which the model reads.
        default: The value to use when the model leaves this output out.
        **constraints: pydantic's constraints, such as `ge=0`. A reply that breaks one is asked for
            again.
    """
    return _declare(False, desc, default, constraints)


def _declare(is_input: bool, desc: str, default: Any, constraints: dict[str, Any]) -> Field:
    desc = constraints.pop("description", desc)
    constraints.pop("prefix", None)  # DSPy's; a reply in JSON has no place for it
    factory = constraints.pop("default_factory", None)
    for name in constraints.keys() - _CONSTRAINTS:
        raise ConfigurationError(
            f"A field takes desc=, default= and pydantic's constraints, not {name}=."
            + suggestion(name, ("desc", "default", *_CONSTRAINTS))
        )
    return Field(
        is_input=is_input,
        desc=desc,
        default=default,
        default_factory=factory,
        constraints=constraints,
    )


def check_type(owner: str, name: str, declared: Field, *, schema: bool) -> None:
    """Refuse a type that pydantic cannot validate or, where one is needed, give a schema for."""
    try:
        adapter = declared.adapter
        if schema:
            adapter.json_schema()
    except Exception as error:  # pydantic raises many kinds for a bad annotation
        raise ConfigurationError(
            f"{owner}: {name!r} needs a type that pydantic can read from JSON "
            f"({str(error).splitlines()[0]})"
        ) from error


@dataclass(frozen=True)
class Spec:
    """A resolved signature."""

    instructions: str
    input_fields: Mapping[str, Field]
    output_fields: Mapping[str, Field]

    def __post_init__(self) -> None:
        owner = f"Signature '{self}'"
        if not self.output_fields:
            raise ConfigurationError(f"{owner} needs at least one output.")
        for name in self.input_fields.keys() & self.output_fields.keys():
            raise ConfigurationError(f"{owner}: {name!r} is both an input and an output.")
        for name, declared in {**self.input_fields, **self.output_fields}.items():
            check_type(owner, name, declared, schema=name in self.output_fields)

    def __repr__(self) -> str:
        return f"{', '.join(self.input_fields)} -> {', '.join(self.output_fields)}"

    def with_instructions(self, instructions: str) -> "Spec":
        return replace(self, instructions=instructions)

    def append(self, name: str, field: Field, type_: Any = ...) -> "Spec":
        return self._with(name, field, type_, first=False)

    def prepend(self, name: str, field: Field, type_: Any = ...) -> "Spec":
        return self._with(name, field, type_, first=True)

    def with_updated_fields(self, name: str, type_: Any = ..., **changes: Any) -> "Spec":
        old = {**self.input_fields, **self.output_fields}.get(name)
        if old is None:
            raise ConfigurationError(f"Signature '{self}' has no field {name!r}.")
        desc = changes.pop("desc", old.desc)
        default = changes.pop("default", old.default)
        changes = {**old.constraints, "default_factory": old.default_factory, **changes}
        new = _declare(old.is_input, desc, default, changes)
        return self._with(name, new, old.annotation if type_ in (..., None) else type_, first=False)

    def _with(self, name: str, new: Field, kind: Any, first: bool) -> "Spec":
        if not isinstance(new, Field):
            raise ConfigurationError(f"{name!r} must be mw.InputField() or mw.OutputField().")
        added = {name: new if kind in (..., None) else replace(new, annotation=kind)}
        old = self.input_fields if new.is_input else self.output_fields
        fields = {**added, **old, **added} if first else {**old, **added}
        if new.is_input:
            return replace(self, input_fields=fields)
        return replace(self, output_fields=fields)


def explain(name: str, error: pydantic.ValidationError) -> str:
    """A validation error on one line, for a person or a model."""
    problems = error.errors(include_url=False, include_input=False)[:5]
    return "; ".join(f"{'.'.join([name, *map(str, p['loc'])])}: {p['msg']}" for p in problems)
