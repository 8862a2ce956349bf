"""The file that `manyways tune -o best.py` writes, for the other commands to run."""

import ast
import keyword
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from .._errors import ConfigurationError
from .loading import split_target
from .options import check_writable

_OPENING = "# Written by `manyways tune`, which replaces this file when it runs again.\n"
_WIDTH = 96


class ProgramFile:
    """Building one checks that it can be written, so do that before anything is spent.

    Args:
        path: Where it goes.
        targets: The user's own code that it needs, each as FILE.py:NAME or package.module:NAME.
    """

    def __init__(self, path: Path, targets: Sequence[str]) -> None:
        self.path = path
        self._targets = [split_target(target) for target in targets]
        check_writable(path)
        if path.exists() and not path.read_bytes().startswith(_OPENING.strip().encode()):
            raise ConfigurationError(
                f"{path} was not written by tune, which would replace it. Name another file."
            )
        names = [name for _, name in self._targets]
        if len(set(names)) < len(names):
            raise ConfigurationError(f"{path} cannot import two things that have the same name.")
        files = {Path(place).resolve() for place, _ in self._targets if place.endswith(".py")}
        stems = [path.stem, *sys.stdlib_module_names, *(file.stem for file in files)]
        for stem in (file.stem for file in files):
            if not stem.isidentifier() or keyword.iskeyword(stem) or stems.count(stem) > 1:
                raise ConfigurationError(
                    f"{path} must import {stem}.py, and Python cannot import it by that name. "
                    "Rename it."
                )

    def write(self, about: str, code: str, default_lm: str | None) -> None:
        """`default_lm` is for the modules in the user's own code that name no model."""
        comment = textwrap.fill(about, _WIDTH, initial_indent="# ", subsequent_indent="# ")
        parts = [f"{_OPENING}#\n{comment}", *self._imports()]
        if self._targets and default_lm:
            parts.append(f"mw.configure(lm={default_lm})")
        parts.append(_laid_out("program = ", ast.parse(code, mode="eval").body, ""))
        self.path.write_text("\n\n".join(parts) + "\n", "utf-8", "replace")

    def _imports(self) -> list[str]:
        here = self.path.resolve().parent
        folders: dict[str, None] = {}
        imports = []
        for place, name in self._targets:
            is_file = place.endswith(".py")
            folder = Path(place).resolve().parent if is_file else Path.cwd()
            folders[Path(os.path.relpath(folder, here)).as_posix()] = None
            imports.append(f"from {Path(place).stem if is_file else place} import {name}")
        # Its own folder is on the path already.
        paths = [
            f"sys.path.insert(0, str(Path(__file__).resolve().parent / {folder!r}))"
            for folder in folders
            if folder != "."
        ]
        parts = ["import manyways as mw", "\n".join(paths), "\n".join(imports)]
        if paths:
            parts.insert(0, "import sys\nfrom pathlib import Path")
        return list(filter(None, parts))


def _laid_out(before: str, node: ast.expr, indent: str) -> str:
    """An expression on one line if it fits, and otherwise with a line for each argument."""
    line = f"{indent}{before}{ast.unparse(node)}"
    if len(line) < _WIDTH or not isinstance(node, ast.Call | ast.List):
        return line
    if isinstance(node, ast.List):
        opening = "["
        closing = "]"
        items = [("", item) for item in node.elts]
    else:
        opening = f"{ast.unparse(node.func)}("
        closing = ")"
        items = [("", item) for item in node.args]
        items += [(f"{each.arg}=", each.value) for each in node.keywords]
    inner = "".join(f"{_laid_out(name, item, indent + '    ')},\n" for name, item in items)
    return f"{indent}{before}{opening}\n{inner}{indent}{closing}"
