"""Download the local model and its server, once, into the user's cache folder."""

import asyncio
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import huggingface_hub
import rattler

from .._errors import ConfigurationError
from .._files import cache_folder
from ._gguf import FILES, convert

_SERVER_SPEC = "llama.cpp >=9222 cpu*"


def fetch_model(model: str | os.PathLike[str]) -> Path:
    name = os.fspath(model)
    if not isinstance(model, str) or name.lower().endswith(".gguf"):
        path = Path(name).expanduser()
        if not path.is_file():
            raise ConfigurationError(f"There is no model file at {path}.")
        return path
    target = cache_folder() / "models" / f"{name}-Q8_0.gguf"

    def make() -> None:
        repository = Path(huggingface_hub.snapshot_download(name, allow_patterns=list(FILES)))
        partial = target.with_suffix(".partial")
        convert(repository, partial)
        partial.replace(target)

    _once(target, f"the model {name}", make)
    return target


def fetch_server() -> Path:
    found = shutil.which("llama-server")
    if found:
        return Path(found)
    prefix = cache_folder() / "llama.cpp"
    done = prefix / "complete"

    def make() -> None:
        install(_SERVER_SPEC, prefix, show_progress=True)
        done.touch()

    _once(done, "llama.cpp from conda-forge", make)
    return prefix / ("Library/bin/llama-server.exe" if os.name == "nt" else "bin/llama-server")


def install(spec: str, prefix: Path, *, show_progress: bool) -> None:
    """Install a program from conda-forge, with no need for conda."""

    async def solve_and_install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=show_progress)

    with ThreadPoolExecutor(1) as pool:  # This thread may have a running loop.
        pool.submit(asyncio.run, solve_and_install()).result()


def _once(result: Path, what: str, make: Callable[[], None]) -> None:
    """`make` must create `result` last, so that an interrupted download starts again."""
    if result.exists():
        return
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache_folder() / "lock"):
            if not result.exists():
                print(f"Fetching {what} into {cache_folder()} (only once)", file=sys.stderr)
                make()
    except ConfigurationError:
        raise
    except Exception as error:  # the two downloaders have no common error
        raise ConfigurationError(
            f"Cannot fetch {what}: {error}\nWith no network, put llama-server on the PATH and "
            "give local_model the path of a GGUF file."
        ) from error
