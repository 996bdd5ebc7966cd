"""
One attempt at one slice, which is an item or a batch, as a state machine with no thread, loop or clock of its own.

    NEW ── prepare ──> READY ── begin_step ──> IN_STEP ── end_step ──> ENDED, or BACKING_OFF
                                                ^     │
                                     begin_step │     │ end_step, if the operator waits or its wait is over
                                            BETWEEN_STEPS

A step is a blocking `call` or, if `awaits` says so, a coroutine, `wait`: an async operator, or what an operator hands
over to Airflow to wait for. Whoever drives the attempt runs the step where it belongs, and gives the time. The rules:

- Only time inside steps counts towards the timeout, so no wait for a slot, a permit or a thread does.
- An attempt that is kept from starting has no outcome. If ``fail_fast`` does that, it has that of the attempt before.
- A child that the step has forked ends where the step does, or it would answer for this item and go on to others.
- Once the stop flag is set, no step begins and no outcome is recorded: the step may have returned only because of its
  ``on_kill()``. The task then stays among the running, as that call is due.
- The items that are to run again, as a retry or as a half of a batch, form new slices. These follow in the same slot,
  or with ``per`` go back to the waitlist, as does an attempt whose value is paused before it starts.
- What a call has pushed is stored with one of its items. So if it has pushed and one is retried, all of them are.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout, DownstreamTasksSkipped, TaskAwaitingInput
from msgspec.structs import replace

from taskiter_runner.core.ambient import turns
from taskiter_runner.core.block import Slice
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.errors import message_of, release_frames
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.core.stop import Stop
from taskiter_runner.engine import forks
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.charges import Charges, too_dear
from taskiter_runner.engine.overload import is_refusal
from taskiter_runner.engine.retries import History, OwnRetry, Remedy, Retries, Retry
from taskiter_runner.engine.running import Running
from taskiter_runner.engine.scope import Scope
from taskiter_runner.engine.waiting import WAITS, wait_out
from taskiter_runner.engine.waitlist import Turn
from taskiter_runner.engine.windows import Meter, Permit
from taskiter_runner.items.batch_results import WrongAnswer
from taskiter_runner.items.task import IndexedTask

Phase = enum.Enum("Phase", "NEW READY IN_STEP BETWEEN_STEPS BACKING_OFF ENDED")
NEW, READY, IN_STEP, BETWEEN_STEPS, BACKING_OFF, ENDED = Phase  # A global is three times as fast as a member.
_NEVER = math.inf


class ItemExecutionTimeout(AirflowTaskTimeout, TimeoutError):
    """What Airflow would raise for an operator's own ``execution_timeout``, and what `ItemPolicy` would."""


@dataclass(slots=True)
class Rules:
    """What all attempts of one run have in common. Each part is safe for any thread."""

    task_for: Callable[[Slice], IndexedTask]
    record: Callable[[Outcome], None]
    admission: Admission
    running: Running
    stop: Stop
    retries: Retries | None = None
    timeout: float | None = None
    charges: Charges | None = None
    splits: bool = False
    """Whether a batch whose call raises is halved."""
    labels_need_tasks: bool = True
    """If not, an outcome lets go of its task at once, which spares the garbage collector thousands."""
    execution_timeout: float | None = None
    """That of a step, which is for each of its calls."""
    before_own_retry: Callable[[Outcome], None] | None = None
    leave: Callable[[Slice], None] | None = None
    """Hears of the calls that will never start, and have no outcome."""


