"""The public face of the limiter."""

import math
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import Any, Self

from .._checks import instance_of, one_of, positive, whole_number
from .._runtime.scope import using
from .limiter import Limiter
from .quota import Quota
from .shared.store import Store, Terms

# A forked process must start each of these afresh.
_alive: "weakref.WeakSet[Limits]" = weakref.WeakSet()
_store_for: "ContextVar[Callable[[Limits], Store] | None]" = ContextVar(
    "manyways.store_for", default=None
)


@dataclass(frozen=True, eq=False)
class Limits:
    """Limits on requests. Give the same object to several models, and they share one quota.

    Attributes:
        concurrency: The most requests in flight at the same time.
        requests_per_minute: The most requests in a minute. They are spread evenly over it.
        tokens_per_minute: The most tokens in a minute, prompts and replies together.
        adaptive: Also keep to the limits that the provider's headers announce, and slow down after
            a 429.
        shared: The URL of a Redis or Valkey server. All processes that give this URL share one
            quota. End it with `?quota=NAME` to keep several quotas on one server.
        max_queue: The most requests that may wait in this process. One more raises
            `QueueFullError`. Speculative requests and the rows of a batch do not count.
    """

    concurrency: int = 64
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    adaptive: bool = True
    shared: str | None = None
    max_queue: int | None = field(default=None, kw_only=True)
    _store: Store | None = field(init=False, repr=False, default=None)  # see `pickled_into`

    def __post_init__(self) -> None:
        store = self._store if self.shared is None else self._redis_store()  # hides the password
        one_of("adaptive", self.adaptive, (True, False))
        given = {"requests": self.requests_per_minute, "tokens": self.tokens_per_minute}
        rates = {m: positive(f"{m}_per_minute", v) for m, v in given.items() if v is not None}
        # Redis keeps 14 digits, and workers with the same limits must still be seen to agree.
        rates = {meter: float(f"{rate:.12g}") for meter, rate in rates.items() if rate < math.inf}
        terms = Terms(whole_number("concurrency", self.concurrency), rates, bool(self.adaptive))
        if self.max_queue is not None:
            whole_number("max_queue", self.max_queue, least=0)
        if store is None:
            limiter = Limiter(Quota(*terms, local=True), self.max_queue)
        else:
            from .shared.worker import SharedQuota

            quota = SharedQuota(store, terms, self.max_queue)
            weakref.finalize(self, quota.retire)
            limiter = quota.limiter
        vars(self)["_limiter"] = limiter
        _alive.add(self)

    def _redis_store(self) -> Store:
        from .._runtime.redis import Url
        from .shared.redis import RedisStore

        instance_of("shared", self.shared, str, "a URL, such as 'redis://localhost:6379'")
        url = Url(self.shared)
        vars(self)["shared"] = url
        return RedisStore(url)

    def __getstate__(self) -> dict[str, Any]:
        state = {f.name: getattr(self, f.name) for f in fields(self)}
        store_for = _store_for.get()
        if store_for and self.shared is None and self._store is None:
            state["_store"] = store_for(self)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy would double the quota


def limiter_of(limits: Limits) -> Limiter:
    limiter: Limiter = vars(limits)["_limiter"]
    return limiter


def pickled_into(store_for: Callable[[Limits], Store]) -> AbstractContextManager[None]:
    """In this block, a Limits with no store is pickled so that its copies share the given one."""
    return using(_store_for, store_for)


def _after_fork() -> None:
    """The parent's waiters, slots, locks and thread mean nothing in the child."""
    for limits in list(_alive):
        limits.__post_init__()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
