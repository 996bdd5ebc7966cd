"""
Driving attempts: each taken slot is an asyncio task, which runs what awaits and lends what blocks to a thread.

An item that needs no waiting never leaves the thread that took it, and that thread goes on to the next item in the
same slot. It hands the slot back to the loop with the first attempt that has to wait, or whose time must be watched.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
import sys
import time
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from taskiter_runner.core.ambient import turns
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.stop import Stopped
from taskiter_runner.engine.attempt import BACKING_OFF, ENDED, NEW, READY, Attempt, Rules
from taskiter_runner.engine.feed import Feed
from taskiter_runner.engine.threads import WATCHED_JOBS, Congestion, Threads
from taskiter_runner.engine.timeouts import Timeouts
from taskiter_runner.items.resources import patience

T = TypeVar("T")

_LONGEST_NAP = 0.5
"""A wait for a retry or a permit looks this often whether it has been called off."""
_MOST_IN_A_ROW = 100
"""How many async items that never suspend may run before the loop gets a turn."""


class Engine:
    """
    `run` is for the thread that becomes the loop's, and any thread may `cancel`.

    :param prepares_on_loop: The items are expected to be async, so that a thread would only add two handovers.
    :param around: Held on the loop from before the first item is read until the last has ended or been cancelled.
    """

    def __init__(
        self,
        rules: Rules,
        feed: Feed,
        *,
        prepares_on_loop: bool,
        around: Callable[[], AbstractAsyncContextManager[None]] = nullcontext,
    ) -> None:
        self._around = around
        self._rules = rules
        self._admission = rules.admission
        self._stop = rules.stop
        self._feed = feed
        self._prepares_on_loop = prepares_on_loop
        self._threads = Threads(rules.admission.ceiling)
        self._helpers = self._threads if prepares_on_loop else Threads(2 * self._threads.most)
        """For ``to_thread``. A trigger's must not add to the threads of sync items, which each keep resources."""
        self._timeouts = Timeouts(self._threads, rules.running)
        self._variables = contextvars.copy_context()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._holders: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.
        self._permit_queue = asyncio.Lock()
        self._rejoin_queue = asyncio.Lock()
        self._congestion: Congestion | None = None
        self._is_over = asyncio.Event()
        self._ended: Future[None] = Future()

    def run(self) -> None:
        """Return when no item is left to take, and every one that was taken has ended."""
        try:
            asyncio.run(self._run())
        finally:
            self._feed.halt()
            futures.wait(self._close_threads(busy_too=False), 0 if self._stop.cause else None)
            self._ended.set_result(None)

    def cancel(self) -> list[Future[None]]:
        """Cancel every coroutine, and end every thread that can end. The futures are done when they have."""
        self._call_on_loop(self._is_over.set)  # asyncio.run() then cancels what is left, and waits for it.
        return [self._ended, *self._close_threads(busy_too=True)]

    def _close_threads(self, *, busy_too: bool) -> list[Future[None]]:
        return [closing for pool in {self._threads, self._helpers} for closing in pool.close(busy_too=busy_too)]

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(self._helpers)
        async with self._around():
            self._admission.on_widening = wake = partial(self._call_on_loop, self._fill_slots)
            self._feed.start(wake)
            self._fill_slots()
            await self._is_over.wait()
            self._feed.halt()
            if cancelled := [holder for holder in self._holders if holder.cancel()]:
                await asyncio.wait(cancelled, timeout=patience())

    def _call_on_loop(self, function: Callable[[], None]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(function)

    # -- Slots

    def _fill_slots(self) -> None:
        admission = self._admission
        while admission.has_free_slot and (given := self._feed.take()) is not None:
            admission.take_slot()
            self._start_holder(Attempt(self._rules, given))
        if not admission.taken and (admission.is_closed or self._feed.is_spent):
            self._is_over.set()

    def _start_holder(self, attempt: Attempt) -> None:
        assert self._loop is not None
        self._holders.add(self._loop.create_task(self._hold_slot(attempt), context=self._variables))

    def _next_in_slot(self) -> Attempt | None:
        """For a slot whose item has ended."""
        if self._admission.may_keep_slot() and (given := self._feed.take()) is not None:
            return Attempt(self._rules, given)
        return None

    async def _hold_slot(self, attempt: Attempt | None) -> None:
        """Each item has this task to itself, unless it ends without suspending and leaves no trace of having had it."""
        holder = asyncio.current_task()
        assert holder is not None and attempt is not None
        try:
            references = sys.getrefcount(holder)
            for _ in range(_MOST_IN_A_ROW):
                variables, driving = self._variables.copy(), self._drive(attempt)
                attempt = None
                try:
                    awaited = variables.run(driving.send, None)
                except StopIteration:
                    attempt = self._next_in_slot()
                else:
                    attempt = await _continued(variables, driving, awaited)
                    break
                if attempt is None or holder.cancelling() or sys.getrefcount(holder) != references:
                    break
        except Stopped:
            pass
        except BaseException as error:  # Ours: an item's own errors are its outcome.
            self._stop.set(error)
        finally:
            self._holders.remove(holder)
            if attempt is not None and not self._stop.cause:
                self._start_holder(attempt)
            else:
                self._admission.free_slot()
                self._fill_slots()

    # -- One item

    async def _drive(self, attempt: Attempt) -> Attempt | None:
        """Take one item to its end. Return another, if a thread has gone on to one and handed that back."""
        if attempt.phase is not NEW:
            CURRENT.set(attempt.task)
        while (phase := attempt.phase) is not ENDED:
            if phase is NEW and self._prepares_on_loop:
                attempt.prepare(monotonic())
            elif phase is BACKING_OFF:
                await self._sit_out(attempt.retry_at)
                attempt = attempt.following()
            elif attempt.awaits and not attempt.task.is_equipped and phase is READY:
                await attempt.task.aequip()
            elif attempt.awaits and attempt.timeout is None and attempt.begin_step(monotonic()):
                await attempt.wait()
                attempt.end_step(monotonic())
            elif attempt.phase is ENDED:
                break
            elif phase is READY and attempt.needs_permit(monotonic()):
                await self._wait_for_permit(attempt)
            elif attempt.timeout is not None:
                WATCHED_JOBS.set(set())
                await self._timeouts.take_step(attempt, partial(self._submit, attempt))
            elif attempt.awaits:
                continue  # What kept it from starting has just passed.
            elif (handed_back := await asyncio.wrap_future(self._submit(attempt, self._work))) is not attempt:
                return handed_back
            else:
                CURRENT.set(attempt.task)
        return None

    async def _sit_out(self, until: float) -> None:
        """The width may fall meanwhile, and then there is no room for all who hold a slot."""
        admission = self._admission
        admission.sit_out()
        try:
            await self._sleep_until(lambda: until)
            async with self._rejoin_queue:
                await self._sleep_until(lambda: 0 if admission.may_rejoin else math.inf)
        finally:
            admission.rejoin()

    async def _wait_for_permit(self, attempt: Attempt) -> None:
        came_at = monotonic()
        if attempt.permit is not None:  # A pause has begun since it was given.
            attempt.permit.used_at = came_at
        async with self._permit_queue:
            await turns.until_uncontended()  # Or all who got a permit meanwhile would start together.
            await self._sleep_until(partial(self._admission.opens_at, attempt.cost))
            attempt.permit = self._admission.permit(monotonic(), attempt.cost, came_at=came_at)

    async def _sleep_until(self, due: Callable[[], float]) -> None:
        """Or until the admission closes. The time may change meanwhile, and is infinite while it is not known."""
        while not self._admission.is_closed and (left := due() - monotonic()) > 0:
            await asyncio.sleep(0.005 if left == math.inf else min(left, _LONGEST_NAP))
        self._stop.check()

    # -- Threads

    def _submit(self, attempt: Attempt, work: Callable[[Attempt], T]) -> Future[T]:
        is_brief = attempt.phase is NEW or attempt.has_waited or attempt.task.may_wait
        job = (self._threads.submit_brief if is_brief else self._threads.submit)(work, attempt)
        if self._congestion is None and self._threads.has_backlog:
            self._congestion = Congestion(monotonic(), time.process_time(), self._threads.begun)
            asyncio.get_running_loop().call_later(Congestion.LOOK_SECONDS, self._look_at_backlog)
        return job

    def _look_at_backlog(self) -> None:
        if self._congestion is None or not self._threads.has_backlog:
            self._congestion = None
            return
        if self._congestion.is_blocked(monotonic(), time.process_time(), self._threads.begun):
            self._threads.count_all_as_long()
        asyncio.get_running_loop().call_later(Congestion.LOOK_SECONDS, self._look_at_backlog)

    def _work(self, first: Attempt) -> Attempt | None:
        """On a thread: run items in one slot until one needs the loop, and return that."""
        is_long = self._advance(first, False)
        attempt, advance, new_variables = first, self._advance, self._variables.copy
        rules, may_keep_slot, take = self._rules, self._admission.may_keep_slot, self._feed.take
        while attempt.phase is ENDED:
            if not may_keep_slot() or (given := take()) is None:
                return None
            is_long = new_variables().run(advance, attempt := Attempt(rules, given), is_long)
        return attempt

    def _advance(self, attempt: Attempt, is_long: bool) -> bool:
        """Take it as far as a thread can. Say whether this thread's job now counts as long."""
        if attempt.phase is NEW:
            attempt.prepare(monotonic())
            if attempt.phase is not READY or attempt.awaits or attempt.timeout is not None:
                return is_long
            if not is_long and (is_long := not attempt.task.may_wait):
                self._threads.count_mine_as_long()
        if not attempt.task.is_equipped:
            attempt.task.equip()
        if attempt.begin_step(monotonic()):
            attempt.call()
            attempt.end_step(monotonic())
        return is_long


@types.coroutine
def _continued(
    variables: contextvars.Context, coroutine: Coroutine[Any, Any, T], awaited: Any
) -> Generator[Any, Any, T]:
    """Await a coroutine that has begun, and is waiting for ``awaited``, in context variables of its own."""
    while True:
        resume: Callable[[Any], Any] = coroutine.send
        try:
            value = yield awaited
        except BaseException as error:
            resume, value = coroutine.throw, error
        try:
            awaited = variables.run(resume, value)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
