"""mw.asgi. This file loads without Starlette, so that the name exists without the extra."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from .._checks import import_extra, one_of, whole_number
from .._errors import ConfigurationError
from .._models.meter import price_for_budget
from .._modules.description import walk, with_inner
from .._modules.module import ModuleLike, as_module
from .._protocols import Tokens
from .._runtime.budget import Budget
from .._runtime.scope import ambient_lm
from .program import ServedModule

MAX_CALLS = 1000


def asgi(
    modules: Mapping[str, ModuleLike[Any]],
    *,
    api_keys: Collection[str] | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    budget: Budget | None = None,
    max_calls: int = MAX_CALLS,
    allow_file_references: bool = False,
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """An ASGI application that serves modules through OpenAI's APIs, Chat and Responses.

    It needs the `serve` extra. Run it with a server such as uvicorn.

    Args:
        modules: The modules, by the name that clients give as `model`.
        api_keys: The keys that clients may use. They are the tenants "key-1", "key-2" and so on.
            With None, any key is accepted, but only from this machine.
        allowed_hosts: The names by which clients reach the server, besides `localhost` and the
            loopback addresses. With `api_keys`, "*" allows any.
        allowed_origins: The web sites whose pages may call it, such as "https://chat.example.com".
        budget: The most that each request may spend.
        max_calls: The most requests in progress. Any more get status 503 immediately.
        allow_file_references: Let clients name files in your provider account, on the model's
            machine or on its private network, and so have the model read them.
    """
    import_extra("starlette", "serve")
    from .app import Server
    from .guard import Guard

    names = list(modules) if isinstance(modules, Mapping) else []
    if not (names and all(isinstance(name, str) and name for name in names)):
        raise ConfigurationError("asgi takes a dict of modules by name: mw.asgi({'name': module}).")
    if not isinstance(budget, Budget | None):
        raise ConfigurationError(f"budget must be a mw.Budget(...); got {budget!r}.")
    programs = {name: ServedModule(name, module) for name, module in modules.items()}
    if budget and budget.cost is not None:
        # Otherwise the server would start, and then fail every request.
        parts = [found for module in modules.values() for found in walk(as_module(module))]
        models = [lm for found in parts for lm in found.description.models]
        for lm in with_inner(models or [ambient_lm()]):
            price_for_budget(lm.description, Tokens(prompt=1, completion=1))
    guard = Guard(api_keys, allowed_hosts, allowed_origins)
    one_of("allow_file_references", allow_file_references, (True, False))
    whole_number("max_calls", max_calls)
    return Server(programs, guard, budget, max_calls, allow_file_references).app()
