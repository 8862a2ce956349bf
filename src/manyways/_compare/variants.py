"""The variants to compare: those that the user names, or one program at three paces."""

from collections.abc import Mapping

from .._errors import ConfigurationError
from .._modules.description import walk
from .._modules.module import Module, ModuleLike, as_module


class Paced(dict[str, Module]):
    """One program, under the name of each pace at which it is to run."""


def named_variants(given: Mapping[str, ModuleLike] | ModuleLike) -> dict[str, Module]:
    if isinstance(given, list | tuple | set):
        raise ConfigurationError('Name the variants: mw.compare({"a": first, "b": second}, rows).')
    if not isinstance(given, Mapping):
        return _at_each_pace(as_module(given, "The program"))
    if not given or not all(isinstance(name, str) and name.strip() for name in given):
        raise ConfigurationError("variants must be a dict from names to modules, and not empty.")
    return {name: as_module(module, f"The variant {name!r}") for name, module in given.items()}


def _at_each_pace(module: Module) -> Paced:
    modules = (found for found in walk(module) if isinstance(found.part, Module))
    paces = {pace for found in modules for pace in found.description.paces}
    if not paces:
        raise ConfigurationError(
            "This program has no concurrent attempts: neither it nor its attributes is a "
            "strategy that makes them. Name the variants to compare: "
            'mw.compare({"a": first, "b": second}, rows), or two programs after `manyways bench`.'
        )
    return Paced({pace: module for pace in ("sequential", "concurrent", "hedged") if pace in paces})
