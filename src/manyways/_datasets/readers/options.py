"""What every reader is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..._errors import InputError

MAX_ROW_CHARACTERS = 32_000_000


@dataclass(frozen=True)
class Options:
    path: Path
    separator: str | None
    encoding: str | None
    header_line: int | None
    sheet: str | None
    wanted: Sequence[str] = ()
    # A reader fills this in: by each column's name, how the file spells it.
    headers: dict[str, str] = field(default_factory=dict, compare=False)

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")
