"""All the rows that some modules can take, for a job that holds them in memory."""

import contextlib
from collections.abc import Sequence
from typing import Any

from .._errors import InputError
from .._modules.description import describe
from .._modules.module import Module
from .._runtime.row import Row
from .inputs import inputs_from, required_inputs
from .source import Source


async def usable_rows(rows: Any, modules: Sequence[Module]) -> tuple[dict[int, Row], list[str]]:
    """The rows that every module can take, by their index, and a note about any others."""
    fields = [describe(module).inputs for module in modules]
    usable: dict[int, Row] = {}
    skipped: list[InputError] = []
    async with contextlib.aclosing(Source(rows, required_inputs(*modules))) as source:
        await source.check_columns()
        while (row := await source.next()) is not None:
            try:
                if isinstance(row, InputError):
                    raise row
                for each in fields:
                    inputs_from(row, each)
                usable[len(usable) + len(skipped)] = row
            except InputError as error:
                skipped.append(error)
    if not usable:
        raise skipped[0] if skipped else InputError("There are no rows to run.")
    if not skipped:
        return usable, []
    return usable, [f"Rows left out as unusable: {len(skipped):,}. First: {skipped[0]}"]
