"""Running one attempt: its steps, the waits between them, and its timeout."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from taskiter_runner.indexed.task import IndexedTask
from taskiter_runner.inputs.feed import Feed
from taskiter_runner.policy import seconds
from taskiter_runner.run.gate import Gate, Permit
from taskiter_runner.run.place import Place
from taskiter_runner.run.running import Running
from taskiter_runner.run.stop import Stopped
from taskiter_runner.run.threads import Threads
from taskiter_runner.run.waiting import WAITS, wait_out

Ending = str | BaseException
"""How a step ended: with the row to store, or with what it raised."""

FEW_THREADS = 32
"""Enough for operators that spend their time deferred, and the least that async items get for ``to_thread``."""

_SECONDS_TO_END = 1
"""How long a timed-out thread has, after its on_kill() is called, before it is abandoned."""


class CalledOff(BaseException):
    """The ending of an attempt that ``fail_fast`` kept from starting."""


class Steps:
    """The coroutines are for the loop. The other methods run on any thread, in the item's own variables."""

    def __init__(self, place: Place, feed: Feed, running: Running, gate: Gate, width: int) -> None:
        self.threads = Threads(FEW_THREADS)
        self.has_thread_each: bool | None = None
        """Whether there are enough threads for one to keep a slot to itself. None until an operator has been seen."""
        self._feed = feed
        self._running = running
        self._gate = gate
        self._stop = place.job.stop
        timeout = place.job.policy.timeout
        self._timeout = None if timeout is None else seconds(timeout)
        self._seconds_to_end = None if place.is_remote else _SECONDS_TO_END
        self._most_threads = max(width, FEW_THREADS)
        self._has_returned = False

    def size_pool(self, *, few: bool) -> None:
        self.has_thread_each = not few or self._most_threads == FEW_THREADS
        self.threads.set_limit(FEW_THREADS if few else self._most_threads)

    def start_here(self, task: IndexedTask) -> Ending | None:
        """Run the first step on this thread. None if starting it takes the loop."""
        if task.is_async or self._timeout or not self._gate.is_open():
            return None
        self._running.add(task)
        ending = self._step(task, task.execute)
        if type(ending) is str or not isinstance(ending, WAITS):
            self._running.discard(task)
        return ending

    async def run(self, task: IndexedTask, wait: Ending | None) -> Ending:
        """Run the task's steps, from the first or from the wait that `start_here` ended with."""
        permit = None
        if wait is None and not self._gate.is_open():
            permit = await self._gate.enter(lambda: self._feed.is_halted)
        self._running.add(task)
        try:
            if self._timeout is None:
                return await self._steps(task, wait, permit)
            return await self._steps_within_timeout(task, permit)
        finally:
            if not self._stop.cause:  # Otherwise it is due its on_kill().
                self._running.discard(task)
            if permit and permit.used_at == math.inf:
                permit.used_at = monotonic()

    def _step(self, task: IndexedTask, step: Callable[[], Any], permit: Permit | None = None) -> Ending:
        try:
            self._clear_to_run(task, permit)
            row = task.row_for(step())
        except BaseException as error:
            return error
        self._has_returned = True
        return row

    def _clear_to_run(self, task: IndexedTask, permit: Permit | None) -> None:
        if not task.started:
            if self._feed.is_halted:
                raise CalledOff
            task.started = monotonic()
            if permit:
                permit.used_at = task.started
        if self._stop.cause:  # After the task is running and has started, or its on_kill() could be missed.
            raise Stopped

    async def _steps(self, task: IndexedTask, ending: Ending | None, permit: Permit | None) -> Ending:
        if ending is None and task.is_async:
            try:
                self._clear_to_run(task, permit)
                return task.row_for(await task.aexecute())
            except BaseException as error:  # Also a cancellation: whoever asked for it ignores this ending.
                ending = error
        elif ending is None:
            ending = await self._in_thread(task, task.execute, permit)
        while isinstance(ending, WAITS):
            if self.has_thread_each and not self._has_returned and not task.is_async:
                self.size_pool(few=True)
            try:
                self._stop.check()
                step = await wait_out(task, ending)
            except BaseException as error:
                return error
            ending = await self._in_thread(task, step, None)
        return ending

    async def _in_thread(self, task: IndexedTask, step: Callable[[], Any], permit: Permit | None) -> Ending:
        return await asyncio.wrap_future(self.threads.submit(self._step, task, step, permit))

    async def _steps_within_timeout(self, task: IndexedTask, permit: Permit | None) -> Ending:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                ending = await self._steps(task, None, permit)
        except TimeoutError:
            pass
        if not limit.expired():
            return ending
        await self._end_threads_of(task)
        return TimeoutError(
            f"{task.name} timed out after {self._timeout:g} s; raise ItemPolicy.timeout or lower task_concurrency"
        )

    async def _end_threads_of(self, task: IndexedTask) -> None:
        """Call its ``on_kill()``, and abandon what does not end soon."""
        step = task.in_thread
        if step is not None and step.cancel() and not task.started:
            return
        busy = [each for each in (self._running.kill(task), step) if each and not each.done()]
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds_to_end):
                for future in busy:
                    with suppress(Exception):
                        await asyncio.wrap_future(future)
        for future in busy:
            if not future.done():
                self.threads.abandon(future)
        if self.threads.abandoned > self._most_threads:
            raise RuntimeError(
                f"{self.threads.abandoned} threads are still busy with items that timed out, and the limit is "
                f'{self._most_threads}; give the blocking call a timeout of its own, or use run_in="process"'
            )
