"""A failed request: what can fix it, and when to try it again."""

import json
import logging
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import anyio
import tenacity

from .._errors import (
    AuthenticationError,
    ContextWindowError,
    LMError,
    LMTimeoutError,
    RateLimitError,
)
from .._limits import headers as header_values
from .._protocols import Json
from .._runtime.tracing import for_logs
from .._text import one_line
from .credentials import key_advice
from .providers import Endpoint

LONGEST_WAIT = 120.0
PROXY_ADVICE = "The proxy wants a user name and password; put them in HTTPS_PROXY or HTTP_PROXY."

_ACCOUNT_EMPTY = re.compile(
    r'"(?:insufficient_quota|credit_balance_exhausted|enforced_spend_limit_reached'
    r'|(?:organization|project)_(?:spend|usage)_limit_exceeded)"'
    r'|"quotaId": "[^"]{0,200}PerDay|credit balance is too low|specified API usage limits'
)
# These say by themselves that the prompt is too long.
_OVERFLOW = re.compile(
    r"context_length_exceeded|request_too_large|exceed_context_size|input token count"
    r"|maximum context length|(?:reduce|shorten) (?:the |your )?(?:length of (?:the |your )?)?"
    r"(?:messages|prompt|input|conversation)\b|too many (?:input |prompt |total )?tokens(?! per)"
    r"|\b(?:prompt|input|context|conversation|history|messages?|request)(?: text)?[ _]"
    r"(?:is |was |are )?too[ _](?:long|big)|\b(?:prompt|input|context|conversation)"
    r" (?:is too large|exceed|overflow)|content\W+string too long",
    re.I,
)
# Any other wording names the prompt's size, and says that something is too much.
_PROMPTS_SIZE = re.compile(
    r"\b(?:prompt|inputs?|context|sequence|model|messages?)\W{1,2}(?:tokens?|length|size|window|limit)"
    r"|tokens (?:in|from) (?:the|your) (?:\w+ )?(?:prompt|input|messages|request)"
    r"|\b(?:prompt|inputs?|request|conversation)\W{1,2}(?:\w+ ){1,5}[\d,]+ tokens",
    re.I,
)
_TOO_MUCH = re.compile(
    r"exceed|too (?:long|large|many)|(?:longer|larger|greater|more|less|fewer) than|\bmaximum"
    r"|\bover\b|overflow|not fit|must be <|should be \[|at most|limit(?:ed)? (?:is|of|to)\b",
    re.I,
)
_BAD_KEY = re.compile(r"API_KEY_INVALID|invalid_api_key|API key not valid|valid API key")
_TOO_LARGE = re.compile(r"Limit:? (\d{1,15}),(?: Used \d+,)? Requested:? ~?(\d{1,15})")
_RETRY_DELAY = re.compile(r'"(?:retryDelay|X-RateLimit-Reset)": "?([\d.]+s?)', re.I)
_TRY_AGAIN = re.compile(
    r"(?:try again|retry) (?:in|after) ((?:\d[\d.]{0,9} ?(?:ms|milli|[hms])[a-z]* ?){1,3})", re.I
)
_LIMIT = re.compile(r"max.?(?:completion.?|output.?|new.?)?tokens", re.I)
_UNSUPPORTED = re.compile("unsupported param|unrecognized|unknown param", re.I)
_STATED_LENGTH = re.compile(r"(?:at most|maximum\D{0,30}|or equal to|>|\[1,) ?`?(\d{4,7})", re.I)
_UNITS = {"ms": 0.001, "milli": 0.001, "h": 3600, "m": 60, "s": 1}
# For errors that arrive inside a 200 and so have no status of their own.
_STATUS_BY_NAME = (
    (re.compile("image"), 400),
    (re.compile("rate_limit|quota|slow_down"), 429),
    (re.compile("authentication|permission"), 401),
    (re.compile("billing"), 402),
    (re.compile("not_found"), 404),
    (re.compile("invalid|context|policy|filter"), 400),
)

T = TypeVar("T")

