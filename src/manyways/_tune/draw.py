"""Drawing and judging one sample. It is a module, so that the row runner and Ray can run it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .._datasets.inputs import inputs_from
from .._datasets.row_call import details_of, fails_every_row, gave_no_verdict
from .._details import Call, Span, details
from .._engine.job import DEFAULT_TEMPERATURE
from .._engine.reward import RewardFn, score
from .._errors import BudgetExceeded, is_outage
from .._models.endpoint import find_endpoint
from .._models.wire import chat
from .._models.wire.marks import NO_MARKS
from .._modules.description import describe
from .._modules.module import Module
from .._prediction import Prediction
from .._protocols import Json, Message, Model, Reply, Request
from .._result import Result
from .._runtime.budget import cut_short
from .._runtime.loops import now
from .._runtime.records import queue_times
from .._runtime.row import Row
from .._runtime.scope import Steering, current, enter
from .._runtime.tracing import span
from .._text import error_text
from .._usage import add_up
from .records import Sample

_OPENAI = find_endpoint("any", "https://api.openai.com/v1")


@dataclass(frozen=True)
class Task:
    """A sample to complete. If it has a prediction, only its reward is missing."""

    row: Row
    sample: Sample


class Draw(Module):
    def __init__(
        self,
        modules: Mapping[str, Module],
        reward_fn: RewardFn | None,
        params: Mapping[str, Any],
    ) -> None:
        self._modules = dict(modules)
        self._reward_fn = reward_fn
        self._params = {"temperature": DEFAULT_TEMPERATURE, **params}

    async def forward(self, task: Any) -> Prediction:
        sample = task.sample
        module = self._modules[task.sample.model]
        inputs = inputs_from(task.row, describe(module).inputs)
        # A reply from our own cache would look free and instant, so the cache is off.
        with enter(row=task.row, judged=module, cache=False, repeated=True):
            if sample.prediction is None:
                sample = await self._drawn(sample, module, inputs)
            if self._reward_fn is not None:
                sample = await _judged(sample, self._reward_fn, inputs)
        # A new prediction, which does not hold on to the details of its requests.
        return Prediction(sample=replace(sample, prediction=Prediction(**vars(sample.prediction))))

    async def _drawn(self, sample: Sample, module: Module, inputs: Mapping[str, Any]) -> Sample:
        exchanges: list[tuple[Model, Request, Reply]] = []
        # It is steered as that attempt of a strategy would be: the same seed and cache marks. A
        # fallback's answer would be credited to the wrong model, so an outage is waited out.
        steering = Steering(
            params=self._params,
            rollout=(sample.attempt,),
            shared=inputs,
            traces=([],),
            fallback=False,
            on_reply=lambda *exchange: exchanges.append(exchange),
        )
        started = now()
        read: set[str] = set()
        with enter(steering=steering, columns_read=read):
            pred = await module.acall(**inputs)
        found = details(pred)
        if found.span and cut_short(current().accounts, found.span):
            raise BudgetExceeded("The budget cut this sample short.")
        seconds = _without_queueing(now() - started, found.span)
        sample = replace(sample, prediction=pred, usage=found.usage, seconds=seconds)
        sample = replace(sample, read=sorted(read))
        if exchanges:
            sample = _with_cache_prices(sample, exchanges[0][0], exchanges[0][2])
        # The last reply inside a nested strategy need not be the one that it returned.
        if exchanges and exchanges[-1][1].rollout == steering.rollout:
            sample = _with_text(sample, *exchanges[-1][1:])
        return sample


def sample_from(result: Result) -> Sample | None:
    """What came of a task. One that a budget stopped has not been drawn, so it gives None."""
    if result.prediction is not None:
        drawn: Sample = result.prediction.sample
        return drawn
    if result.error is None or isinstance(result.error, BudgetExceeded):
        return None
    task: Task = result.inputs["task"]
    return replace(
        task.sample,
        error=error_text(result.error),
        usage=result.usage,
        seconds=_without_queueing(result.seconds, details_of(result).span),
        redraw=is_outage(result.error),
        read=[],
    )


async def _judged(sample: Sample, reward_fn: RewardFn, inputs: Mapping[str, Any]) -> Sample:
    """The sample is paid for, so it is kept even if it cannot be scored."""
    assert sample.prediction is not None
    calls: list[Call] = []
    read: set[str] = set()
    ledgers = (*current().ledgers, calls)
    try:
        with span("reward", "judging", ledgers=ledgers, columns_read=read) as opened:
            scored = await score(reward_fn, inputs, sample.prediction)
        sample = replace(sample, reward=scored.value)
    except BudgetExceeded:
        return sample
    except Exception as error:
        if fails_every_row(error):
            raise
        said = f"the reward function's {error_text(error)}"
        sample = replace(sample, error=said, redraw=gave_no_verdict(error))
    usage = add_up(call.usage for call in calls)
    seconds = _without_queueing(now() - opened.started, opened)
    return replace(sample, judge_usage=usage, judge_seconds=seconds, judge_read=sorted(read))


def _without_queueing(seconds: float, below: Span | None) -> float:
    """Requests that ran concurrently waited at the same time, so only the longest wait counts."""
    return max(0.0, seconds - max(queue_times(below), default=0.0)) if below else seconds


def _with_cache_prices(sample: Sample, model: Model, reply: Reply) -> Sample:
    billed = reply.tokens
    if billed is None or not (billed.cached or billed.cache_writes):
        return sample
    listed = replace(billed, billed_cost=None)
    unwritten = replace(listed, cache_writes=0, hour_writes=0)
    unread = replace(unwritten, cached=0)
    price, no_write, plain = [model.description.cost(t) or 0.0 for t in (listed, unwritten, unread)]
    return replace(sample, cache_saving=plain - no_write, cache_fee=price - no_write)


def _with_text(sample: Sample, request: Request, reply: Reply) -> Sample:
    # A reply that came only on asking again is a good answer to the first request.
    asked = request.second_try_of or request
    said = Message("assistant", reply.text, tool_calls=reply.tool_calls)
    whole = Request(messages=[*asked.messages, said], tools=asked.tools)
    body = chat.body(whole, _OPENAI, False, NO_MARKS)
    prompt: Json = {name: body[name] for name in ("messages", "tools") if name in body}
    last = prompt["messages"].pop()
    return replace(sample, prompt=prompt, reply=None if reply.cut_off else last)
