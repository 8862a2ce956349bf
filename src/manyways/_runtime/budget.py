"""Caps on spending, and the accounts that count against them.

Each `with mw.context(budget=...)` block has an `Account`, and each request a `Charge` in all the
accounts around it. A charge goes through three steps:

1. `wait_for_room`, before the request joins the limiter's queue. This reserves nothing, so a
   request that is stuck in the queue cannot keep the budget from others.
2. `commit`, as it leaves the limiter. Under one lock, this checks again, chooses a limit for the
   reply, and reserves the most that the request can then cost. So no cap is passed, even across
   threads.
3. `settle`, exactly once for each commit, which replaces the reservation with the real usage. A
   request that was cancelled or lost may still be billed in full, so its reservation stands.

A request that finds no room waits for those in flight to settle, and is refused once there are
none. A speculative request must also leave half of what remains. If it cannot, it waits until there
is room, or until it becomes needed or is cancelled.
"""

import math
import threading
import warnings
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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
_ROUNDING = 1e-9

# One lock serves all accounts, because a charge must enter several of them or none.
_lock = threading.RLock()


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Caps on what a `with mw.context(budget=...)` block may spend.

    It is a plain value: each block counts from zero, and nested blocks all apply.

    Attributes:
        requests: The most requests. Retries count, and replies from the cache do not.
        tokens: The most tokens, prompts and replies together.
        cost: The most dollars. It needs the model's price.
        seconds: The time allowed, from the start of the block.
    """

    requests: int | None = None
    tokens: int | None = None
    cost: float | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check = whole_number if name in ("requests", "tokens") else number
            if value is not None:
                check(name, value, least=0)


@dataclass(frozen=True, kw_only=True)
class Quote:
    """What one request may take. The amounts are by the name of a cap, "tokens" or "cost"."""

    prompt: Mapping[str, float]
    # Errors in many estimates could add up, so requests that overlap reserve this for the prompt.
    prompt_at_most: Mapping[str, float]
    reply_token: Mapping[str, float]
    # Lengths of the reply, in tokens: the least that is worth sending it for, the usual one, one
    # that is seldom passed, and the most that it can have with no limit of ours.
    least: int
    usual: int
    enough: int
    most: int
    # Whether the user chose `most`.
    chosen: bool
    # The highest limit that is of use, unless there can be none.
    generous: float
    # The higher this is, the less it takes beyond `enough`.
    caution: float
    # The part of a cap that is too small to be worth another round of requests.
    remainder: float = 0.0

    def amounts(self, prompt: Mapping[str, float], length: float) -> dict[str, float]:
        return {name: prompt[name] + length * self.reply_token[name] for name in prompt}


class Account:
    """What one block has spent. `rank` is that of the attempt in which the block was opened."""

    def __init__(self, budget: Budget, rank: Rank | None) -> None:
        self.budget = budget
        self.rank = rank
        self.deadline = now() + (math.inf if budget.seconds is None else budget.seconds)
        self.caps: dict[str, float] = {
            name: cap for name, cap in vars(budget).items() if cap is not None and name != "seconds"
        }
        # The caps for which the length of a reply matters.
        self.sized = [name for name in self.caps if name != "requests"]
        # Requests are spent as they leave, and tokens and cost when they settle. Until then, those
        # two are counted both at their most and at what they will probably come to.
        self.spent = defaultdict[str, float](float)
        self.reserved = defaultdict[str, float](float)
        self.expected = defaultdict[str, float](float)
        # The part of what is spent or expected that went to attempts that are still speculative.
        self.speculative = defaultdict[str, float](float)
        # The requests that have been asked for and have not ended, and those of them that are sent.
        self.open = 0
        self.in_flight = 0
        # Those that ended with no reply, and may have been billed in full.
        self.lost = 0
        self.last_active = now()
        # Speculative requests and user's code wait here. Other requests wait their turn in `queue`.
        self.waiters: set[Signal] = set()
        self.queue: OrderedDict[Signal, None] = OrderedDict()
        # The cap that has had no room for a request, though some of it may be left.
        self.refused: str | None = None
        # By these, a strategy tells its own budget from one that an attempt has opened.
        self.errors = weakref.WeakSet[BudgetExceeded]()
        # By the name of a user's function or module: the largest cost that it has recorded, and
        # how many of its calls are running.
        self.recorded: dict[str, float] = {}
        self._running = Counter[str]()
        self._has_warned = False

    def add_cost(self, name: str, dollars: float) -> None:
        with _lock:
            self.spent["cost"] += dollars
            self.recorded[name] = max(dollars, self.recorded.get(name, 0))

    def count_running(self, name: str, change: int) -> None:
        with _lock:
            self._running[name] += change
            if change < 0 and self.recorded.get(name):
                self.wake_waiters()

    def is_held_by_running_code(self, name: str) -> bool:
        """Whether a call must wait, as those that are running may each record their most again."""
        with _lock:
            held = sum(cost * self._running[other] for other, cost in self.recorded.items())
            own = self.recorded.get(name, 0)
            return held > 0 and own > 0 and self._cost_left() - held < own - _ROUNDING

    def check_recorded_cost(self) -> None:
        """Code that records its cost afterwards may start only if as much again would fit."""
        with _lock:
            largest = max(self.recorded.values(), default=0)
        if largest and self._cost_left() < largest - _ROUNDING:
            self.refused = "cost"
            raise self.exceeded("cost")

    def _cost_left(self) -> float:
        return self.caps.get("cost", math.inf) - self.spent["cost"] - self.reserved["cost"]

    def warn_of_unseen_cost(self) -> None:
        if "cost" in self.caps and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The budget caps cost, but cannot see what a call spent: it made no request "
                "through manyways. Give your agent lm.openai_client(), or call "
                "mw.record_cost(dollars), with 0 if it is free.",
                stacklevel=1,
            )

    def reply_limit(self, name: str, quote: Quote) -> float:
        """The tokens that this cap gives to a reply now, or 0 if it has too few."""
        cap = self.caps[name]
        free = cap - self.spent[name] - self.reserved[name]
        prompt = quote.prompt_at_most[name] if self.in_flight else quote.prompt[name]
        rate = quote.reply_token[name]
        if free < prompt or free < quote.remainder * cap:
            return 0
        if not rate:
            return math.inf
        affordable = (free - prompt) / rate
        if affordable < (quote.enough if self.in_flight else quote.least):
            return 0
        waiting = max(1, self.open - self.in_flight)
        if quote.chosen and waiting * (prompt + quote.most * rate) <= free:
            return math.inf
        # More room makes a cut less likely, but a lost request keeps all that it has reserved. So
        # only the first half of a cap is shared out, and less of it as more requests are lost.
        crowd = (2 * waiting + self.in_flight) * (1 + self.lost) * quote.caution
        share = (free - cap / 2) / crowd / rate
        if share < quote.most:
            share = min(share, quote.generous)
        return min(affordable, max(quote.enough, share))

    def has_room_to_speculate(self, expected: Mapping[str, float]) -> bool:
        # Speculation, this request included, may take half of what would be left without it. The
        # other half stays for the needed attempts and for their judges.
        return all(
            self.speculative[name] + 2 * expected[name]
            <= cap - self.spent[name] - self.expected[name]
            and self.spent[name] < cap
            for name, cap in self.caps.items()
        )

    def wake_waiters(self) -> None:
        for signal in self.waiters.copy():
            signal.set()

    def wake_next(self) -> None:
        """Only the first in the queue is woken, since a Batch API may have 50,000 there."""
        while self.queue and not next(iter(self.queue)).set():  # Its loop has closed.
            self.queue.popitem(last=False)

    def leave_queue(self, signal: Signal) -> None:
        if signal in self.queue:
            del self.queue[signal]
            self.wake_next()

    def exceeded(self, name: str) -> BudgetExceeded:
        error = BudgetExceeded(
            f"The budget of {name}={getattr(self.budget, name):g} ran out before there was an "
            "answer. Increase the budget, or ask for less."
        )
        self.errors.add(error)
        return error


class Charge:
    """One request's entry in every account around it.

    Attributes:
        limit: Once it is committed, the limit on its reply that it must be sent with, if any.
    """

    def __init__(
        self, accounts: Sequence[Account], rank: Rank | None, get_quote: Callable[[], Quote]
    ) -> None:
        self.limit: int | None = None
        self._length = 0
        self._accounts = accounts
        self._rank = rank
        self._get_quote = get_quote
        self._amounts: dict[str, float] = {}
        self._renew_quote()
        self._reserved: dict[str, float] = {}
        self._speculative_in: set[Account] = set()
        self._forced = False

    async def wait_for_room(self) -> None:
        """Return once the request fits, or raise BudgetExceeded if it never will."""
        if self._rank and self._short_accounts():
            await self._wait_to_speculate(self._rank)
        if self._full_account():
            await self._wait_in_queue()

    async def commit_when_sure(self) -> None:
        """Commit a request that does not pass the limiter, such as an entry of a batch job."""
        while not self.commit():
            await self.wait_for_room()

    def commit(self) -> bool:
        """Count the request, as it leaves the limiter, if there is still room."""
        self._renew_quote()
        quote = self._quote
        with _lock:
            limits = [a.reply_limit(name, quote) for a in self._accounts for name in a.sized]
            if not all(limits) or _used_up(self._accounts) or self._short_accounts():
                return False
            self._length = int(min([quote.most, *limits]))
            self.limit = self._length if self._length < quote.most else None
            self._reserved = quote.amounts(quote.prompt_at_most, self._length)
            for account in self._accounts:
                account.in_flight += 1
                account.spent["requests"] += 1
                _add(account.reserved, self._reserved)
                _add(account.expected, {**self._amounts, "requests": 0})
                if self._rank and not self._rank.needed_within(account.rank):
                    self._speculative_in.add(account)
                    _add(account.speculative, self._amounts)
                    self._rank.when_needed(partial(self._promoted, account), within=account.rank)
        return True

    def settle(self, usage: Usage, reply_tokens: float = math.inf) -> None:
        """Replace the reservation with the usage. `reply_tokens` stands in if none was reported."""
        if usage.unmetered:
            used = self._quote.amounts(self._quote.prompt, min(self._length, reply_tokens))
        else:
            tokens = usage.prompt_tokens + usage.completion_tokens
            used = {"tokens": tokens, "cost": usage.cost or 0}
        with _lock:
            expected = self._amounts
            self._amounts = {"requests": usage.requests, **used}
            for account in self._accounts:
                account.in_flight -= 1
                if usage.unmetered and reply_tokens == math.inf:
                    account.lost += 1
                account.last_active = now()
                _add(account.reserved, self._reserved, -1)
                _add(account.expected, {**expected, "requests": 0}, -1)
                _add(account.spent, {**used, "requests": usage.requests - 1})
                if account in self._speculative_in:
                    _add(account.speculative, expected, -1)
                    _add(account.speculative, self._amounts)
                account.wake_next()
                account.wake_waiters()

    def _renew_quote(self) -> None:
        """Replies that have come while this request waited may have changed the estimates."""
        quote = self._get_quote()
        self._quote = quote
        self._amounts = {"requests": 1, **quote.amounts(quote.prompt, quote.usual)}

    def _full_account(self) -> Account | None:
        """An account that has no room until a request in flight settles."""
        with _lock:
            error = _used_up(self._accounts)
            if error:
                raise error
            for account in self._accounts:
                for name in account.sized:
                    if account.reply_limit(name, self._quote):
                        continue
                    if account.in_flight:
                        return account
                    account.refused = name
                    raise account.exceeded(name)
        return None

    async def _wait_in_queue(self) -> None:
        signal = Signal()
        try:
            with parked(self._rank):
                while self._join_queue(signal):
                    await signal.wait()
        finally:
            with _lock:
                for account in self._accounts:
                    account.leave_queue(signal)

    def _join_queue(self, signal: Signal) -> bool:
        """Take or keep a place in the queue of a full account. False if none is full."""
        self._renew_quote()
        with _lock:
            signal.clear()
            full = self._full_account()
            for account in self._accounts:
                if account is full:
                    account.queue[signal] = None
                else:
                    account.leave_queue(signal)
        return full is not None

    async def _wait_to_speculate(self, rank: Rank) -> None:
        since = now()
        signal = Signal()
        for account in self._accounts:
            account.waiters.add(signal)
            rank.when_needed(signal.set, within=account.rank)
        try:
            with parked(rank):
                while self._must_wait(since):
                    await signal.wait(until=now() + STALL_SECONDS)
                    signal.clear()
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


def open_request(accounts: Sequence[Account]) -> AbstractContextManager[None]:
    """The block in which a request is waited for. It ends at the nearest deadline.

    The request is counted from the start, so that others leave it a share of the caps.
    """
    return _opened(accounts) if accounts else nullcontext()


@contextmanager
def _opened(accounts: Sequence[Account]) -> Iterator[None]:
    with _lock:
        for account in accounts:
            account.open += 1
    try:
        with within_deadline(accounts):
            yield
    finally:
        with _lock:
            for account in accounts:
                account.open -= 1


def spent(accounts: Sequence[Account]) -> BudgetExceeded | None:
    """The error of a budget that has run out, or has had too little left for a request."""
    for account in accounts:
        if account.refused:
            return account.exceeded(account.refused)
    return _used_up(accounts)


def _used_up(accounts: Sequence[Account]) -> BudgetExceeded | None:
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
    timed = [account for account in accounts if account.deadline < math.inf]
    if not timed:
        return nullcontext()
    return _until(min(timed, key=lambda account: account.deadline))


@contextmanager
def _until(nearest: Account) -> Iterator[None]:
    if nearest.deadline > now():
        with anyio.move_on_after(nearest.deadline - now()) as scope:
            yield
        if not scope.cancelled_caught:
            return
    # A timer may fire an instant before the clock shows its time.
    nearest.refused = "seconds"
    raise nearest.exceeded("seconds")
