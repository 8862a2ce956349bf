"""The one ContextVar that carries settings down through nested calls."""

from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .._checks import one_of
from .._details import Call, Produced, Span
from .._errors import ConfigurationError
from .._protocols import Model, is_model
from .budget import Account, Budget
from .rank import Backlog, Rank

T = TypeVar("T")
Retriever: TypeAlias = Callable[[str, int], Sequence[str] | Awaitable[Sequence[str]]]
Wrapper: TypeAlias = Callable[[Model], Model]


@dataclass(frozen=True, slots=True)
class Steering:
    """What strategies tell the predictors inside an attempt. Judges get none of it."""

    lm: Model | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    rollout: tuple[int, ...] = ()
    wrappers: tuple[Wrapper, ...] = ()
    hints: tuple[Callable[[Any], str | None], ...] = ()
    traces: tuple[list[Produced], ...] = ()
    # The inputs of the nearest attempt that may be one of several.
    shared: Mapping[str, Any] | None = None
    # Prompts and bodies that the run's attempts have made, so that equal ones are kept only once.
    made: dict[Any, Any] = field(default_factory=dict)
    # Takes a reply that has grown, for `partials`.
    on_draft: Callable[[Any], None] | None = None
    # Whether a model's fallback may answer in its place.
    fallback: bool = True


class Scope(NamedTuple):  # a tuple, since each call copies it several times
    lm: Model | None = None
    retriever: Retriever | None = None
    # They are put around the model of every request, the first one innermost.
    wrappers: tuple[Wrapper, ...] = ()
    cache: bool = True
    tenant: Hashable = None
    # Whether plain code runs in worker threads. None lets a blocked caller's thread run it.
    threads: bool | None = None
    steering: Steering = Steering()
    # The call lists of every enclosing module call and attempt; a request is added to each.
    ledgers: tuple[list[Call], ...] = ()
    span: Span | None = None
    listeners: tuple[Callable[[Any], None], ...] = ()
    accounts: tuple[Account, ...] = ()
    rank: Rank | None = None
    backlog: Backlog | None = None
    # The module whose answer a reward or metric is given.
    judged: Any = None
    # Whether only caches may answer. A request that would be sent raises NotSent.
    offline: bool = False
    # Whether a strategy may run this code more than once.
    repeated: bool = False


_defaults = Scope()
_scope = ContextVar("manyways.scope", default=Scope())  # noqa: B039 (it is frozen)
current = _scope.get


class enter:
    """Change the scope for a `with` block."""

    __slots__ = ("_changes", "_outer")

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._outer = current()
        _scope.set(self._outer._replace(**self._changes))
        del self._changes

    def __exit__(self, *exc_info: object) -> None:
        # Not reset(): web frameworks may leave a block in another Context than they entered it.
        _scope.set(self._outer)


@contextmanager
def using(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a feature's own ContextVar for a `with` block."""
    outer = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(outer)


def configure(
    *, lm: Model | EllipsisType | None = ..., retriever: Retriever | EllipsisType | None = ...
) -> None:
    """Set defaults for the whole process. An argument that is left out keeps its value.

    Args:
        lm: The model for predictors that are given no other. None clears it.
        retriever: What `Retrieve` and ReAct's search use. None clears it.
    """
    global _defaults
    if lm is not ...:
        _defaults = _defaults._replace(lm=check_lm(lm))
    if retriever is not ...:
        _defaults = _defaults._replace(retriever=_check_retriever(retriever))


@contextmanager
def context(
    *,
    lm: Model | None = None,
    cache: bool | None = None,
    budget: Budget | None = None,
    retriever: Retriever | None = None,
    tenant: Hashable = None,
    threads: bool | None = None,
) -> Iterator[None]:
    """Settings for a `with` block, in this task and those it starts. None keeps the outer one.

    Args:
        lm: The model for predictors that have none of their own.
        cache: False bypasses the models' caches.
        budget: Caps on what the block may spend.
        retriever: What `Retrieve` and ReAct's search use.
        tenant: Whose calls these are. Tenants take turns when requests must wait.
        threads: False runs plain rewards, tools and modules on the caller's thread, one at a
            time, for code that uses `signal` or a SQLite connection. True uses worker threads.
    """
    outer = current()
    changes: dict[str, Any] = {}
    if lm is not None:
        # Inside an attempt, this block is nearer than the strategy's own `lm`.
        changes.update(lm=check_lm(lm), steering=replace(outer.steering, lm=None))
    if cache is not None:
        if not isinstance(cache, bool):
            raise ConfigurationError("context takes cache=True or False; a path goes to mw.LM.")
        changes.update(cache=cache)
    if retriever is not None:
        changes.update(retriever=_check_retriever(retriever))
    if tenant is not None:
        if not isinstance(tenant, Hashable):
            raise ConfigurationError(f"tenant must be a name or an id; got {tenant!r}.")
        changes.update(tenant=tenant)
    if threads is not None:
        one_of("threads", threads, (True, False))
        changes.update(threads=threads)
    if budget is not None:
        if not isinstance(budget, Budget):
            raise ConfigurationError(f"budget must be a mw.Budget(...); got {budget!r}.")
        changes.update(accounts=(*outer.accounts, Account(budget, outer.rank)))
    with enter(**changes):
        yield


def threads_for(needed: bool) -> bool | None:
    """The setting for code that needs worker threads, unless the user has ruled them out."""
    return True if needed and current().threads is None else current().threads


def is_racing() -> bool:
    """Whether the current attempt may be cancelled because another has won."""
    rank = current().rank
    return rank is not None and rank.racing


def ambient_lm() -> Model | None:
    scope = current()
    return scope.steering.lm or scope.lm or _defaults.lm


def nearest_lm(own: Model | None = None) -> Model:
    lm = own or ambient_lm()
    if lm is None:
        raise ConfigurationError(
            "No model is configured. Call mw.configure(lm=mw.LM('model-name')), "
            "use `with mw.context(lm=...)`, or pass lm= to the module."
        )
    return lm


def nearest_retriever() -> Retriever | None:
    retriever = current().retriever
    return _defaults.retriever if retriever is None else retriever


def check_lm(lm: Model | None, name: str = "lm") -> Model | None:
    if lm is not None and not is_model(lm):
        if hasattr(type(lm), "complete"):
            raise ConfigurationError(
                f"{name} needs a `description` that is a lowlevel.ModelDescription. In a wrapper, "
                "write self.description = inner.description."
            )
        example = repr(lm) if isinstance(lm, str) else "'model-name'"
        kind = f"{type(lm).__module__}.{type(lm).__name__}".removeprefix("builtins.")
        raise ConfigurationError(f"{name} must be a model such as mw.LM({example}), not a {kind}.")
    return lm


def _check_retriever(retriever: Retriever | None) -> Retriever | None:
    if retriever is not None and not callable(retriever):
        raise ConfigurationError(
            "retriever must be a function (query, k) -> list[str] or mw.BM25(texts), "
            f"not a {type(retriever).__name__}."
        )
    return retriever
