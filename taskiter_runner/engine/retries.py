"""Whether a failed item is tried again, and when."""

from __future__ import annotations

import itertools
import logging
import random
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout, AirflowTaskTerminated

from taskiter_runner.core.errors import with_causes
from taskiter_runner.core.policy import ItemPolicy, seconds
from taskiter_runner.engine.admission import Admission
from taskiter_runner.sdk.masking import describe

log = logging.getLogger("taskiter")

FORBID_A_RETRY = (AirflowFailException, AirflowSensorTimeout, AirflowTaskTerminated)

LONGEST_WAIT = 300.0
"""The cap, in seconds, on backoff and on Retry-After."""
_MOST_LOGGED = 10


class Retries:
    """Any thread may use it, in the variables of the item that its log lines are about."""

    def __init__(self, policy: ItemPolicy, admission: Admission) -> None:
        self._policy = policy
        self._admission = admission
        self._retries = itertools.count(1)
        self._pauses = itertools.count(1)

    def follow(self, attempt: int, error: BaseException, now: float) -> bool:
        """Say whether another attempt follows this failed one. Either way, make the pause that its server asks for."""
        if (pause := retry_after(error)) and self._admission.pause(now, pause):
            _log_the_first(self._pauses, f"The server sent Retry-After, so no item starts for {pause:.3g} s")
        if attempt > self._policy.retries or isinstance(error, FORBID_A_RETRY) or not self._wants(error):
            return False
        attempts = f"Attempt {attempt} of {self._policy.retries + 1}"
        _log_the_first(self._retries, f"{attempts} failed, and another will follow", error)
        return True

    def backoff(self, attempt: int) -> float:
        """Return the wait after a failed attempt: ``retry_delay``, doubling up to the cap, plus up to 50% of jitter."""
        first = seconds(self._policy.retry_delay)
        return min(first * 2.0 ** min(attempt - 1, 64), max(first, LONGEST_WAIT)) * random.uniform(1, 1.5)

    def _wants(self, error: BaseException) -> bool:
        retry_on = self._policy.retry_on
        if isinstance(retry_on, type | tuple):
            return any(isinstance(each, retry_on) for each in with_causes(error))
        try:
            return bool(retry_on(error))  # type: ignore[operator]
        except Exception:
            log.exception("ItemPolicy.retry_on failed, so the item is not retried")
            return False


def retry_after(error: BaseException) -> float:
    """Return how long the server behind an HTTP error asks to be left alone, or 0."""
    for each in with_causes(error):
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


def _log_the_first(count: Iterator[int], message: str, error: BaseException | None = None) -> None:
    if (number := next(count)) <= _MOST_LOGGED:
        last = "; more such lines are left out" if number == _MOST_LOGGED else ""
        log.warning("%s%s%s", message, "" if error is None else f": {describe(error)}", last)
