"""A batch's requests wait out an outage, so that no row fails and none starts over.

A request that has used up its retries may be a bad one, or the provider may be down. It is a bad
one if another was answered since it first failed. With no such evidence, we repeat the last
request that worked: if that now fails too, it is an outage.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import anyio

from .._details import Call
from .._errors import LMError, is_outage
from .._models.ask import ModelWrapper, complete
from .._models.cache import if_cached
from .._protocols import Model, Reply, Request
from .._runtime.budget import within_deadline
from .._runtime.loops import now
from .._runtime.rank import Backlog
from .._runtime.scope import Steering, current, enter, using
from .._text import error_text

PATIENCE = 600.0
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 10.0
# Most probes are waiting requests, which waste nothing. Those might all be bad ones, though.
_KNOWN_GOOD_EVERY = 8


@dataclass(eq=False)
class _Watch:
    """What one batch has seen of one model."""

    # It is kept, so that no other model can take the id under which this is filed.
    model: Model
    good: Request | None = None
    # When the latest request that was answered had been sent.
    up_at: float = -math.inf
    # During an outage: when it began, and its first error.
    down: tuple[float, LMError] | None = None
    probes: Iterator[int] = field(default_factory=itertools.count)
    outages: int = 0
    turn: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))


@dataclass
class Outages:
    """One batch's view of its models.

    Attributes:
        backlog: The batch, whose progress display is told of an outage.
        patience: The seconds for which its requests wait.
        ledgers: Where to enter a probe, which is no row's own request.
    """

    backlog: Backlog
    patience: float = PATIENCE
    ledgers: tuple[list[Call], ...] = ()
    watches: dict[int, _Watch] = field(default_factory=dict)

    @contextlib.contextmanager
    def waited_out(self) -> Iterator[None]:
        wrappers = current().wrappers
        if _patient not in wrappers:
            wrappers += (_patient,)
        with using(_outages, self), enter(wrappers=wrappers):
            yield


_outages: ContextVar[Outages | None] = ContextVar("manyways.outages", default=None)


def _patient(model: Model) -> Model:
    outages = _outages.get()
    scope = current()
    if outages is None or scope.backlog is not outages.backlog or model.description.batched:
        return model
    if scope.rank and scope.rank.has_standby:
        return model
    return _Patient(model, outages)


class _Patient(ModelWrapper):
    """It serves one request."""

    def __init__(self, model: Model, outages: Outages) -> None:
        super().__init__(model)
        self._outages = outages
        key = id(model.description)
        if key not in outages.watches:
            outages.watches[key] = _Watch(model)
        self._watch = outages.watches[key]
        self._tries: list[Call] = []

    async def complete(self, request: Request) -> Reply:
        watch = self._watch
        last_chance = False
        while True:
            if watch.down:
                reply = await if_cached(self.inner, request, complete) or await self._probe(request)
                if reply:
                    return reply
                continue
            outages = watch.outages
            try:
                return await self._send(replace(request, patient=False) if last_chance else request)
            except LMError as error:
                if watch.good is None or not is_outage(error) or not self._tries:
                    raise
                first_failed = self._tries[0].ended or now()
                last_sent = self._tries[-1].started
                others_worked = first_failed < watch.up_at <= last_sent
                if outages == watch.outages and (last_chance or others_worked):
                    raise
                failure = error
            with within_deadline(current().accounts):
                async with watch.turn:
                    unsure = outages == watch.outages and watch.up_at <= last_sent
                    if unsure and not await self._known_good_works():
                        watch.down = (now(), failure)
                        watch.probes = itertools.count(1)
                        watch.outages += 1
            # If the provider is up, one more try tells whether this request only just missed it.
            last_chance = outages == watch.outages

    async def _send(self, request: Request) -> Reply:
        tries = self._tries
        tries.clear()
        with enter(ledgers=(*current().ledgers, tries)):
            reply = await complete(self.inner, request)
        if tries and not tries[-1].cached:
            watch = self._watch
            watch.good = request
            watch.up_at = max(watch.up_at, tries[-1].started)
            watch.down = None
            self._outages.backlog.notes.pop(watch, None)
        return reply

    async def _probe(self, request: Request) -> Reply | None:
        """Wait for a turn to see if the outage is over. The reply, if this request found it so."""
        with within_deadline(current().accounts):
            async with self._watch.turn:
                if not self._watch.down:
                    return None
                number = next(self._watch.probes)
                await self._pause(number, *self._watch.down)
                if number % _KNOWN_GOOD_EVERY == 0:
                    await self._known_good_works()
                    return None
                try:
                    return await self._send(replace(request, patient=False))
                except LMError as error:
                    if not is_outage(error):
                        raise
        return None

    async def _pause(self, number: int, since: float, error: LMError) -> None:
        patience = self._outages.patience
        if now() - since >= patience:
            raise LMError(
                f"The run stopped after {patience:g} s of an outage. Run it again to resume, "
                f"or raise patience. The first error was: {error}",
                status=error.status,
                permanent=True,
            ) from error
        notes = self._outages.backlog.notes
        notes[self._watch] = f"waiting out an outage: {error_text(error, 120)}"
        await anyio.sleep(min(_FIRST_PAUSE * number, _LONGEST_PAUSE, since + patience - now()))

    async def _known_good_works(self) -> bool:
        assert self._watch.good
        probe = replace(self._watch.good, patient=False, on_text=None, on_arguments=None)
        # The request is another row's, so it is entered for the whole batch and not for this row.
        apart = enter(
            cache=False,
            ledgers=self._outages.ledgers,
            span=None,
            listeners=(),
            steering=Steering(fallback=current().steering.fallback),
        )
        with apart, contextlib.suppress(LMError):
            await self._send(probe)
            return True
        return False
