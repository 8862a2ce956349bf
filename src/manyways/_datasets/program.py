"""What the commands, checkpoints and comparisons read from a program's description."""

from typing import Any

from .._modules.description import is_part, walk, with_inner
from .._modules.module import Module, as_module
from .._protocols import Model
from .._runtime.scope import ambient_lm


def all_models(*modules: Module) -> list[Model]:
    """The default model, and any that a part of these programs holds or wraps."""
    held = [lm for module in modules for found in walk(module) for lm in found.description.models]
    return with_inner([ambient_lm(), *held])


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
