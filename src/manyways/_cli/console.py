"""How a command meets its shell: messages, signals and exit codes."""

import asyncio
import contextlib
import signal
import sys
import warnings
from collections.abc import Callable, Iterator

from .._errors import ConfigurationError, Error, InputError
from .._text import printable

ROWS_FAILED = 1
MISTAKE = 2
STOPPED = 3
OUT_OF_BUDGET = 4
INTERRUPTED = 130


def exit_code(error: Error) -> int:
    return MISTAKE if isinstance(error, ConfigurationError | InputError) else STOPPED


def run_command(job: Callable[[], int]) -> None:
    """Run a job that can be resumed, and exit with its code."""
    show_warnings_plainly()
    interrupt_on_signals()
    try:
        code = job()
    except Error as error:
        say(f"Error: {error}")
        code = exit_code(error)
    except KeyboardInterrupt:
        say("Interrupted. Run the same command to resume.")
        code = INTERRUPTED
    sys.exit(code)


def say(text: str) -> None:
    # Not click.echo, which goes past the progress bar's hold on stderr and garbles it.
    print(printable(text), file=sys.stderr, flush=True)


def show_warnings_plainly() -> None:
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")


def interrupt_on_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` has it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


@contextlib.contextmanager
def stop_gently(stop: Callable[[], None]) -> Iterator[None]:
    """In this block a first signal calls `stop`, and interrupts once the block has ended."""
    loop = asyncio.get_running_loop()
    interrupted = False
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    async def stopping() -> None:
        say("Stopping once the replies on their way are in. Ctrl-C stops now.")
        stop()

    def handle(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        restore()
        asyncio.run_coroutine_threadsafe(stopping(), loop)

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
    if interrupted:
        raise KeyboardInterrupt
