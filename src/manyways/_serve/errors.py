"""What a client is told about an error, in OpenAI's form."""

import logging
import math

from starlette.responses import JSONResponse

from .._details import details
from .._errors import (
    AuthenticationError,
    BudgetExceeded,
    ConfigurationError,
    ContextWindowError,
    Error,
    InProgress,
    InputError,
    LMError,
    LMTimeoutError,
    ParseError,
    QueueFullError,
    RateLimitError,
    is_outage,
    provider_error_behind,
)
from .._openai_api import InvalidParameter
from .._protocols import Json
from .._runtime.tracing import for_logs
from .._text import error_text, one_line

_log = logging.getLogger("manyways")


class APIError(Exception):
    """An error whose message was written for the client."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        # OpenAI's SDK sends a failed request twice more, unless it is told not to.
        self.headers = {"x-should-retry": "false"}
        if status in (429, 503):
            self.headers = {"x-should-retry": "true", "retry-after": "1"}

    def body(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            kind = "rate_limit_error"
        message = one_line(str(self), 500)
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def events(self) -> list[Json]:
        """The events that end a stream whose status has already been sent."""
        return [{"type": "error", **self.body()}]

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def error_response(error: Exception) -> JSONResponse:
    """A response with the right status for an error, and a body in OpenAI's form.

    An error's own message may name your provider or quote a prompt, so the client gets a fixed
    sentence, and the cause goes to the `manyways` logger. Only an `InputError` keeps its message.

    Args:
        error: What a module's call raised.
    """
    return as_api_error(error).response()


def as_api_error(error: Exception) -> APIError:
    if isinstance(error, APIError):
        return error
    found = details(error)
    error = provider_error_behind(error) or error
    api_error = _translate(error)
    if api_error.status in (429, 503):
        wait = getattr(error, "retry_after", None) or 1
        api_error.headers["retry-after"] = str(math.ceil(wait))
        # A retry would pay for that work again, or repeat what it did.
        if found.usage.prompt_tokens or found.usage.unmetered or found.side_effects:
            api_error.headers["x-should-retry"] = "false"
    if not isinstance(error, InputError | QueueFullError | InProgress):
        _tell_owner(api_error, error)
    return api_error


def _translate(error: Exception) -> APIError:
    match error:
        case InvalidParameter():
            return APIError(400, "unsupported_parameter", str(error), error.param)
        case InputError():
            return APIError(400, "invalid_input", str(error))
        case ContextWindowError():
            return APIError(400, "context_length_exceeded", "The prompt is too long for the model.")
        case InProgress():
            return APIError(409, "in_progress", "This run is being continued. Ask again later.")
        case QueueFullError():
            return overloaded()
        case RateLimitError(permanent=False):
            return APIError(429, "rate_limit_exceeded", "The model is busy. Try again later.")
        case AuthenticationError() | RateLimitError():
            # The key and the account are the owner's, so this is not the client's mistake.
            return APIError(502, "provider_error", "The model's provider refused this server.")
        case LMError(status=400 | 422):
            return APIError(400, "provider_refused", "The provider found the request invalid.")
        case BudgetExceeded():
            return APIError(504, "budget_exceeded", "The budget ran out before any answer came.")
        case LMTimeoutError():
            return APIError(504, "timeout", "The model did not answer in time.")
        case LMError() | ParseError():
            return APIError(502, "provider_error", "The model gave no usable answer.")
    return APIError(500, "internal_error", "The program failed. The server's log has the cause.")


def overloaded() -> APIError:
    return APIError(503, "overloaded", "Too many calls are in progress. Try again later.")


def _tell_owner(api_error: APIError, error: Exception) -> None:
    # A message about the set-up or the provider is logged. Others may quote what a client wrote.
    is_owners = isinstance(error, ConfigurationError)
    if isinstance(error, LMError) and api_error.status > 400:
        is_owners = error.permanent or is_outage(error)
    cause = one_line(error_text(error) if is_owners else for_logs(error), 1000)
    bug = None if isinstance(error, Error) else error
    _log.warning("A client got status %d for %s", api_error.status, cause, exc_info=bug)
