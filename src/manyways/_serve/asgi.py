"""mw.asgi. This file loads without Starlette, so that the name exists without the extra."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from .._checks import import_extra, whole_number
from .._errors import ConfigurationError
from .._modules.module import ModuleLike
from .._runtime.budget import Budget
from .program import Program

MAX_CALLS = 1000


def asgi(
    modules: Mapping[str, ModuleLike[Any]],
    *,
    api_keys: Collection[str] | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    budget: Budget | None = None,
    max_calls: int = MAX_CALLS,
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """An ASGI application that serves modules through OpenAI's Chat Completions API.

    It needs the `serve` extra. Run it with a server such as uvicorn.

    Args:
        modules: The modules, by the name that clients give as `model`.
        api_keys: The keys that clients may use. Each is a tenant. With None, any key is accepted,
            but only from this machine.
        allowed_hosts: The names by which clients reach the server, besides `localhost` and the
            loopback addresses. With `api_keys`, "*" allows any.
        allowed_origins: The web sites whose pages may call it, such as "https://chat.example.com".
        budget: The most that each request may spend.
        max_calls: The most requests in progress. Any more get status 503 immediately.
    """
    import_extra("starlette", "serve")
    from .app import Server
    from .guard import Guard

    names = list(modules) if isinstance(modules, Mapping) else []
    if not (names and all(isinstance(name, str) and name for name in names)):
        raise ConfigurationError("asgi takes a dict of modules by name: mw.asgi({'name': module}).")
    if not isinstance(budget, Budget | None):
        raise ConfigurationError(f"budget must be a mw.Budget(...); got {budget!r}.")
    programs = {name: Program(name, module) for name, module in modules.items()}
    guard = Guard(api_keys, allowed_hosts, allowed_origins)
    return Server(programs, guard, budget, whole_number("max_calls", max_calls)).app()
