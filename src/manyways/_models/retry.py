"""When to try a request again, and how long to wait first."""

import logging
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import tenacity

from .._runtime.tracing import for_logs
from .faults import Fault

T = TypeVar("T")

_log = logging.getLogger("manyways")
_jitter = random.Random()  # not the global one, which the user may have seeded


async def with_retries(send: Callable[[], Awaitable[T]], max_retries: int) -> T:
    # tenacity is set up only after a failure, since it adds a tenth to the CPU of a call.
    try:
        return await send()
    except Fault as fault:
        first = [fault]

    async def resend() -> T:
        if first:
            raise first.pop()
        return await send()

    return await _retrying(max_retries)(resend)


def _retrying(max_retries: int) -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Fault) and error.retry),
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
    asked = _fault(state).error.retry_after
    if asked is not None:
        return asked
    return min(8.0, 0.5 * 2.0 ** min(state.attempt_number - 1, 4)) * _jitter.uniform(0.5, 1)


def _note(state: tenacity.RetryCallState) -> None:
    _log.info("Retrying in %.2f s: %s", state.upcoming_sleep, for_logs(_fault(state).error))
