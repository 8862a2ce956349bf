"""The error tree."""

from collections.abc import Sequence
from typing import Any

from ._result import Result


class Error(Exception):
    """The base of every error that manyways raises.

    `permanent` is true when another attempt cannot help; strategies raise such an error at once.
    Where it stopped `batch` or `evaluate`, `results` holds the rows that had finished.
    """

    permanent: bool = False
    results: Sequence[Result] = ()

    def __init__(self, *args: object, permanent: bool | None = None) -> None:
        super().__init__(*args)
        if permanent is not None:
            self.permanent = permanent


class ConfigurationError(Error):
    """A module, signature, tool or model is set up wrongly."""

    permanent = True


class InputError(Error):
    """The arguments of a call do not fit the module's inputs."""


class ParseError(Error):
    """A reply does not hold the signature's outputs. `raw` is the reply as it came."""

    def __init__(self, message: str = "", *, raw: str = "") -> None:
        super().__init__(message)
        self.raw = raw


class BudgetExceeded(Error):
    """A budget ran out, and there was no answer yet to return."""


class Abort(Error):
    """Raise this in a tool, reward or module to end the whole call at once."""

    permanent = True


class Paused(Error):
    """An agent stopped before a tool that needs approval."""


class LMError(Error):
    """A request to a model failed.

    `status` is the HTTP status and `retry_after` the seconds that the server asked us to wait,
    where there were any.
    """

    def __init__(
        self,
        message: str = "",
        *,
        status: int | None = None,
        retry_after: float | None = None,
        permanent: bool | None = None,
    ) -> None:
        super().__init__(message, permanent=permanent)
        self.status = status
        self.retry_after = retry_after


class AuthenticationError(LMError):
    """The key is missing, wrong, or not allowed to use the model."""

    permanent = True


class RateLimitError(LMError):
    """The provider still refuses after the retries, or the account's quota is spent."""


class QueueFullError(RateLimitError):
    """`Limits.max_queue` requests are already waiting, so this one was refused unsent."""

    permanent = True


class ContextWindowError(LMError):
    """The prompt is too long for the model."""


class LMTimeoutError(LMError):
    """No whole reply came within the model's `timeout`."""


class Rehearsed(Error):
    """Ends a dry run at its first request, and carries that request."""

    permanent = True

    def __init__(self, body: dict[str, Any], messages: list[dict[str, Any]]) -> None:
        super().__init__("This is a dry run.")
        self.body, self.messages = body, messages


def is_permanent(error: BaseException) -> bool:
    return isinstance(error, Error) and error.permanent


def is_outage(error: BaseException) -> bool:
    """Whether the provider failed, rather than the request, and may work again if we wait."""
    if type(error) not in (LMError, RateLimitError) or is_permanent(error):
        return False
    assert isinstance(error, LMError)
    # A status under 300 stands for a reply that was no model's; None, for no reply at all.
    return not 300 <= (error.status or 0) < 500 or error.status in (408, 409, 429, 498)
