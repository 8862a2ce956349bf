"""Serve a small real model with llama.cpp for the length of a `with` block."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import httpx

from .._checks import import_extra, whole_number
from .._errors import LMError
from .._limits.limits import Limits
from .._models.lm import LM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTEXT_PER_SLOT = 4096
_START_SECONDS = 300


@contextlib.contextmanager
def local_model(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    slots: int = 4,
    threads: int | None = None,
    **options: Any,
) -> Iterator[LM]:
    """Serve a small real model on loopback, and yield an `LM` for it.

    The model and the server are downloaded on first use. The server stops with the block, or with
    this process. It needs the `local` extra.

    Args:
        model: A SmolLM2 repository on Hugging Face, or the path of any GGUF file.
        slots: How many requests the server works on concurrently.
        threads: The server's CPU threads. The default is half of the cores, and at most 4.
        **options: Any other arguments of `LM`.
    """
    fetch = import_extra("manyways.testing._fetch", "local")
    # llama.cpp's threads spin, and collapse if they must share their cores.
    threads = whole_number("threads", threads or max(1, min(4, (os.cpu_count() or 2) // 2)))
    context = whole_number("slots", slots) * _CONTEXT_PER_SLOT
    weights = fetch.fetch_model(model)
    port = _free_port()
    command = [
        *(fetch.fetch_server(), "--model", weights, "--jinja"),
        *("--host", "127.0.0.1", "--port", port),
        *("--parallel", slots, "--ctx-size", context, "--threads", threads),
    ]
    with tempfile.TemporaryFile() as log, _supervised(command, log) as server:
        address = f"http://127.0.0.1:{port}"
        abilities = _wait_until_ready(address, server, log).get("chat_template_caps", {})
        defaults: dict[str, Any] = {
            "limits": Limits(concurrency=slots),
            # Where the chat template has no tools, the server drops them without a word.
            "tool_calling": "native" if abilities.get("supports_tools") else "text",
            "max_tokens": 512,
            "price": (0, 0),
        }
        yield LM(f"llamacpp/{weights.stem}", base_url=f"{address}/v1", **defaults | options)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def _supervised(command: list[Any], log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    watchdog = [sys.executable, "-I", Path(__file__).with_name("_watchdog.py")]
    # Leaving the block closes the pipe and waits.
    with subprocess.Popen(
        [*map(str, watchdog + command)], stdin=subprocess.PIPE, stdout=log, stderr=log
    ) as process:
        yield process


def _wait_until_ready(address: str, server: subprocess.Popen[bytes], log: IO[bytes]) -> Any:
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                response = client.get(f"{address}/props")
                if response.is_success:
                    return response.json()
            time.sleep(0.1)
    log.seek(0)
    last_lines = "\n".join(log.read().decode(errors="replace").splitlines()[-12:])
    raise LMError(f"llama-server did not start. Its log ends with:\n{last_lines}")
