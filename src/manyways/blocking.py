"""The same names as `manyways`, with calls that block: `import manyways.blocking as dspy`.

These modules and the async ones nest in each other, and `acall` is a coroutine on both.
"""

import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast

import manyways as _mw
from manyways import (
    BM25,
    LM,
    Abort,
    Attempt,
    Attempts,
    AuthenticationError,
    Budget,
    BudgetExceeded,
    Call,
    Comparison,
    ConfigurationError,
    ContextWindowError,
    Details,
    Error,
    Evaluation,
    File,
    History,
    Image,
    InProgress,
    InputError,
    InputField,
    Judge,
    Limits,
    LMError,
    LMTimeoutError,
    OutputField,
    ParseError,
    Paused,
    Prediction,
    QueueFullError,
    RateLimitError,
    Result,
    Score,
    Signature,
    Step,
    Tool,
    Usage,
    as_dict,
    configure,
    context,
    details,
    events,
    instrument,
    limited,
    lowlevel,
    read_rows,
    record_cost,
    waterfall,
)

from ._engine.reward import RewardFn
from ._modules.module import ModuleLike
from ._prediction import Out
from ._protocols import Model
from ._runtime.bridge import block, blocking_context, blocking_iterator, would_deadlock
from ._runtime.invoke import async_on_loop

if TYPE_CHECKING:
    from manyways import Label, Labels, Pool, Report, Setting, asgi
else:

    def __getattr__(name: str) -> object:
        """These load on first use, since they bring numpy or Starlette with them."""
        if name not in __all__:
            raise AttributeError(f"module 'manyways.blocking' has no attribute {name!r}")
        return getattr(_mw, name)


__all__ = [
    "BM25",
    "LM",
    "Abort",
    "Aggregate",
    "Attempt",
    "Attempts",
    "AuthenticationError",
    "BestOfN",
    "Budget",
    "BudgetExceeded",
    "Call",
    "Cascade",
    "ChainOfThought",
    "Chat",
    "Comparison",
    "ConfigurationError",
    "ContextWindowError",
    "Details",
    "Error",
    "Evaluation",
    "File",
    "History",
    "Image",
    "InProgress",
    "InputError",
    "InputField",
    "Judge",
    "LMError",
    "LMTimeoutError",
    "Label",
    "Labels",
    "Limits",
    "Module",
    "MultiChainComparison",
    "OutputField",
    "ParseError",
    "Paused",
    "Pool",
    "Predict",
    "Prediction",
    "QueueFullError",
    "RateLimitError",
    "ReAct",
    "Refine",
    "Report",
    "Result",
    "Retrieve",
    "Score",
    "Setting",
    "Signature",
    "Step",
    "Strategy",
    "Tool",
    "Tournament",
    "TreeSearch",
    "Usage",
    "Vote",
    "Workspace",
    "as_completed",
    "as_dict",
    "asgi",
    "batch",
    "compare",
    "configure",
    "context",
    "details",
    "evaluate",
    "events",
    "from_dspy",
    "instrument",
    "label",
    "limited",
    "lowlevel",
    "mcp_tools",
    "partials",
    "read_rows",
    "record_cost",
    "sample",
    "stream",
    "tune",
    "waterfall",
]


def __dir__() -> list[str]:
    return __all__  # or a notebook would also offer the names that this file imports


def _finish(start: Callable[[], Awaitable[Any]]) -> Any:
    # On a loop that is running our calls, the caller is our own code or an async override.
    return start() if would_deadlock() else block(start)


class Module(_mw.Module[Out]):
    """A module whose call blocks. Subclass it and define `forward`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Out:  # type: ignore[override]
        return self.sync(*args, **kwargs)


class _BuiltIn(Module[Out]):
    @async_on_loop
    def forward(self, /, *args: Any, **inputs: Any) -> Prediction:
        """The module's own work, for an override to call. The arguments are its inputs."""
        built_in: Any = super()  # the class that this one is mixed into
        pred: Prediction = _finish(partial(built_in.forward, *args, **inputs))
        return pred


class Strategy(Module[Out], _mw.Strategy[Out]):
    __doc__ = _mw.Strategy.__doc__


class Predict(_BuiltIn[Out], _mw.Predict[Out]):
    __doc__ = _mw.Predict.__doc__


class ChainOfThought(Predict[Out], _mw.ChainOfThought[Out]):
    __doc__ = _mw.ChainOfThought.__doc__


class Chat(_BuiltIn, _mw.Chat):
    __doc__ = _mw.Chat.__doc__


class Retrieve(_BuiltIn, _mw.Retrieve):
    __doc__ = _mw.Retrieve.__doc__

    @async_on_loop
    def forward(self, query: str) -> Prediction:  # spelled out, since a tool is described by it
        return super().forward(query)


class BestOfN(_BuiltIn[Out], _mw.BestOfN[Out]):
    __doc__ = _mw.BestOfN.__doc__


class Refine(_BuiltIn[Out], _mw.Refine[Out]):
    __doc__ = _mw.Refine.__doc__


class MultiChainComparison(_BuiltIn[Out], _mw.MultiChainComparison[Out]):
    __doc__ = _mw.MultiChainComparison.__doc__


class Vote(_BuiltIn[Out], _mw.Vote[Out]):
    __doc__ = _mw.Vote.__doc__


