"""A limit on how many copies of a reward run together, and for how long."""

import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from .._checks import positive
from .._errors import Error
from .._limits.limits import Limits, limiter_of
from .._limits.quota import Load
from .._runtime.invoke import invoke, is_async
from .._runtime.scope import current
from .reward import RewardFn, Score, check_function


def limited(
    reward_fn: RewardFn, *, concurrency: int = 64, timeout: float | None = None
) -> Callable[[dict[str, Any], Any], Awaitable[float | Score]]:
    """A reward or metric with limits of its own. Every call that uses the result shares them.

    Args:
        reward_fn: The function to limit, such as one that runs tests.
        concurrency: The most that run together. Needed attempts go first, and tenants take turns.
        timeout: The seconds after which one run fails its attempt. Waiting does not count.
    """
    check_function("reward_fn", reward_fn)
    slots = Limits(concurrency)
    seconds = None if timeout is None else positive("timeout", timeout)

    @functools.wraps(reward_fn, updated=())
    async def within_limits(args: dict[str, Any], pred: Any) -> float | Score:
        permit = await limiter_of(slots).acquire(Load(), current().rank)
        # Plain code cannot be interrupted, so a thread that has begun frees the slot itself.
        claimed = threading.Lock()

        def in_thread() -> Any:
            if not claimed.acquire(blocking=False):
                return None
            result = None
            try:
                result = reward_fn(args, pred)
                return result
            finally:
                if inspect.isawaitable(result):  # the work is still to come, on the loop
                    claimed.release()
                else:
                    permit.release()

        try:
            with anyio.move_on_after(seconds):
                work = (
                    functools.partial(reward_fn, args, pred) if is_async(reward_fn) else in_thread
                )
                result: float | Score = await invoke(work)
                return result
        finally:
            if claimed.acquire(blocking=False):
                permit.release()
        raise Error(f"The reward did not finish within its timeout of {seconds:g} s.")

    return within_limits
