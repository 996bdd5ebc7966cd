"""
Taking one item to its outcome: prepare it, look for it in the checkpoint, run it, and try it again.

An item that needs no waiting never leaves the thread that took it, and that thread goes on to the next. All others are
a coroutine on the loop, which borrows a thread for each sync step.
"""

from __future__ import annotations

import asyncio
import contextvars
import itertools
from time import monotonic

from airflow.sdk.exceptions import AirflowSkipException, DownstreamTasksSkipped, TaskAwaitingInput

from taskiter_runner.indexed.current import CURRENT
from taskiter_runner.indexed.task import IndexedTask
from taskiter_runner.inputs.feed import Feed
from taskiter_runner.inputs.items import Item
from taskiter_runner.policy import parse_rate
from taskiter_runner.record.outcome import Outcome
from taskiter_runner.record.recorder import Recorder
from taskiter_runner.run.gate import Gate
from taskiter_runner.run.place import Place
from taskiter_runner.run.retries import Retries
from taskiter_runner.run.running import Running
from taskiter_runner.run.steps import CalledOff, Ending, Steps
from taskiter_runner.run.waiting import WAITS

Progress = tuple[IndexedTask, Ending | None]
"""A prepared task, and how its last step ended if it has had one."""


class Attempts:
    """
    `run` is for the loop. The private methods that are not coroutines run on any thread, in the item's own variables.

    :param shares: How many task instances share the rate limit evenly.
    """

    def __init__(
        self,
        place: Place,
        feed: Feed,
        recorder: Recorder,
        running: Running,
        *,
        width: int,
        allowed: int,
        shares: int = 1,
    ) -> None:
        self._place = place
        self._feed = feed
        self._ledger = recorder.ledger
        self._record = recorder.add
        self._stop = place.job.stop
        self._policy = policy = place.job.policy
        rate = parse_rate(policy.rate_limit) if policy.rate_limit else None
        gate = Gate(rate and rate.share(shares))
        self._retries = Retries(policy, gate)
        self._steps = Steps(place, feed, running, gate, width)
        self.threads = self._steps.threads
        self._starts_on_loop = place.job.recipe.pattern.seems_async and not place.is_remote
        self._failures = itertools.count(1)
        self._allowed = allowed
        self._variables = contextvars.copy_context()

    async def run(self, item: Item) -> None:
        """Bring this item to its outcome, and perhaps others after it."""
        if self._starts_on_loop:
            progress = self._begin(item)
        else:
            progress = await asyncio.wrap_future(self.threads.submit(self._run_while_nothing_waits, item))
        failed: Outcome | None = None
        while progress is not None:
            task, ending = progress
            CURRENT.set(task)
            if ending is None or isinstance(ending, WAITS):
                ending = await self._steps.run(task, ending)
            if failed and isinstance(ending, CalledOff):
                return self._fail(failed)
            if (failed := self._judge(task, ending)) is None:
                return
            progress = await self._retry(failed)

    def close(self) -> None:
        """For when no item is left."""
        if not self._stop.cause:
            self._place.close()

    def _run_while_nothing_waits(self, item: Item | None) -> Progress | None:
        while item is not None:
            if (progress := self._variables.copy().run(self._run_at_once, item)) is not None:
                return progress
            item = self._feed.take() if self._steps.has_thread_each else None
        return None

    def _run_at_once(self, item: Item) -> Progress | None:
        if (progress := self._begin(item)) is None:
            return None
        task, ending = progress
        if ending is not None or (ending := self._steps.start_here(task)) is None:
            return progress
        if type(ending) is not str and (self._policy.retries or isinstance(ending, WAITS)):
            return task, ending
        self._judge(task, ending)
        return None

    def _begin(self, item: Item, attempt: int = 1) -> Progress | None:
        """Prepare a task for the item. None if its outcome is known without running it."""
        task = self._place.task_for(item)
        CURRENT.set(task)
        if attempt > 1:
            task.attempt = attempt
        if item.error is not None:
            self._judge(task, item.error)
            return None
        try:
            task.prepare()
        except BaseException as error:
            return task, error
        if self._ledger.restored and (state := self._ledger.kept_state(task.index, task.fingerprint)):
            self._record(Outcome(task, task.index, state, kept=True))
            return None
        if self._steps.has_thread_each is None:
            self._steps.size_pool(few=task.may_wait)
        if self._place.is_remote:
            self._place.reserve(task)
        return task, None

    def _judge(self, task: IndexedTask, ending: Ending) -> Outcome | None:
        """Record the outcome, or if the item is to be tried again, return it."""
        if self._stop.cause:  # It may have returned only because of its on_kill().
            return None
        took = monotonic() - task.started if task.started else 0.0
        if isinstance(ending, str):
            self._record(Outcome(task, task.index, "success", ending, took))
        elif isinstance(ending, AirflowSkipException):
            self._record(Outcome(task, task.index, "skipped", task.row_for_skip(), took))
        elif isinstance(ending, DownstreamTasksSkipped | TaskAwaitingInput):
            error = RuntimeError(f"an item can't branch or wait for a person ({type(ending).__name__}); use .expand()")
            self._fail(Outcome(task, task.index, "failed", None, took, error))
        elif not isinstance(ending, CalledOff):
            failed = Outcome(task, task.index, "failed", None, took, ending)
            if task.item.error is None and self._retries.follow(task, ending):
                return failed
            self._fail(failed)
        return None

    def _fail(self, outcome: Outcome) -> None:
        if next(self._failures) > self._allowed and self._policy.fail_fast:
            self._feed.halt()
        self._record(outcome)

    async def _retry(self, failed: Outcome) -> Progress | None:
        task = failed.task
        until = monotonic() + self._retries.backoff(task.attempt)
        while not self._feed.is_halted and (left := until - monotonic()) > 0:
            await asyncio.sleep(min(left, 0.5))
        self._stop.check()
        if self._feed.is_halted:
            self._fail(failed)
            return None
        if self._starts_on_loop:
            return self._begin(task.item, task.attempt + 1)
        return await asyncio.to_thread(self._begin, task.item, task.attempt + 1)
