"""The user's code that follows an outcome: callbacks, and ``retry_policy``."""

from __future__ import annotations

import contextvars
import logging
import queue
import threading
import time
from bisect import insort
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Protocol

from airflow.sdk import TaskInstanceState
from airflow.sdk.definitions.retry_policy import RetryAction, RetryDecision, RetryPolicy

from taskiter_runner import options
from taskiter_runner.core.ambient import turns
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.outcome import State
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk import execution
from taskiter_runner.sdk.masking import describe
from taskiter_runner.sdk.xcoms import RETURN_KEY

log = logging.getLogger("taskiter")

FAILURES_CALLED_BACK = 100

_CALLBACKS = {
    "success": "on_success_callback",
    "skipped": "on_skipped_callback",
    "failed": "on_failure_callback",
    "up_for_retry": "on_retry_callback",
}


class Followup(NamedTuple):
    """A call that a callback or a ``retry_policy`` is yet to see."""

    task: Any
    index: int  # type: ignore[assignment]
    """That of its first failure, or else of the item whose row has what it pushed."""
    state: State
    error: BaseException | None = None


class Settle(Protocol):
    def __call__(self, row: OutcomeBlock, *, has_pushed: bool) -> None: ...


class Followups:
    """
    Runs that code on a thread of its own, so that it delays no checkpoint.

    One thread at a time calls `add` and `take_waiting`, and whichever has stored a checkpoint calls `release`.

    :param row_of: Gives an item's stored row, by its index.
    :param settle: Notes that an item's callbacks have run, and what they pushed, so that the next try doesn't run them.
    """

    def __init__(self, parent: Parent, row_of: Callable[[int], OutcomeBlock], settle: Settle) -> None:
        self.decision: RetryDecision | None = None
        """What their retry_policy makes of all the failed items. Final after `finish`."""
        self.pushed_keys: set[str] = set()
        """The XCom keys that callbacks have pushed."""
        self.waiting: list[Followup] = []
        """Those of the successes and skips whose rows are yet to be stored."""
        self._parent = parent
        self._row_of = row_of
        self._settle = settle
        self._first_failures: list[Followup] = []
        self._holding = threading.Lock()
        self._due: queue.SimpleQueue[Followup | None] = queue.SimpleQueue()
        self._thread = parent.stop.thread("followups", self._run)

    @property
    def backlog(self) -> int:
        return self._due.qsize() + len(self.waiting)

    def add(self, followups: list[Followup]) -> None:
        for each in followups:
            if each.error is None:
                self.waiting.append(each)
            elif each.task.retry_policy is None:
                self._hold_if_among_first(each)
            else:
                self._due.put(each)

    def take_waiting(self) -> list[Followup]:
        waiting, self.waiting = self.waiting, []
        return waiting

    def release(self, followups: list[Followup]) -> None:
        for each in followups:
            self._due.put(each)

    def finish(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Wait for all that is due. After a stop, leave time to store which have run; the next try runs the others."""
        self._due.put(None)
        while self._thread.is_alive():
            self._thread.join(0.05)
            if self._is_too_late():
                return
            meanwhile()
        with suppress(queue.Empty):
            while True:  # What has been released since an earlier call.
                if (followup := self._due.get_nowait()) is not None:
                    self._follow(followup)

    def call_back_failures(self, state: str) -> list[tuple[int, dict[str, str]]]:
        """After `finish`, once the task's own state is known. Return what those items pushed, in index order."""
        pushed = []
        for followup in self._first_failures:
            self._parent.stop.check()
            if keys := fire(followup, state):
                self.pushed_keys |= keys
                pushed.append((followup.index, dict(followup.task.xcoms)))
        return pushed

    def _run(self) -> None:
        while (followup := self._due.get()) is not None:
            self._follow(followup)
            del followup

    def _is_too_late(self) -> bool:
        stop = self._parent.stop
        return bool(stop.cause) and time.monotonic() > stop.at + 0.55 * options.kill_grace_seconds()

    def _follow(self, followup: Followup) -> None:
        if self._is_too_late():
            return
        if followup.error is None:
            self._call_back_stored(followup)
        elif not self._parent.stop.cause:
            self.decision = combined(self.decision, self._decide(followup), self._parent.node.retry_delay)
            self._hold_if_among_first(followup)

    def _hold_if_among_first(self, failure: Followup) -> None:
        with self._holding:
            insort(self._first_failures, failure, key=lambda each: each.index)
            if len(self._first_failures) > FAILURES_CALLED_BACK:
                self._first_failures.pop().task.release()

    def _call_back_stored(self, followup: Followup) -> None:
        task, row = followup.task, self._row_of(followup.index)
        (value,), (pushed,) = row.filled(row.values), row.filled(row.pushes)
        task.xcoms.update(pushed or {})
        if value is not None:
            task.xcoms[RETURN_KEY] = value
        if keys := fire(followup, followup.state):
            row.values, row.pushes = [task.xcoms.pop(RETURN_KEY, value)], [dict(task.xcoms) or None]
        try:
            self._settle(row, has_pushed=bool(keys))
            self.pushed_keys |= keys - {RETURN_KEY}
        except Exception as error:
            log_undelivered(task.name, keys, describe(error))
        task.release()

    def _decide(self, followup: Followup) -> RetryDecision:
        ti, task = self._parent.ti, followup.task
        try:
            return _as_item(  # type: ignore[no-any-return]
                followup,
                task.retry_policy.evaluate,
                exception=followup.error,
                try_number=ti.try_number,
                max_tries=ti.max_tries,
                context=task.context,
            )
        except Exception:
            log.exception("retry_policy failed for %s, so the task's own retries apply", task.name)
            return RetryDecision.default()


def fire(followup: Followup, state: str) -> set[str]:
    """Run the item's callbacks for the state that it ends in, and return the keys that they pushed."""
    task = followup.task
    ti, before = task.context["ti"], task.xcoms.copy()
    ti.state, ti.end_date = TaskInstanceState(state), datetime.now(UTC)
    task.context["exception"] = followup.error
    _as_item(followup, execution.fire, task.operator, _CALLBACKS[state], task.context)
    keys = {key for key, text in task.xcoms.items() if before.get(key) != text}
    if RETURN_KEY in keys and state != "success":
        log_undelivered(task.name, {RETURN_KEY}, "only an item that succeeded has a result")
        keys.remove(RETURN_KEY)
        del task.xcoms[RETURN_KEY]
    return keys


def log_undelivered(whose: str, keys: set[str], reason: str) -> None:
    log.error("What a callback of %s pushed as %s is not stored: %s", whose, ", ".join(map(repr, sorted(keys))), reason)


def combined(one: RetryDecision | None, other: RetryDecision, usual_delay: Any) -> RetryDecision:
    """Any decision to fail wins, then any to retry over one to reschedule, and then the longest delay."""

    def weight(decision: RetryDecision) -> tuple[bool, bool, timedelta]:
        delay = usual_delay if decision.retry_delay is None else decision.retry_delay
        return decision.action is RetryAction.FAIL, decision.action.value != "reschedule", delay

    return other if one is None else max(one, other, key=weight)


class Decided(RetryPolicy):
    """Gives Airflow the decision that was reached over the items."""

    def __init__(self, decision: RetryDecision) -> None:
        self._decision = decision

    def evaluate(self, *_: Any, **__: Any) -> RetryDecision:
        return self._decision


def _as_item(followup: Followup, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    variables = contextvars.copy_context()
    variables.run(CURRENT.set, followup.task)
    with turns.take(followup.task):
        return variables.run(function, *args, **kwargs)
