"""Whether a failed item is tried again, and when."""

from __future__ import annotations

import enum
import itertools
import logging
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from airflow.sdk.definitions.retry_policy import RetryAction, RetryDecision
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout, AirflowTaskTerminated

from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.errors import with_causes
from taskiter_runner.core.policy import ItemPolicy, seconds
from taskiter_runner.engine.charges import BadCost
from taskiter_runner.engine.overload import LONGEST_WAIT, is_refusal, is_timeout, retry_after
from taskiter_runner.engine.scope import Scope
from taskiter_runner.sdk.masking import describe, one_line

log = logging.getLogger("taskiter")

FORBID_A_RETRY = (AirflowFailException, AirflowSensorTimeout, AirflowTaskTerminated)

LONGEST_REFUSED = 600.0
"""Once an item, or every call, has been refused for so many seconds, a refusal is a failure like any other."""
_REFUSAL_WAITS = (0.05, 30.0)
"""The wait after a refusal doubles from the first to the second."""
_REFUSALS_THAT_NARROW = 3
"""An item that is refused more often than this may be the cause itself, and should not slow the others."""
_MOST_LOGGED = 10
_LONGEST_OWN_DELAY = 24 * 3600.0


class Remedy(enum.Enum):
    RETRY = enum.auto()
    WAIT_FOR_ROOM = enum.auto()
    """Another attempt that uses up no retry."""


class OwnRetry(NamedTuple):
    """One of the ``retries`` that a step has as a task."""

    delay: float


class OwnRetries(NamedTuple):
    """A step's settings for them, as Airflow names them."""

    retries: int = 0
    retry_delay: float = 0
    retry_exponential_backoff: float = 0
    max_retry_delay: float | None = None

    def delay(self, used: int) -> float:
        factor = 2.0 if self.retry_exponential_backoff is True else self.retry_exponential_backoff or 1
        return min(self.retry_delay * factor ** min(used, 64), self.max_retry_delay or _LONGEST_OWN_DELAY)


class History(NamedTuple):
    """What became of an item's earlier attempts."""

    retries: int = 0
    refusals: int = 0
    first_refused_at: float = math.inf
    own: int = 0


class Retry(NamedTuple):
    at: float
    history: History


class Retries:
    """
    Any thread may use it, in the variables of the item that its log lines are about.

    A ``scope`` is that of the call's first value of ``per``, or without one the admission.
    """

    def __init__(self, policy: ItemPolicy, own: OwnRetries | None = None) -> None:
        self._policy = policy
        self._own = own or OwnRetries()
        self._retries = itertools.count(1)
        self._refusals = itertools.count(1)
        self._pauses = itertools.count(1)

    def follow(self, error: BaseException, history: History, now: float, scope: Scope) -> Retry | None:
        """For a call that has raised: `hear` of it, and return the attempt that follows, if one does."""
        self.hear([error], history, now, scope, has_returned=False)
        remedy = self.remedy(error, history, now, scope)
        return None if remedy is None else self.plan(remedy, error, history, now)

    def hear(
        self, errors: Sequence[BaseException], history: History, now: float, scope: Scope, *, has_returned: bool
    ) -> None:
        """Once for each call, with its errors: make the pause that its server asks for, and steer the width."""
        if (pause := max(map(retry_after, errors), default=0)) and scope.pause(now, pause):
            of_value = "" if scope.name is None else f" of {one_line(scope.name)!r}"
            _log_the_first(self._pauses, f"The server sent Retry-After, so no item{of_value} starts for {pause:.3g} s")
        if scope.adaptive is None:
            return
        if any(is_refusal(error) or is_timeout(error) for error in errors):
            scope.adaptive.count_overload(now, pause=pause, narrows=history.refusals < _REFUSALS_THAT_NARROW)
        elif has_returned:
            scope.adaptive.count_success(now)

    def remedy(self, error: BaseException, history: History, now: float, scope: Scope) -> Remedy | OwnRetry | None:
        if isinstance(error, (*FORBID_A_RETRY, BadCost)):
            return None
        refused_since = min(history.first_refused_at, scope.adaptive.refusing_since) if scope.adaptive else -math.inf
        if now - refused_since < LONGEST_REFUSED and is_refusal(error):
            return Remedy.WAIT_FOR_ROOM
        if history.retries < self._policy.retries and self._wants(error):
            return Remedy.RETRY
        return self._own_retry(error, history.own) if history.own < self._own.retries else None

    def plan(self, remedy: Remedy | OwnRetry, error: BaseException, history: History, now: float) -> Retry:
        retries, refusals, first_refused_at, own = history
        if isinstance(remedy, OwnRetry):
            tries = f"Try {own + 1} of {self._own.retries + 1}"
            _log_the_first(self._retries, f"{tries} failed, and another follows in {remedy.delay:g} s", error)
            return Retry(now + remedy.delay, History(own=own + 1))
        if remedy is Remedy.WAIT_FOR_ROOM:
            _log_the_first(
                self._refusals, "The service refused the call, which waits for room and uses no retry", error
            )
            wait = _backoff(*_REFUSAL_WAITS, doublings=refusals)
            return Retry(now + wait, History(retries, refusals + 1, min(first_refused_at, now), own))
        attempts = f"Attempt {retries + 1} of {self._policy.retries + 1}"
        _log_the_first(self._retries, f"{attempts} failed, and another will follow", error)
        wait = _backoff(seconds(self._policy.retry_delay), LONGEST_WAIT, doublings=retries)
        return Retry(now + wait, History(retries + 1, refusals, first_refused_at, own))

    def _own_retry(self, error: BaseException, used: int) -> OwnRetry | None:
        task, decision = CURRENT.get(), RetryDecision.default()
        if task.retry_policy is not None:
            ti = task.context["ti"]
            try:
                decision = task.retry_policy.evaluate(
                    exception=error, try_number=ti.try_number, max_tries=ti.max_tries, context=task.context
                )
            except Exception:
                log.exception("retry_policy failed, so the step's own retries apply")
        if decision.action is RetryAction.FAIL:
            return None
        return OwnRetry(self._own.delay(used) if decision.retry_delay is None else seconds(decision.retry_delay))

    def _wants(self, error: BaseException) -> bool:
        retry_on = self._policy.retry_on
        if isinstance(retry_on, type | tuple):
            return any(isinstance(each, retry_on) for each in with_causes(error))
        try:
            return bool(retry_on(error))  # type: ignore[operator]
        except Exception:
            log.exception("ItemPolicy.retry_on failed, so the item is not retried")
            return False


def _backoff(first: float, cap: float, *, doublings: int) -> float:
    """With up to 50% of jitter."""
    return min(first * 2.0 ** min(doublings, 64), max(first, cap)) * random.uniform(1, 1.5)


def _log_the_first(count: Iterator[int], message: str, error: BaseException | None = None) -> None:
    if (number := next(count)) <= _MOST_LOGGED:
        last = "; more such lines are left out" if number == _MOST_LOGGED else ""
        log.warning("%s%s%s", message, "" if error is None else f": {describe(error)}", last)
