"""Whether a failed item is tried again, and when."""

from __future__ import annotations

import logging
import random
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from taskiter_runner.policy import ItemPolicy, seconds
from taskiter_runner.record.tally import FORBID_A_RETRY

log = logging.getLogger("taskiter")

LONGEST_WAIT = 300.0
"""The cap, in seconds, on backoff and on Retry-After."""


def is_retried(policy: ItemPolicy, error: BaseException, attempt: int) -> bool:
    if attempt > policy.retries or isinstance(error, FORBID_A_RETRY):
        return False
    if isinstance(policy.retry_on, type | tuple):
        return any(isinstance(each, policy.retry_on) for each in _with_causes(error))
    try:
        return bool(policy.retry_on(error))  # type: ignore[operator]
    except Exception:
        log.exception("ItemPolicy.retry_on failed, so the item is not retried")
        return False


def backoff(policy: ItemPolicy, attempt: int) -> float:
    """Return the wait after a failed attempt: ``retry_delay``, doubling up to the cap, and up to half as much again."""
    first = seconds(policy.retry_delay)
    return min(first * 2.0 ** min(attempt - 1, 64), max(first, LONGEST_WAIT)) * random.uniform(1, 1.5)


def retry_after(error: BaseException) -> float:
    """Return how long the server behind an HTTP error asks to be left alone, or 0."""
    for each in _with_causes(error):
        try:
            # requests and httpx keep the response; aiohttp and urllib keep its headers.
            response = getattr(each, "response", None)
            headers = getattr(each if response is None else response, "headers", None)
            if headers is not None and (value := headers.get("Retry-After")):
                return min(max(0.0, _seconds_in(str(value))), LONGEST_WAIT)
        except Exception:  # Neither seconds nor a date, or not an HTTP error after all.
            continue
    return 0


def _seconds_in(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        date = parsedate_to_datetime(value)
        return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Hooks wrap a client's error in their own, with or without ``from``."""
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
