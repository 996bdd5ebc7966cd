"""The user's code that follows an outcome: callbacks, and the task's ``retry_policy``."""

from __future__ import annotations

import contextvars
import logging
import queue
from collections import deque
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk import TaskInstanceState
from airflow.sdk.definitions.retry_policy import RetryAction, RetryDecision, RetryPolicy

from taskiter_runner.indexed.current import CURRENT
from taskiter_runner.job import Job
from taskiter_runner.record.outcome import Outcome
from taskiter_runner.sdk import execution

log = logging.getLogger("taskiter")

_CALLBACKS = {
    "success": "on_success_callback",
    "skipped": "on_skipped_callback",
    "failed": "on_failure_callback",
    "up_for_retry": "on_retry_callback",
}


class Followups:
    """
    Runs that code on a thread of its own, so that it delays no checkpoint.

    The recorder's thread calls `add`, and whichever thread has stored a checkpoint calls `release`.
    """

    def __init__(self, job: Job) -> None:
        self.decision: RetryDecision | None = None
        """What the task's retry_policy makes of all the failed items. Final after `finish`."""
        self._job = job
        self._retry_policy = job.node.retry_policy
        self._has_callbacks = any(job.item_fields.get(_CALLBACKS[state]) for state in ("success", "skipped"))
        self._waiting: deque[tuple[int, list[Outcome]]] = deque()
        self._due: queue.SimpleQueue[Outcome | None] = queue.SimpleQueue()
        self._thread = job.stop.thread("followups", self._run)

    @property
    def backlog(self) -> int:
        return self._due.qsize() + sum(len(outcomes) for _, outcomes in list(self._waiting))

    @property
    def awaits_checkpoint(self) -> bool:
        return bool(self._waiting)

    def add(self, batch: list[Outcome], ledger_end: int) -> None:
        if self._retry_policy is not None:
            for outcome in batch:
                if outcome.error is not None:
                    self._due.put(outcome)
        if self._has_callbacks or not self._job.recipe.pattern.is_plain_task:  # A constructor may add its own.
            stored = (each for each in batch if each.row and not each.task.is_spent)
            waiting = [each for each in stored if getattr(each.task.operator, _CALLBACKS[each.state])]
            if waiting:
                self._waiting.append((ledger_end, waiting))

    def release(self, stored_up_to: int) -> None:
        while self._waiting and self._waiting[0][0] <= stored_up_to:
            for outcome in self._waiting.popleft()[1]:
                self._due.put(outcome)

    def finish(self) -> None:
        """Wait for all that is due."""
        self._due.put(None)
        self._thread.join()

    def _run(self) -> None:
        while (outcome := self._due.get()) is not None:
            if outcome.error is None:
                fire(outcome, outcome.state)
            elif not self._job.stop.cause:
                self.decision = combined(self.decision, self._decide(outcome), self._job.node.retry_delay)

    def _decide(self, outcome: Outcome) -> RetryDecision:
        ti = self._job.ti
        try:
            return _as_item(  # type: ignore[no-any-return]
                outcome,
                self._retry_policy.evaluate,  # type: ignore[union-attr]
                exception=outcome.error,
                try_number=ti.try_number,
                max_tries=ti.max_tries,
                context=outcome.task.context,
            )
        except Exception:
            log.exception("retry_policy failed for %s, so the task's own retries apply", outcome.task.name)
            return RetryDecision.default()


def fire(outcome: Outcome, state: str) -> None:
    """Run the item's callbacks for the state that it ends in."""
    task = outcome.task
    ti = task.context["ti"]
    ti.state, ti.end_date = TaskInstanceState(state), datetime.now(UTC)
    task.context["exception"] = outcome.error
    _as_item(outcome, execution.fire, task.operator, _CALLBACKS[state], task.context)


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
    return variables.run(function, *args, **kwargs)
