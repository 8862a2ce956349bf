"""A batch's requests wait out an outage, so that no row fails and none starts over.

A request that has used up its retries may be a bad one, or the provider may be down. It is a bad
one if another was answered since it first failed. With no such evidence, we repeat the last
request that worked: if that now fails too, it is an outage.
"""

import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

import anyio

from .._details import Call
from .._errors import LMError, is_outage
from .._protocols import Model, Reply, Request
from .._runtime.budget import within_deadline
from .._runtime.loops import now
from .._runtime.rank import Backlog
from .._runtime.scope import Steering, current, enter
from .._text import error_text
from .cache import if_cached

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 10.0
# Most probes are waiting requests, which waste nothing. Those might all be bad ones, though.
_KNOWN_GOOD_EVERY = 8


class _Watch:
    """What one batch has seen of one model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.good: Request | None = None
        # When the latest request that was answered had been sent.
        self.up_at = -math.inf
        # During an outage: when it began, and its first error.
        self.down: tuple[float, LMError] | None = None
        self.probes = itertools.count()
        self.outages = 0
        self.turn = anyio.Lock(fast_acquire=True)


async def through_outages(
    model: Model,
    request: Request,
    backlog: Backlog,
    send: Callable[[Model, Request], Awaitable[Reply]],
) -> Reply:
    key = id(model.description)
    watch = backlog.watches.get(key) or backlog.watches.setdefault(key, _Watch(model))
    tries: list[Call] = []

    async def attempt(asked: Request) -> Reply:
        tries.clear()
        with enter(ledgers=(*current().ledgers, tries)):
            reply = await send(model, asked)
        if tries and not tries[-1].cached:
            watch.good, watch.up_at = asked, max(watch.up_at, tries[-1].started)
            watch.down = None
            backlog.notes.pop(watch, None)
        return reply

    last_chance = False
    while True:
        outages = watch.outages
        if watch.down is None:
            try:
                return await attempt(replace(request, patient=False) if last_chance else request)
            except LMError as error:
                if watch.good is None or not is_outage(error) or not tries:
                    raise
                first_failed = tries[0].ended or now()
                last_sent = tries[-1].started
                if outages == watch.outages and (
                    last_chance or first_failed < watch.up_at <= last_sent
                ):
                    raise
                failure = error
            with within_deadline(current().accounts):
                async with watch.turn:
                    unsure = outages == watch.outages and watch.up_at <= last_sent
                    if unsure and not await _works(watch, backlog, attempt):
                        watch.down = (now(), failure)
                        watch.probes = itertools.count(1)
                        watch.outages += 1
            # If the provider is up, one more try tells whether this request only just missed it.
            last_chance = outages == watch.outages
        else:
            cached = await if_cached(model, request, send)
            if cached:
                return cached
            with within_deadline(current().accounts):
                async with watch.turn:  # one probe at a time
                    reply = await _probe(watch, request, backlog, attempt) if watch.down else None
                    if reply:
                        return reply


async def _probe(
    watch: _Watch,
    request: Request,
    backlog: Backlog,
    attempt: Callable[[Request], Awaitable[Reply]],
) -> Reply | None:
    assert watch.down
    (since, error) = watch.down
    number = next(watch.probes)
    if now() - since >= backlog.patience:
        raise LMError(
            f"The run stopped after {backlog.patience:g} s of an outage. Run it again to resume, "
            f"or raise patience. The first error was: {error}",
            status=error.status,
            permanent=True,
        ) from error
    backlog.notes[watch] = f"waiting out an outage: {error_text(error, 120)}"
    await anyio.sleep(min(_FIRST_PAUSE * number, _LONGEST_PAUSE, since + backlog.patience - now()))
    if number % _KNOWN_GOOD_EVERY == 0:
        await _works(watch, backlog, attempt)
        return None
    try:
        return await attempt(replace(request, patient=False))
    except LMError as raised:
        if not is_outage(raised):
            raise
    return None


async def _works(
    watch: _Watch, backlog: Backlog, attempt: Callable[[Request], Awaitable[Reply]]
) -> bool:
    assert watch.good
    probe = replace(watch.good, patient=False, on_text=None, on_arguments=None)
    # The request is another row's, so it is entered for the whole batch and not for this row.
    steering = Steering(fallback=current().steering.fallback)
    apart = enter(cache=False, ledgers=backlog.ledgers, span=None, listeners=(), steering=steering)
    with apart, contextlib.suppress(LMError):
        await attempt(probe)
        return True
    return False
