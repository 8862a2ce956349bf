"""The block in which a call runs while its caller reads what comes of it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeVar

from .._modules.module import Module, ModuleLike, as_module
from .._runtime.loops import Items, task_group

T = TypeVar("T", covariant=True)


class Feed(Protocol[T]):
    async def run(self, module: Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> None: ...

    async def next(self) -> T: ...

    def close(self) -> None: ...


@asynccontextmanager
async def watching(
    feed: Feed[T], module: ModuleLike, args: tuple[Any, ...], inputs: dict[str, Any]
) -> AsyncIterator[Items[T]]:
    called = as_module(module)
    async with task_group() as group:
        group.start_soon(feed.run, called, args, inputs)
        try:
            yield Items(feed.next)
        finally:
            feed.close()  # the call may be cancelled before it has begun
        group.cancel_scope.cancel()
