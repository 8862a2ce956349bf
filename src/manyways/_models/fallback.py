"""A model that hands a request to another when its provider is failing."""

import logging
import math
from dataclasses import replace

from .._details import Call
from .._errors import (
    AuthenticationError,
    LMError,
    LMTimeoutError,
    QueueFullError,
    RateLimitError,
    is_outage,
)
from .._protocols import Model, Reply, Request
from .._runtime.loops import now
from .._runtime.scope import current, enter
from .._runtime.tracing import for_logs
from .ask import complete
from .cache import if_cached

_FIRST_REST = 1.0
_LONGEST_REST = 10.0

_log = logging.getLogger("manyways")


class Health:
    """Whether a model is being rested. Threads share it with no lock: a race costs one probe."""

    def __init__(self) -> None:
        self._rest = 0.0
        self._resting_until = -math.inf
        self._failed_at = -math.inf

    def may_try(self) -> bool:
        if not self._rest:
            return True
        if now() < self._resting_until:
            return False
        self._resting_until = now() + self._rest  # this request is the probe, and the rest skip
        return True

    def worked(self, started: float) -> None:
        if started >= self._failed_at:  # a request from before the failure says nothing of now
            self._rest = 0

    def failed(self, started: float, asked: float | None) -> None:
        if started >= self._failed_at:  # those that were in flight together count once
            self._rest = min(2 * self._rest, _LONGEST_REST) or _FIRST_REST
            self._failed_at = now()
            self._resting_until = self._failed_at + max(self._rest, asked or 0)

    def __reduce__(self) -> tuple[type["Health"], tuple[()]]:
        return Health, ()


class Fallback:
    def __init__(self, first: Model, other: Model, health: Health) -> None:
        self.description = first.description
        self._first = first
        self._other = other
        self._health = health

    async def complete(self, request: Request) -> Reply:
        # A cached reply is good while its model is resting, and says nothing of its health.
        cached = await if_cached(self._first, request, complete)
        if cached:
            return cached
        if current().offline:
            return await self._first.complete(request)
        if self._health.may_try():
            try:
                return await self._ask_first(replace(request, patient=False))
            except LMError as error:
                if not _is_the_models_fault(error):
                    raise
                _log.info(
                    "%s failed, so its fallback answers: %s", self.description, for_logs(error)
                )
        try:
            return await self._ask_other(request)
        except LMError as error:
            if not (request.patient and _is_the_models_fault(error)):
                raise
        # Both are failing, so the first gets the retries that it was spared.
        return await self._ask_first(request)

    async def _ask_first(self, request: Request) -> Reply:
        started = now()
        try:
            reply = await self._first.complete(request)
        except LMError as error:
            if _is_the_models_fault(error):
                self._health.failed(started, error.retry_after)
            raise
        self._health.worked(started)
        return reply

    async def _ask_other(self, request: Request) -> Reply:
        calls: list[Call] = []
        try:
            with enter(ledgers=(*current().ledgers, calls)):
                return await complete(self._other, request)
        finally:
            for call in calls:
                call.fallback = True


def _is_the_models_fault(error: LMError) -> bool:
    if isinstance(error, AuthenticationError | LMTimeoutError | RateLimitError):
        return not isinstance(error, QueueFullError)
    # A permanent error with a 400 is about a parameter; the others, about the model or address.
    return is_outage(error) or (error.permanent and error.status not in (400, 422))
