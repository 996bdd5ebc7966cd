"""Telling from an error that a service has too much to do. No client library is imported for it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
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
    r"|PriorRequestNotComplete|\b(UNAVAILABLE|53300|MYSQL-(1040|1203))\b"
)
"""In the name of an error's class, or in the code that AWS, Azure, gRPC or a database gives it."""
_TIMED_OUT_CODES = re.compile(r"Timeout|\b(DEADLINE_EXCEEDED|MYSQL-(1205|1969|3024))\b")
_CANCELLED = "57014"
"""PostgreSQL's code for a statement that has timed out, and for one that somebody has cancelled."""
_TOO_LARGE = re.compile(r"larger than max|message exceeds maximum size|metadata size exceeds")
"""gRPC calls that RESOURCE_EXHAUSTED, and Google's clients then 429. No wait makes the message smaller."""
_BROKEN_OFF = re.compile(
    r"Socket closed|Connection reset|Stream removed|Cancelling all calls|ping timeout|watchdog timeout"
)
"""gRPC calls that UNAVAILABLE too, though the server may have done the work."""
_GRPC_STATUS = re.compile(r"terminated with:\s+status = StatusCode\.(\w+)")
_WAIT_HEADERS = {"Retry-After": 1, "retry-after-ms": 1000, "x-ms-retry-after-ms": 1000, "x-amz-retry-after": 1000}
"""With how many of their units make a second."""
_THROTTLED_TEXT = re.compile(
    r"^(429|503):|too many (429|503) error responses|[rR]ateLimitExceeded|too many clients already"
    r"|[tT]oo many connections|remaining connection slots are reserved"
)
"""What Airflow's HTTP hooks, urllib3, BigQuery, PostgreSQL and MySQL say only in words."""


def is_refusal(error: BaseException) -> bool:
    """Say whether the service turned the call away, so that none of its work was done."""
    return any(map(_is_refusal, with_causes(error)))


def is_timeout(error: BaseException) -> bool:
    """Say whether the call got no answer in time, so that its work may have been done."""
    return any(map(_is_timeout, with_causes(error)))


def retry_after(error: BaseException) -> float:
    """Return how long the server behind an HTTP error asks to be left alone, or 0."""
    for each in with_causes(error):
        try:
            if asked := _wait_header(each):
                return min(max(0.0, _seconds_in(str(asked[0])) / asked[1]), LONGEST_WAIT)
        except Exception:  # Neither seconds nor a date, or not an HTTP error after all.
            continue
    return 0


def _is_refusal(error: BaseException) -> bool:
    try:
        if _is_of_grpc(error) and (_TOO_LARGE.search(text := message_of(error)) or _BROKEN_OFF.search(text)):
            return False
        names = [*(kind.__name__ for kind in type(error).__mro__), *_codes(error)]
        return bool(
            _has_status(error, _REFUSED)
            or _THROTTLED.search(" ".join(names))
            or _THROTTLED_TEXT.search(message_of(error)[:1000])
            or _wait_header(error)
        )
    except Exception:  # It only looks like one of the errors that we know.
        return False


def _is_timeout(error: BaseException) -> bool:
    try:
        codes, text = _codes(error), message_of(error)[:1000]
        return bool(
            any("Timeout" in kind.__name__ and "Sensor" not in kind.__name__ for kind in type(error).__mro__)
            or _has_status(error, _TIMED_OUT)
            or _TIMED_OUT_CODES.search(" ".join(codes))
            or (_CANCELLED in codes and "user request" not in text)
            or re.search(r"canceling statement due to (statement|lock) timeout", text)
            or (_is_of_grpc(error) and _BROKEN_OFF.search(text) and not _TOO_LARGE.search(text))
        )
    except Exception:
        return False


def _is_of_grpc(error: BaseException) -> bool:
    """Google's clients have their own classes for its errors."""
    return bool(_grpc_status(error) or _attribute(error, "grpc_status_code"))


def _grpc_status(error: BaseException) -> str | None:
    if any(kind.__name__ == "RpcError" for kind in type(error).__mro__):
        with suppress(Exception):
            return str(_attribute(error, "code")().name)
    # Its state can't be pickled, so from a worker process only its words arrive.
    return found[1] if (found := _GRPC_STATUS.search(message_of(error)[:1000])) else None


def _mysql_code(error: BaseException) -> str | None:
    is_of_mysql = type(error).__module__.lower().startswith(("mysql", "pymysql"))
    return f"MYSQL-{error.args[0]}" if is_of_mysql and error.args else None


def _has_status(error: BaseException, statuses: tuple[int, ...]) -> bool:
    response = _attribute(error, "response")
    holders = (error, response, _attribute(error, "resp"))
    found = [_attribute(each, name) for each in holders for name in ("status_code", "status", "code", "http_status")]
    if isinstance(response, Mapping) and isinstance(metadata := response.get("ResponseMetadata"), Mapping):
        found.append(metadata.get("HTTPStatusCode"))
    return any(isinstance(each, int) and each in statuses for each in found)


def _codes(error: BaseException) -> list[str]:
    response = _attribute(error, "response")
    own = [_attribute(error, name) for name in ("code", "error_code", "sqlstate", "pgcode")]
    of_aws = response.get("Error", {}).get("Code") if isinstance(response, Mapping) else None
    return [each for each in (*own, of_aws, _grpc_status(error), _mysql_code(error)) if isinstance(each, str)]


def _attribute(holder: object, name: str) -> Any:
    if name == "code" and type(holder).__module__.startswith("aiohttp"):  # It warns, and is the same as its status.
        return None
    try:
        return getattr(holder, name, None)
    except Exception:
        return None


def _wait_header(error: BaseException) -> tuple[Any, int] | None:
    # requests and httpx keep the response; aiohttp and urllib keep its headers; botocore keeps a dict of it.
    response = _attribute(error, "response")
    if isinstance(response, Mapping) and "ResponseMetadata" in response:
        headers = response["ResponseMetadata"].get("HTTPHeaders")
    else:
        headers = _attribute(error if response is None else response, "headers")
    if headers is None and isinstance(of_google := _attribute(error, "resp"), Mapping):
        headers = of_google
    for name, units in _WAIT_HEADERS.items() if headers is not None else ():
        if value := headers.get(name) or headers.get(name.lower()):  # The last two are plain dicts, in lower case.
            return value, units
    return None


def _seconds_in(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        date = parsedate_to_datetime(value)
        return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
