"""What the commands, checkpoints and comparisons read from a program's description."""

from .._modules.description import walk, with_inner
from .._modules.module import Module
from .._protocols import Model
from .._runtime.scope import ambient_lm


def all_models(*modules: Module) -> list[Model]:
    """The default model, and any that a part of these programs holds or wraps."""
    held = [lm for module in modules for found in walk(module) for lm in found.description.models]
    return with_inner([ambient_lm(), *held])


def has_answering_model(*modules: Module) -> bool:
    """Whether there is a default model, or one for some predictor or attempt."""
    parts = (found for module in modules for found in walk(module))
    return ambient_lm() is not None or any(f.description.settings.get("lm") for f in parts)


def program_name(module: Module) -> str:
    """Its repr, unless that holds an address, which differs from run to run."""
    return repr(module) if " at 0x" not in repr(module) else type(module).__name__
