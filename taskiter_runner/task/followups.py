"""The user's code that follows an outcome: callbacks, and ``retry_policy``."""

from __future__ import annotations

import contextvars
import logging
import queue
import threading
import time
from bisect import insort
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk import TaskInstanceState
from airflow.sdk.definitions.retry_policy import RetryAction, RetryDecision, RetryPolicy

from taskiter_runner import options
from taskiter_runner.core.ambient import turns
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk import execution
from taskiter_runner.sdk.masking import describe
from taskiter_runner.sdk.xcoms import RETURN_KEY
from taskiter_runner.storage import rows

log = logging.getLogger("taskiter")

FAILURES_CALLED_BACK = 100

_CALLBACKS = {
    "success": "on_success_callback",
    "skipped": "on_skipped_callback",
    "failed": "on_failure_callback",
    "up_for_retry": "on_retry_callback",
}


class Followups:
    """
    Runs that code on a thread of its own, so that it delays no checkpoint.

    One thread at a time calls `add`, and whichever has stored a checkpoint calls `release`.

    :param amend: Replaces an item's row with one that has what its callbacks pushed. Raises if it can't.
    :param settle: Notes that an item's callbacks have run, so that the next try doesn't run them.
    """

    def __init__(
        self, parent: Parent, amend: Callable[[Outcome, str], None], settle: Callable[[Outcome], None]
    ) -> None:
        self.decision: RetryDecision | None = None
        """What their retry_policy makes of all the failed items. Final after `finish`."""
        self.pushed_keys: set[str] = set()
        """The XCom keys that callbacks have pushed."""
        self._parent = parent
        self._amend = amend
        self._settle = settle
        self._first_failures: list[Outcome] = []
        self._holding = threading.Lock()
        self._waiting: deque[tuple[int, list[Outcome]]] = deque()
        self._due: queue.SimpleQueue[Outcome | None] = queue.SimpleQueue()
        self._thread = parent.stop.thread("followups", self._run)

    @property
    def backlog(self) -> int:
        return self._due.qsize() + sum(len(outcomes) for _, outcomes in list(self._waiting))

    @property
    def awaits_checkpoint(self) -> bool:
        return bool(self._waiting)

    def add(self, batch: list[Outcome], ledger_end: int) -> None:
        stored = []
        for outcome in [outcome for outcome in batch if outcome.task.has_followup]:
            if outcome.error is None:
                stored.append(outcome)
            elif outcome.task.retry_policy is None:
                self._hold_if_among_first(outcome)
            else:
                self._due.put(outcome)
        if stored:
            self._waiting.append((ledger_end, stored))

    def release(self, stored_up_to: int) -> None:
        while self._waiting and self._waiting[0][0] <= stored_up_to:
            for outcome in self._waiting.popleft()[1]:
                self._due.put(outcome)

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
                if (outcome := self._due.get_nowait()) is not None:
                    self._follow(outcome)

    def call_back_failures(self, state: str) -> list[tuple[int, str]]:
        """After `finish`, once the task's own state is known. Return rows, in order, of what those items pushed."""
        pushed = []
        for outcome in self._first_failures:
            self._parent.stop.check()
            if keys := self._fire(outcome, state):
                self.pushed_keys |= keys
                pushed.append((outcome.index, rows.write(outcome.index, 0, rows.FAILED, outcome.task.xcoms)))
        return pushed

    def _run(self) -> None:
        while (outcome := self._due.get()) is not None:
            self._follow(outcome)
            del outcome

    def _is_too_late(self) -> bool:
        stop = self._parent.stop
        return bool(stop.cause) and time.monotonic() > stop.at + 0.55 * options.kill_grace_seconds()

    def _follow(self, outcome: Outcome) -> None:
        if self._is_too_late():
            return
        if outcome.row is not None:
            self._call_back_stored(outcome, outcome.row)
        elif not self._parent.stop.cause:
            self.decision = combined(self.decision, self._decide(outcome), self._parent.node.retry_delay)
            self._hold_if_among_first(outcome)

    def _hold_if_among_first(self, failure: Outcome) -> None:
        with self._holding:
            insort(self._first_failures, failure, key=lambda each: each.index)
            if len(self._first_failures) > FAILURES_CALLED_BACK:
                self._first_failures.pop().task.release()

    def _call_back_stored(self, outcome: Outcome, row: str) -> None:
        xcoms = outcome.task.xcoms
        if outcome.kept:
            xcoms.update(rows.pushed_in(rows.extras_of(row)))
        if (value := rows.read(row)[2]) not in (rows.SKIPPED, rows.NO_VALUE):
            xcoms[RETURN_KEY] = value
        if keys := self._fire(outcome, outcome.state):
            try:
                self._amend(outcome, rows.with_pushed(row, xcoms.pop(RETURN_KEY, value), xcoms))
                self.pushed_keys |= keys - {RETURN_KEY}
            except Exception as error:
                log_undelivered(outcome.task.name, keys, describe(error))
        self._settle(outcome)
        outcome.task.release()

    def _fire(self, outcome: Outcome, state: str) -> set[str]:
        """Run the item's callbacks for the state that it ends in, and return the keys that they pushed."""
        task = outcome.task
        ti, before = task.context["ti"], task.xcoms.copy()
        ti.state, ti.end_date = TaskInstanceState(state), datetime.now(UTC)
        task.context["exception"] = outcome.error
        _as_item(outcome, execution.fire, task.operator, _CALLBACKS[state], task.context)
        keys = {key for key, text in task.xcoms.items() if before.get(key) != text}
        if RETURN_KEY in keys and state != "success":
            log_undelivered(task.name, {RETURN_KEY}, "only an item that succeeded has a result")
            keys.remove(RETURN_KEY)
            del task.xcoms[RETURN_KEY]
        return keys

    def _decide(self, outcome: Outcome) -> RetryDecision:
        ti, task = self._parent.ti, outcome.task
        try:
            return _as_item(  # type: ignore[no-any-return]
                outcome,
                task.retry_policy.evaluate,
                exception=outcome.error,
                try_number=ti.try_number,
                max_tries=ti.max_tries,
                context=task.context,
            )
        except Exception:
            log.exception("retry_policy failed for %s, so the task's own retries apply", task.name)
            return RetryDecision.default()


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


def _as_item(outcome: Outcome, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    variables = contextvars.copy_context()
    variables.run(CURRENT.set, outcome.task)
    with turns.take(outcome.task):
        return variables.run(function, *args, **kwargs)
