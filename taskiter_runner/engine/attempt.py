"""
One attempt at one item, as a state machine with no thread, loop or clock of its own.

    NEW ── prepare ──> READY ── begin_step ──> IN_STEP ── end_step ──> ENDED, or BACKING_OFF
                                                ^     │
                                     begin_step │     │ end_step, if the operator waits or its wait is over
                                            BETWEEN_STEPS

A step is a blocking `call` or, if `awaits` says so, a coroutine, `wait`: an async operator, or what an operator hands
over to Airflow to wait for. Whoever drives the attempt runs the step where it belongs, and gives the time. The rules:

- Only time inside steps counts towards the timeout, so no wait for a slot, a permit or a thread does.
- An attempt that the closing of the admission keeps from starting has no outcome, or that of the attempt before it.
- A child that the step has forked ends where the step does, or it would answer for this item and go on to others.
- Once the stop flag is set, no step begins and no outcome is recorded: the step may have returned only because of its
  ``on_kill()``. The task then stays among the running, as that call is due.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout, DownstreamTasksSkipped, TaskAwaitingInput

from taskiter_runner.core.ambient import turns
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.errors import release_frames
from taskiter_runner.core.item import Item
from taskiter_runner.core.outcome import Outcome, State
from taskiter_runner.core.stop import Stop
from taskiter_runner.engine import forks
from taskiter_runner.engine.adaptive import Adaptive
from taskiter_runner.engine.admission import Admission, Permit
from taskiter_runner.engine.retries import History, Retries, Retry
from taskiter_runner.engine.running import Running
from taskiter_runner.engine.waiting import WAITS, wait_out
from taskiter_runner.items.batch import Member
from taskiter_runner.items.task import IndexedTask

Phase = enum.Enum("Phase", "NEW READY IN_STEP BETWEEN_STEPS BACKING_OFF ENDED")
NEW, READY, IN_STEP, BETWEEN_STEPS, BACKING_OFF, ENDED = Phase  # A global is three times as fast as a member.
_NEVER = math.inf


class ItemExecutionTimeout(AirflowTaskTimeout, TimeoutError):
    """What Airflow would raise for an operator's own ``execution_timeout``, and what `ItemPolicy` would."""


@dataclass(slots=True)
class Rules:
    """What all attempts of one run have in common. Each part is safe for any thread."""

    task_for: Callable[[Item], IndexedTask]
    record: Callable[[Outcome], None]
    admission: Admission
    running: Running
    stop: Stop
    retries: Retries | None = None
    timeout: float | None = None
    kept_state: Callable[[Item, int], State | None] | None = None
    """From an item and its fingerprint to how that very item ended in an earlier try."""
    owes_callback: Callable[[Item], bool] = lambda item: False
    """Whether the callback of an outcome that is kept has yet to run."""
    cost_of: Callable[[Item], float] | None = None
    adaptive: Adaptive | None = None
    first_attempt: Callable[[Rules, Item], Attempt] | None = None
    """Unless that is a plain `Attempt`."""

    def kept_outcome(self, item: Item, task: IndexedTask | Member) -> Outcome | None:
        """Return what to record in place of running an item, if an earlier try's outcome stands."""
        state = self.kept_state and self.kept_state(item, task.fingerprint)
        return Outcome(task, item.index, state, kept=True) if state else None


