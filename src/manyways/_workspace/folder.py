"""The user's folder: its snapshots, the patches between them, and applying one.

A snapshot is a tree in a git repository of our own, in a scratch folder. That repository borrows
the objects of the user's, if there is one, so it stores only what is not committed. It has none of
the user's filters or settings, so a tree holds each file byte for byte. Only `Folder.apply` writes
to the user's folder, and nothing writes to the user's repository.

Everything here blocks, and is called in worker threads.
"""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import ConfigurationError, Error
from .._files import OPENING
from .git import (
    GitError,
    check_system,
    files_among,
    git,
    is_in_repository,
    joined,
    line,
    listed,
    split,
)
from .installs import Installs
from .scratch import Scratch

_ATTRIBUTES = "* -text -filter -ident -working-tree-encoding !eol !merge diff=raw\n"
# Agents commit their work, and a machine may have no identity, or one that needs a passphrase.
_SETTINGS = """\
[user]
name = manyways
email = manyways@localhost
[commit]
gpgSign = false
[gc]
auto = 0
[maintenance]
auto = false
"""
_NO_USER_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
# Git says this of our own index, and it would be taken to be about the user's files.
_PROGRESS = re.compile(r"Applied patch to '.*?' cleanly\.|(Falling back|Performing) .*?\.\.\.")

_folders: "weakref.WeakSet[Folder]" = weakref.WeakSet()
_folders_lock = threading.Lock()


class Conflict(Error):
    """A patch does not fit the folder as it is now."""


@dataclass(frozen=True)
class Snapshot:
    """The id of a tree, the folder that it covers, and the links that a copy has beside it."""

    store: "Store"
    covers: Path
    tree: str
    links: Mapping[str, str]


class Folder:
    """Commands run in `path`. What is copied is `root`, to which all other paths are relative.

    `share` holds the paths that copies link to, and `hide` those that they do not get. If a
    snapshot is `pinned`, every attempt starts from that.
    """

    def __init__(self, path: Path, root: Path, share: Sequence[str]) -> None:
        self.path = path
        self.root = root
        self.share = share
        self.hide: Sequence[str] = ()
        self.pinned: Snapshot | None = None
        self.origins: dict[bytes, Snapshot] = {}
        self._lock = threading.RLock()
        self._store: Store | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.path, self.root, self.share)

    @property
    def store(self) -> "Store":
        with self._lock:
            if self._store is None or self._store.scratch.pid != os.getpid():
                self._store = Store(self.root, [self.root / name for name in self.share])
            return self._store

    def snapshot(self) -> Snapshot:
        with self._lock:
            if not self.path.is_dir():
                raise ConfigurationError(f"The folder {self.path} is gone.")
            store = self.store
            links = {name: str(self.root / name) for name in self.share}
            # A repository that tracks nothing here may be unrelated and huge, as a home folder is.
            is_whole = self.path == self.root or git(self.path, "ls-files")
            covers = self.root if is_whole else self.path
            files = list(files_among(self.root, store.paths(covers)))
            for name, _, is_link in files:
                if is_link and (target := self._new_target(name)):
                    links.setdefault(name, target)
            untracked = {name for name, tracked, _ in files if not tracked}
            left_out = {*links, *self.hide, *_saved_work(self.root, untracked)}
            tree = store.record(outside(left_out, [file[0] for file in files]))
            return Snapshot(store, covers, tree, links)

    def base(self) -> Snapshot:
        """What a new attempt starts from."""
        return self.pinned or self.snapshot()

    def patch(self, base: Snapshot, tree: str) -> str:
        """The patch from a snapshot to a tree. Its origin is kept for `origin_of`."""
        patch = base.store.diff(base.tree, tree)
        with _folders_lock:
            _folders.add(self)
        self.origins[_digest(patch)] = base
        return patch

    def origin_of(self, patch: str) -> Snapshot:
        """The snapshot that a patch was made from, if this process made it, or else a new one."""
        # One Workspace's check may be given the patches of another, as in a Cascade.
        with _folders_lock:
            alike = [
                each for each in _folders if (each.path, each.share) == (self.path, self.share)
            ]
        for folder in self, *alike:
            origin = folder.origins.get(_digest(patch))
            if origin and origin.store.scratch.pid == os.getpid():
                return origin
        return self.base()

    def apply(self, patch: str) -> None:
        """Change all the files that the patch changes, or raise and change none."""
        with self._lock:
            store = self.store
            before = self.snapshot().tree
            after = store.patched(before, patch)
            names = store.changed(before, after)
            if not names:
                return
            # The merge is done, so this patch is for exactly the files as they are now.
            merged = store.diff(before, after).encode()
            try:
                store.git("apply", "--check", stdin=merged, folder=self.root)
            except GitError as error:
                raise Conflict(f"The patch does not fit, so nothing was changed: {error}") from None
            self._write(merged, names)

    def _write(self, patch: bytes, names: list[str]) -> None:
        modes = {}
        for name in names:
            path = self.root / name
            # Git would only warn of a file that it cannot delete.
            parent = next(filter(Path.is_dir, path.parents))
            if not os.access(parent, os.W_OK):
                raise Error(f"Cannot write to {parent}, so nothing was changed.")
            if path.is_symlink() or path.is_file():
                modes[name] = path.lstat().st_mode
        try:
            self.store.git("apply", "--whitespace=nowarn", stdin=patch, folder=self.root)
        except GitError as error:
            for name in set(names) - set(modes):
                with contextlib.suppress(OSError):
                    (self.root / name).unlink()
            undo = "checkout-index", "--force", "-z", "--stdin"
            self.store.git(*undo, stdin=joined(modes), folder=self.root)
            raise Error(f"The patch could not be written, so it was undone: {error}") from None
        finally:
            for name, mode in modes.items():
                _keep_permissions(self.root / name, mode)

    def _new_target(self, name: str) -> str | None:
        """A copy's link must not lead back to the original, or to nowhere because it has moved."""
        link = self.root / name
        target = link.readlink()
        place = Path(os.path.normpath(link.parent / target))
        if not target.is_absolute():
            return None if place.is_relative_to(self.root) else str(place)
        place = Path(os.path.realpath(place))
        return os.path.relpath(place, link.parent) if place.is_relative_to(self.root) else None