class Tournament(_BuiltIn[Out], _mw.Tournament[Out]):
    __doc__ = _mw.Tournament.__doc__


class Cascade(_BuiltIn[Out], _mw.Cascade[Out]):
    __doc__ = _mw.Cascade.__doc__


class Aggregate(_BuiltIn[Out], _mw.Aggregate[Out]):
    __doc__ = _mw.Aggregate.__doc__


class TreeSearch(_BuiltIn[Out], _mw.TreeSearch[Out]):
    __doc__ = _mw.TreeSearch.__doc__


class ReAct(_BuiltIn[Out], _mw.ReAct[Out]):
    __doc__ = _mw.ReAct.__doc__

    @async_on_loop
    def act(self, output: dict[str, Any], hop: int) -> Any:
        return _finish(partial(super().act, output, hop))

    @async_on_loop
    def resume(  # type: ignore[override]
        self, state: Mapping[str, Any], decisions: Mapping[str, bool | str | None] | None = None
    ) -> Out:
        """`manyways.ReAct.resume`, blocking."""
        pred: Out = _finish(partial(super().resume, state, decisions))
        return pred


class Workspace(_BuiltIn, _mw.Workspace):
    __doc__ = _mw.Workspace.__doc__

    @async_on_loop
    def apply(self, pred: Prediction | str) -> None:  # type: ignore[override]
        """`manyways.Workspace.apply`, blocking."""
        done: None = _finish(partial(super().apply, pred))
        return done


def from_dspy(program: Callable[..., Any], *, models: Mapping[str, Model] | None = None) -> Module:
    """`manyways.from_dspy`, as a module whose call blocks."""
    from ._dspy.program import BlockingProgram

    return cast(Module, BlockingProgram(program, models))


def batch(
    module: ModuleLike,
    rows: Any,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: Literal["error", "redo", "keep"] = "error",
    decisions: Mapping[str, bool | str | None] | None = None,
) -> list[Result]:
    """`manyways.batch`, blocking."""
    return block(partial(_mw.batch, **locals()))


def evaluate(
    module: ModuleLike,
    rows: Any,
    metric: RewardFn,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: Literal["error", "redo", "keep"] = "error",
) -> Evaluation:
    """`manyways.evaluate`, blocking."""
    return block(partial(_mw.evaluate, **locals()))


def compare(
    variants: Mapping[str, ModuleLike] | ModuleLike,
    rows: Any,
    metric: RewardFn | None = None,
    *,
    concurrency: int = 4,
    repeats: int = 1,
    progress: bool | None = None,
) -> Comparison:
    """`manyways.compare`, blocking."""
    return block(partial(_mw.compare, **locals()))


def sample(
    modules: Mapping[str, ModuleLike] | ModuleLike,
    rows: Any,
    N: int = 16,
    *,
    reward_fn: RewardFn | None = None,
    temperature: float | None = None,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: Literal["error", "redo", "keep"] = "error",
) -> "Pool":
    """`manyways.sample`, which blocks until it has the pool."""
    return block(partial(_mw.sample, **locals()))


def tune(pool: "Pool", metric: RewardFn, *, key: Callable[[Any], Any] | None = None) -> "Report":
    """`manyways.tune`, which blocks until it has the report."""
    return block(partial(_mw.tune, **locals()))


def label(
    cheap: ModuleLike,
    rows: Any,
    *,
    expert: ModuleLike | str | os.PathLike[str],
    target: float = 0.95,
    certainty: float = 0.9,
    key: Callable[[Any], Any] | None = None,
    seed: int = 0,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: Literal["error", "redo", "keep"] = "error",
    decisions: Mapping[str, bool | str | None] | None = None,
) -> "Labels":
    """`manyways.label`, blocking."""
    return block(partial(_mw.label, **locals()))


def as_completed(
    module: ModuleLike,
    rows: Any,
    *,
    concurrency: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_errors: int | None = None,
    patience: float = 600,
    on_change: Literal["error", "redo", "keep"] = "error",
    decisions: Mapping[str, bool | str | None] | None = None,
) -> AbstractContextManager[Iterator[Result]]:
    """`manyways.as_completed`, for a plain `with` and `for`."""
    return blocking_iterator(partial(_mw.as_completed, **locals()))


def stream(
    module: ModuleLike, /, *args: Any, **inputs: Any
) -> AbstractContextManager[Iterator[events.AnyEvent]]:
    """`manyways.stream`, for a plain `with` and `for`."""
    start: Callable[[], Any] = partial(_mw.stream, module, *args, **inputs)
    return blocking_iterator(start)


def partials(
    module: ModuleLike, /, *args: Any, **inputs: Any
) -> AbstractContextManager[Iterator[Prediction]]:
    """`manyways.partials`, for a plain `with` and `for`."""
    start: Callable[[], Any] = partial(_mw.partials, module, *args, **inputs)
    return blocking_iterator(start)


def mcp_tools(
    server: Any,
    *,
    prefix: str = "",
    timeout: float = 60,
    side_effects: bool | None = None,
    approval: bool | Collection[str] = False,
) -> AbstractContextManager[list[Tool]]:
    """`manyways.mcp_tools`, for a plain `with`."""
    return blocking_context(partial(_mw.mcp_tools, **locals()))
