"""The values that click has read, as objects."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from .._compare.comparison import check_suffix
from .._errors import ConfigurationError
from .._files import refuse_to_overwrite
from .._runtime.budget import Budget

T = TypeVar("T")

FILE = click.Path(dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
RATE = click.FloatRange(min=0, min_open=True)


def pick(kind: type[T], options: Mapping[str, Any], /, **more: Any) -> T:
    """A dataclass, filled from the options that have its fields' names."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: options[name] for name in names if name in options} | more)


def budget_from(options: Mapping[str, Any]) -> Budget:
    return Budget(**{field.name: options[f"budget_{field.name}"] for field in fields(Budget)})


def pairs(option: str, items: Sequence[str]) -> dict[str, str]:
    for item in items:
        if not all(item.partition("=")):
            raise ConfigurationError(f"{option} takes NAME=VALUE; got {item!r}.")
    return dict(item.split("=", 1) for item in items)


def for_each_model(command: Callable[..., None]) -> Callable[..., None]:
    """The options of a command that takes --model more than once."""
    each = "once for all models, or once for each."
    for flag, kind, metavar, words in (
        ("--cached-price", float, "IN", "The same for cached input."),
        ("--price", (float, float), "IN OUT", f"Dollars a million tokens: {each}"),
        ("--base-url", str, "URL", f"The server's address: {each}"),
        ("--model", str, "NAME", "Such as gpt-6-luna. Give it again for another model."),
    ):
        command = click.option(flag, type=kind, multiple=True, metavar=metavar, help=words)(command)
    return command


def check_report_paths(paths: Sequence[Path]) -> None:
    """Before anything is spent."""
    for path in paths:
        check_suffix(path)
        refuse_to_overwrite(path)
        if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
            raise ConfigurationError(f"Cannot write {path}: its folder is missing or read-only.")


def check_outputs(source: Path, kept: Sequence[Path | None], written: Sequence[Path]) -> None:
    """`kept` are the files that a run adds to, and `written` those that it replaces."""
    named = [path for path in (*kept, *written) if path]
    for path in named:
        if path.exists() and source.exists() and path.samefile(source):
            raise ConfigurationError(f"{path} is the input. Name another file for the results.")
        if [each.resolve() for each in named].count(path.resolve()) > 1:
            raise ConfigurationError(f"{path} is named twice. Give each file its own name.")
    for path in written:
        refuse_to_overwrite(path)
