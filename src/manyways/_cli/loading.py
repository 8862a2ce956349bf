"""Load what FILE.py:NAME or package.module:NAME names."""

import functools
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from .._checks import suggestion
from .._errors import ConfigurationError
from .._modules.module import Module, as_module
from .._text import error_text


def load_named(target: str) -> Module:
    place, name = split_target(target)
    if not place or not name.isidentifier():
        raise ConfigurationError(
            f"Cannot make a program of {target!r}. Write FILE.py:NAME, package.module:NAME, or a "
            "signature such as 'question -> answer'."
        )
    if place.endswith(".py") and not Path(place).is_file():
        raise ConfigurationError(f"There is no file at {place}.")
    sys.path.insert(0, str(Path(place).absolute().parent if place.endswith(".py") else Path.cwd()))
    try:
        loaded = _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise ConfigurationError(f"Cannot load {place}: {error_text(error)}{where}") from None
    if not hasattr(loaded, name):
        advice = suggestion(name, vars(loaded)) or " Name the module, as in FILE.py:NAME."
        raise ConfigurationError(f"{place} has no {name!r}.{advice}")
    return as_module(getattr(loaded, name), name)


def split_target(target: str) -> tuple[str, str]:
    """Where a program is, and its name. A file alone means its `program`, as `tune` writes it."""
    if target.endswith(".py"):
        return target, "program"
    place, _, name = target.rpartition(":")
    return place, name


def home_of(target: str) -> str:
    """The name of the Python module in which `load_named` has found it."""
    place = split_target(target)[0]
    return _run_file(Path(place)).__name__ if place.endswith(".py") else place


@functools.cache
def _run_file(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_program"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(path)
    sys.modules[name] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded
