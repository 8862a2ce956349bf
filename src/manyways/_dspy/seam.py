"""What stands in DSPy's settings for one call: a model, an adapter and a guard.

They find that call's `ProgramCall` in the settings too, which DSPy hands on to its own threads.
"""

import asyncio
import contextlib
import contextvars
import itertools
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from .._checks import import_extra
from .._errors import BudgetExceeded, ConfigurationError, is_permanent
from .._protocols import Echo, Model, ToolsRefused
from .._runtime.bridge import block
from .._runtime.scope import current, enter
from .step import Step
from .wire import dspy, our_request, their_error, their_response

_CONNECTION = import_extra("dspy.clients.requests", "dspy").CLIENT_KEYS
_default_adapter = import_extra("dspy.adapters.utils", "dspy")._get_adapter

_run: contextvars.ContextVar["ProgramCall | None"] = contextvars.ContextVar(
    "manyways.dspy", default=None
)


class Stop(BaseException):
    """Carries an error past DSPy, whose ReAct, BestOfN and Parallel swallow any Exception."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(eq=False)
class ProgramCall:
    steps: Sequence[Step]
    models: Mapping[str, Model]
    loop_thread: int
    trace: list[Any] = field(default_factory=list)
    echoes: dict[str, Echo | None] = field(default_factory=dict)
    last_lm: Model | None = None
    last_error: Exception | None = None
    fatal: Exception | None = None

    @contextlib.contextmanager
    def in_settings(self) -> Iterator[None]:
        _run.set(self)
        self.context = contextvars.copy_context()
        adapter = _default_adapter()
        with dspy.context(
            manyways=self,
            lm=_LM(),
            adapter=adapter if isinstance(adapter, _Adapter) else _Adapter(adapter),
            callbacks=[
                *(c for c in dspy.settings.callbacks if not isinstance(c, _Guard)),
                _Guard(),
            ],
            trace=self.trace,
            max_history_size=0,  # DSPy would keep every call on the user's modules
            send_stream=None,
        ):
            yield

    def step_for(self, predictor: Any) -> Step:
        known = (step for step in self.steps if step.predictor is predictor)
        return next(known, None) or Step(predictor, "predict")

    def stop(self, error: Exception) -> Stop:
        self.fatal = self.fatal or error
        return Stop(error)


def model_for(theirs: Any, models: Mapping[str, Model]) -> Model | None:
    """Ours for a model that a DSPy program names, or None for whichever is nearest."""
    if theirs is None or isinstance(theirs, _LM):
        return None
    if theirs.model not in models:
        raise ConfigurationError(
            f"This DSPy program names a model of its own, {theirs.model!r}, which would bypass "
            f"our limits. Write mw.from_dspy(program, models={{{theirs.model!r}: mw.LM(...)}})."
        )
    return models[theirs.model]


class _Engine:
    """Serves one call of a model, which with `n=` is several requests."""

    def __init__(self, lm: Model | None, rollout_id: object, cache: bool | None) -> None:
        self._run: ProgramCall = dspy.settings.manyways
        self._lm = lm
        self._rollout_id = rollout_id
        self._cache = cache
        self._candidates = itertools.count()
        caller = (dspy.settings.caller_modules or [None])[-1]
        self._step = self._run.step_for(caller if isinstance(caller, dspy.Predict) else None)

    def complete(self, request: Any) -> Any:
        send = partial(self.send, request)
        with self.errors():
            if _run.get() is self._run:
                return block(send)
            # DSPy's threads start with none of our context.
            return self._run.context.copy().run(block, send)

    async def acomplete(self, request: Any) -> Any:
        if threading.get_ident() != self._run.loop_thread:
            return await asyncio.to_thread(self.complete, request)
        with self.errors():
            return await self.send(request)

    async def send(self, theirs: Any) -> Any:
        if self._run.fatal:  # DSPy does not wait for its other threads, which outlive the call
            raise Stop(self._run.fatal)
        request = our_request(theirs, self._run.echoes)
        tag = next(self._candidates)
        if tag or self._rollout_id is not None:  # DSPy's own attempts must differ in our cache too
            request = replace(request, rollout=(zlib.crc32(f"{self._rollout_id} {tag}".encode()),))
        with enter(cache=current().cache and self._cache is not False):
            sent = await self._step.acall(request, self._lm)
        self._run.last_lm = sent.lm
        self._run.echoes |= {call.id: sent.reply.echo for call in sent.reply.tool_calls}
        return their_response(sent.reply, theirs.model)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except ToolsRefused as refused:
            raise Stop(refused) from None
        except Exception as error:
            if is_permanent(error) or isinstance(error, BudgetExceeded):
                raise self._run.stop(error) from None
            self._run.last_error = error
            raise their_error(error) from error


@dataclass
class _AsyncEngine:
    engine: _Engine

    async def complete(self, request: Any) -> Any:
        return await self.engine.acomplete(request)


class _LM(dspy.BaseLM):  # type: ignore[misc]
    """DSPy's cache and retries are off, since our client has its own."""

    supports_function_calling = True
    supports_response_schema = True
    supported_params = frozenset({"response_format"})

    def __init__(self, ours: Model | None = None, name: str = "manyways", **settings: Any) -> None:
        super().__init__(name, cache=False, num_retries=0)
        self.kwargs.update(settings)
        self.ours = ours

    def __call__(self, prompt: Any = None, **options: Any) -> Any:
        return dspy.BaseLM.__call__(self._with_engine(options), prompt, cache=False, **options)

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        return await dspy.BaseLM.acall(self._with_engine(options), prompt, cache=False, **options)

    def _with_engine(self, options: dict[str, Any]) -> Self:
        # An engine is shown neither of these, so each call gets one that knows them.
        rollout_id = options.get("rollout_id", self.kwargs.get("rollout_id"))
        engine = _Engine(self.ours, rollout_id, options.pop("cache", None))
        copied: Self = self.copy(engine=engine, async_engine=_AsyncEngine(engine))
        return copied


class _Adapter:
    """Every predictor's call passes here, with whichever model it has chosen."""

    def __init__(self, inner: Any = None) -> None:  # dspy.Refine builds a subclass with none
        self._inner = inner

    def __call__(self, lm: Any, lm_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        lm = _swapped(lm)
        try:
            return self._inner(lm, dict(lm_kwargs), *args, **kwargs)
        except Stop as stop:
            return self._inner(_without_tools(lm, stop), lm_kwargs, *args, **kwargs)

    async def acall(self, lm: Any, lm_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        lm = _swapped(lm)
        try:
            return await self._inner.acall(lm, dict(lm_kwargs), *args, **kwargs)
        except Stop as stop:
            return await self._inner.acall(_without_tools(lm, stop), lm_kwargs, *args, **kwargs)


def _swapped(theirs: Any) -> Any:
    run: ProgramCall = dspy.settings.manyways
    try:
        ours = model_for(theirs, run.models)
    except ConfigurationError as error:
        raise run.stop(error) from None
    if ours is None:
        return theirs
    # As with our own models, a strategy's temperature is nearer than the model's.
    steered = run.context.copy().run(current).steering.params
    kept = {k: v for k, v in theirs.kwargs.items() if k not in _CONNECTION and k not in steered}
    return _LM(ours, theirs.model, **kept)


def _without_tools(lm: Any, stop: Stop) -> Any:
    if not isinstance(stop.error, ToolsRefused):
        raise stop
    return lm.copy(supports_function_calling=False)


class _Guard(dspy.utils.callback.BaseCallback):  # type: ignore[misc]
    """Refuses the calls that cannot be rerouted, before they are sent."""

    def on_lm_start(self, call_id: str, instance: Any, inputs: Any) -> None:
        if not isinstance(instance, _LM):
            raise dspy.settings.manyways.stop(
                ConfigurationError(
                    f"This DSPy program calls its own model {instance.model!r} directly, or under "
                    "an adapter that it sets itself, which would bypass our limits. Call "
                    "dspy.settings.lm or a dspy.Predict, and set the adapter outside the program."
                )
            )
