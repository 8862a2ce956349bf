"""A command as a module: a list of arguments, in which `{name}` stands for an input."""

import os
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from .._errors import ConfigurationError, Error
from .._models.ask import hinted
from .._modules.description import ModuleDescription
from .._modules.module import Module
from .._prediction import Prediction
from .._prompting.messages import show
from .._runtime.budget import within_deadline
from .._runtime.records import foreign_code
from .._runtime.scope import current
from .._signature.fields import Field
from .copies import Copy, end_of, off_loop
from .git import environment

# Other braces, as in `${HOME}` or `{"a": 1}`, are the command's own.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_]\w*\})\}|(?<!\$)\{([A-Za-z_]\w*)\}")

current_copy: ContextVar[Copy | None] = ContextVar("manyways.copy", default=None)


class Command(Module):
    """Runs in the copy of the Workspace around it."""

    def __init__(self, arguments: Sequence[str | os.PathLike[str]]) -> None:
        self._arguments = as_arguments(arguments)
        found = (match[2] for each in self._arguments for match in _PLACEHOLDER.finditer(each))
        self._names = list(dict.fromkeys(filter(None, found)))
        self._inputs = [name for name in self._names if name != "hint"]

    def __repr__(self) -> str:
        return f"[{Path(self._arguments[0]).name!r}, ...]"  # The rest may hold a key.

    def __describe__(self) -> ModuleDescription:
        return ModuleDescription(
            inputs=dict.fromkeys(self._inputs, Field(is_input=True, annotation=Any)),
            settings={"command": self._arguments},
            runs={},
            bind=self._bind,
        )

    async def forward(self, /, **inputs: Any) -> Prediction:
        hint = "\n".join(filter(None, (hint_for(None) for hint_for in current().steering.hints)))
        values = {**inputs, "hint": hint}
        prompts = ["task"] if "task" in self._inputs else self._inputs
        if "hint" not in self._names and len(prompts) == 1:
            values[prompts[0]] = hinted(_as_text(inputs[prompts[0]]))
        return await run_agent(filled(self._arguments, values), hint)


async def run_agent(command: Sequence[str], hint: str = "", log: Path | None = None) -> Prediction:
    copy = current_copy.get()
    assert copy
    await off_loop(copy.require, command[0])
    attempt = next(reversed(current().steering.rollout), 0)
    env = environment() | {"MANYWAYS_HINT": hint, "MANYWAYS_ATTEMPT": str(attempt)}
    with within_deadline(current().accounts), foreign_code(True):
        code = await copy.run(command, env, log)
    output = end_of(await off_loop(copy.output))
    # An agent that ran out of steps may still have done the work, and a check can tell.
    if code and not await off_loop(copy.has_changed):
        raise Error(
            f"{command[0]} exited with {code} and changed nothing. {output[-1000:]}".strip()
        )
    return Prediction(output=output)


def as_arguments(command: object) -> list[str]:
    if isinstance(command, str):
        raise ConfigurationError(
            "A command is a list of arguments, such as ['pytest', '-q'], and never goes through "
            "a shell. Split yours with shlex.split."
        )
    is_list = isinstance(command, list | tuple) and command
    if not is_list or not all(isinstance(each, str | os.PathLike) for each in is_list):
        raise ConfigurationError(f"A command must be a list of one or more texts; got {command!r}.")
    return [os.fspath(each) for each in is_list]


def filled(arguments: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """The arguments with each `{name}` that has a value replaced. `{{name}}` gives `{name}`."""

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        return _as_text(values[match[2]]) if match[2] in values else match[0]

    return [_PLACEHOLDER.sub(replacement, each) for each in arguments]


def _as_text(value: Any) -> str:
    return str(value) if isinstance(value, str | os.PathLike) else show(value)
