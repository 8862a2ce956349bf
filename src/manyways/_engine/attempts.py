"""Attempts: what a strategy will try. It is fixed at construction and shared by all calls."""

import math
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Literal, TypeAlias, TypeVar

from .._checks import instance_of, number, one_of, whole_number
from .._details import Attempt
from .._errors import ConfigurationError
from .._models.params import check_params, merge
from .._modules.description import ModuleDescription, describe, refuse_side_effects
from .._modules.module import Module, ModuleLike, as_module
from .._protocols import Model
from .._runtime.budget import requests_left
from .._runtime.row import current_row, find_column
from .._runtime.scope import check_lm, current
from .job import DEFAULT_TEMPERATURE, Job, Rollouts
from .reward import RewardFn, check_threshold
from .run import Plan, Rules, Run, pace

T = TypeVar("T")
Temperatures: TypeAlias = float | Sequence[float | None] | None
"""A temperature, None to leave it to the model, or a list with one for each attempt."""

Models: TypeAlias = Model | Sequence[Model] | None
"""A model, None for the configured one, or a list with one for each attempt."""

Hedge: TypeAlias = float | Literal["auto"] | None
"""The seconds after which to add an attempt, "auto" to learn them, or None for no delay."""

# "auto" hedges the slowest tenth of attempts, and widens while that adds about half to the bill.
SLOW_SHARE = 0.1
WIDTH_OVERHEAD = 0.5
_WINDOW = 500
_ENOUGH = 10


