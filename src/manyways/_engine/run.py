"""A run: the attempts that one strategy makes in one call, and the rule for starting them.

We want the latency of a parallel run when the provider has spare capacity, and the bill of a
sequential run when it has none. So each attempt is one of two kinds. It is *needed* if a sequential
run would be sure to make it too. Otherwise it is *speculative*: a bet that the attempts before it
will fall short.

These hold for every run:

1. Attempts start only inside `Run.__anext__`, which is when the strategy asks for a result. Once a
   strategy has its answer it stops asking, so no attempt starts after a win.
2. If an attempt is ready to be handed to the strategy, that happens before another starts, because
   it may be the win.
3. A needed attempt starts as soon as `concurrency` and the budget allow, so no call can starve. A
   speculative attempt starts only if `Run._may_start` finds spare capacity.
4. A speculative attempt becomes needed when it is among the `Run.needed` earliest that the strategy
   has yet to see. It never goes back to being speculative.
5. No attempt outlives the block: leaving it cancels those still running, and waits for them.

All of a run's state belongs to one event loop. Other threads only ever set `_changed`.
"""

import itertools
import math
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import anyio
import anyio.lowlevel

from .. import events
from .._checks import instance_of, one_of, whole_number
from .._details import Attempt, StopReason, add_details, with_details
from .._errors import Error
from .._models.params import check_params, merge
from .._modules.description import refuse_side_effects
from .._modules.module import Module, ModuleLike, as_module
from .._prediction import Prediction
from .._protocols import Model
from .._runtime.budget import cut_short
from .._runtime.loops import Signal, now, task_group
from .._runtime.rank import Rank
from .._runtime.scope import check_lm, current, enter, threads_for
from .._runtime.tracing import emit
from .job import DEFAULT_TEMPERATURE, Hint, Job, Rollouts, make
from .order import FinishOrder, LaunchOrder
from .outcomes import Outcomes, highest
from .reward import RewardFn, check_threshold, score

# One of a description's `paces`. While it is set, it overrides the strategies' own scheduling.
pace: ContextVar[str | None] = ContextVar("manyways.pace", default=None)


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The settings of a run that stay the same from its start to its end."""

    concurrency: int
    fail_count: float
    ordered: bool
    # Whether an attempt may be one of several, so that side effects would be repeated.
    repeats: bool
    # The speculative attempts to keep going, and the seconds after which to allow one more.
    spare: float = math.inf
    delay: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Jobs that a run takes one at a time, so that those it never starts cost nothing."""

    jobs: Iterable[Job] = ()
    count: int = 0
    needed: int = 1
    models: Sequence[Model | None] = ()


@dataclass(eq=False)
class _Task:
    """An attempt that has started."""

    job: Job
    attempt: Attempt
    rank: Rank
    # Only an ordered run cancels single attempts, and only speculative ones.
    scope: anyio.CancelScope | None = None