class Settings(Mapping[str, Any]):
    """A description's settings, with the folder's contents among them.

    Modules are described often and on the event loop, so those are read only when asked for.
    """

    def __init__(self, folder: Folder, others: Mapping[str, Any]) -> None:
        self._folder = folder
        self._others = {"shared paths": list(folder.share), **others}

    def __getitem__(self, name: str) -> Any:
        if name != "folder":
            return self._others[name]
        snapshot = self._folder.snapshot()
        return {"the id of its tree": snapshot.tree, "its links": sorted(snapshot.links)}

    def __iter__(self) -> Iterator[str]:
        return iter(["folder", *self._others])

    def __len__(self) -> int:
        return len(self._others) + 1


class Store:
    """Our own repository for one folder. Its index follows that folder."""

    def __init__(self, folder: Path, shared: Sequence[Path]) -> None:
        check_system()
        self._folder = folder
        self._recorded: set[str] = set()
        self._in_repository = is_in_repository(folder)
        self.scratch = Scratch()
        self.installs = Installs(folder, self.scratch.path, [*shared, folder / ".venv"])
        self._git_dir = self.scratch.path / "git"
        self._format = "sha1"
        self._borrowed: list[str] = []
        if self._in_repository:
            self._format = self._ask("--show-object-format")
            self._borrowed.append(self._ask("--git-path", "objects"))
        # The history is of use only to a copy of the whole repository.
        self._shallow = None
        if self._in_repository and not self._ask("--show-prefix"):
            self._shallow = Path(self._ask("--git-path", "shallow"))
        self._create(self._git_dir, self._borrowed)
        self.site = self.scratch.path / "site"
        self.site.mkdir()
        shutil.copy(Path(__file__).with_name("redirect.py"), self.site / "sitecustomize.py")

    def git(
        self,
        *arguments: str,
        stdin: bytes = b"",
        index: Path | None = None,
        folder: Path | None = None,
    ) -> bytes:
        folder = folder or self.scratch.path
        env = self._locations(folder, index) | _NO_USER_SETTINGS
        return git(folder, *arguments, stdin=stdin, env=env)

    def paths(self, part: Path) -> dict[str, bool]:
        if not self._in_repository:
            empty = self._locations(self._folder, self._git_dir / "no")
            return listed(self._folder, "--cached", empty)
        if part == self._folder:
            return listed(self._folder, "--cached")
        prefix = part.relative_to(self._folder)
        return {f"{prefix}/{name}": False for name in listed(part, "--cached")}

    def record(self, names: list[str]) -> str:
        """The tree of these files of the folder. Git reads only those that have changed."""
        gone = self._recorded.difference(names)
        self._recorded.update(names)
        tree = self._write_tree(self._folder, None, gone, names)
        self._recorded -= gone
        return tree

    def check_out(self, tree: str, base: Snapshot, copy: Path, index: Path) -> None:
        """Fill a new folder from a tree, and give it a repository whose HEAD is the snapshot."""
        copy.mkdir(parents=True)
        parallel = "-c", "checkout.workers=0"
        self.git(*parallel, "read-tree", "--reset", "-u", tree, index=index, folder=copy)
        for name, target in base.links.items():
            if not os.path.lexists(copy / name):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).symlink_to(target)
        git_dir = copy / ".git"
        self._create(git_dir, [str(self._git_dir / "objects")])
        shutil.copy2(index, git_dir / "index")
        (git_dir / "refs/heads/main").write_text(f"{self._commit(base.tree)}\n")
        ignored = ["__pycache__/", *(re.sub(r"[][*?\\]", r"\\\g<0>", f"/{n}") for n in base.links)]
        (git_dir / "info/exclude").write_bytes(os.fsencode("\n".join(ignored) + "\n"))
        if self._shallow and self._shallow.exists():
            shutil.copy(self._shallow, git_dir)

    def tree_of(self, copy: Path, index: Path, start: str, base: Snapshot) -> str:
        """What a copy holds now. Its own repository is not asked, since the agent has had that."""
        paths = listed(copy, "--modified", self._locations(copy, index))
        files = list(files_among(copy, paths))
        left_out = {*base.links, *self._ignored([name for name, old, _ in files if not old])}
        with self._index_of(start) as fresh:
            gone = [name for name, tracked in paths.items() if tracked]
            return self._write_tree(copy, fresh, gone, outside(left_out, [f[0] for f in files]))

    def diff(self, before: str, after: str) -> str:
        """A patch as text. A file that is not UTF-8 is written as a binary one."""
        command = "diff-tree", "-r", "--patch", "--binary", "--find-renames", before, after
        patch = self.git(*command)
        with contextlib.suppress(UnicodeDecodeError):
            return patch.decode()
        binary = self.git("-c", "diff.raw.binary=true", *command)
        parts = []
        for as_text, as_binary in zip(_by_file(patch), _by_file(binary), strict=True):
            try:
                parts.append(as_text.decode())
            except UnicodeDecodeError:
                parts.append(as_binary.decode())
        return "".join(parts)

    def patched(self, tree: str, patch: str) -> str:
        """The tree with a patch merged into it."""
        if not patch:
            return tree
        command = "apply", "--cached", "--3way", "--whitespace=nowarn"
        with self._index_of(tree) as index:
            try:
                self.git(*command, stdin=patch.encode(), index=index)
            except GitError as error:
                reason = _PROGRESS.sub("", str(error)).strip()
                if unmerged := split(self.git("ls-files", "--unmerged", "-z", index=index)):
                    names = dict.fromkeys(entry.partition("\t")[2] for entry in unmerged)
                    reason = f"both change the same lines of {', '.join(names)}."
                raise Conflict(
                    f"Nothing was changed, because the patch conflicts with edits in "
                    f"{self._folder}: {reason}"
                ) from None
            return line(self.git("write-tree", index=index))

    def changed(self, before: str, after: str, patterns: Sequence[str] = ()) -> list[str]:
        command = "diff-tree", "-r", "-z", "--name-only", before, after
        return split(self.git(*command, "--", *patterns))

    def restored(self, tree: str, source: str, patterns: Sequence[str]) -> str:
        """The tree with the paths that match as they are in `source`."""
        raw = split(self.git("diff-tree", "-r", "-z", source, tree, "--", *patterns))
        entries = []
        for change, name in zip(raw[::2], raw[1::2], strict=True):
            mode, _, blob, *_ = change.removeprefix(":").split()
            entries.append(f"{mode} {blob}\t{name}")  # A mode of 0 removes a path that is new.
        with self._index_of(tree) as index:
            self.git("update-index", "-z", "--index-info", stdin=joined(entries), index=index)
            return line(self.git("write-tree", index=index))

    def matches(self, pattern: str) -> bool:
        """Whether the last snapshot has a file that matches."""
        return bool(self.git("ls-files", "--", pattern))

    def _write_tree(
        self, folder: Path, index: Path | None, gone: Collection[str], names: Collection[str]
    ) -> str:
        for options, paths in (
            (["--force-remove"], gone),
            (["--add", "--replace", "--remove"], names),
        ):
            if paths:
                command = "update-index", *options, "-z", "--stdin"
                self.git(*command, stdin=joined(paths), index=index, folder=folder)
        return line(self.git("write-tree", index=index))

    @contextlib.contextmanager
    def _index_of(self, tree: str) -> Iterator[Path]:
        index = self.scratch.new_path()
        try:
            self.git("read-tree", tree, index=index)
            yield index
        finally:
            index.unlink(missing_ok=True)

    def _commit(self, tree: str) -> str:
        parent = []
        if self._shallow and (head := self._ask("--verify", "--quiet", "HEAD")):
            if self._ask(f"{head}^{{tree}}") == tree:
                return head
            parent = ["-p", head]
        return line(self.git("commit-tree", tree, *parent, "-m", "The folder as it was"))

    def _ignored(self, names: list[str]) -> list[str]:
        """A copy lacks the rules in .git/info/exclude, and those of the folders above it."""
        if not (names and self._in_repository):
            return []
        command = "check-ignore", "--no-index", "-z", "--stdin"
        found = git(self._folder, *command, stdin=joined(f"./{n}" for n in names), check=False)
        return [name.removeprefix("./") for name in split(found)]

    def _create(self, git_dir: Path, borrowed: Sequence[str]) -> None:
        options = "--quiet", "--template=", "--initial-branch=main"
        env = {"GIT_DIR": str(git_dir), "GIT_DEFAULT_REF_FORMAT": "files", **_NO_USER_SETTINGS}
        git(git_dir.parent, "init", *options, f"--object-format={self._format}", env=env)
        (git_dir / "info").mkdir(exist_ok=True)
        (git_dir / "info/attributes").write_text(_ATTRIBUTES)
        (git_dir / "objects/info/alternates").write_bytes(os.fsencode("\n".join(borrowed)))
        with (git_dir / "config").open("a") as config:
            config.write(_SETTINGS)

    def _locations(self, folder: Path, index: Path | None) -> dict[str, str]:
        return {
            "GIT_DIR": str(self._git_dir),
            "GIT_WORK_TREE": str(folder),
            "GIT_INDEX_FILE": str(index or self._git_dir / "index"),
        }

    def _ask(self, *question: str) -> str:
        """Ask the user's repository."""
        return line(
            git(self._folder, "rev-parse", "--path-format=absolute", *question, check=False)
        )


