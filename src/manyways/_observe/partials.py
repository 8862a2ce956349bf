"""mw.partials: a call's prediction, as it grows."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import anyio.lowlevel

from .._models.drafts import Writing
from .._modules.module import Module, ModuleLike
from .._prediction import Prediction
from .._prompting.coerce import match_keys
from .._prompting.json_text import without_thinking
from .._prompting.partial import read_partial
from .._runtime.loops import Items, Signal
from .._runtime.scope import current, enter
from .watching import watching

# A reply is read again once it has grown by this share, which keeps the work linear in its length.
_GROWTH = 1 / 64


class _Drafts:
    """The call never waits for its reader, who gets the newest draft each time."""

    def __init__(self) -> None:
        self._leader: Writing | None = None
        self._read_at = 0.0
        self._shown: dict[str, Any] = {}
        self._changed = Signal()
        self._outcome: Prediction | Exception | None = None

    async def next(self) -> Prediction:
        await anyio.lowlevel.checkpoint()
        while self._outcome is None:
            self._changed.clear()
            if self._leader and self._leader.size > self._read_at:
                self._read_at = self._leader.size * (1 + _GROWTH)
                fields = _fields(self._leader)
                if fields != self._shown and any(each is not None for each in fields.values()):
                    self._shown = fields
                    return Prediction(**fields)
            await self._changed.wait()
        outcome = self._outcome
        self._outcome = StopAsyncIteration()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def run(self, module: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> None:
        try:
            with enter(steering=replace(current().steering, on_draft=self._grown)):
                self._outcome = await module.acall(*args, **inputs)
        except Exception as error:
            self._outcome = error
        finally:
            self.close()

    def close(self) -> None:
        if self._outcome is None:
            self._outcome = StopAsyncIteration()
        self._changed.set()

    def _grown(self, writing: Writing) -> None:
        # The reply that is shown keeps its place until it ends, or attempts would flicker.
        held = self._leader and self._leader.span
        if writing is not self._leader and (not held or held.ended or held is writing.span):
            self._leader = writing
            self._read_at = 0
        if writing is self._leader and writing.size > self._read_at:
            self._changed.set()


def _fields(writing: Writing) -> dict[str, Any]:
    names, prose, tool = writing.drafted
    writing.pieces[:] = ["".join(writing.pieces)]
    if prose:
        return dict.fromkeys(names) | {prose: without_thinking(writing.pieces[0]) or None}
    data = read_partial(writing.pieces[0])
    if tool and not writing.tool and data.get("tool") == tool:  # a call that is written as text
        data = data["args"] if isinstance(data.get("args"), dict) else {}
    try:
        data = match_keys(data, names)
    except ValueError:
        data = {}
    return {name: data.get(name) for name in names}


@asynccontextmanager
async def partials(
    module: ModuleLike, /, *args: Any, **inputs: Any
) -> AsyncIterator[Items[Prediction]]:
    """Call a module, and iterate over predictions that grow as the model writes.

    Each draft replaces the one before, and its fields that have not begun are None. The last is
    the real result. Leaving the block cancels the call.

    Args:
        module: The module to call. To watch a resumed run, pass `agent.resume`.
        *args: Its inputs, in order.
        **inputs: Its inputs, by name.
    """
    async with watching(_Drafts(), module, args, inputs) as drafts:
        yield drafts