class Attempts:
    """Up to N attempts of a module: `lowlevel.open_run` with its attempts planned in advance.

    Args:
        module: What each attempt runs.
        N: The most attempts in one run.
        reward_fn: `reward_fn(args, pred)` scores each attempt. With None, attempts are not scored.
        threshold: An attempt has `passed` if its reward is at least this.
        fail_count: Raise an attempt's error once this many have failed. The default is N.
        concurrency: The most attempts that run at the same time.
        temperature: The attempts' temperature, or a list as for `BestOfN`.
        lm: The attempts' model, or a list as for `BestOfN`.
        ordered: Yield the attempts in the order in which they started, not as they finish.
        hedge: Start with one attempt and add more only as needed, as for `BestOfN`.
        config: More model parameters for every attempt.
    """

    def __init__(
        self,
        module: ModuleLike[Any],
        N: int,
        reward_fn: RewardFn[Any] | None = None,
        threshold: float | None = None,
        fail_count: int | None = None,
        *,
        concurrency: int = 8,
        temperature: Temperatures = DEFAULT_TEMPERATURE,
        lm: Models = None,
        ordered: bool = False,
        hedge: Hedge = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self._module = as_module(module)
        self._N = whole_number("N", N)
        self._reward_fn = reward_fn
        self._threshold = check_threshold(reward_fn, threshold)
        self._fail_count = self._N if fail_count is None else whole_number("fail_count", fail_count)
        self._concurrency = whole_number("concurrency", concurrency)
        self._temperatures = [
            None if each is None else number("temperature", each, least=0)
            for each in listed("temperature", temperature)
        ]
        self._lms = [check_lm(each) for each in listed("lm", lm)][: self._N]
        one_of("ordered", ordered, (True, False))
        self._ordered = ordered
        if isinstance(hedge, bool | str) and hedge != "auto":
            raise ConfigurationError(f"hedge must be seconds, 'auto' or None; got {hedge!r}.")
        self._hedge = hedge if hedge in (None, "auto") else number("hedge", hedge, least=0)
        self._hedging = Hedging()
        instance_of("config", config, Mapping | None, "a dict of model parameters")
        self._config = check_params(config or {})
        if self._N > 1:
            refuse_side_effects(self._module)

    @property
    def module(self) -> Module:
        """What each attempt runs."""
        return self._module

    @property
    def N(self) -> int:
        """The most attempts in one run."""
        return self._N

    @property
    def threshold(self) -> float | None:
        """An attempt has passed if its reward is at least this."""
        return self._threshold

    def start(self, inputs: Mapping[str, Any]) -> AbstractAsyncContextManager[Run]:
        """Run the attempts for one call. Leaving the block cancels those still running.

        Args:
            inputs: The module's inputs by name.
        """
        concurrency, hedge = self._paced(pace.get())
        spare, delay = self._hedging.choose(hedge)
        rules = Rules(
            concurrency=concurrency,
            fail_count=self._fail_count,
            ordered=self._ordered,
            repeats=self._N > 1,
            spare=spare,
            delay=delay,
        )
        # With no threshold nothing can end the run early, so all N attempts are needed. The
        # exception is a budget too small for N attempts and N judges: starting them all would
        # leave nothing with which to score them.
        tight = self._reward_fn is not None and requests_left(current().accounts) < 2 * self._N
        rollouts = Rollouts(self, inputs)
        inputs = self._own(inputs)
        plan = Plan(
            jobs=(self._job(index, inputs, rollouts) for index in range(self._N)),
            count=self._N,
            needed=self._N if self._threshold is None and not tight else 1,
            models=self._lms,
        )
        run = Run(rules, rollouts, plan)
        return self._learning_from(run) if hedge == "auto" else run

    @asynccontextmanager
    async def _learning_from(self, run: Run) -> AsyncIterator[Run]:
        async with run:
            yield run
        self._hedging.learn(run.attempts)

    def __describe__(self) -> ModuleDescription:
        models = [lm for lm in self._lms if lm is not None]
        paces = ["sequential", "concurrent", *(["hedged"] if self._can_hedge() else [])]
        return ModuleDescription(
            inputs=describe(self._module).inputs,
            children={"module": self._module},
            models=models,
            settings={
                "N": self._N,
                "threshold": self._threshold,
                "temperature": self._temperatures,
                "params": self._config,
                "reward_fn": self._reward_fn,
                "lm": models,
            },
            runs={"module": self._N},
            attempts=self._N,
            paces=paces if self._N > 1 else (),
        )

    def _job(self, index: int, inputs: Mapping[str, Any], rollouts: Rollouts) -> Job:
        return Job(
            module=self._module,
            inputs=inputs,
            reward_fn=self._reward_fn,
            threshold=self._threshold,
            lm=item_for(self._lms, index),
            params=merge(self._config, {"temperature": item_for(self._temperatures, index)}),
            rollout=rollouts.next(),
            speculative=True,
            repeats=self._N > 1,
            # If a later attempt has another model, this one need not wait out an outage.
            has_standby=item_for(self._lms, index) is not self._lms[-1],
        )

    def _own(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """A `forward(**inputs)` is given a batch's whole row. The module gets only its columns."""
        row = current_row()
        fields = describe(self._module).inputs if row and inputs.keys() >= row.keys() else None
        if fields is None:
            return inputs
        columns = {find_column(name, inputs): name for name in fields}
        return {columns.get(k, k): v for k, v in inputs.items() if k in columns or k not in row}

    def _can_hedge(self) -> bool:
        # With no threshold, every attempt is needed and none is left to hold back.
        return self._threshold is not None and self._hedge != math.inf

    def _paced(self, chosen: str | None) -> tuple[int, Hedge]:
        """Its own concurrency and hedge, or those of the chosen pace."""
        if chosen is None:
            return self._concurrency, self._hedge
        hedge = self._hedge
        if self._can_hedge():
            if chosen != "hedged":
                hedge = None
            elif hedge is None:
                hedge = "auto"
        if chosen == "sequential":
            return 1, hedge
        if self._concurrency == 1:
            return self._N, hedge
        return self._concurrency, hedge


class Hedging:
    """What the latest attempts of one `Attempts` have shown."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Each attempt's seconds, and whether it was cancelled before its end.
        self._durations: deque[tuple[float, bool]] = deque(maxlen=_WINDOW)
        self._passes: deque[bool] = deque(maxlen=_WINDOW)

    def choose(self, hedge: float | str | None) -> tuple[float, float]:
        """The attempts to run beyond the needed ones, and the seconds after which to add one."""
        if hedge is None:
            return math.inf, math.inf
        if hedge != "auto":
            return 0, float(hedge)
        with self._lock:
            if len(self._passes) < _ENOUGH:
                return 1, math.inf
            pass_rate = (sum(self._passes) + 1) / (len(self._passes) + 2)
            return int(WIDTH_OVERHEAD / pass_rate), _slow(self._durations)

    def learn(self, attempts: Iterable[Attempt]) -> None:
        with self._lock:
            for attempt in attempts:
                cancelled = attempt.status == "cancelled"
                cached = any(call.cached for call in attempt.calls)
                if attempt.ended is not None and attempt.status != "failed" and not cached:
                    self._durations.append((attempt.ended - attempt.started, cancelled))
                if not cancelled:
                    self._passes.append(attempt.passed)

    def __reduce__(self) -> tuple[type["Hedging"], tuple[()]]:
        # A copy runs somewhere else, and learns for itself.
        return Hedging, ()


def _slow(durations: Iterable[tuple[float, bool]]) -> float:
    # Kaplan-Meier. Hedging cancels the slow attempts, so a plain quantile would keep sinking.
    ordered = sorted(durations)
    still_running = 1.0
    for position, (seconds, cancelled) in enumerate(ordered):
        if not cancelled:
            still_running *= 1 - 1 / (len(ordered) - position)
            if still_running <= SLOW_SHARE:
                return seconds
    return ordered[-1][0] if ordered else math.inf


def listed(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value]
    if not value:
        raise ConfigurationError(f"The list for {name} is empty.")
    return list(value)


def item_for(items: Sequence[T], index: int) -> T:
    return items[min(index, len(items) - 1)]