class Attempt:
    """
    One thread at a time drives it, in context variables that are the item's own.

    Only `time_left` and `time_out` may meet a step on another thread. After `time_out`, that step no longer counts.
    """

    task: IndexedTask
    # Few attempts use these. The others are set on the instance, as Python reads those faster.
    has_waited = False
    retry_at = _NEVER
    cost = 1.0
    _history = History()
    _retry: Retry
    _failures: Sequence[Outcome] = ()
    """Its own while it backs off, and until then those of the attempt before it."""
    _spent = 0.0
    _request: BaseException | None = None

    def __init__(self, rules: Rules, item: Item) -> None:
        self.phase = NEW
        self.number = 1
        self.awaits = False
        """Whether the next step is `wait`, and not `call`."""
        self.timeout: float | None = None
        self.permit: Permit | None = None
        """Set by the driver, when the admission asks for one."""
        self._rules = rules
        self._item = item
        self._started = self._step_began = _NEVER
        self._next_call: Callable[[], Any] | None = None
        self._row: Any = None
        self._error: BaseException | None = None

    def prepare(self, now: float) -> None:
        """Make the indexed task, and end if the item's outcome is known without running it."""
        rules, item = self._rules, self._item
        if self.number > 1 and rules.admission.is_closed:
            return self._call_off()
        self.task = task = rules.task_for(item)
        CURRENT.set(task)
        if item.error is not None:
            if item.earlier is None or not self._keep():
                self._end_with(item.error, now)
            return
        try:
            task.prepare()
        except BaseException as error:
            return self._end_with(error, now)
        finally:
            if task.own is not None:
                turns.leave(task, goes_on=True)
        if rules.kept_state and self._keep():
            return
        if rules.cost_of is not None:
            try:
                self.cost = rules.cost_of(item)
            except BaseException as error:
                return self._end_with(error, now)
        task.reserve()
        if task.timeout is not None or rules.timeout is not None:
            self.timeout = min(each for each in (task.timeout, rules.timeout) if each is not None)
        self.phase, self.awaits = READY, task.is_async

    def _keep(self) -> bool:
        rules, task = self._rules, self.task
        if (kept := rules.kept_outcome(self._item, task)) is None:
            return False
        self.phase = ENDED
        task.end(kept.state) if rules.owes_callback(self._item) else task.release()
        rules.record(kept)
        return True

    def needs_permit(self, now: float) -> bool:
        admission = self._rules.admission
        return self.phase is READY and not (admission.is_closed or admission.lets_start(now, self.permit))

    def begin_step(self, now: float) -> bool:
        """If this says no, the attempt has ended, or it `needs_permit`."""
        rules = self._rules
        if self.phase is READY:
            admission = rules.admission
            if (permit := self.permit) is not None:
                permit.used_at, self.permit = now, None
            if admission.is_closed:
                self._call_off()
                return False
            if not admission.lets_start(now, permit):
                return False
            self._started = now
            rules.running.add(self.task, now)
        if rules.stop.cause:  # Asked once the task is among the running, or its on_kill() could be missed.
            self.phase = ENDED
            return False
        self.phase, self._step_began = IN_STEP, now
        return True

    def call(self) -> None:
        task, depth = self.task, forks.depth
        try:
            turns.enter(task)
            self._row = task.row_for(task.execute() if self._next_call is None else self._next_call())
        except BaseException as error:
            self._error = error
        if forks.depth != depth:
            forks.leave_as_a_program(self._error)
        if task.after_step is not None:
            task.leave_thread(self._error)
        turns.leave(task)
        if task.buffers and not isinstance(self._error, WAITS):
            task.leave_resources(self._error)

    async def wait(self) -> None:
        task, depth = self.task, forks.depth
        try:
            if self._request is None:
                if not turns.try_to_enter(task):
                    await turns.finish_entering(task)
                self._row = task.row_for(await task.aexecute())
            else:
                self._next_call = await wait_out(task, self._request)
        except BaseException as error:  # Also a cancellation: whoever asked for it knows what it means.
            self._error = error
        if forks.depth != depth:
            forks.leave_as_a_program(self._error)
        turns.leave(task)

    def end_step(self, now: float) -> None:
        rules, task, error = self._rules, self.task, self._error
        if self._row is None and (error is None or isinstance(error, WAITS)):
            if error is not None:
                release_frames(error)
            self._spent += now - self._step_began - turns.seconds_waited(task)
            task.own = None
            self._step_began, self._request, self._error = _NEVER, error, None
            self.phase, self.awaits, self.has_waited = BETWEEN_STEPS, error is not None, True
        elif rules.stop.cause or not rules.running.remove(task):
            self.phase = ENDED
        else:
            if self.awaits and task.buffers:
                task.leave_resources(error)
            self._succeed(now) if error is None else self._end_with(error, now)

    def time_left(self, now: float) -> float:
        """Only for an attempt with a `timeout`."""
        assert self.timeout is not None
        return self.timeout - self._spent - max(0, now - self._step_began - turns.seconds_waited(self.task))

    def time_out(self, now: float) -> None:
        """In place of `end_step`, once the driver has done what it can to end the step."""
        turns.abandon(self.task)
        message = f"{self.task.name} timed out after {self.timeout:g} s"
        if self.timeout == self.task.timeout:
            error: TimeoutError = ItemExecutionTimeout(f"{message}, the execution_timeout that its operator set")
        else:
            error = TimeoutError(f"{message}; raise ItemPolicy.timeout or lower task_concurrency")
        self._end_with(error, now, is_still_running=True)

    def following(self) -> Attempt:
        """For one that is backing off: return the next attempt, which is due at `retry_at`."""
        attempt = Attempt(self._rules, self._item)
        attempt._take_over(self.number, self._retry, self._failures)
        return attempt

    def _take_over(self, number: int, retry: Retry, failures: Sequence[Outcome]) -> None:
        self.number, self._history, self._failures = number + 1, retry.history, failures

    def _succeed(self, now: float) -> None:
        rules, task = self._rules, self.task
        self.phase = ENDED
        task.end("success")
        if rules.adaptive is not None:
            rules.adaptive.count_success(now)
        outcome = Outcome(task, task.index, "success", self._row, now - self._started, self.number)
        outcome.is_unflushed = task.is_unflushed
        rules.record(outcome)

    def _skip(self, now: float) -> None:
        task = self.task
        row = task.row_for_skip()
        task.end("skipped")
        seconds = max(0.0, now - self._started)
        self._rules.record(
            Outcome(task, task.index, "skipped", row, seconds, self.number, is_unflushed=task.is_unflushed)
        )

    def _end_with(self, error: BaseException, now: float, *, is_still_running: bool = False) -> None:
        rules, task = self._rules, self.task
        self.phase, self._error = ENDED, None
        if rules.stop.cause:
            return
        if isinstance(error, AirflowSkipException):
            return self._skip(now)
        retry = None
        if isinstance(error, (DownstreamTasksSkipped, TaskAwaitingInput)):
            error = RuntimeError(f"an item can't branch or wait for a person ({type(error).__name__}); use .expand()")
        elif rules.retries and self._item.error is None:
            retry = rules.retries.follow(error, self._history, now)
        release_frames(error)
        task.end("failed", is_still_running=is_still_running)
        self._fail(error, retry, now)

    def _fail(self, error: BaseException, retry: Retry | None, now: float) -> None:
        task = self.task
        self._failures = [Outcome(task, task.index, "failed", None, max(0.0, now - self._started), self.number, error)]
        if retry is None:
            self._record_failures(self._failures)
        else:
            self.phase, self.retry_at, self._retry = BACKING_OFF, retry.at, retry

    def _call_off(self) -> None:
        """Let the latest failure, if there is one, stand."""
        self.phase = ENDED
        self._record_failures(self._failures)

    def _record_failures(self, failures: Sequence[Outcome]) -> None:
        for failure in failures:
            self._rules.admission.count_failure()
            self._rules.record(failure)
