"""Telling from an error that a service has too much to do. No client library is imported for it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from taskiter_runner.core.errors import message_of, with_causes

LONGEST_WAIT = 300.0
"""The cap, in seconds, on backoff and on Retry-After."""

_REFUSED = (429, 503, 529)
_TIMED_OUT = (408, 504)
_THROTTLED = re.compile(
    r"Throttl|TooManyRequests|TooManyConnections|RateLimit|Rate\w*Exceeded|RESOURCE_EXHAUSTED|ResourceExhausted|SlowDown"
    r"|ServiceUnavailable|ServerBusy|Overloaded|(Throughput|RequestLimit|BandwidthLimit)Exceeded"
)
"""In the name of an error's class, or in the code that AWS, Azure or gRPC gives it."""
_THROTTLED_TEXT = re.compile(
    r"^(429|503):|too many (429|503) error responses|[rR]ateLimitExceeded|too many clients already"
    r"|[tT]oo many connections|remaining connection slots are reserved"
)
"""What Airflow's HTTP hooks, urllib3, BigQuery, PostgreSQL and MySQL say only in words."""


def is_refusal(error: BaseException) -> bool:
    """Say whether the service turned the call away, so that none of its work was done."""
    return any(map(_is_refusal, with_causes(error)))


def is_timeout(error: BaseException) -> bool:
    return any(
        any("Timeout" in kind.__name__ and "Sensor" not in kind.__name__ for kind in type(each).__mro__)
        or _has_status(each, _TIMED_OUT)
        for each in with_causes(error)
    )


def retry_after(error: BaseException) -> float:
    """Return how long the server behind an HTTP error asks to be left alone, or 0."""
    for each in with_causes(error):
        try:
            if value := _retry_after_header(each):
                return min(max(0.0, _seconds_in(str(value))), LONGEST_WAIT)
        except Exception:  # Neither seconds nor a date, or not an HTTP error after all.
            continue
    return 0


def _is_refusal(error: BaseException) -> bool:
    try:
        names = [*(kind.__name__ for kind in type(error).__mro__), *_codes(error)]
        return bool(
            _has_status(error, _REFUSED)
            or _THROTTLED.search(" ".join(names))
            or _THROTTLED_TEXT.search(message_of(error)[:1000])
            or _retry_after_header(error)
        )
    except Exception:  # It only looks like one of the errors that we know.
        return False


def _has_status(error: BaseException, statuses: tuple[int, ...]) -> bool:
    response = _attribute(error, "response")
    holders = (error, response, _attribute(error, "resp"))
    found = [_attribute(each, name) for each in holders for name in ("status_code", "status", "code", "http_status")]
    if isinstance(response, Mapping) and isinstance(metadata := response.get("ResponseMetadata"), Mapping):
        found.append(metadata.get("HTTPStatusCode"))
    return any(isinstance(each, int) and each in statuses for each in found)


def _codes(error: BaseException) -> list[str]:
    response, code = _attribute(error, "response"), _attribute(error, "code")
    if callable(code) and any(kind.__name__ == "RpcError" for kind in type(error).__mro__):
        code = code().name
    of_aws = response.get("Error", {}).get("Code") if isinstance(response, Mapping) else None
    return [each for each in (code, of_aws, _attribute(error, "error_code")) if isinstance(each, str)]


def _attribute(holder: object, name: str) -> Any:
    if name == "code" and type(holder).__module__.startswith("aiohttp"):  # It warns, and is the same as its status.
        return None
    try:
        return getattr(holder, name, None)
    except Exception:
        return None


def _retry_after_header(error: BaseException) -> Any:
    # requests and httpx keep the response; aiohttp and urllib keep its headers.
    response = getattr(error, "response", None)
    headers = getattr(error if response is None else response, "headers", None)
    return None if headers is None else headers.get("Retry-After")


def _seconds_in(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        date = parsedate_to_datetime(value)
        return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
