"""manyways race: running the attempts, and showing how they do."""

import asyncio
import contextlib
import glob
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .._engine.reward import Score
from .._errors import ConfigurationError, Error, is_permanent
from .._files import cache_folder
from .._prediction import Prediction
from .._runtime.scope import current
from .._strategies.best_of_n import BestOfN
from .._text import one_line
from .._workspace.check import summary_of
from .._workspace.command import current_copy, run_agent
from .._workspace.copies import Copy, off_loop, opened
from .._workspace.git import git, line
from .._workspace.workspace import Workspace
from .console import INTERRUPTED, ROWS_FAILED, say

_ATTEMPTS = 4
_LOG_SECONDS = 30 * 24 * 3600
_STDOUT = Path("-")
_QUOTED = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'""", re.S)
_SHELL_OPERATOR = re.compile("[;&|<>]")


@dataclass
class _Lane:
    """One attempt, as the table shows it. `files` is how the names of its logs start."""

    number: int
    command: list[str]
    files: Path
    state: str = "waiting"
    note: str = ""
    started: float | None = None
    ended: float | None = None
    was_stopped: bool = False

    def log(self, suffix: str) -> Path:
        return self.files.with_suffix(suffix)

    @property
    def clock(self) -> str:
        if self.started is None:
            return ""
        minutes, seconds = divmod(int((self.ended or time.monotonic()) - self.started), 60)
        return f"{minutes}:{seconds:02}"

    def latest(self) -> str:
        """Its result, or else the last line that it has printed."""
        if self.note or self.state not in ("running", "checking"):
            return self.note
        path = self.log(".log" if self.state == "running" else ".check.log")
        with contextlib.suppress(OSError, IndexError), path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 1000))
            last = file.read().decode(errors="replace").strip().splitlines()[-1]
            return Text.from_ansi(last).plain
        return ""


