"""Keeps the user's Python environments from depending on a copy.

An agent that runs `pip install -e .` points the user's environment at its copy, which is about to
be deleted. So the project's own editable install is put back, and any other install of a copy is
pointed at the original. Until then, redirect.py keeps each command importing from its own copy.

The keeper uses this too, if we are killed, so it imports nothing from manyways.
"""

import contextlib
import csv
import json
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote, unquote

# The contents and the mode of each file of one installed package.
_Files = dict[Path, tuple[bytes, int]]
_POINTER = re.compile(r".*\.(pth|egg-link)|_.*editable.*\.py")


class Installs:
    """Watches the environments that the copies of one folder can reach.

    The file `sites` names their site-packages. Each Python that runs in a copy adds its own.
    """

    def __init__(self, root: Path, scratch: Path, shared: Iterable[Path]) -> None:
        self._root = root
        self._scratch = scratch
        self._sites = scratch / "sites"
        self._sites.write_bytes(b"".join(bytes(site) + b"\n" for site in _likely_sites(shared)))
        self._lock = threading.Lock()
        self._copies = 0
        self._saved: dict[tuple[Path, str], _Files] = {}

    def copy_opened(self) -> None:
        with self._lock:
            self._copies += 1
            if self._copies == 1:
                self._save()
            else:
                self._put_right()  # A rival may have installed its own code.

    def copy_closed(self) -> None:
        with self._lock:
            self._copies -= 1
            self._put_right()

    def _save(self) -> None:
        self._saved = {}
        for site in sites_in(self._sites.read_bytes()):
            for info in site.glob("*.dist-info"):
                with contextlib.suppress(OSError, ValueError):
                    source, is_editable = _source(info)
                    is_copy = source.is_relative_to(self._scratch.parent)
                    if is_editable and source.is_relative_to(self._root) and not is_copy:
                        self._saved[site, _name(info)] = {
                            path: (path.read_bytes(), path.stat().st_mode) for path in _files(info)
                        }

    def _put_right(self) -> None:
        for (site, name), files in self._saved.items():
            found = [info for info in site.glob("*.dist-info") if _name(info) == name]
            # An installer that was stopped halfway may have only removed the old install.
            if site.is_dir() and not any((info / "RECORD").exists() for info in found):
                with contextlib.suppress(OSError):
                    _restore(files)
            for info in found:
                with contextlib.suppress(OSError, ValueError):
                    if _source(info)[0].is_relative_to(self._scratch):
                        added = {*_files(info), *info.rglob("*")}.difference(files)
                        _restore(files)  # This comes first, so that an import always finds one.
                        _remove(added, site)
        with contextlib.suppress(FileNotFoundError):
            repoint(sites_in(self._sites.read_bytes()), self._scratch, self._root)


def sites_in(listing: bytes) -> set[Path]:
    return {Path(os.fsdecode(name)) for name in listing.splitlines()}


def repoint(sites: Iterable[Path], scratch: Path, root: Path) -> None:
    """Make each editable install of a copy name the original instead."""
    # An environment that an agent made inside its copy is its own.
    for path in _pointers(site for site in sites if not site.is_relative_to(scratch)):
        # direct_url.json has the path as a URL.
        spell = quote if path.suffix == ".json" else str
        copy = re.escape(spell(str(scratch))) + r"/\w+/copy/" + re.escape(spell(root.name))
        with contextlib.suppress(OSError, ValueError):
            parts = re.split(copy, os.fsdecode(path.read_bytes()))
            if len(parts) > 1:
                _write(path, os.fsencode(spell(str(root)).join(parts)), path.stat().st_mode)


def _likely_sites(shared: Iterable[Path]) -> set[Path]:
    """The active and shared environments, in which uv can install without running their Python."""
    prefixes = {Path(sys.prefix), *shared}
    prefixes.update(Path(folder).parent for folder in os.get_exec_path())
    prefixes.update(Path(os.getenv(name, sys.prefix)) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    sites = set[Path]()
    for prefix in prefixes:
        with contextlib.suppress(OSError):
            sites.update(site.resolve() for site in prefix.glob("lib/*python*/*-packages"))
    return sites


def _pointers(sites: Iterable[Path]) -> Iterator[Path]:
    for site in sites:
        with contextlib.suppress(OSError):
            for name in os.listdir(site):
                if _POINTER.fullmatch(name):
                    yield site / name
                elif name.endswith(".dist-info"):
                    yield site / name / "direct_url.json"


def _name(info: Path) -> str:
    return info.name.partition("-")[0].lower().replace(".", "_")


def _source(info: Path) -> tuple[Path, bool]:
    """The folder from which a package was installed, and whether the install is editable."""
    origin = json.loads((info / "direct_url.json").read_bytes())
    folder = os.path.realpath(unquote(origin.get("url", "").partition("file://")[2]) or os.sep)
    return Path(folder), origin.get("dir_info", {}).get("editable", False)


def _files(info: Path) -> list[Path]:
    rows = csv.reader((info / "RECORD").read_text("utf-8").splitlines())
    paths = (Path(os.path.normpath(info.parent / row[0])) for row in rows if row)
    return list(filter(Path.is_file, paths))


def _restore(files: _Files) -> None:
    for path, (content, mode) in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path, content, mode)


def _remove(paths: Iterable[Path], site: Path) -> None:
    """Empty folders go too, since Python would take one for a package."""
    for path in filter(Path.is_file, paths):
        path.unlink()
        for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            compiled.unlink()
        for folder in path.parent / "__pycache__", *path.parents:
            if site in folder.parents:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def _write(path: Path, content: bytes, mode: int) -> None:
    """The file is replaced whole. It may be in use, or be a hard link into uv's cache."""
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    temporary.write_bytes(content)
    temporary.chmod(mode)
    temporary.replace(path)