def inside(root: Path, folder: Path, paths: object, argument: str) -> list[str]:
    """The paths that the user gave from the folder, made relative to the root."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    if not isinstance(paths, Collection) or not all(
        isinstance(p, str | os.PathLike) for p in paths
    ):
        raise ConfigurationError(f"{argument} must be a list of paths; got {paths!r}.")
    names = []
    for path in paths:
        place = Path(os.path.normpath(folder / path))
        if not place.is_relative_to(root):
            raise ConfigurationError(f"{argument} names {place}, which is not inside {root}.")
        names.append(str(place.relative_to(root)))
    return names


def outside(paths: Collection[str], names: list[str]) -> list[str]:
    """The names that are not among the paths, or below one."""
    folders = tuple(f"{path}/" for path in paths)
    return [name for name in names if name not in paths and not name.startswith(folders)]


def _saved_work(folder: Path, untracked: set[str]) -> Iterator[str]:
    """Checkpoints and pools. They grow with each row, and hold other attempts' answers."""
    for name in untracked:
        is_locked = f"{name}.lock" in untracked
        if (is_locked or name.endswith(".jsonl")) and (folder / name).is_file():
            with (folder / name).open("rb") as file:
                first = file.readline()
            if (first.startswith(OPENING) and b'"format": ' in first) or (is_locked and not first):
                yield from (name + suffix for suffix in ("", ".lock", ".replaced", ".tmp"))


def _digest(patch: str) -> bytes:
    return hashlib.sha256(patch.encode()).digest()


def _by_file(patch: bytes) -> list[bytes]:
    return re.split(rb"(?m)^(?=diff --git )", patch)


def _keep_permissions(path: Path, old: int) -> None:
    """Git knows only whether a file is executable, and would make a private one readable."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        new = path.lstat().st_mode
        if not (stat.S_ISREG(old) and stat.S_ISREG(new)):
            return
        if not new & stat.S_IXUSR:
            old &= ~0o111
        elif not old & stat.S_IXUSR:
            old |= (old & 0o444) >> 2  # Whoever may read it may run it.
        path.chmod(stat.S_IMODE(old))
