"""Workspace: a module that runs an agent in a private copy of a folder."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio

from .._agent.records import isolated
from .._checks import instance_of, positive
from .._details import with_details
from .._engine.job import revised
from .._errors import ConfigurationError, Error, NotSent
from .._modules.description import ModuleDescription, describe, walk
from .._modules.module import Module, ModuleLike, as_module
from .._prediction import Prediction
from .._runtime.records import foreign_code
from .._runtime.scope import current, enter, threads_for
from .._signature.fields import Field
from .check import Check, patch_of
from .command import Command, current_copy
from .copies import Copy, end_of, in_seconds, off_loop, opened
from .folder import Conflict, Folder, Settings, Snapshot, inside
from .git import root_of

_CARRY_ON = "The files already have that attempt's changes. Build on them, or undo them."


class Workspace(Module):
    """Run an agent in a private copy of a folder, and add what it changed to its outputs.

    The new output is `patch`, in git's format. The folder stays as it is until `apply`. This keeps
    attempts apart, and is not a sandbox: the agent can do whatever you can.

    Args:
        module: A module or function, which finds the copy with `Workspace.path()`. Or a command
            as a list of arguments, in which `{name}` stands for an input and `{{name}}` for that
            text itself. The end of what a command prints is the output `output`.
        folder: A git repository, a folder inside one, or a plain folder. A copy has the files as
            they are now, committed or not, without those that git ignores. For a folder inside a
            repository it has the whole repository, and a patch's paths start from the top.
        share: Paths that every copy gets as a link to the original, such as ".venv". What an
            agent writes there is in no patch, and is not undone.
        timeout: The seconds after which a call is stopped. It then fails, unless it is a command
            that has changed something.
    """

    def __init__(
        self,
        module: ModuleLike[Any] | Sequence[str | os.PathLike[str]],
        folder: str | os.PathLike[str] = ".",
        *,
        share: Sequence[str | os.PathLike[str]] = (),
        timeout: float | None = None,
    ) -> None:
        self._module = Command(module) if isinstance(module, Sequence) else as_module(module)
        self._timeout = None if timeout is None else positive("timeout", timeout)
        instance_of("folder", folder, str | os.PathLike, "a path")
        path = Path(folder).expanduser().resolve()
        if not path.is_dir():
            raise ConfigurationError(f"There is no folder {path}.")
        root = root_of(path)
        shared = inside(root, path, share, "share")
        for name in shared:
            if path.is_relative_to(root / name):
                raise ConfigurationError(f"share names {root / name}, which is not inside {path}.")
            if not (root / name).exists():
                raise ConfigurationError(f"share names {root / name}, which does not exist.")
        self._folder = Folder(path, root, shared)
        _refuse_own_patch(describe(self._module).outputs)
        for found in walk(self._module):
            if found.description.settings.get("approval"):
                raise ConfigurationError(
                    f"{found.part!r} needs approval, but an agent in a Workspace cannot pause, "
                    "since its copy would be gone. Approve the patch instead, before `apply`."
                )

    def __repr__(self) -> str:
        return f"Workspace({self._module!r}, {self._folder.path.name!r})"

    @staticmethod
    def path() -> Path:
        """The copy that this call is working in, for a tool or a function to use."""
        copy = current_copy.get()
        if copy is None:
            raise ConfigurationError("Workspace.path() works only while a Workspace is calling.")
        if copy.is_closed:
            raise Error("This attempt has ended, and its copy is gone.")
        copy.is_known = True
        return copy.path

    def check(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        protect: Sequence[str | os.PathLike[str]] | None = None,
        timeout: float = 600,
        env: Mapping[str, str] | None = None,
        allow_passing: bool = False,
    ) -> Check:
        """A reward that is 1 if the command exits with 0 on a fresh copy with the patch, or else 0.

        The copy is of the folder as it was when the patch was made, so you can go on editing. For
        a patch that was saved, it is of the folder as it is now.

        The feedback of a failure is the end of the output. A pass has feedback only if there is a
        reason to doubt it, which is also logged. An empty patch never passes, and nor does one
        with which fewer tests run. `await check.verify()` tries the command before any agent runs.

        Args:
            command: A list of arguments. `{name}` stands for an input, or a column of the row.
            protect: Paths or patterns that a patch may not change. Its changes to them are taken
                out of `pred.patch`, as are those to any conftest.py or pytest.ini. The default is
                whatever is named like a test. With `[]`, nothing is protected.
            timeout: The seconds after which the check fails.
            env: Environment variables to add. API keys and tokens are otherwise left out.
            allow_passing: Accept a command that passes before any change, as for a refactoring.
        """
        return Check(self._folder, command, protect, timeout, env, allow_passing)

    async def apply(self, pred: Prediction | str) -> None:
        """Make a patch's changes in the folder itself: all of them, or none.

        They are merged with any that you have made since. If the two conflict, it raises `Error`.
        Nothing is staged or committed.

        Args:
            pred: What a call returned, or its `patch`.
        """
        await off_loop(self._folder.apply, pred if isinstance(pred, str) else patch_of(pred))

    async def forward(self, /, **inputs: Any) -> Prediction:
        if current().offline:  # A dry run must not start an agent.
            raise NotSent({})
        base = await off_loop(self._folder.base)
        start = await self._starting_tree(base)
        async with opened(self._folder, base, start) as copy:
            with (
                self._inside(copy, start != base.tree),
                anyio.move_on_after(self._timeout) as limit,
            ):
                pred = await self._module.acall(**inputs)
            if limit.cancelled_caught:
                pred = await self._unfinished(copy)
            _refuse_own_patch(vars(pred))
            pred = with_details(pred)
            pred.patch = await off_loop(copy.patch)
        return pred

    def __describe__(self) -> ModuleDescription:
        inner = describe(self._module)
        return ModuleDescription(
            inputs=inner.inputs,
            outputs={**inner.outputs, "patch": Field()} if inner.outputs else {},
            children={"module": self._module},
            settings=Settings(self._folder, {}),
            isolated=True,
            runs={"module": 1},
            attempts=inner.attempts,
            paces=inner.paces,
            bind=inner.bind,
        )

    def _bind_any(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return describe(self._module).bind(args, kwargs)

    async def _unfinished(self, copy: Copy) -> Prediction:
        """A command that ran out of time may still have done the work, and a check can tell."""
        assert self._timeout
        if not (copy.ran_command and await off_loop(copy.has_changed)):
            raise Error(f"The agent did not finish {in_seconds(self._timeout)}.")
        return Prediction(output=end_of(await off_loop(copy.output)))

    async def _starting_tree(self, base: Snapshot) -> str:
        """An attempt that is asked to improve another starts from its patch, if that still fits."""
        earlier = revised.get()
        patch = earlier and earlier.prediction and vars(earlier.prediction).get("patch")
        if isinstance(patch, str):
            with contextlib.suppress(Conflict):
                return await off_loop(base.store.patched, base.tree, patch)
        return base.tree

    @contextlib.contextmanager
    def _inside(self, copy: Copy, carries_on: bool) -> Iterator[None]:
        steering = current().steering
        if carries_on:
            steering = replace(steering, hints=(*steering.hints, lambda predictor: _CARRY_ON))
        # Only code in a worker thread can be left behind at the time limit.
        threads = threads_for(self._timeout is not None)
        token = current_copy.set(copy)
        try:
            with isolated(), enter(steering=steering, threads=threads), foreign_code(True):
                yield
        finally:
            current_copy.reset(token)


def _refuse_own_patch(outputs: Mapping[str, Any]) -> None:
    if "patch" in outputs:
        raise ConfigurationError("A Workspace adds the output `patch`. Rename the module's own.")
