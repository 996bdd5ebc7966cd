"""
Taking one item to its outcome: prepare it, look for it in the checkpoint, run it, wait with it, try it again.

An item that needs none of the waiting never leaves the thread that took it, and that thread goes on to the next. All
others are a coroutine on the loop, which borrows a thread for each sync step.
"""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from airflow.sdk.exceptions import AirflowSkipException, DownstreamTasksSkipped, TaskAwaitingInput

from taskiter_runner.indexed.builder import Builder
from taskiter_runner.indexed.current import CURRENT
from taskiter_runner.indexed.task import IndexedTask
from taskiter_runner.inputs.feed import Feed
from taskiter_runner.inputs.items import Item
from taskiter_runner.policy import parse_rate, seconds
from taskiter_runner.record.outcome import Outcome
from taskiter_runner.record.recorder import Recorder
from taskiter_runner.run import retries
from taskiter_runner.run.gate import Gate, Permit
from taskiter_runner.run.place import Place
from taskiter_runner.run.running import Running
from taskiter_runner.run.stop import Stopped
from taskiter_runner.run.threads import Threads
from taskiter_runner.run.waiting import WAITS, wait_out

Ending = str | BaseException
"""How a step ended: with the row to store, or with what it raised."""

Progress = tuple[IndexedTask, Ending | None]
"""A prepared task, and how its last step ended if it has had one."""

FEW_THREADS = 32
"""Enough for operators that spend their time deferred, and the least that async items get for ``to_thread``."""


