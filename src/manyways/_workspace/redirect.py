"""Makes Python import from a copy what an editable install would import from the original.

It is put on a command's PYTHONPATH as `sitecustomize`. Any version of Python may run it, so it
imports nothing from manyways.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed.importlib import MetaPathFinderProtocol


def in_copy(path: str) -> str:
    """The same place in the copy, or the path itself if the copy has no such place."""
    relative = os.path.relpath(os.path.realpath(path), os.environ["MANYWAYS_FOLDER"])
    moved = os.path.normpath(os.path.join(os.environ["MANYWAYS_COPY"], relative))
    is_inside = relative.split(os.sep)[0] != os.pardir
    return moved if is_inside and os.path.exists(moved) else path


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
