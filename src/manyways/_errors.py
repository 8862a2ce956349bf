"""The error tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from ._result import Result

# The extension of an OpenAI SDK's request that holds our error, if the provider failed it.
PROVIDER_ERROR = "manyways.error"
_MOST_CAUSES = 10  # An error can be its own cause.


class Error(Exception):
    """The base of every error that manyways raises.

    Attributes:
        permanent: True if retrying cannot fix it. Strategies raise such an error immediately.
        results: The rows that had finished, if the error stopped `batch` or `evaluate`.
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
    """A reply does not hold the signature's outputs.

    Attributes:
        raw: The reply's text, unchanged.
    """

    def __init__(self, message: str = "", *, raw: str = "") -> None:
        super().__init__(message)
        self.raw = raw


class BudgetExceeded(Error):
    """A budget ran out, and there was no answer yet to return."""


class Abort(Error):
    """Raise this in a tool, reward or module to end the whole call immediately."""

    permanent = True


@dataclass(frozen=True, slots=True, kw_only=True)
class PausedCall:
    """A tool call that waits for a decision.

    Attributes:
        id: The call's key in `decisions`. The tool reads the same id from `Tool.call_id()`.
        tool: The tool's name.
        args: The model's arguments after validation, as JSON types.
        interrupted: True if the call began and did not finish, so that it may have taken effect.
    """

    id: str
    tool: str
    args: dict[str, Any]
    interrupted: bool = False


class Paused(Error):
    """An agent stopped before a tool call that needs a decision. Continue with `ReAct.resume`.

    Attributes:
        calls: The calls that wait. Each has `id`, `tool`, `args` and `interrupted`.
        state: The run so far, as a dict that `json.dumps` accepts. Keep it on the server, since
            whoever edits it chooses the tool's arguments.
    """

    # This keeps strategies and outer agents from taking a pause for a failure and trying again.
    permanent = True

    def __init__(
        self,
        message: str = "",
        *,
        calls: Sequence[PausedCall] = (),
        state: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.calls = list(calls)
        self.state = state or {}

    def __reduce__(self) -> tuple[Any, ...]:
        # The details stay behind, since they hold models and errors that may not pickle.
        return type(self), self.args, {"calls": self.calls, "state": self.state}


class InProgress(Error):
    """Another caller is continuing this agent's run. Resume it again later, to get its result."""

    permanent = True


class LMError(Error):
    """A request to a model failed.

    Attributes:
        status: The HTTP status, or None if no reply came.
        retry_after: The seconds that the server asked us to wait, if it said.
        refusal: What the model said, if it refused to answer.
    """

    refusal: str | None = None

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
    """`Limits.max_queue` requests are already waiting, so this one was not sent."""

    permanent = True


class ContextWindowError(LMError):
    """The prompt is too long for the model."""


class LMTimeoutError(LMError):
    """No whole reply came within the model's `timeout`."""


class NotSent(Error):
    """A request that only a cache was allowed to answer, as in a dry run, and that none did."""

    permanent = True

    def __init__(self, body: dict[str, Any]) -> None:
        super().__init__("This request was not sent.")
        self.body = body


class BatchExpired(LMError):
    """A request was not run in any of several batch jobs. A fallback would cost twice as much."""


def note_source(error: Exception, source: str) -> None:
    """Remember that an error came from the user's "key", or from a "reward" or other verdict."""
    vars(error).setdefault("_manyways_source", source)


def source_of_error(error: BaseException) -> str | None:
    return vars(error).get("_manyways_source")


def provider_error_behind(error: BaseException) -> LMError | None:
    """Our error, where the SDK or a framework has raised its own for a provider's failure."""
    link: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if link is None or isinstance(link, Error):
            break
        extensions = getattr(vars(link).get("request"), "extensions", {})
        if found := extensions.get(PROVIDER_ERROR):
            return cast(LMError, found)
        link = link.__cause__
    return None


def ends_the_call(error: BaseException) -> bool:
    """Whether another attempt, or another model, would only hide this error."""
    if source_of_error(error) == "key":
        return True
    return is_permanent(error) and not isinstance(error, LMError)


def is_permanent(error: BaseException) -> bool:
    return isinstance(error, Error) and error.permanent


def is_outage(error: BaseException) -> bool:
    """Whether the provider failed, rather than the request, and may work again if we wait."""
    if type(error) not in (LMError, RateLimitError) or is_permanent(error):
        return False
    assert isinstance(error, LMError)
    # A status under 300 stands for a reply that did not come from a model; None, for no reply.
    return not 300 <= (error.status or 0) < 500 or error.status in (408, 409, 429, 498)
