"""What providers' headers say about their quotas."""

import functools
import math
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

_METERS = ("requests", "tokens", "input-tokens", "output-tokens")
_PARTS = ("limit", "remaining", "reset")
_NAMES = (
    *((meter, *(f"x-ratelimit-{part}-{meter}" for part in _PARTS)) for meter in _METERS[:2]),
    *((meter, *(f"anthropic-ratelimit-{meter}-{part}" for part in _PARTS)) for meter in _METERS),
)
_DURATION = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)(ms|s|m|h|d)")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Reading(NamedTuple):
    limit: float
    remaining: float
    per_second: float
    is_per_minute: bool


def readings(headers: Mapping[str, str]) -> dict[str, Reading]:
    """`headers` has lower-case names."""
    found = {}
    for meter, limit_name, remaining_name, reset_name in _NAMES:
        if limit_name not in headers:
            continue
        limit = _number(headers[limit_name])
        remaining = _number(headers.get(remaining_name))
        if not limit or remaining is None:
            continue
        # A quota is for a minute unless it takes longer than that to refill (Groq's is daily).
        reset = seconds(headers.get(reset_name)) if remaining < limit else None
        if reset and reset > 61:
            rate = min(limit / 60, (limit - remaining) / reset)
            found[meter] = Reading(limit, remaining, rate, False)
        else:
            found[meter] = Reading(limit, remaining, limit / 60, True)
    return found


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name in ("retry-after-ms", "x-ms-retry-after-ms"):
        milliseconds = _number(headers.get(name))
        if milliseconds is not None:
            return milliseconds / 1000
    return seconds(headers.get("retry-after"))


def seconds(text: str | None) -> float | None:
    """Seconds from now, given "1.5", "6m0s", an epoch time, an RFC 3339 time or an HTTP date."""
    if not text or len(text) > 100:
        return None
    text = text.strip()
    duration = _duration(text)
    if duration is not None:
        return duration
    number = _number(text)
    if number is not None:
        epoch = number / 1000 if number > 1e12 else number
        return max(0.0, epoch - time.time()) if number > 1e9 else number
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        try:
            moment = parse(text)
            return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
        except (ValueError, OverflowError):
            continue
    return None


@functools.lru_cache(maxsize=1024)
def _duration(text: str) -> float | None:
    if not text or _DURATION.sub("", text):
        return None
    return sum(float(amount) * _UNITS[unit] for amount, unit in _DURATION.findall(text))


def _number(text: str | None) -> float | None:
    """None also for Azure's -1, which means unknown."""
    try:
        number = float(text) if text else -1
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None
