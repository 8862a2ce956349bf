"""Running git, and asking it which files a folder has."""

import functools
import os
import re
import stat
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .._errors import ConfigurationError, Error
from .._text import one_line

# Earlier ones cannot merge a patch into an index, or fail on binary files when they do.
_OLDEST = (2, 34)
# They would point git at the user's repository from inside a copy. Hooks are run with them set.
_LOCATING = re.compile(
    "GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|PREFIX|NAMESPACE|SHALLOW_FILE|.*OBJECT_DIRECTOR.*)"
)


class GitError(Error):
    """Git failed. The message is its own."""


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _LOCATING.fullmatch(name)}


def git(
    cwd: Path,
    *arguments: str | Path,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    check: bool = True,
) -> bytes:
    done = subprocess.run(
        ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments],
        cwd=cwd,
        env={**environment(), "LC_ALL": "C", **(env or {})},
        input=stdin,
        capture_output=True,
        start_new_session=True,  # Ctrl-C must not stop it halfway through the user's files.
    )
    if check and done.returncode:
        raise GitError(one_line(done.stderr.decode(errors="replace"), 600))
    return done.stdout


def line(output: bytes) -> str:
    return os.fsdecode(output).removesuffix("\n")


def split(output: bytes) -> list[str]:
    """The names that a command printed with `-z`."""
    return os.fsdecode(output).split("\0")[:-1]


def joined(names: Iterable[str]) -> bytes:
    """Names for a command that reads them with `-z`."""
    return os.fsencode("".join(f"{name}\0" for name in names))


@functools.cache
def check_system() -> None:
    if os.name != "posix":
        raise ConfigurationError("A Workspace needs Linux or macOS. On Windows, use WSL.")
    try:
        version = line(git(Path("/"), "--version"))
    except FileNotFoundError:
        raise ConfigurationError("A Workspace needs git, which is not on the PATH.") from None
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise ConfigurationError(f"A Workspace needs git 2.34 or later; this is {version}.")


def is_in_repository(folder: Path) -> bool:
    """A folder that the repository around it ignores is a plain one."""
    try:
        prefix = line(git(folder, "rev-parse", "--show-prefix"))
    except GitError as error:
        if "not a git repository" in str(error):
            return False
        raise ConfigurationError(f"Git cannot read {folder}: {error}") from None
    return not (prefix and git(folder, "check-ignore", ".", check=False))


def root_of(folder: Path) -> Path:
    """The top of the folder's repository, or the folder itself if it is a plain one."""
    check_system()
    if not is_in_repository(folder):
        return folder
    return (folder / line(git(folder, "rev-parse", "--show-cdup"))).resolve()


def listed(root: Path, which: str, env: Mapping[str, str] | None = None) -> dict[str, bool]:
    """The paths that git does not ignore, and whether it tracks each.

    `which` is "--cached" for all the tracked ones, or "--modified" for those that have changed.
    """
    options = "-z", "-t", "--others", "--exclude-standard", "--exclude=__pycache__/"
    found = {}
    for entry in split(git(root, "ls-files", which, *options, env=env)):
        tag, name = entry.split(" ", 1)
        found[name.removesuffix("/")] = tag != "?"
    return found


def files_among(root: Path, paths: Mapping[str, bool]) -> Iterator[tuple[str, bool, bool]]:
    """Those that exist, with whether each is tracked and whether it is a symbolic link.

    Git lists a submodule, or any other repository inside, as one path. This gives its files.
    """
    links: tuple[str, ...] = ()
    for name, tracked in sorted(paths.items()):
        try:
            mode = os.lstat(f"{root}/{name}").st_mode
        except (FileNotFoundError, NotADirectoryError):
            continue
        if name.startswith(links):  # A link has taken the place of a tracked folder.
            continue
        if stat.S_ISREG(mode):
            yield name, tracked, False
        elif stat.S_ISLNK(mode):
            links += (f"{name}/",)
            yield name, tracked, True
        elif (root / name / ".git").exists():
            for inner, _, is_link in files_among(root / name, listed(root / name, "--cached")):
                yield f"{name}/{inner}", tracked, is_link