class _Here(Workspace):
    """The current folder. The patch from an earlier race must not be shown to the agents."""

    def __init__(self, agent: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__(agent, share=options["share"], timeout=options["timeout"])
        self.root = self._folder.root
        if options["output"]:
            self._folder.hide = [os.path.relpath(options["output"].resolve(), self.root)]

    async def prepare(self, programs: list[str]) -> None:
        """Take the snapshot that the whole race uses, and raise unless the programs run in it."""
        base = await off_loop(self._folder.snapshot)
        self._folder.pinned = base
        on_path = await off_loop(lambda: all(os.sep not in p and shutil.which(p) for p in programs))
        if not on_path:
            async with opened(self._folder, base, base.tree) as copy:
                for program in programs:
                    await off_loop(copy.require, program)


class RaceJob:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._commands = _commands(options)
        self._count = options["attempts"] or max(_ATTEMPTS, len(self._commands))
        if self._count < len(self._commands):
            raise ConfigurationError(
                f"-n {self._count} is too few attempts for {len(self._commands)} commands."
            )
        if options["protect"] and options["no_protect"]:
            raise ConfigurationError("Give --protect or --no-protect, and not both.")
        self._concurrency = options["concurrency"] or self._count
        self._output: Path | None = options["output"]
        if self._output and self._output != _STDOUT:
            _check_output(self._output)
        self._apply = options["apply"]
        self._coder = _Here(self._agent, options)
        self._check = self._coder.check(
            _split("--check", options["check"]),
            protect=[] if options["no_protect"] else options["protect"] or None,
            timeout=options["check_timeout"],
            allow_passing=options["allow_passing"],
        )
        self._console = Console(stderr=True)
        self._lanes: list[_Lane] = []

    def run(self) -> int:
        # The doubts about a pass are shown with its attempt, so the log need not repeat them.
        logging.getLogger("manyways").addHandler(logging.NullHandler())
        try:
            asyncio.run(self._coder.prepare([command[0] for command in self._commands]))
            logs = _new_log_folder()
            _say(f"Running the check before any change. The logs are in {logs}")
            if output := asyncio.run(self._check.run_baseline({}, logs / "baseline.log")):
                _say(f"It ends with: {one_line(summary_of(output), 200)}")
            for index in range(self._count):
                command = self._commands[index % len(self._commands)]
                self._lanes.append(_Lane(index, command, logs / f"attempt-{index}"))
            with self._watching():
                pred = asyncio.run(self._race())
        except KeyboardInterrupt:
            _say("Interrupted. The attempts were stopped, and nothing here was changed.")
            self._note_earlier_patch()
            return INTERRUPTED
        if pred is None:
            _say(f"No patch passed. The logs and patches are in {logs}")
            self._note_earlier_patch()
            return ROWS_FAILED
        self._deliver(self._lanes[pred.lane], pred.patch)
        return 0

    def _note_earlier_patch(self) -> None:
        if self._output and self._output != _STDOUT and self._output.is_file():
            _say(f"{self._output} is not from this race, and was left as it was.")

    async def _race(self) -> Prediction | None:
        best = BestOfN(self._attempt, self._count, self._score, 1, concurrency=self._concurrency)
        try:
            pred = await best()
        except Exception as error:
            if is_permanent(error):
                raise
            return None  # Each attempt has shown its own error.
        return pred if self._lanes[pred.lane].state == "passed" else None

    def _lane(self) -> _Lane:
        return self._lanes[current().steering.rollout[-1]]

    async def _attempt(self) -> Prediction:
        lane = self._lane()
        lane.started = time.monotonic()
        self._show(lane, "running")
        with self._noting_errors(lane):
            pred = await self._coder()
        pred.lane = lane.number
        return pred

    async def _agent(self) -> Prediction:
        lane = self._lane()
        try:
            return await run_agent(lane.command, log=lane.log(".log"))
        except asyncio.CancelledError:
            lane.was_stopped = True
            await off_loop(_keep_patch, current_copy.get(), lane.log(".patch"))
            raise

    async def _score(self, args: dict[str, Any], pred: Prediction) -> Score:
        lane = self._lanes[pred.lane]
        self._show(lane, "checking", "It ran out of time." if lane.was_stopped else "")
        with self._noting_errors(lane):
            await anyio.Path(lane.log(".patch")).write_bytes(pred.patch.encode())
            score = await self._check.score(args, pred, lane.log(".check.log"))
        lane.ended = time.monotonic()
        verdict, _, output = (score.feedback or "").partition("\n")
        if output:
            # The summary comes first, since a table has little room.
            verdict = f"{one_line(summary_of(output), 200).rstrip('.')}. {verdict}"
        self._show(lane, "passed" if score.value else "failed", verdict)
        return score

    @contextlib.contextmanager
    def _noting_errors(self, lane: _Lane) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            lane.ended = time.monotonic()
            if isinstance(error, Exception):
                self._show(lane, "failed", str(error))
            else:
                self._show(lane, "stopped")
            raise

    def _show(self, lane: _Lane, state: str, note: str = "") -> None:
        lane.state = state
        lane.note = note.partition("\n")[0]
        if not self._console.is_terminal:
            name = Path(lane.command[0]).name
            _say(f"{lane.clock} attempt {lane.number} ({name}) {state}. {lane.note}".strip())

    def _watching(self) -> contextlib.AbstractContextManager[Any]:
        if not self._console.is_terminal:
            return contextlib.nullcontext()
        return Live(get_renderable=self._table, console=self._console)

    def _table(self) -> Table:
        colours = {"passed": "green", "failed": "red", "waiting": "dim", "stopped": "dim"}
        table = Table(box=None, pad_edge=False, expand=True)
        for heading in "#", "Command", "State", "Time":
            table.add_column(heading, no_wrap=True)
        table.add_column("Latest", no_wrap=True, ratio=1)
        for lane in self._lanes:
            command = shlex.join([Path(lane.command[0]).name, *lane.command[1:]])
            table.add_row(
                str(lane.number),
                Text(one_line(command, 24)),
                Text(lane.state, colours.get(lane.state, "")),
                lane.clock,
                Text(one_line(lane.latest(), 200)),
            )
        return table

    def _deliver(self, lane: _Lane, patch: str) -> None:
        path = lane.log(".patch")
        if path.read_bytes() != patch.encode():  # Changes to protected files were dropped.
            path = lane.log(".passed.patch")
            path.write_bytes(patch.encode())
        command = one_line(shlex.join(lane.command), 200)
        _say(f"Attempt {lane.number} passed after {lane.clock}: {command}")
        if lane.note:
            _say(f"Look at the patch before you trust it. {lane.note}")
        try:
            if self._output == _STDOUT:
                sys.stdout.buffer.write(patch.encode())
                sys.stdout.flush()
            elif self._output:
                shutil.copyfile(path, self._output)
                path = self._output
            if self._apply:
                asyncio.run(self._coder.apply(patch))
        except (Error, OSError) as error:
            raise Error(f"{error}\nThe patch is kept in {path}") from None
        if self._apply:
            _say(f"Its changes were made in this folder. The patch is in {path}")
        else:
            _say(f"To make its changes here, run: {_apply_command(path, self._coder.root)}")


def _say(text: str) -> None:
    """The race goes on if its messages are no longer read, as after `| head`."""
    try:
        say(text)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _keep_patch(copy: Copy, path: Path) -> None:
    """A failure here must not take the place of the cancellation."""
    with contextlib.suppress(Error, OSError):
        if patch := copy.patch():
            path.write_bytes(patch.encode())


def _commands(options: Mapping[str, Any]) -> list[list[str]]:
    commands = [_split("--agent", each) for each in options["agents"]]
    if options["command"]:
        commands.insert(0, list(options["command"]))
    if not commands:
        raise ConfigurationError("Name the agent to race: manyways race --check ... -- COMMAND...")
    task = options["task"]
    for command in commands:
        takes_task = any("{task}" in each for each in command)
        if takes_task and task is None:
            raise ConfigurationError(f"The command {command[0]} has {{task}}, so give --task TEXT.")
        if task is not None and not takes_task:
            raise ConfigurationError(
                f"The command {command[0]} would not get --task. Put {{task}} where it should go."
            )
    return [[each.replace("{task}", task or "") for each in command] for command in commands]


def _split(option: str, text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ConfigurationError(f"Cannot read {option} {text!r}: {error}.") from None
    if not words:
        raise ConfigurationError(f"{option} is empty.")
    unquoted = _QUOTED.sub("_", text).split()
    for word in unquoted:
        is_pattern = "*" in word and glob.glob(word)
        is_variable = word == unquoted[0] and "=" in word
        if is_pattern or is_variable or _SHELL_OPERATOR.search(word):
            raise ConfigurationError(
                f"{option} does not go through a shell, which {word!r} needs. If you want one, "
                f"write {option} \"sh -c '...'\". To pass the word as it is, quote it."
            )
    return words


def _check_output(path: Path) -> None:
    if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise ConfigurationError(f"Cannot write {path}: its folder is missing or read-only.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(11) not in (b"", b"diff --git "):
                raise ConfigurationError(f"{path} is not a patch, and -o would overwrite it.")


def _new_log_folder() -> Path:
    """Logs hold the user's code, so they are private and are not kept for ever."""
    home = cache_folder().absolute() / "races"
    home.mkdir(parents=True, exist_ok=True)
    (home / ".gitignore").write_text("*\n")  # It may be inside the user's folder.
    for old in home.glob("*/"):
        with contextlib.suppress(OSError):
            if old.stat().st_mtime < time.time() - _LOG_SECONDS:
                shutil.rmtree(old)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=home))


def _apply_command(patch: Path, root: Path) -> str:
    """Below the top of a repository, git skips the files outside that folder and says nothing."""
    if root != Path.cwd():
        return shlex.join(["git", "-C", os.path.relpath(root), "apply", str(patch.absolute())])
    # A folder that its repository ignores has patches that start from the folder itself.
    prefix = line(git(root, "rev-parse", "--show-prefix", check=False))
    directory = [f"--directory={prefix}"] if prefix else []
    return shlex.join(["git", "apply", *directory, str(patch)])