class Attempt:
    """
    One thread at a time drives it, in context variables that are the item's own.

    Only `time_left` and `time_out` may meet a step on another thread. After `time_out`, that step no longer counts.
    """

    task: IndexedTask
    # Few attempts use these. The others are set on the instance, as Python reads those faster.
    has_waited = False
    retry_at = _NEVER
    costs: Sequence[float] = ()
    turn: Turn | None = None
    """Set by the driver, if the waitlist has given it one."""
    _history = History()
    _due_at = 0.0
    _before: Outcome | None = None
    """How the attempt before it has failed."""
    _following: list[Attempt] | None = None
    """Shared by all that stem from one slice. The last is next."""
    _spent = 0.0
    _request: BaseException | None = None

    def __init__(self, rules: Rules, given: Slice) -> None:
        self.phase = NEW
        self.number = 1
        self.awaits = False
        """Whether the next step is `wait`, and not `call`."""
        self.timeout: float | None = None
        self.permit: Permit | None = None
        """Set by the driver, when the admission asks for one."""
        self._rules = rules
        self._slice = given
        self._started = self._step_began = _NEVER
        self._next_call: Callable[[], Any] | None = None
        self._outcome: Outcome | None = None
        self._error: BaseException | None = None

    @property
    def admission(self) -> Admission:
        return self._rules.admission

    @property
    def items(self) -> int:
        return len(self._slice.positions)

    def prepare(self, now: float) -> None:
        """Make the indexed task, and end if it can't run."""
        rules, given = self._rules, self._slice
        if not rules.admission.is_plain and self._is_barred:
            return self.call_off(now)
        self.task = task = rules.task_for(given)
        CURRENT.set(task)
        if given.error is not None:
            return self._end_with(given.error, now)
        if given.is_batch:
            task.log_items()
        try:
            task.prepare()
        except BaseException as error:
            return self._end_with(error, now)
        finally:
            if task.own is not None:
                turns.leave(task, goes_on=True)
        if rules.charges is not None:
            if (charge := rules.charges.of(given)).error:
                return self._end_with(charge.error, now)
            self.costs = charge.costs
        if task.is_remote:
            task.reserve()
        if task.timeout or rules.timeout or rules.execution_timeout:
            self.timeout = min(filter(None, (task.timeout or rules.execution_timeout, rules.timeout)))
        self.phase, self.awaits = READY, task.is_async

    def needs_permit(self, now: float) -> bool:
        admission = self._rules.admission
        return self.phase is READY and not (self._is_barred or admission.lets_start(now, self.permit))

    def begin_step(self, now: float) -> bool:
        """If this says no, the attempt has ended or is backing off, or it `needs_permit`."""
        rules = self._rules
        if self.phase is READY:
            admission = rules.admission
            if not ((admission.is_plain and now >= admission.paused_until) or self._is_let_in(now)):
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
            self._outcome = task.outcome_of(task.execute() if self._next_call is None else self._next_call())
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
                self._outcome = task.outcome_of(await task.aexecute())
            else:
                self._next_call = await wait_out(task, self._request)
        except BaseException as error:  # Also a cancellation: whoever asked for it knows what it means.
            self._error = error
        if forks.depth != depth:
            forks.leave_as_a_program(self._error)
        turns.leave(task)

    def end_step(self, now: float) -> None:
        rules, task, error = self._rules, self.task, self._error
        if self._outcome is None and (error is None or isinstance(error, WAITS)):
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
            self._end_with(error, now) if error is not None else self._return(now)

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
        elif self.timeout == self._rules.execution_timeout:
            error = ItemExecutionTimeout(f"{message}, the step's execution_timeout")
        else:
            error = TimeoutError(f"{message}; raise ItemPolicy.timeout or lower task_concurrency")
        self._end_with(error, now, is_still_running=True)

    def following(self) -> Attempt:
        """For one that is backing off: return the next attempt, which is due at `retry_at`."""
        assert self._following
        return self._following.pop()

    def call_off(self, now: float) -> None:
        """The latest failures stand, but not under the brake: they might be tolerated, with their retries unused."""
        rules, attempts = self._rules, (self, *reversed(self._following or ()))
        self._following = None
        for attempt in attempts:
            if attempt._before is not None and not self._scope.is_stopped:
                self._record(attempt._before)
            else:
                rules.admission.count_left(self._scope, attempt.items)
                if rules.leave is not None:
                    rules.leave(attempt._slice)
        self._go_on(now)

    @property
    def _scope(self) -> Scope:
        return self._rules.admission if self.turn is None else self.turn.values[0]

    @property
    def _is_barred(self) -> bool:
        return self._rules.admission.is_barred or self._scope.is_stopped

    def _is_let_in(self, now: float) -> bool:
        permit, turn, self.permit = self.permit, self.turn, None
        if permit is not None:
            permit.used_at = now
        if self._is_barred:
            self._give_up_task()
            self.call_off(now)
        elif turn is not None and turn.values[0].paused_until > now:
            self._give_up_task()
            self._queue(self._slice, Retry(now, self._history), self._before, has_run=False)
            self._go_on(now)
        elif not self._rules.admission.lets_start(now, permit):
            pass
        elif meter := (permit and permit.too_dear) or (turn and turn.permit.too_dear):
            self._refuse(meter, now)
        else:
            if turn is not None:
                turn.permit.used_at = now
            return True
        return False

    def _give_up_task(self) -> None:
        if self.task.is_remote:
            self.task.give_back()
        self.task.release()

    def _refuse(self, meter: Meter, now: float) -> None:
        """For a call that is dearer than a window allows. Its items may not be."""
        given, size = self._slice, self.items
        if size == 1:
            if self.task.is_remote:
                self.task.give_back()
            assert given.charge is not None
            return self._end_with(too_dear(given.charge, meter), now)
        self._give_up_task()
        before = self._before if self._before and len(self._before.values) == size else None  # Or only some failed.
        for half in (range(size // 2, size), range(size // 2)):
            self._queue(given.part(half), Retry(now, self._history), before and before.part(half), has_run=False)
        self._go_on(now)

    def _return(self, now: float) -> None:
        """The call has returned, which for a batch may be with the errors of some items."""
        outcome: Any = self._outcome
        rules, self._outcome = self._rules, None
        if outcome.errors:
            for error in outcome.errors.values():
                release_frames(error)
            if rules.retries:
                rules.retries.hear(list(outcome.errors.values()), self._history, now, self._scope, has_returned=True)
                return self._retry_errors(rules.retries, outcome, now)
        elif rules.admission.adapts and (adaptive := self._scope.adaptive):
            adaptive.count_success(now)
        self._close(outcome, now)
        self._record(outcome)
        self.phase = ENDED
        if self._following or self.turn:
            self._go_on(now)

    def _retry_errors(self, retries: Retries, outcome: Outcome, now: float) -> None:
        errors, groups = outcome.errors or {}, dict[Remedy | OwnRetry, list[int]]()
        for offset, error in errors.items():
            if (remedy := retries.remedy(error, self._history, now, self._scope)) is not None:
                groups.setdefault(remedy, []).append(offset)
        if groups and outcome.pushed:
            remedy, offsets = next(iter(groups.items()))
            self._close(failures := outcome.part(list(errors)), now)
            self._queue(self._slice, retries.plan(remedy, errors[offsets[0]], self._history, now), failures)
            return self._go_on(now)
        outcome.microseconds, outcome.attempts = int((now - self._started) * 1e6), self.number
        for remedy, offsets in groups.items():
            failures = outcome.part(offsets)
            self._queue(failures.slice, retries.plan(remedy, errors[offsets[0]], self._history, now), failures)
        if rest := sorted(set(range(len(outcome.values))).difference(*groups.values())):
            self._close(ended := outcome.part(rest), now)
            if groups and ended.has_followup and not ended.errors:
                ended.followed = self._task_of_only(ended.slice)
            self._record(ended)
        else:
            self.task.end("failed")
        self._go_on(now)

    def _task_of_only(self, given: Slice) -> IndexedTask:
        """For the success callback of a call's good items, which must not be shown those that are retried."""
        token = CURRENT.set(task := self._rules.task_for(given))
        with suppress(Exception):  # The callback then gets a stand-in for its operator.
            task.prepare()
        turns.leave(task)
        CURRENT.reset(token)
        return task

    def _end_with(self, error: BaseException, now: float, *, is_still_running: bool = False) -> None:
        rules, task, given = self._rules, self.task, self._slice
        self.phase, self._error = ENDED, None
        if rules.stop.cause:
            return
        if isinstance(error, AirflowSkipException):
            self._close(outcome := task.outcome_of_skip(message_of(error)), now)
            self._record(outcome)
            return self._go_on(now)
        retry, size = None, len(given.positions)
        if isinstance(error, (DownstreamTasksSkipped, TaskAwaitingInput)):
            error = RuntimeError(f"an item can't branch or wait for a person ({type(error).__name__}); use .expand()")
        elif rules.retries and given.error is None:
            retry = rules.retries.follow(error, self._history, now, self._scope)
        release_frames(error)
        outcome = Outcome(task, given, [None] * size, dict.fromkeys(range(size), error), has_raised=True)
        self._close(outcome, now, is_still_running=is_still_running)
        if retry is not None:
            self._queue(given, retry, outcome)
        elif rules.splits and size > 1 and _may_come_from_an_item(error):
            for half in (range(size // 2, size), range(size // 2)):
                self._queue(given.part(half), Retry(now, self._history), None)
        else:
            self._record(outcome)
        self._go_on(now)

    def _close(self, outcome: Outcome, now: float, *, is_still_running: bool = False) -> None:
        """End the task, and complete its outcome."""
        task, is_mixed = self.task, outcome.errors or outcome.skips
        outcome.microseconds = int((now - self._started) * 1e6) if self._started < now else 0
        outcome.attempts = self.number
        has_followup = task.end(outcome.state if is_mixed else "success", is_still_running=is_still_running)
        if has_followup or task.is_unflushed:
            outcome.has_followup, outcome.is_unflushed = has_followup, task.is_unflushed
        elif not (is_mixed or outcome.pushed or outcome.outputs or outcome.assets):
            outcome.has_particulars = False
            if not self._rules.labels_need_tasks:
                outcome.task = None

    def _record(self, outcome: Outcome) -> None:
        rules = self._rules
        if outcome.errors or (admission := rules.admission).tolerated is not None or admission.stop_after:
            has_scope = self.turn is not None or rules.admission.waitlist is None
            rules.admission.count(outcome, self._scope if has_scope else None)
        rules.record(outcome)

    def _queue(self, given: Slice, retry: Retry, failure: Outcome | None, *, has_run: bool = True) -> None:
        if retry.history.own > self._history.own:
            given = replace(given, retries=retry.history.own)
            if failure is not None and self._rules.before_own_retry:
                self._rules.before_own_retry(failure)
        if failure is not None:
            self._rules.running.note_retry(failure, retry.at)
        attempt = Attempt(self._rules, given)
        attempt.number, attempt._history, attempt._before = self.number + has_run, retry.history, failure
        self._following = attempt._following = self._following or []
        attempt._due_at = retry.at
        self._following.append(attempt)

    def _go_on(self, now: float) -> None:
        self.phase = ENDED
        if self.turn is not None:
            self._give_back_turn(self.turn, now)
        elif self._following:
            self.phase, self.retry_at = BACKING_OFF, self._following[-1]._due_at

    def _give_back_turn(self, turn: Turn, now: float) -> None:
        """What follows waits without a slot."""
        charges, waitlist = self._rules.charges, self._rules.admission.waitlist
        assert charges is not None and waitlist is not None and self._slice.charge is not None
        following, self._following, self.turn = self._following or [], None, None
        for attempt in reversed(following):
            charge, attempt._following = charges.of(attempt._slice), None
            if charge.error:  # It fails once it has its turn, for which it needs values.
                charge = replace(self._slice.charge, items=charge.items)
            waitlist.add_retry(attempt, charge, now, attempt._due_at)
        waitlist.end(turn, now)


def _may_come_from_an_item(error: BaseException) -> bool:
    """Halving is no cure for a call that returned, and would add to the load of a service that has too much."""
    return not (isinstance(error, WrongAnswer) or is_refusal(error))
