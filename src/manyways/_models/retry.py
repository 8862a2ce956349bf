"""When to try a request again, and how long to wait first."""

import logging
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import tenacity

from .._errors import LMTimeoutError
from .._runtime.tracing import for_logs
from .faults import Fault

T = TypeVar("T")

_log = logging.getLogger("manyways")
_jitter = random.Random()  # not the global one, which the user may have seeded


async def with_retries(send: Callable[[], Awaitable[T]], max_retries: int, patient: bool) -> T:
    """If it is not `patient`, it tries again only after a stale connection."""
    # tenacity is set up only after a failure, since it adds a tenth to the CPU of a call.
    try:
        return await send()
    except Fault as fault:
        first = [fault]

    async def resend() -> T:
        if first:
            raise first.pop()
        return await send()

    return await _retrying(max_retries, patient)(resend)


def _retrying(max_retries: int, patient: bool) -> tenacity.AsyncRetrying:
    timeouts = 0

    def is_worth_it(error: BaseException) -> bool:
        nonlocal timeouts
        if not (isinstance(error, Fault) and error.retry):
            return False
        timeouts += isinstance(error.error, LMTimeoutError)  # each of these may be billed
        return timeouts < 2 and (patient or error.stale)

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(is_worth_it),
        stop=tenacity.stop_after_attempt(max_retries + 1),
        wait=_wait,
        sleep=anyio.sleep,
        before_sleep=_note,
        reraise=True,
    )


def _fault(state: tenacity.RetryCallState) -> Fault:
    fault = state.outcome.exception() if state.outcome else None
    assert isinstance(fault, Fault)
    return fault


def _wait(state: tenacity.RetryCallState) -> float:
    if _fault(state).stale and state.attempt_number == 1:
        return 0
    asked = _fault(state).error.retry_after
    if asked is not None:
        return asked
    return min(8.0, 0.5 * 2.0 ** min(state.attempt_number - 1, 4)) * _jitter.uniform(0.5, 1)


def _note(state: tenacity.RetryCallState) -> None:
    _log.info("Retrying in %.2f s: %s", state.upcoming_sleep, for_logs(_fault(state).error))