class Run:
    """One strategy's attempts. Loop over it with `async for` to get each one that completes.

    Attempts start only while you are looping. When none is left the loop ends, and you may add
    more and loop again.

    Attributes:
        attempts: Every attempt that was added, and those of an `Attempts` that have begun.
        needed: How many more attempts a sequential run would be sure to make. That many of the
            earliest unfinished ones get normal priority, even if they were added as speculative.
        hint: The hint for attempts that start from now on and have none of their own.
    """

    def __init__(self, rules: Rules, rollouts: Rollouts, plan: Plan) -> None:
        self.attempts: list[Attempt] = []
        self.needed = plan.needed
        self.hint: Hint = None
        self._rules = rules
        self._rollouts = rollouts
        self._outcomes = Outcomes(rules.fail_count, plan.models)
        self._planned = iter(plan.jobs)
        self._total = plan.count
        # Jobs that have not started. Those of the plan join `_speculative` one at a time.
        self._sure: deque[Job] = deque()
        self._speculative: deque[Job] = deque()
        # Attempts that have started and have not been handed to the strategy, in launch order.
        self._open: dict[int, _Task] = {}
        # Those of `_open` that have ended, in the order in which they did.
        self._ended: list[int] = []
        self._semaphore = anyio.Semaphore(rules.concurrency)
        # Anything that could change what `__anext__` would do must set this.
        self._changed = Signal()
        self._backlog = current().backlog
        # How many speculative attempts may be open, and when a hedge will allow one more.
        self._spare = rules.spare
        self._hedge_at = math.inf
        self._highest = -math.inf
        # Whether the strategy asked for another attempt, and a budget left it with none.
        self._was_cut_short = False
        self._helpers = 0
        self._helper_error: Exception | None = None
        self._module: Module | None = None
        # Modules that were already checked for side effects, since the check walks all their parts.
        self._harmless: list[ModuleLike] = []
        self._made: dict[Any, Any] = {}
        self._span = current().span
        self._order = LaunchOrder()
        if not rules.ordered:
            self._order = FinishOrder(self._span.path if self._span else ())

    def add(
        self,
        module: ModuleLike[Any],
        inputs: Mapping[str, Any],
        *,
        reward_fn: RewardFn[Any] | None = None,
        threshold: float | None = None,
        lm: Model | None = None,
        params: Mapping[str, Any] | None = None,
        hint: Hint = None,
        parent: Attempt | None = None,
        speculative: bool = False,
    ) -> Attempt:
        """Queue an attempt, and return its record, which fills in as it runs.

        Args:
            module: What to run.
            inputs: Its inputs by name.
            reward_fn: Scores the result, as in `BestOfN`.
            threshold: The attempt has `passed` if its reward is at least this.
            lm: The model for the predictors in it that have none of their own.
            params: Model parameters for them. The temperature is 1.0 unless it is given here.
            hint: Advice that is added to their prompts.
            parent: The attempt that this one builds on.
            speculative: True if a sequential run might never make it. It then gets only spare
                capacity, until it is among the `needed` earliest.
        """
        instance_of("inputs", inputs, Mapping, "a dict")
        instance_of("params", params, Mapping | None, "a dict")
        instance_of("hint", hint, (str | None, Callable), "text")
        instance_of("temperature", (params or {}).get("temperature"), Real | None, "one number")
        instance_of("parent", parent, Attempt | None, "an attempt")
        if self._rules.repeats and not any(module is other for other in self._harmless):
            refuse_side_effects(as_module(module))
            self._harmless.append(module)
        job = Job(
            module=as_module(module),
            inputs=dict(inputs),
            reward_fn=reward_fn,
            threshold=check_threshold(reward_fn, threshold),
            lm=check_lm(lm),
            params=merge({"temperature": DEFAULT_TEMPERATURE}, check_params(params or {})),
            hint=hint,
            rollout=self._rollouts.next(parent),
            speculative=speculative,
            repeats=self._rules.repeats,
        )
        job.attempt = self._record(job, parent)
        if speculative:
            self._speculative.append(job)
        else:
            self._sure.append(job)
        self._outcomes.faults.setdefault(id(lm))
        self._total += 1
        self._changed.set()
        return job.attempt

    @property
    def out_of_budget(self) -> bool:
        """Whether a budget has stopped an attempt, so that no more are started."""
        return self._outcomes.budget_error is not None

    def result(
        self, pred: Attempt | Prediction, stop_reason: StopReason, **details: Any
    ) -> Prediction:
        """The prediction for the strategy to return, with the run's details attached.

        Args:
            pred: An attempt, or a prediction that the strategy made in another way.
            stop_reason: Why the strategy stopped, such as "threshold" or "exhausted". It becomes
                "budget" if a budget has ended the loop over the run.
            **details: More of what `mw.details` gives, such as `tally`.
        """
        if self._was_cut_short:
            stop_reason = "budget"
        found = {"reward": None, "passed": None, "attempts": self.attempts}
        if isinstance(pred, Attempt):
            if pred.prediction is None:
                raise Error(f"Attempt {pred.index} has no prediction to return.")
            details.setdefault("reward", pred.reward)
            details.setdefault("passed", None if pred.threshold is None else pred.passed)
            pred = pred.prediction
        return with_details(pred, stop_reason=stop_reason, **found | details)

    def best(self, among: Sequence[Attempt] | None = None) -> Prediction:
        """The result of the attempt with the highest reward. A tie goes to the earliest.

        If the budget ran out before any attempt was scored, it returns an unscored answer. If there
        is no answer at all, it raises the attempts' error.

        Args:
            among: The attempts to choose from. The default is all of them.
        """
        usable = self._outcomes.usable(self.attempts if among is None else among)
        if not usable:
            raise self._outcomes.why_nothing()
        # The budget may also have stopped a call that the strategy made itself.
        stopped = self.out_of_budget or (self._span and cut_short(current().accounts, self._span))
        return self.result(highest(usable), "budget" if stopped else "exhausted")

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Run an async function concurrently with the attempts. The loop over the run waits for it.

        Args:
            function: What to run. It is cancelled when the run's block is left.
            *args: Its arguments.
        """

        async def helper() -> None:
            try:
                await function(*args)
            except Exception as error:
                # Left to the task group, it could arrive after the loop over the run had ended.
                self._helper_error = self._helper_error or error
            finally:
                self._helpers -= 1
                self._changed.set()

        self._helpers += 1
        self._group.start_soon(helper)

    async def score(
        self, attempts: Sequence[Attempt], reward_fn: RewardFn[Any], inputs: Mapping[str, Any]
    ) -> None:
        """Give completed attempts their rewards. If a reward raises, its attempt keeps the error.

        Args:
            attempts: The attempts to score. They are scored concurrently.
            reward_fn: Scores one, as in `BestOfN`.
            inputs: The inputs that the attempts were given.
        """
        places = anyio.Semaphore(self._rules.concurrency)

        async def judge(attempt: Attempt, pred: Prediction) -> None:
            ledgers = (*current().ledgers, attempt.calls)
            threads = threads_for(self._rules.concurrency > 1)
            with enter(ledgers=ledgers, judged=self._module, threads=threads):
                try:
                    async with places:
                        scored = await score(reward_fn, inputs, pred)
                except Exception as error:
                    attempt.error = error
                    self._outcomes.count(attempt, None)
                else:
                    attempt.reward = scored.value
                    attempt.feedback = scored.feedback
                    emit(events.Reward, index=attempt.index, reward=scored.value, passed=False)

        async with task_group() as group:
            for attempt in attempts:
                group.start_soon(judge, attempt, attempt.prediction)

    def fail(self, attempt: Attempt, error: Exception) -> None:
        """Count a completed attempt as failed after all. Raises the error if that ends the call.

        Args:
            attempt: The attempt.
            error: Why it cannot be used.
        """
        attempt.status = "failed"
        attempt.error = error
        self._outcomes.count(attempt, None)

    async def __aenter__(self) -> Self:
        self._group = await task_group().__aenter__()
        if self._backlog:
            self._backlog.listeners.add(self._changed.set)
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if error is None and (len(self._ended) < len(self._open) or self._helpers):
            self._group.cancel_scope.cancel()
        helper_error = self._helper_error
        try:
            swallowed = await self._group.__aexit__(kind, error, traceback)
            if error is None:
                if helper_error:
                    raise helper_error
                await self._order.close(task.attempt for task in self._open.values())
            return swallowed
        except Exception as raised:
            add_details(raised, attempts=self.attempts)
            raise
        finally:
            if self._backlog:
                self._backlog.listeners.discard(self._changed.set)
            # Only a critic reads the traces, and a batch would keep them alive for every row.
            for attempt in self.attempts:
                attempt.trace.clear()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Attempt:
        while True:
            # The signal is cleared before we look, so a change made after that is never missed.
            self._changed.clear()
            if self._helper_error:
                raise self._helper_error
            task = self._next_ended()
            if task:
                for message in task.job.warnings:
                    warnings.warn(message, stacklevel=2)
                if self._outcomes.count(task.attempt, task.job.lm):
                    return task.attempt
                continue
            # The strategy has seen every result that it can, and still wants more. A sequential
            # run would now be making the earliest open attempts, so those are needed.
            for task in itertools.islice(self._open.values(), max(1, self.needed)):
                task.rank.promote()
            job = self._next_job()
            if job:
                self._launch(job)
                if job.speculative and len(self._open) >= self.needed:
                    # The next job would be a bet. Let this one run as far as the limiter first, so
                    # that `_may_start` can see whether it had to queue.
                    await anyio.lowlevel.checkpoint()
            elif not self._open and not self._helpers:
                # On asyncio, the attempts may meet the caller's cancellation before this task does.
                await anyio.lowlevel.checkpoint_if_cancelled()
                self._was_cut_short = self.out_of_budget
                raise StopAsyncIteration
            elif not await self._changed.wait(until=self._hedge_at):
                # The hedge's delay has expired, so one more bet is allowed. Its launch will set
                # the timer again.
                self._spare += 1
                self._hedge_at = math.inf

    def _next_ended(self) -> _Task | None:
        """Take the next attempt to hand to the strategy, if it has ended."""
        if not self._ended:
            return None
        not_started = self._sure or self._speculative or len(self.attempts) < self._total
        more_to_come = bool(not_started) and not self.out_of_budget
        index = self._order.take(self._open, self._ended, more_to_come)
        if index is None:
            return None
        self._ended.remove(index)
        return self._open.pop(index)

    def _next_job(self) -> Job | None:
        """Take the job that may start now, if there is one."""
        if self.out_of_budget or not self._semaphore.value:
            return None
        if self._sure:
            return self._sure.popleft()
        if not self._speculative:
            self._speculative.extend(itertools.islice(self._planned, 1))
        if self._speculative and self._may_start(self._speculative[0]):
            return self._speculative.popleft()
        return None

    def _may_start(self, job: Job) -> bool:
        """Whether a job that was added as speculative may start now."""
        # If fewer attempts are open than a sequential run is sure to make, this one is needed. So
        # is one that a replay is waiting for.
        needed = max(1, self.needed)
        if len(self._open) < needed or self._order.waits_for_launch(self._open):
            return True
        # From here on the job is a bet, and three things can rule it out. The first is a batch
        # with rows still to start. Those are sure to be needed, so no capacity is spare.
        if self._rows_are_waiting():
            return False
        # The second is the hedge, which limits how many bets are open. In an ordered run, an
        # attempt that has ended and is waiting for its turn still counts. Otherwise one slow
        # attempt would let all the others run. A timed hedge does not count it, because getting
        # past a slow attempt is what that hedge is for.
        width = len(self._open)
        if self._rules.delay < math.inf:
            width -= len(self._ended)
        if width >= needed + self._spare:
            return False
        # The third is a request of ours that is already waiting for this model's limits or for
        # the budget. That shows that there is no spare capacity, and another would only queue
        # behind it. This is what makes a busy service pay a sequential bill.
        return not any(task.rank.parked and task.job.lm is job.lm for task in self._open.values())

    def _rows_are_waiting(self) -> bool:
        return self._backlog is not None and self._backlog.waiting

    def _record(self, job: Job, parent: Attempt | None = None) -> Attempt:
        attempt = Attempt(index=len(self.attempts), started=now(), parent=parent)
        attempt.threshold = job.threshold
        attempt.rollout = job.rollout
        self.attempts.append(attempt)
        return attempt

    def _launch(self, job: Job) -> None:
        self._semaphore.acquire_nowait()
        attempt = job.attempt or self._record(job)
        attempt.started = now()
        self._module = job.module
        job.revises = attempt.parent
        if job.hint is None and self.hint is not None:
            job.hint = self.hint
            completed = (each for each in reversed(self.attempts) if each.status == "completed")
            job.revises = job.revises or next(completed, None)
        rank = Rank(current().rank, on_unpark=self._changed.set, has_standby=job.has_standby)
        task = _Task(job, attempt, rank)
        if self._rules.ordered and job.speculative:
            task.scope = anyio.CancelScope()
        self._open[attempt.index] = task
        if self._span:  # The call's details list the attempts of all its runs.
            self._span.notes.setdefault("attempts", []).append(attempt)
        if not job.speculative or len(self._open) <= max(1, self.needed):
            rank.promote()
        self._hedge_at = attempt.started + self._rules.delay
        self._group.start_soon(self._serve, task)

    async def _serve(self, task: _Task) -> None:
        job = task.job
        index = task.attempt.index
        task.rank.racing |= self._may_be_cancelled(job)
        self._order.watch(index)
        try:
            with task.scope or nullcontext():
                await make(
                    job,
                    task.attempt,
                    self._outcomes.faults.get(id(job.lm)),
                    self._note_reward,
                    self._made,
                    rank=task.rank,
                    threads=threads_for(self._may_overlap()),
                )
        finally:
            self._ended.append(index)
            self._semaphore.release()
            self._changed.set()
        # An ordered run returns this attempt or an earlier one, so no later bet can win now.
        if task.attempt.passed and self._rules.ordered:
            self._speculative.clear()
            self._planned = iter(())
            for other in self._open.values():
                if other.scope and other.attempt.index > index:
                    other.scope.cancel()

    def _may_overlap(self) -> bool:
        """Whether two attempts could run concurrently, so that plain code needs worker threads."""
        rules = self._rules
        wide = self.needed > 1 or self._spare > 0 or rules.delay < math.inf
        return rules.concurrency > 1 and self._total > 1 and wide

    def _may_be_cancelled(self, job: Job) -> bool:
        """Whether it could lose a race. Its requests then stream, if that lets us stop them."""
        if self._rules.concurrency == 1 or self._rows_are_waiting():
            return False
        bets = job.speculative and (self._spare > 0 or self._rules.delay < math.inf)
        rivals = job.threshold is not None and len(self._open) > 1
        return rivals or (bets and self.needed < self._total)

    def _note_reward(self, attempt: Attempt) -> None:
        index = attempt.index
        reward = attempt.reward
        if reward is not None and reward > self._highest:
            self._highest = reward
            emit(events.NewBest, index=index, reward=reward, prediction=attempt.prediction)


def open_run(
    concurrency: int = 8,
    *,
    fail_count: int | None = None,
    ordered: bool = False,
    allow_side_effects: bool = False,
) -> AbstractAsyncContextManager[Run]:
    """A block in which each attempt names its own module and inputs. Leaving it cancels the rest.

    Args:
        concurrency: The most attempts that run at the same time.
        fail_count: Raise an attempt's error once this many have failed. By default, only an error
            that retrying cannot fix is raised.
        ordered: Yield attempts in the order in which they started, so that a rerun with a seed or
            the cache makes the same choices. One that passes drops the speculative ones after it.
        allow_side_effects: Let attempts use tools that have side effects, though each attempt
            may then repeat them.
    """
    one_of("ordered", ordered, (True, False))
    one_of("allow_side_effects", allow_side_effects, (True, False))
    whole_number("concurrency", concurrency)
    rules = Rules(
        concurrency=1 if pace.get() == "sequential" else concurrency,
        fail_count=math.inf if fail_count is None else whole_number("fail_count", fail_count),
        ordered=ordered,
        repeats=not allow_side_effects,
    )
    return Run(rules, Rollouts(), Plan())