_log = logging.getLogger("manyways")
_jitter = random.Random()  # not the global one, which the user may have seeded


@dataclass
class Fault(Exception):
    """A failed try. `error` is what the user gets if nothing fixes it."""

    error: LMError
    retry: bool = False
    # The provider's own words, and its error object.
    said: str = ""
    detail: Json | None = None
    # Whether it was refused before the model did any work, so that nothing is billed.
    unbilled: bool = False
    # Whether it failed on a connection that had been idle, so that a new one may well work.
    stale: bool = False


def error_inside(data: Any) -> Json | None:
    """The error object in a body, in any of the places where providers put it."""
    if isinstance(data, list) and data:
        data = data[0]
    if not isinstance(data, dict):
        return None
    error = data.get("error")
    if error:
        return error if isinstance(error, dict) else {"message": error}
    if "error" in (data.get("type"), data.get("object")) or data.get("status") == "failed":
        return data
    choices = data.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices else None
    if isinstance(choice, dict) and (choice.get("error") or choice.get("finish_reason") == "error"):
        return error_inside({"error": choice.get("error") or "the reply ended in an error"})
    return None


def sort_fault(endpoint: Endpoint, status: int, headers: Mapping[str, str], text: str) -> Fault:
    try:
        data = json.loads(text)
        text = json.dumps(data)  # one spelling for the patterns to match
    except (ValueError, RecursionError):
        data = None
    detail = error_inside(data) or (data if isinstance(data, dict) else {})
    unbilled = status >= 300 and status not in (408, 504, 524) and "failed_generation" not in detail
    if status < 300:
        status = _status_of(detail)
    said = str(detail.get("message") or detail.get("detail") or _plain(text))
    # What the model wrote says nothing about the request.
    text = json.dumps({k: v for k, v in detail.items() if k != "failed_generation"} or text)
    wait = header_values.retry_after(headers)
    if wait is None and status == 429:
        delay = _RETRY_DELAY.search(text)
        wait = header_values.seconds(delay[1] if delay else headers.get("x-ratelimit-reset"))
    hint = _TRY_AGAIN.search(said) if wait is None and status == 429 else None
    if hint:
        amounts = re.findall(r"(\d+(?:\.\d+)?) ?(ms|milli|[hms])", hint[1].lower())
        wait = sum(float(amount) * _UNITS[unit] for amount, unit in amounts)
    diagnosis = _diagnose(endpoint, status, text)
    if status == 429 and '"insufficient_quota"' in text and "retry-after" in headers:
        diagnosis = _diagnose(endpoint, status, "")  # An empty account names no time to wait.
    kind, advice, permanent, retry = diagnosis
    if not permanent and headers.get("x-should-retry") in ("true", "false"):
        retry = headers["x-should-retry"] == "true" and kind is not ContextWindowError
    if retry and wait and wait > LONGEST_WAIT:
        permanent = True
        retry = False
        advice = f"It asks for a wait of {wait:,.0f} s, which is too long to retry; try again then."
    words = one_line(said, 600).rstrip(".") or "no message"
    message = f"{endpoint} answered {status}: {words}. {advice}".strip()
    error = kind(message, status=status, retry_after=wait, permanent=permanent)
    return Fault(error, retry, text, detail, unbilled)


def may_refuse_length(fault: Fault) -> bool:
    """Whether a request may have been refused for allowing too long a reply."""
    if isinstance(fault.error, ContextWindowError):
        return True
    names_it = _LIMIT.search(fault.said) and not _UNSUPPORTED.search(fault.said)
    return fault.error.status in (400, 422) and bool(names_it)


def stated_length(fault: Fault) -> int | None:
    """The most tokens that such a refusal says the model can take or write."""
    found = _STATED_LENGTH.search(fault.said)
    return int(found[1]) if found else None


class _Diagnosis(NamedTuple):
    kind: type[LMError]
    advice: str
    permanent: bool = False
    retry: bool = False


