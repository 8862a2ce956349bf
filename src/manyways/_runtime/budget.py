"""Caps on spending, and the accounts that count against them.

Each `with mw.context(budget=...)` block has an `Account`, and each request a `Charge` in all the
accounts around it. A charge goes through three steps:

1. `wait_for_room`, before the request joins the limiter's queue. This reserves nothing, so a
   request that is stuck in the queue cannot keep the budget from others.
2. `commit`, as it leaves the limiter. This checks again and counts the request under one lock, so a
   cap on requests is never exceeded, even across threads.
3. `settle`, exactly once for each commit, which replaces the estimate with the real usage.

Tokens and dollars are known only at step 3. A needed request is refused only once the settled
amount has reached the cap, so those two caps can be overshot by the requests in flight. A
speculative request must also leave half of what remains. If it cannot, it waits until there is
room, or until it becomes needed or is cancelled.
"""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import anyio

from .._checks import number, whole_number
from .._details import Span
from .._errors import BudgetExceeded
from .._usage import Usage
from .loops import Signal, now
from .rank import Rank, parked

# How long a budget may have nothing in flight before a waiting speculative request is let through.
STALL_SECONDS = 2.0

# One lock serves all accounts, because a charge must enter several of them or none.
_lock = threading.RLock()


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Caps on what a `with mw.context(budget=...)` block may spend.

    It is a plain value: each block counts from zero, and nested blocks all apply.

    Attributes:
        requests: The most requests. Retries count, and replies from the cache do not.
        tokens: No request is sent once this many tokens are used. Those in flight still finish.
        cost: The same, in dollars. It needs the model's price.
        seconds: The time allowed, from the start of the block.
    """

    requests: int | None = None
    tokens: int | None = None
    cost: float | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                (whole_number if name in ("requests", "tokens") else number)(name, value, least=0)


class Account:
    """What one block has spent. `rank` is that of the attempt in which the block was opened."""

    def __init__(self, budget: Budget, rank: Rank | None) -> None:
        self.budget, self.rank = budget, rank
        self.deadline = now() + (math.inf if budget.seconds is None else budget.seconds)
        self.caps = {k: v for k, v in vars(budget).items() if v is not None and k != "seconds"}
        # Requests are spent as they leave; tokens and cost are pending until the reply.
        self.spent = defaultdict[str, float](float)
        self.pending = defaultdict[str, float](float)
        # The part of those two that went to attempts that are still speculative.
        self.speculative = defaultdict[str, float](float)
        self.in_flight, self.last_active = 0, now()
        self.waiters: set[Signal] = set()
        # By these, a strategy tells its own budget from one that an attempt has opened.
        self.errors = weakref.WeakSet[BudgetExceeded]()

    def has_room_to_speculate(self, estimate: Mapping[str, float]) -> bool:
        # Speculation, this request included, may take half of what would be left without it. The
        # other half stays for the needed attempts and for their judges.
        return all(
            self.speculative[name] + 2 * estimate[name]
            <= cap - self.spent[name] - self.pending[name]
            and self.spent[name] < cap
            for name, cap in self.caps.items()
        )

    def may_be_spent(self) -> bool:
        """Whether the requests in flight could use up a cap, going by their estimates."""
        return any(self.spent[name] + self.pending[name] >= cap for name, cap in self.caps.items())

    def exceeded(self, name: str) -> BudgetExceeded:
        error = BudgetExceeded(
            f"The budget of {name}={getattr(self.budget, name):g} ran out before there was an "
            "answer. Increase the budget, or ask for less."
        )
        self.errors.add(error)
        return error


class Charge:
    """One request's entry in every account around it."""

    def __init__(
        self, accounts: Sequence[Account], rank: Rank | None, tokens: float, cost: float
    ) -> None:
        self._accounts, self._rank = accounts, rank
        self._amounts = {"requests": 1, "tokens": tokens, "cost": cost}
        self._speculative_in: set[Account] = set()
        self._forced = False

    async def wait_for_room(self) -> None:
        """A needed request has room or raises; a speculative one waits for room or promotion."""
        if self._rank and self._short_accounts():
            since = now()
            with self._settlements() as signal, parked(self._rank):
                for account in self._accounts:
                    self._rank.when_needed(signal.set, within=account.rank)
                while self._must_wait(since):
                    await signal.wait(until=now() + STALL_SECONDS)
                    signal.clear()
        error = spent(self._accounts)
        if error:
            raise error

    async def commit_when_sure(self) -> None:
        """Commit a request that does not pass the limiter, such as an entry of a batch job.

        Nothing else bounds how many of those are in flight, so it waits until their estimates leave
        room under every cap.
        """
        with self._settlements() as signal:
            while True:
                await self.wait_for_room()
                if not any(map(Account.may_be_spent, self._accounts)) and self.commit():
                    return
                await signal.wait(until=now() + STALL_SECONDS)
                signal.clear()

    def commit(self) -> bool:
        """Count the request, as it leaves the limiter, if there is still room."""
        with _lock:
            if spent(self._accounts) or self._short_accounts():
                return False
            for account in self._accounts:
                account.in_flight += 1
                account.spent["requests"] += 1
                _add(account.pending, {**self._amounts, "requests": 0})
                if self._rank and not self._rank.needed_within(account.rank):
                    self._speculative_in.add(account)
                    _add(account.speculative, self._amounts)
                    self._rank.when_needed(partial(self._promoted, account), within=account.rank)
        return True

    def settle(self, usage: Usage) -> None:
        """Replace the estimate with the real usage. If that is unknown, the estimate stands."""
        with _lock:
            held = self._amounts
            if not usage.unmetered:
                tokens = usage.prompt_tokens + usage.completion_tokens
                self._amounts = {
                    "requests": usage.requests,
                    "tokens": tokens,
                    "cost": usage.cost or 0,
                }
            elif usage.estimated_cost is not None:
                self._amounts = {**held, "cost": usage.estimated_cost}
            for account in self._accounts:
                account.in_flight, account.last_active = account.in_flight - 1, now()
                _add(account.pending, {**held, "requests": 0}, -1)
                _add(account.spent, {**self._amounts, "requests": usage.requests - 1})
                if account in self._speculative_in:
                    _add(account.speculative, held, -1)
                    _add(account.speculative, self._amounts)
                for waiter in account.waiters.copy():
                    waiter.set()

    @contextmanager
    def _settlements(self) -> Iterator[Signal]:
        """A signal that is set whenever a request settles in one of these accounts."""
        signal = Signal()
        for account in self._accounts:
            account.waiters.add(signal)
        try:
            yield signal
        finally:
            for account in self._accounts:
                account.waiters.discard(signal)

    def _promoted(self, account: Account) -> None:
        with _lock:
            self._speculative_in.discard(account)
            _add(account.speculative, self._amounts, -1)

    def _short_accounts(self) -> list[Account]:
        """The accounts in which this request is speculative and that have no room for it."""
        return [
            account
            for account in self._accounts
            if self._rank
            and not self._forced
            and not self._rank.needed_within(account.rank)
            and not account.has_room_to_speculate(self._amounts)
        ]

    def _must_wait(self, since: float) -> bool:
        with _lock:
            short = self._short_accounts()
            if not short:
                return False
            # If nothing has been in flight for a while, the needed attempt may be waiting for a
            # lock that this one holds. One request is then let through, to avoid a deadlock.
            quiet_since = max(since, *(account.last_active for account in short))
            if not any(a.in_flight for a in short) and now() - quiet_since >= STALL_SECONDS - 1e-6:
                self._forced = True
                for account in short:
                    account.last_active = now()
            return not self._forced


