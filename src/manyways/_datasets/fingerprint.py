"""How checkpoints and pools know a program, and what they do when it has changed."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from .._checks import one_of
from .._errors import ConfigurationError
from .._modules.module import Module, as_module
from .._runtime.scope import context
from .fingerprint_v1 import fingerprint_v1
from .fingerprint_v2 import fingerprint_v2
from .program import Inventory, models_of, program_name
from .summary import first_few

OnChange: TypeAlias = Literal["error", "redo", "keep"]

VERSION = 3
_CHANGES_SHOWN = 4


class Fingerprint:
    """A name for a program or a reward, which changes with anything that decides its answers.

    Attributes:
        name: Its repr, its models and a hash.
        entries: What went into the hash, for saying later what has changed.
    """

    def __init__(self, code: Any, options: Mapping[str, Any] | None = None) -> None:
        self._code = code
        self._options = options
        self.inventory = Inventory(code)
        self.entries = self.inventory.entries
        self.entries |= {f"the {key}": json.dumps(value) for key, value in (options or {}).items()}
        digest = hashlib.sha256(json.dumps(self.entries, sort_keys=True).encode()).hexdigest()
        models = ", ".join(self.inventory.models) or "no model"
        self.name = f"{program_name(as_module(code))[:200]} on {models} [{VERSION}:{digest[:12]}]"

    def matches(self, stored: str) -> bool:
        """Whether a stored name is this program's, in any release's way of writing it."""
        found = re.search(r" \[(?:(\d+):)?([0-9a-f]+)\](\{.*\})?$", stored)
        if found is None:
            return False
        if found[1] is None:
            return stored == fingerprint_v1(self._module())
        if found[1] != "2":
            return self.name.endswith(found[0])
        if self._options is None:
            return stored == fingerprint_v2(self._module())
        # A pool took the first model that the code holds for the default one.
        with context(lm=next(iter(models_of(self._code)), None)):
            return stored == f"{fingerprint_v2(self._module())}{self._options or ''}"

    def changes_since(self, stored: str, entries: Mapping[str, str] | None) -> str:
        """In words, how it differs from the program with that name and those entries."""
        if not entries:
            before = stored.rpartition(" [")[0]
            after = self.name.rpartition(" [")[0]
            if before == after:
                return "its prompts, settings or code are not the same"
            return f"it was {before}, and is now {after}"
        # What is new or gone mostly follows from some other change, so it comes last.
        changes = [
            _change(label, entries[label], value)
            for label, value in self.entries.items()
            if entries.get(label, value) != value
        ]
        changes += [f"added: {label}" for label in self.entries if label not in entries]
        changes += [f"removed: {label}" for label in entries if label not in self.entries]
        return "; ".join(first_few(changes, _CHANGES_SHOWN))

    def _module(self) -> Module:
        return as_module(self._code)


def check_on_change(on_change: object) -> None:
    one_of("on_change", on_change, ("error", "redo", "keep"))


def changed_program(saved: str, changes: str) -> ConfigurationError:
    return ConfigurationError(
        f"The program has changed since {saved}: {changes}. Nothing was sent. To run those again, "
        'pass on_change="redo" (--on-change redo). To keep them, pass on_change="keep".'
    )


def _change(label: str, before: str, after: str) -> str:
    if before.startswith("#") or after.startswith("#"):
        return f"{label} changed"
    return f"{label} changed from {before} to {after}"