class Attempts:
    """
    `run` is for the loop. The methods that are not coroutines run on any thread, in the item's own variables.

    :param shares: How many task instances share the rate limit evenly.
    """

    def __init__(
        self,
        builder: Builder | Place,
        feed: Feed,
        recorder: Recorder,
        running: Running,
        *,
        width: int,
        allowed: int,
        shares: int = 1,
    ) -> None:
        self.threads = Threads(FEW_THREADS)
        self._builder = builder
        self._feed = feed
        self._ledger = recorder.ledger
        self._record = recorder.add
        self._running = running
        self._stop = builder.job.stop
        self._policy = policy = builder.job.policy
        rate = parse_rate(policy.rate_limit) if policy.rate_limit else None
        self._gate = Gate(rate and rate.share(shares))
        self._timeout = None if policy.timeout is None else seconds(policy.timeout)
        self._starts_on_loop = builder.job.recipe.pattern.seems_async
        self._most_threads = max(width, FEW_THREADS)
        self._has_thread_each: bool | None = None
        """Whether there are enough threads for one to keep a slot to itself. None until an operator has been seen."""
        self._has_returned = False
        self._failures = itertools.count(1)
        self._allowed = allowed
        self._variables = contextvars.copy_context()

    async def run(self, item: Item) -> None:
        """Bring this item to its outcome, and perhaps others after it."""
        if self._starts_on_loop:
            progress = self._begin(item)
        else:
            progress = await asyncio.wrap_future(self.threads.submit(self._run_while_nothing_waits, item))
        while progress is not None:
            task, ending = progress
            CURRENT.set(task)
            if ending is None or isinstance(ending, WAITS):
                ending = await self._attempt(task, ending)
            if ending is None or self._is_final(task, ending):
                return
            progress = await self._retry(task, ending)

    # -- Without the loop

    def _run_while_nothing_waits(self, item: Item | None) -> Progress | None:
        while item is not None:
            if (progress := self._variables.copy().run(self._run_at_once, item)) is not None:
                return progress
            item = self._feed.take() if self._has_thread_each else None
        return None

    def _run_at_once(self, item: Item) -> Progress | None:
        if (progress := self._begin(item)) is None:
            return None
        task, ending = progress
        if ending is not None or task.is_async or self._timeout or not self._gate.is_open():
            return progress
        if self._feed.is_halted:
            return None
        self._running.add(task)
        ending = self._step(task, task.execute)
        if type(ending) is not str and isinstance(ending, WAITS):
            return task, ending
        self._running.discard(task)
        if type(ending) is str or not self._policy.retries:
            self._is_final(task, ending)
            return None
        return task, ending

    def _begin(self, item: Item, attempt: int = 1) -> Progress | None:
        """Prepare a task for the item. None if its outcome is known without running it."""
        task = self._builder.task_for(item)
        CURRENT.set(task)
        if attempt > 1:
            task.attempt = attempt
        if item.error is not None:
            self._is_final(task, item.error)
            return None
        try:
            task.prepare()
        except BaseException as error:
            return task, error
        if self._ledger.restored and (state := self._ledger.kept_state(task.index, task.fingerprint)):
            self._record(Outcome(task, task.index, state, kept=True))
            return None
        if self._has_thread_each is None:
            self._size_pool(few=task.may_wait)
        return task, None

    def _step(self, task: IndexedTask, step: Callable[[], Any], permit: Permit | None = None) -> Ending:
        try:
            if self._stop.cause:  # After the task was added to those running, or its on_kill() could be missed.
                raise Stopped
            task.started = task.started or monotonic()
            if permit:
                permit.used_at = task.started
            row = task.row_for(step())
        except BaseException as error:
            return error
        self._has_returned = True
        return row

    def _is_final(self, task: IndexedTask, ending: Ending) -> bool:
        """Record the outcome, unless the item is to be tried again."""
        if self._stop.cause:  # It may have returned only because of its on_kill().
            return True
        took = monotonic() - task.started if task.started else 0.0
        if type(ending) is str:
            self._record(Outcome(task, task.index, "success", ending, took))
        elif isinstance(ending, AirflowSkipException):
            self._record(Outcome(task, task.index, "skipped", task.row_for_skip(), took))
        else:
            assert isinstance(ending, BaseException)
            if pause := retries.retry_after(ending):
                self._gate.pause(pause)
            if task.item.error is None and retries.is_retried(self._policy, ending, task.attempt):
                return False
            self._fail(task, ending, took)
        return True

    def _fail(self, task: IndexedTask, error: BaseException, took: float) -> None:
        if isinstance(error, DownstreamTasksSkipped | TaskAwaitingInput):
            error = RuntimeError(f"an item can't branch or wait for a person ({type(error).__name__}); use .expand()")
        if next(self._failures) > self._allowed and self._policy.fail_fast:
            self._feed.halt()
        self._record(Outcome(task, task.index, "failed", None, took, error))

    def _size_pool(self, *, few: bool) -> None:
        self._has_thread_each = not few or self._most_threads == FEW_THREADS
        self.threads.set_limit(FEW_THREADS if few else self._most_threads)

    # -- On the loop

    async def _attempt(self, task: IndexedTask, ending: Ending | None) -> Ending | None:
        """Run the task's steps, from the first or from a wait. None if it was called off before it started."""
        permit = None
        if ending is None and not self._gate.is_open():
            permit = await self._gate.enter(lambda: self._feed.is_halted)
        if ending is None and self._feed.is_halted:
            if task.attempt > 1:
                self._fail(task, RuntimeError("not tried again, as fail_fast had ended the run"), 0.0)
            return None
        self._running.add(task)
        try:
            if self._timeout is None:
                return await self._steps(task, ending, permit)
            return await self._steps_within_timeout(task, permit)
        finally:
            if not self._stop.cause:  # Otherwise it is due its on_kill().
                self._running.discard(task)
            if permit and permit.used_at == math.inf:
                permit.used_at = monotonic()

    async def _steps(self, task: IndexedTask, ending: Ending | None, permit: Permit | None) -> Ending:
        if ending is None and task.is_async:
            try:
                self._stop.check()
                task.started = monotonic()
                if permit:
                    permit.used_at = task.started
                return task.row_for(await task.aexecute())
            except BaseException as error:  # Also a cancellation: whoever asked for it ignores this ending.
                ending = error
        elif ending is None:
            ending = await self._in_thread(task, task.execute, permit)
        while isinstance(ending, WAITS):
            if self._has_thread_each and not self._has_returned and not task.is_async:
                self._size_pool(few=True)
            try:
                self._stop.check()
                step = await wait_out(task, ending)
            except BaseException as error:
                return error
            ending = await self._in_thread(task, step, None)
        return ending

    async def _steps_within_timeout(self, task: IndexedTask, permit: Permit | None) -> Ending:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                ending = await self._steps(task, None, permit)
        except TimeoutError:
            pass
        if not limit.expired():
            return ending
        await self._running.time_out(task, self.threads, most_abandoned=self._most_threads)
        return TimeoutError(
            f"{task.name} timed out after {self._timeout:g} s; raise ItemPolicy.timeout or lower task_concurrency"
        )

    async def _in_thread(self, task: IndexedTask, step: Callable[[], Any], permit: Permit | None) -> Ending:
        variables = contextvars.copy_context()
        task.in_thread = future = self.threads.submit(lambda: variables.run(self._step, task, step, permit))
        return await asyncio.wrap_future(future)

    async def _retry(self, task: IndexedTask, error: Ending) -> Progress | None:
        assert isinstance(error, BaseException)
        until = monotonic() + retries.backoff(self._policy, task.attempt)
        while not self._feed.is_halted and (left := until - monotonic()) > 0:
            await asyncio.sleep(min(left, 0.5))
        self._stop.check()
        if self._feed.is_halted:
            self._fail(task, error, 0.0)
            return None
        if self._starts_on_loop:
            return self._begin(task.item, task.attempt + 1)
        return await asyncio.to_thread(self._begin, task.item, task.attempt + 1)
