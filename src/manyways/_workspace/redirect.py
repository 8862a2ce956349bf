"""Makes Python import from a copy what an editable install would import from the original.

It is put on a command's PYTHONPATH as `sitecustomize`. Any version of Python may run it, so it
imports nothing from manyways. The original may be named directly, or through a rival's copy.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import site
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed.importlib import MetaPathFinderProtocol


def in_copy(path: str) -> str:
    """The same place in the copy, or the path itself if the copy has no such place."""
    copy = os.environ["MANYWAYS_COPY"]
    workspaces, _, _, _, name = copy.rsplit(os.sep, 4)
    any_copy = rf"{re.escape(workspaces)}/\w+/\w+/copy/{re.escape(name)}"
    original = re.escape(os.environ["MANYWAYS_FOLDER"])
    found = re.fullmatch(f"(?:{any_copy}|{original})(/.*)?", os.path.realpath(path))
    if found and os.path.exists(moved := copy + (found[1] or "")):
        return moved
    return path


def report_sites(listing: str) -> None:
    """Say where this Python installs packages, so that installs.py looks there."""
    sites = map(os.path.realpath, [*site.getsitepackages(), site.getusersitepackages()])
    with contextlib.suppress(OSError), open(listing, "a+b") as file:
        file.seek(0)
        known = file.read().splitlines()
        file.writelines(name + b"\n" for name in map(os.fsencode, sites) if name not in known)


class Redirected:
    """Wraps the import hook with which some editable installs name their files."""

    def __init__(self, finder: MetaPathFinderProtocol) -> None:
        self._finder = finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._finder, name)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = self._finder.find_spec(name, path, target)
        if spec and spec.origin and in_copy(spec.origin) != spec.origin:
            return importlib.util.spec_from_file_location(name, in_copy(spec.origin))
        return spec


def main() -> None:
    here = os.path.dirname(__file__)
    report_sites(os.path.join(os.path.dirname(here), "sites"))
    sys.path[:] = [in_copy(path) for path in sys.path if path != here]
    for index, finder in enumerate(sys.meta_path):
        if "editable" in getattr(finder, "__module__", ""):
            sys.meta_path[index] = Redirected(finder)
    # This file hides any other of its name, which must still run.
    if importlib.machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


if __name__ == "sitecustomize" and "MANYWAYS_COPY" in os.environ:
    main()
