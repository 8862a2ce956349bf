"""The bases of modules that wrap another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._checks import whole_number
from .._errors import ConfigurationError
from .._modules.description import ModuleDescription, attributes, describe, is_part
from .._modules.module import Module, ModuleLike, as_module, is_ours
from .._prediction import Out
from .attempts import Attempts


class Strategy(Module[Out]):
    """The base for a module that wraps another, and has that module's inputs and outputs.

    Args:
        module: The module to wrap, which becomes `self.module`.
        attempts: The most attempts that one call makes. `--dry-run` and `compare` need it to say
            the most that a run can cost.
    """

    def __init__(self, module: ModuleLike[Out], *, attempts: int | None = None) -> None:
        self.__module = as_module(module)
        self.__attempts = None if attempts is None else whole_number("attempts", attempts)

    @property
    def module(self) -> Module:
        """The module that it wraps."""
        if "_Strategy__module" not in vars(self):
            raise ConfigurationError(
                f"{type(self).__name__}.__init__ must call super().__init__(module)."
            )
        return self.__module

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module!r})"

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        inner = describe(self.module)
        others = {name: part for name, part in about.children.items() if part is not self.module}
        children = {"module": self.module, **others}
        # Where it holds an Attempts, that runs the module, and says how often.
        runs = None if about.runs is None else dict.fromkeys(others, 1)
        if self.__attempts:
            modules = [name for name, part in children.items() if isinstance(part, Module)]
            runs = dict.fromkeys(modules, self.__attempts)
        # A subclass of a built-in strategy may keep counters, which are no settings.
        own = {} if "_attempts" in vars(self) else _own_settings(self)
        return replace(
            about,
            inputs=inner.inputs if about.inputs is None else about.inputs,
            outputs=inner.outputs,
            children=children,
            settings={**about.settings, "attempts": self.__attempts, **own},
            runs=runs,
            attempts=self.__attempts or about.attempts,
            paces=about.paces if about.attempts else ("sequential", "concurrent"),
        )

    def _bind_any(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        module = self.module
        if is_ours(type(module).__describe__):  # This is the same, at a fraction of the CPU.
            return module._bind(args, kwargs)  # noqa: SLF001
        return describe(module).bind(args, kwargs)


def _own_settings(strategy: Strategy[Any]) -> dict[str, Any]:
    """The rewards, numbers and texts that a user's strategy keeps in its public attributes."""
    return {
        f"self.{name}": value
        for name, value in attributes(strategy)
        if not name.startswith("_") and _is_setting(value)
    }


def _is_setting(value: object) -> bool:
    return isinstance(value, str | int | float) or (callable(value) and not is_part(value))


class Repeating(Strategy[Out]):
    """What the strategies that repeat one module share."""

    def __init__(self, attempts: Attempts) -> None:
        super().__init__(attempts.module)
        self._attempts = attempts

    @property
    def N(self) -> int:
        return self._attempts.N

    @property
    def threshold(self) -> float | None:
        return self._attempts.threshold

    def __repr__(self) -> str:
        threshold = "" if self.threshold is None else f", threshold={self.threshold}"
        return f"{type(self).__name__}({self.module!r}, N={self.N}{threshold})"
