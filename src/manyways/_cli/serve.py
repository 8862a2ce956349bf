"""manyways serve."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from .._checks import import_extra
from .._errors import ConfigurationError, Error
from .._observe.instrument import instrumented_from_environment
from .._runtime.budget import Budget
from .._serve.asgi import MAX_CALLS, asgi
from .console import exit_code, say, show_warnings_plainly
from .models import ModelOptions
from .options import (
    COUNT,
    Command,
    budget_from,
    cache_option,
    call_budget_options,
    fallback_option,
    model_options,
    pick,
    prompt_options,
    speed_option,
    strategy_options,
)
from .programs import ProgramOptions

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_CONCURRENCY = 256
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_IDLE_SECONDS = 75
# Together these are less than the 30 seconds after which Kubernetes kills a process.
_GRACE_SECONDS = 25
_EXIT_SECONDS = 3


@click.command(cls=Command)
@click.argument("program")
@click.option("--name", help="What clients give as `model` [the program's NAME, or --model].")
@click.option("--host", default="127.0.0.1", help="The address to listen on [127.0.0.1].")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="The port [8000]."
)
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    envvar="MANYWAYS_API_KEYS",
    metavar="KEY",
    help="A key that clients may use [those in MANYWAYS_API_KEYS].",
)
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="A name that clients reach it by."
)
@click.option("--allow-origin", multiple=True, metavar="URL", help="A web site that may call it.")
@click.option(
    "--allow-file-references",
    is_flag=True,
    help="Let clients name files in your account or on the model's machine.",
)
@click.option(
    "--max-calls",
    type=COUNT,
    default=MAX_CALLS,
    metavar="N",
    help=f"The most calls in progress; more get a 503 [{MAX_CALLS}].",
)
@click.option(
    "--grace",
    type=click.IntRange(min=0),
    default=_GRACE_SECONDS,
    metavar="SECONDS",
    help=f"How long calls may go on after Ctrl-C or SIGTERM [{_GRACE_SECONDS}].",
)
@prompt_options
@strategy_options
@model_options
@fallback_option
@cache_option
@call_budget_options
@speed_option(
    "--concurrency",
    type=COUNT,
    metavar="N",
    help=f"The most concurrent requests to the model [{_CONCURRENCY} for --model].",
)
@click.option(
    "--metrics-by-tenant", is_flag=True, help="Split OpenTelemetry's metrics by the client's key."
)
@click.option("-q", "--quiet", is_flag=True, help="Do not log each call.")
def serve(**options: Any) -> None:
    """Serve a program at an OpenAI-compatible endpoint.

    PROGRAM is `chat` for free text, a signature, FILE.py:NAME or package.module:NAME. Clients use
    http://HOST:PORT/v1 as their base URL. It speaks Chat Completions and Responses.

    \b
    Examples:
      manyways serve chat --model gpt-6-luna --strategy vote -n 5 --extract number
      manyways serve job.py:solve --budget-cost 0.02 --host 0.0.0.0 --api-key KEY
    """
    show_warnings_plainly()
    try:
        uvicorn = import_extra("uvicorn", "serve")
        name, app = _set_up(options)
        _log_with_call_ids()
        with instrumented_from_environment(by_tenant=options["metrics_by_tenant"]):
            say(f"Serving the model {name!r}. Clients add /v1 to the address below.")
            _run(uvicorn, app, options)
    except Error as error:
        say(f"Error: {error}")
        sys.exit(exit_code(error))


def _log_with_call_ids() -> None:
    log = logging.getLogger("manyways")
    if not log.hasHandlers():  # Otherwise the user's program has set logging up.
        form = "%(levelname)s: [%(call_id)s %(tenant)s] %(message)s"
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(form, defaults={"call_id": None, "tenant": None}))
        log.addHandler(handler)


def _run(uvicorn: Any, app: Any, options: dict[str, Any]) -> None:
    from .._serve.errors import APIError

    async def stoppable(scope: Any, receive: Any, send: Any) -> None:
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:  # The grace is over.
            failure = APIError(503, "shutting_down", "The server stopped before the call finished.")
            failure.headers["x-should-retry"] = "false"  # It may have had side effects.
            with suppress(RuntimeError):  # A stream has sent its status already.
                await failure.response()(scope, receive, send)

    def on_signal(number: int, frame: Any) -> None:
        # Cancelling cannot end a thread that is stuck, or a write to a client that does not read.
        timer = threading.Timer(options["grace"] + _EXIT_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()
        begin_to_stop(number, frame)

    config = uvicorn.Config(
        stoppable,
        host=options["host"],
        port=options["port"],
        access_log=not options["quiet"],
        lifespan="off",
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=options["grace"],
        # Loading a WebSocket library, if one is installed, would only take memory.
        ws="none",
        server_header=False,
    )
    server = uvicorn.Server(config)
    begin_to_stop = server.handle_exit
    server.handle_exit = on_signal
    # After a clean stop, uvicorn raises the signal again, which would end us with an error code.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    # With Python's default threshold, a third of a busy server's CPU goes to the collector, which
    # keeps looking through the calls in progress.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
    server.run()


def _set_up(options: dict[str, Any]) -> tuple[str, Any]:
    keys = options["api_keys"] or None
    hosts = options["allow_host"]
    if options["host"] not in _LOOPBACK:
        if not keys:
            raise ConfigurationError(
                f"With --host {options['host']}, other machines could spend your money. Pass "
                "--api-key, or set MANYWAYS_API_KEYS."
            )
        hosts = hosts or ["*"]  # A web page does not have the key.
    program = pick(ProgramOptions, options, match=None)
    module = program.load()
    pick(ModelOptions, options).apply([module], _CONCURRENCY, limit=options["concurrency"])
    own_name = options["model"]
    if program.home():
        own_name = Path(program.program.rpartition(":")[2]).name.removesuffix(".py")
    name = options["name"] or own_name
    budget = budget_from(options)
    return name, asgi(
        {name: module},
        api_keys=keys,
        allowed_hosts=hosts,
        allowed_origins=options["allow_origin"],
        budget=None if budget == Budget() else budget,
        max_calls=options["max_calls"],
        allow_file_references=options["allow_file_references"],
    )
