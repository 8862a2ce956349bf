"""Every public argument, and every field of a public dataclass, has a line in a docstring."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import pytest

NAMESPACES = [
    "manyways",
    *(f"manyways.{name}" for name in ("events", "lowlevel", "testing", "web")),
]
# `Model` is a protocol, and users are handed the others, so nobody calls these constructors.
NEVER_BUILT = ("Model", "Run", "Pool", "Report")


def explained(*owners: object) -> set[str]:
    """The names that have an entry under `Args:` or `Attributes:` in these docstrings."""
    text = "\n\n".join(inspect.cleandoc(owner.__doc__ or "") for owner in owners)
    sections = re.findall(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", text, re.M)
    return set(re.findall(r"^    \**(\w+): \S", "\n".join(sections), re.M))


def arguments(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    if function.__name__ == "forward":  # its `**inputs` are whatever the user's signature names
        parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [p.name for p in parameters if p.name not in ("self", "cls") and p.name[0] != "_"]


def unexplained(name: str, value: Any) -> Iterator[str]:
    """Each argument of a function, or of a class and its methods, that has no entry."""
    if inspect.isfunction(value):
        yield from (f"{name}({each})" for each in arguments(value) if each not in explained(value))
    if not inspect.isclass(value):
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("manyways")]
    makers = [(base, m) for base in ours for m in ("__new__", "__init__") if m in vars(base)]
    if dataclasses.is_dataclass(value):
        wanted = [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
        known = explained(*ours)
    elif makers and value.__name__ not in NEVER_BUILT:
        home, method = makers[0]
        wanted = arguments(getattr(home, method))
        known = explained(value, home, getattr(home, method))
    else:
        wanted, known = [], set()
    if issubclass(value, Exception):  # it takes a message as any exception does
        known |= explained(*ours) | {"message", "args"}
    yield from (f"{name}({each})" for each in wanted if each not in known)
    for method, member in inspect.getmembers(value, inspect.isroutine):
        member = getattr(member, "__func__", member)
        is_ours = str(getattr(member, "__module__", "")).startswith("manyways")
        if is_ours and method[0] != "_" and method not in wanted:  # a field may hold a function
            yield from unexplained(f"{name}.{method}", member)


def public_names(namespace: str) -> dict[str, Any]:
    module = importlib.import_module(namespace)
    return {name: getattr(module, name) for name in module.__all__}


def gaps_in(namespace: str) -> list[str]:
    names = public_names(namespace)
    return [gap for name, value in names.items() for gap in unexplained(name, value)]


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_every_public_argument_is_explained(namespace):
    assert gaps_in(namespace) == []


@pytest.mark.slow
def test_every_argument_for_ray_is_explained():
    pytest.importorskip("ray.data")
    assert gaps_in("manyways.ray") == []


def test_an_argument_that_is_only_mentioned_is_reported():
    def greet(name, *titles, loud=False):
        """Greet someone, in a `loud` voice or not.

        Args:
            name: Who to greet.
            *titles: What to call them.
        """

    assert list(unexplained("greet", greet)) == ["greet(loud)"]