def spent(accounts: Sequence[Account]) -> BudgetExceeded | None:
    """The error of a budget that allows no further request."""
    for account in accounts:
        for name, cap in account.caps.items():
            if account.spent[name] >= cap:
                return account.exceeded(name)
        if now() >= account.deadline:
            return account.exceeded("seconds")
    return None


def _add(totals: dict[str, float], amounts: Mapping[str, float], sign: int = 1) -> None:
    for name, amount in amounts.items():
        totals[name] += sign * amount


def requests_left(accounts: Sequence[Account]) -> float:
    left = (a.caps.get("requests", math.inf) - a.spent["requests"] for a in accounts)
    return min(left, default=math.inf)


def ran_out(accounts: Sequence[Account], error: BaseException | None) -> bool:
    """Whether the error is from one of these budgets, and not from a block further in."""
    return isinstance(error, BudgetExceeded) and any(error in a.errors for a in accounts)


def cut_short(accounts: Sequence[Account], span: Span) -> bool:
    """Whether a budget has run out, and stopped something that this span's result rests on."""
    if not spent(accounts):
        return False
    if isinstance(span.error, BudgetExceeded) or span.notes.get("stop_reason") == "budget":
        return True
    winners = [c for c in span.children if c.kind == "attempt" and c.subject.passed]
    return any(cut_short(accounts, child) for child in winners or span.children)


def within_deadline(accounts: Sequence[Account]) -> AbstractContextManager[None]:
    """Raise BudgetExceeded if the block is still waiting at the nearest deadline."""
    nearest = min(accounts, key=lambda account: account.deadline) if accounts else None
    return _until(nearest) if nearest and nearest.deadline < math.inf else nullcontext()


@contextmanager
def _until(nearest: Account) -> Iterator[None]:
    if nearest.deadline > now():
        with anyio.move_on_after(nearest.deadline - now()) as scope:
            yield
        if not scope.cancelled_caught:
            return
    raise nearest.exceeded("seconds")
