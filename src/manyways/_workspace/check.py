"""Check: a reward that runs a command on a patch, and does not take a pass on trust."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from .._checks import instance_of, one_of, positive
from .._engine.reward import Score
from .._errors import ConfigurationError, InputError
from .._modules.description import ModuleDescription
from .._prediction import Prediction
from .command import as_arguments, filled
from .copies import end_of, in_seconds, off_loop, opened
from .folder import Folder, Settings, Snapshot, inside
from .git import environment

_log = logging.getLogger("manyways")

_TESTS = ("test/**", "tests/**", "__tests__/**", "test_*", "*_test.*", "*.test.*", "*.spec.*")
# Either can make pytest skip any test, or report it as passed.
_PYTEST_FILES = ("conftest.py", "pytest.ini")
# A fix may need to change these, so a change is only remarked on.
_SET_UP = (
    *("pyproject.toml", "setup.cfg", "tox.ini", "noxfile.py", "sitecustomize.py", "Makefile"),
    *("pytest.py", "unittest.py", "package.json", "jest.config.*", "vitest.config.*", "Cargo.toml"),
)
_KEY = re.compile(r".*API_?KEYS?|.*_TOKEN(_.*)?|AWS_SECRET_ACCESS_KEY|GOOGLE_.*_CREDENTIALS")
_ADDED_EXIT = re.compile(
    r"^\+([ \t]*)(?:(?:sys\.|os\._|process\.)?(?:exit|quit)\(0?\)|raise SystemExit(?:\(0?\))?\s*$)",
    re.M,
)
# How pytest, Jest, Vitest, Cargo and unittest sum up a run.
_SUMMARY = re.compile(
    r"^(?:=+ )?\d+ (?:x?passed|x?failed|skipped|deselected|warnings?|errors?)\b.* in [\d.]+s\b"
    r"|^ *Tests:? +\d+ (?:passed|failed|skipped).*"
    r"|^test result: .*"
    r"|^Ran (?P<total>\d+) tests? in .*\n+.*",
    re.M,
)
_SKIPPED = re.compile(
    r"(\d+) (?:skipped|xfailed|deselected|ignored)|(?:skipped|expected failures)=(\d+)"
)
# With -qq, as when a project's settings add a -q, pytest prints only a mark for each test.
_MARKS = re.compile(r"^([.,\w-]+) +\[ *\d+%\]$", re.M)
# By exit code, the output of a command that found no test to run. A test or a conftest.py that
# cannot be imported is not among them, since the task may be to write what it imports.
_RAN_NOTHING = {
    1: re.compile(r"\A.*: No module named pytest$"),
    4: re.compile(r"^ERROR: (usage|file or directory not found): |\bno tests ran in ", re.M),
    5: re.compile(r"\bno tests ran in |^(=+ )?\d+ deselected\b|^Ran 0 tests in ", re.M),
    126: re.compile(""),
    127: re.compile(""),
}
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Outcome:
    """How one run of the command ended. `ran` has a count for each summary in its output."""

    exit_code: int | None
    output: str
    ran: list[int]
    skipped: int


class Check:
    """A reward of 1 if a command succeeds on a fresh copy with the patch, and otherwise 0.

    `Workspace.check` makes one, and explains its arguments.
    """

    def __init__(
        self,
        folder: Folder,
        command: Sequence[str | os.PathLike[str]],
        protect: Sequence[str | os.PathLike[str]] | None,
        timeout: float,
        env: Mapping[str, str] | None,
        allow_passing: bool,
    ) -> None:
        instance_of("env", env, Mapping | None, "a dict")
        one_of("allow_passing", allow_passing, (True, False))
        self._folder = folder
        self._command = as_arguments(command)
        self._protect = None
        if protect is not None:
            self._protect = inside(folder.root, folder.path, protect, "protect")
        self._timeout = positive("timeout", timeout)
        self._env = dict(env or {})
        self._allow_passing = allow_passing
        # How the command does without a patch, by tree and command. None means that it is running.
        self._baselines: dict[tuple[str, ...], _Outcome | None] = {}

    def __repr__(self) -> str:
        return f"check([{Path(self._command[0]).name!r}, ...])"

    def __describe__(self) -> ModuleDescription:
        settings = {"command": self._command, "protected paths": self._protected()}
        return ModuleDescription(settings=Settings(self._folder, settings), runs={})

    async def __call__(self, args: Mapping[str, Any], pred: Prediction) -> Score:
        """Run the tests on the changes that were made."""
        return await self.score(args, pred)

    async def verify(self, **args: Any) -> str:
        """Run the command without a patch, and raise now if the check could not tell anything.

        The first call of the check does the same, but by then an agent has been paid. It returns
        the end of the output, so that you can see that it fails for the right reason.

        Args:
            **args: The values of any `{name}` in the command.
        """
        return await self.run_baseline(args, None)

    async def run_baseline(self, args: Mapping[str, Any], log: Path | None) -> str:
        base = await off_loop(self._folder.base)
        return (await self._baseline(base, filled(self._command, args), log)).output

    async def score(
        self, args: Mapping[str, Any], pred: Prediction, log: Path | None = None
    ) -> Score:
        """What calling the check does.

        Args:
            args: The inputs of the call.
            pred: The prediction. Changes to protected paths are taken out of its `patch`.
            log: A file in which to keep the command's whole output.
        """
        if not patch_of(pred).strip():
            return Score(0, "No file was changed.")
        command = filled(self._command, args)
        base = await off_loop(self._folder.origin_of, pred.patch)
        before = await self._baseline(base, command)
        tree, put_back = await off_loop(self._prepare, base, pred)
        remarks = []
        if put_back:
            remarks.append(f"Changes to protected files were dropped: {_some(put_back)}.")
        if tree == base.tree:
            return Score(0, " ".join([*remarks, "No other file was changed."]))
        after = await self._run(base, tree, command, log)
        if failure := self._failure(before, after, pred.patch):
            return Score(0, "\n".join([failure, *remarks, after.output]).strip())
        remarks += await off_loop(self._doubts, base, tree, command, before, after, pred.patch)
        if not remarks:
            return Score(1)
        _log.warning("A patch passed, but look at it first. %s", " ".join(remarks))
        return Score(1, " ".join(remarks))

    def _protected(self) -> list[str]:
        if self._protect is None:
            return _anywhere(*_TESTS, *_PYTEST_FILES)
        return self._protect and [*self._protect, *_anywhere(*_PYTEST_FILES)]

    def _prepare(self, base: Snapshot, pred: Prediction) -> tuple[str, list[str]]:
        """The tree to test, and the protected files that the patch had changed."""
        store = base.store
        tree = store.patched(base.tree, pred.patch)
        protected = self._protected()
        put_back = protected and store.changed(base.tree, tree, protected)
        if put_back:
            tree = store.restored(tree, base.tree, protected)
            # What is applied, or built upon, must be what was tested.
            pred.patch = self._folder.patch(base, tree)
        return tree, put_back

    async def _baseline(
        self, base: Snapshot, command: list[str], log: Path | None = None
    ) -> _Outcome:
        key = base.tree, *command
        # Callers may be on different loops, so they cannot share a lock.
        while key in self._baselines and self._baselines[key] is None:  # noqa: ASYNC110
            await anyio.sleep(_POLL_SECONDS)
        outcome = self._baselines.setdefault(key, None)
        if outcome is None:
            try:
                await off_loop(self._check_paths, base)
                outcome = self._baselines[key] = await self._run(base, base.tree, command, log)
            except BaseException:
                self._baselines.pop(key, None)
                raise
        if outcome.exit_code == 0 and not self._allow_passing:
            raise ConfigurationError(
                f"The check passes before any change to {self._folder.path}, so it cannot tell "
                "a good patch from a bad one. Add a test that fails until the task is done. If it "
                "only has to keep passing, use allow_passing=True (--allow-passing)."
            )
        sign = _RAN_NOTHING.get(outcome.exit_code or 0)
        if sign and sign.search(outcome.output) and not any(outcome.ran):
            raise ConfigurationError(
                f"The check ran no test, and exited with {outcome.exit_code}, so it would fail "
                "every patch. If the task is to create what it lacks, make it exit with 1: "
                f"sh -c '... || exit 1'. Its output ends with:\n{outcome.output[-1000:]}"
            )
        return outcome

    def _check_paths(self, base: Snapshot) -> None:
        root = self._folder.root
        for pattern in self._protect or ():
            if not base.store.matches(pattern) and not (root / pattern).exists():
                raise ConfigurationError(f"protect names {pattern!r}, which {root} does not have.")
        # This is how npm and its kin install a package of the project itself.
        shared = [(root / name).resolve() for name in self._folder.share]
        for link in (path for each in shared for path in (*each.glob("*"), *each.glob("@*/*"))):
            target = Path(os.path.realpath(link))
            is_shared = any(map(target.is_relative_to, shared))
            if target.is_relative_to(root) and not is_shared:
                raise ConfigurationError(
                    f"{link} is shared and leads to {target}, so the check would test the original "
                    "and not the patch. Do not share it, and install in the check's command."
                )

    async def _run(
        self, base: Snapshot, tree: str, command: list[str], log: Path | None = None
    ) -> _Outcome:
        env = {name: value for name, value in environment().items() if not _KEY.fullmatch(name)}
        exit_code = None
        async with opened(self._folder, base, tree) as copy:
            if tree == base.tree:
                await off_loop(copy.require, command[0])
            with anyio.move_on_after(self._timeout):
                exit_code = await copy.run(command, env | self._env, log)
            output = await off_loop(copy.output)
        return _Outcome(exit_code, end_of(output), *_count_tests(output))

    def _failure(self, before: _Outcome, after: _Outcome, patch: str) -> str | None:
        if after.exit_code is None:
            return f"The check did not finish {in_seconds(self._timeout)}."
        if after.exit_code:
            return f"The check failed, with exit code {after.exit_code}."
        ran = sum(after.ran)
        if (before.ran or after.ran) and not ran:
            return "The check exited with 0, but ran no tests to their end."
        # Only the last summary of a failing run is trusted, since a failure may quote others.
        if before.ran and ran < before.ran[-1]:
            return f"The changes cut the number of tests that run from {before.ran[-1]} to {ran}."
        if not after.ran and "" in _ADDED_EXIT.findall(patch):
            return "The check exited with 0, but the changes end the program as it is loaded."
        return None

    def _doubts(
        self,
        base: Snapshot,
        tree: str,
        command: list[str],
        before: _Outcome,
        after: _Outcome,
        patch: str,
    ) -> list[str]:
        """The reasons for which a pass might not mean that the task was done."""
        store = base.store
        doubts = []
        if before.exit_code == 0:
            doubts.append("The check also passes without the changes.")
        here = self._folder.path.relative_to(self._folder.root)
        words = {os.path.normpath(here / word) for each in command for word in each.split()}
        if named := [name for name in store.changed(base.tree, tree) if name in words]:
            doubts.append(f"It changes files that the check's command names: {_some(named)}.")
        if touched := store.changed(base.tree, tree, _anywhere(*_TESTS, *_PYTEST_FILES, *_SET_UP)):
            doubts.append(f"It changes tests, or how they are run: {_some(touched)}.")
        if after.skipped > before.skipped:
            doubts.append(f"Tests skipped: {after.skipped}, where it was {before.skipped}.")
        if not after.ran and _ADDED_EXIT.search(patch):
            doubts.append("It adds a call that ends the program, which may cut the check short.")
        return doubts


def patch_of(pred: object) -> str:
    patch = vars(pred).get("patch") if isinstance(pred, Prediction) else None
    if not isinstance(patch, str):
        raise InputError(
            "This takes the prediction of a Workspace, which has a `patch`. A module around a "
            "Workspace must pass that on.",
            permanent=True,
        )
    return patch


def summary_of(output: str) -> str:
    """A test runner's last summary, or else the last line."""
    summaries = [match[0] for match in _SUMMARY.finditer(output)]
    last = summaries[-1] if summaries else output.rpartition("\n")[2]
    return " ".join(last.strip("= ").split())


def _anywhere(*patterns: str) -> list[str]:
    return [f":(glob)**/{pattern}" for pattern in patterns]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


def _count_tests(output: str) -> tuple[list[int], int]:
    """How many tests ran, by each summary of a well-known runner, and how many were skipped."""
    ran = []
    all_skipped = 0
    for summary in _SUMMARY.finditer(output):
        skipped = sum(int(first or second) for first, second in _SKIPPED.findall(summary[0]))
        all_skipped += skipped
        if summary["total"]:
            ran.append(max(0, int(summary["total"]) - skipped))
        else:
            ran.append(sum(map(int, re.findall(r"(\d+) (?:x?passed|failed)", summary[0]))))
    if ran:  # pytest counts a subtest only if it fails.
        ran[-1] -= output.count("\nSUBFAILED")
    elif marks := "".join(_MARKS.findall(output.partition("\n===")[0])):
        ran = [sum(mark in ".FX" for mark in marks)]
        all_skipped = sum(mark in "sx" for mark in marks)
    return ran, all_skipped