def _diagnose(endpoint: Endpoint, status: int, text: str) -> _Diagnosis:
    size = _TOO_LARGE.search(text)
    if status == 402 or _ACCOUNT_EMPTY.search(text):
        advice = "The account is out of credit or quota; add to it."
        return _Diagnosis(RateLimitError, advice, permanent=True)
    if size and int(size[2]) > int(size[1]):
        advice = "One request is larger than the whole quota: shorten it or lower max_tokens."
        return _Diagnosis(ContextWindowError, advice)
    if status == 429 or (size and status == 413):
        advice = "Lower the rate with mw.Limits, or raise max_retries."
        return _Diagnosis(RateLimitError, advice, retry=True)
    if status in (401, 403) or _BAD_KEY.search(text):
        flagged = status == 403 and "flagged" in text  # OpenRouter's moderation of one prompt
        if not flagged:
            return _Diagnosis(AuthenticationError, key_advice(endpoint), permanent=True)
    too_much = status in (400, 422, 500) and _PROMPTS_SIZE.search(text) and _TOO_MUCH.search(text)
    if status == 413 or too_much or _OVERFLOW.search(text):
        return _Diagnosis(ContextWindowError, "Shorten the inputs, or use a larger model.")
    if status == 407:
        return _Diagnosis(LMError, PROXY_ADVICE, permanent=True)
    if status in (404, 405):
        advice = "Check the model's name and base_url (most end in /v1)."
        return _Diagnosis(LMError, advice, permanent=True)
    if 300 <= status < 400:
        advice = "Redirects are not followed; set base_url to the new address."
        return _Diagnosis(LMError, advice, permanent=True)
    if status in (408, 409, 498) or status >= 500:
        return _Diagnosis(LMError, "The provider is at fault; try again later.", retry=True)
    return _Diagnosis(LMError, "")


def _status_of(detail: Json) -> int:
    code = str(detail.get("code"))
    if re.fullmatch("[45][0-9][0-9]", code):
        return int(code)
    name = f"{detail.get('type')} {code}"
    return next((status for pattern, status in _STATUS_BY_NAME if pattern.search(name)), 500)


def _plain(text: str) -> str:
    title = re.search(r"<title>([^<]{1,300})</title>", text[:5000], re.I)
    return title[1] if title else text


async def with_retries(send: Callable[[], Awaitable[T]], max_retries: int, patient: bool) -> T:
    """If it is not `patient`, it tries again only after a stale connection."""
    # tenacity is set up only after a failure, since it adds a tenth to the CPU of a call.
    try:
        return await send()
    except Fault as fault:
        first = [fault]

    async def resend() -> T:
        if first:
            raise first.pop()
        return await send()

    return await _retrying(max_retries, patient)(resend)


def _retrying(max_retries: int, patient: bool) -> tenacity.AsyncRetrying:
    timeouts = 0

    def is_worth_it(error: BaseException) -> bool:
        nonlocal timeouts
        if not (isinstance(error, Fault) and error.retry):
            return False
        if isinstance(error.error, LMTimeoutError):  # Each of these may be billed.
            timeouts += 1
        return timeouts < 2 and (patient or error.stale)

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(is_worth_it),
        stop=tenacity.stop_after_attempt(max_retries + 1),
        wait=_wait,
        sleep=anyio.sleep,
        before_sleep=_note,
        reraise=True,
    )


def _fault(state: tenacity.RetryCallState) -> Fault:
    fault = state.outcome.exception() if state.outcome else None
    assert isinstance(fault, Fault)
    return fault


def _wait(state: tenacity.RetryCallState) -> float:
    if _fault(state).stale and state.attempt_number == 1:
        return 0
    asked = _fault(state).error.retry_after
    if asked is not None:
        return asked
    return min(8.0, 0.5 * 2.0 ** min(state.attempt_number - 1, 4)) * _jitter.uniform(0.5, 1)


def _note(state: tenacity.RetryCallState) -> None:
    _log.info("Retrying in %.2f s: %s", state.upcoming_sleep, for_logs(_fault(state).error))
