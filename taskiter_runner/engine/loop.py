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
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar

from taskiter_runner.core.ambient import turns
from taskiter_runner.core.block import Slice
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.stop import Stopped
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import BACKING_OFF, ENDED, NEW, READY, Attempt, Rules
from taskiter_runner.engine.overtaking import Overtaking
from taskiter_runner.engine.threads import WATCHED_JOBS, Congestion, Threads
from taskiter_runner.engine.timeouts import Timeouts
from taskiter_runner.items.resources import patience

T = TypeVar("T")

_LONGEST_NAP = 0.5
"""A wait for a retry or a permit looks this often whether it has been called off."""
_SHORTEST_NAP = 0.005
_MOST_IN_A_ROW = 100
"""How many async items that never suspend may run before the loop gets a turn."""


class Work(Protocol):
    """What fills the lanes."""

    @property
    def is_spent(self) -> bool:
        """Whether they will never again give a slice."""

    def start(self, wake: Callable[[], object]) -> None:
        """``wake`` is to be called, on any thread, when a lane that had nothing to give has something."""

    def look(self) -> float | None:
        """On the loop, from time to time. Return the seconds until the next look, if one is wanted."""

    def halt(self) -> None: ...


@dataclass(slots=True, eq=False)
class Lane:
    """
    Slots and threads, for the calls of one step or of several that have no limit of their own.

    :param prepares_on_loop: The items are expected to be async, so that a thread would only add two handovers.
    """

    slots: Admission
    take: Callable[[], Slice | Attempt | None]
    prepares_on_loop: bool = False
    overtaking: Overtaking | None = None
    """If a limit has ``per``, what it takes from."""
    timer: asyncio.TimerHandle | None = None
    threads: Threads = field(init=False)
    timeouts: Timeouts = field(init=False)
    permit_queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    rejoin_queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    congestion: Congestion | None = None


class Engine:
    """
    `run` is for the thread that becomes the loop's, and any thread may `cancel`.

    :param rules: Those of each step, by its number.
    :param around: Held on the loop from before the first item is read until the last has ended or been cancelled.
    """

    def __init__(
        self,
        rules: Sequence[Rules],
        lanes: Sequence[Lane],
        work: Work,
        *,
        around: Callable[[], AbstractAsyncContextManager[None]] = nullcontext,
    ) -> None:
        self._around = around
        self._rules = rules
        self._lanes = lanes
        self._stop = rules[0].stop
        self._work_to_do = work
        for lane in lanes:
            lane.threads = Threads(lane.slots.ceiling)
            lane.timeouts = Timeouts(lane.threads, rules[0].running)
        is_one_async = len(lanes) == 1 and lanes[0].prepares_on_loop
        self._helpers = lanes[0].threads if is_one_async else Threads(0)
        """For ``to_thread``. A trigger's must not add to the threads of sync items, which each keep resources."""
        self._size_threads()
        self._variables = contextvars.copy_context()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._holders: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.
        self._is_woken = False
        self._is_over = asyncio.Event()
        self._ended: Future[None] = Future()

    def run(self) -> None:
        """Return when no item is left to take, and every one that was taken has ended."""
        try:
            asyncio.run(self._run())
        finally:
            self._work_to_do.halt()
            futures.wait(self._close_threads(busy_too=False), 0 if self._stop.cause else None)
            self._ended.set_result(None)

    def cancel(self) -> list[Future[None]]:
        """Cancel every coroutine, and end every thread that can end. The futures are done when they have."""
        self._call_on_loop(self._is_over.set)  # asyncio.run() then cancels what is left, and waits for it.
        return [self._ended, *self._close_threads(busy_too=True)]

    def _close_threads(self, *, busy_too: bool) -> list[Future[None]]:
        pools = {self._helpers, *(lane.threads for lane in self._lanes)}
        return [closing for pool in pools for closing in pool.close(busy_too=busy_too)]

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(self._helpers)
        async with self._around():
            for lane in self._lanes:
                lane.slots.on_change = self._widen
                if lane.overtaking:
                    lane.overtaking.waitlist.on_news = self._wake
            self._size_threads()
            self._work_to_do.start(self._wake)
            self._look()
            await self._is_over.wait()
            self._work_to_do.halt()
            if cancelled := [holder for holder in self._holders if holder.cancel()]:
                await asyncio.wait(cancelled, timeout=patience())

    def _call_on_loop(self, function: Callable[[], None]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(function)

    # -- Slots

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._call_on_loop(self._fill_slots)

    def _widen(self) -> None:
        self._size_threads()
        self._wake()

    def _size_threads(self) -> None:
        for lane in self._lanes:
            lane.threads.allow(lane.slots.ceiling)
        if self._helpers is not self._lanes[0].threads:
            self._helpers.allow(2 * sum(lane.threads.most for lane in self._lanes))

    def _look(self) -> None:
        try:
            if not self._is_over.is_set() and (seconds := self._work_to_do.look()) is not None:
                asyncio.get_running_loop().call_later(seconds, self._look)
        except BaseException as error:
            self._stop.set(error)
        self._fill_slots()

    def _fill_slots(self) -> None:
        self._is_woken = False
        for lane in self._lanes:
            while lane.slots.has_free_slot and (given := lane.take()) is not None:
                lane.slots.take_slot()
                self._start_holder(lane, Attempt(self._rules[given.step], given) if type(given) is Slice else given)  # type: ignore[arg-type]
            if lane.overtaking:
                self._set_timer(lane, lane.overtaking.next_look())
        if self._holders:
            return
        if (first := self._lanes[0]).slots.is_closed:
            if first.overtaking and not self._stop.cause:
                first.overtaking.call_off()
            self._is_over.set()
        elif self._work_to_do.is_spent and (
            self._stop.cause or not (first.overtaking and first.overtaking.waitlist.items)
        ):
            self._is_over.set()

    def _set_timer(self, lane: Lane, due: float) -> None:
        if lane.timer is not None:
            lane.timer.cancel()
        assert self._loop is not None
        lane.timer = None if due == math.inf else self._loop.call_later(due - monotonic(), self._fill_slots)

    def _start_holder(self, lane: Lane, attempt: Attempt) -> None:
        assert self._loop is not None
        self._holders.add(self._loop.create_task(self._hold_slot(lane, attempt), context=self._variables))

    def _next_in_slot(self, lane: Lane) -> Attempt | None:
        """For a slot whose item has ended."""
        if lane.slots.may_keep_slot() and (given := lane.take()) is not None:
            return Attempt(self._rules[given.step], given) if type(given) is Slice else given  # type: ignore[return-value]
        return None

    async def _hold_slot(self, lane: Lane, attempt: Attempt | None) -> None:
        """Each item has this task to itself, unless it ends without suspending and leaves no trace of having had it."""
        holder = asyncio.current_task()
        assert holder is not None and attempt is not None
        try:
            references = sys.getrefcount(holder)
            for _ in range(_MOST_IN_A_ROW):
                variables, driving = self._variables.copy(), self._drive(lane, attempt)
                attempt = None
                try:
                    awaited = variables.run(driving.send, None)
                except StopIteration:
                    attempt = self._next_in_slot(lane)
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
                self._start_holder(lane, attempt)
            else:
                lane.slots.free_slot()
                self._fill_slots()

    # -- One item

    async def _drive(self, lane: Lane, attempt: Attempt) -> Attempt | None:
        """Take one item to its end. Return another, if a thread has gone on to one and handed that back."""
        if attempt.phase is not NEW:
            CURRENT.set(attempt.task)
        while (phase := attempt.phase) is not ENDED:
            if phase is NEW and lane.prepares_on_loop:
                attempt.prepare(monotonic())
            elif phase is BACKING_OFF:
                await self._sit_out(lane, attempt.admission, attempt.retry_at)
                attempt = attempt.following()
            elif attempt.awaits and not attempt.task.is_equipped and phase is READY:
                await attempt.task.aequip()
            elif attempt.awaits and attempt.timeout is None and attempt.begin_step(monotonic()):
                await attempt.wait()
                attempt.end_step(monotonic())
            elif attempt.phase is ENDED:
                break
            elif phase is READY and attempt.needs_permit(monotonic()):
                await self._wait_for_permit(lane, attempt)
            elif attempt.timeout is not None:
                WATCHED_JOBS.set(set())
                await lane.timeouts.take_step(attempt, partial(self._submit, lane, attempt))
            elif attempt.awaits:
                continue  # What kept it from starting has just passed.
            else:
                handed_back = await asyncio.wrap_future(self._submit(lane, attempt, partial(self._work, lane)))
                if handed_back is not attempt:
                    return handed_back
                CURRENT.set(attempt.task)
        return None

    async def _sit_out(self, lane: Lane, admission: Admission, until: float) -> None:
        """The width may fall meanwhile, and then there is no room for all who hold a slot."""
        admission.sit_out()
        try:
            await self._sleep_until(admission, lambda _: until)
            async with lane.rejoin_queue:
                await self._sleep_until(admission, lambda now: 0 if admission.may_rejoin else now + _SHORTEST_NAP)
        finally:
            admission.rejoin()

    async def _wait_for_permit(self, lane: Lane, attempt: Attempt) -> None:
        came_at, admission = monotonic(), attempt.admission
        if attempt.permit is not None:  # A pause has begun since it was given.
            attempt.permit.used_at = came_at
        admission.awaiting_permits += attempt.items
        try:
            async with lane.permit_queue if admission.windows else nullcontext():
                await turns.until_uncontended()  # Or all who got a permit meanwhile would start together.
                await self._sleep_until(admission, lambda now: admission.opens_at(now, attempt.costs))
                attempt.permit = admission.permit(monotonic(), attempt.costs, came_at=came_at)
        finally:
            admission.awaiting_permits -= attempt.items

    async def _sleep_until(self, admission: Admission, due: Callable[[float], float]) -> None:
        """Or until the admission is barred. ``due`` is asked with the time, as its answer may change meanwhile."""
        while not admission.is_barred and (left := due(now := monotonic()) - now) > 0:
            await asyncio.sleep(min(left, _LONGEST_NAP))
        self._stop.check()

    # -- Threads

    def _submit(self, lane: Lane, attempt: Attempt, work: Callable[[Attempt], T]) -> Future[T]:
        threads, is_brief = lane.threads, attempt.phase is NEW or attempt.has_waited or attempt.task.may_wait
        job = (threads.submit_brief if is_brief else threads.submit)(work, attempt)
        if lane.congestion is None and threads.has_backlog:
            lane.congestion = Congestion(monotonic(), time.process_time(), threads.begun)
            asyncio.get_running_loop().call_later(Congestion.LOOK_SECONDS, self._look_at_backlog, lane)
        return job

    def _look_at_backlog(self, lane: Lane) -> None:
        if lane.congestion is None or not lane.threads.has_backlog:
            lane.congestion = None
            return
        if lane.congestion.is_blocked(monotonic(), time.process_time(), lane.threads.begun):
            lane.threads.count_all_as_long()
        asyncio.get_running_loop().call_later(Congestion.LOOK_SECONDS, self._look_at_backlog, lane)

    def _work(self, lane: Lane, first: Attempt) -> Attempt | None:
        """On a thread: run items in one slot until one needs the loop, and return that."""
        is_long = self._advance(lane, first, False)
        attempt, advance, new_variables = first, self._advance, self._variables.copy
        rules, may_keep_slot, take = self._rules, lane.slots.may_keep_slot, lane.take
        while attempt.phase is ENDED:
            if not may_keep_slot() or (given := take()) is None:
                return None
            attempt = Attempt(rules[given.step], given) if type(given) is Slice else given  # type: ignore[assignment]
            is_long = new_variables().run(advance, lane, attempt, is_long)
        return attempt

    def _advance(self, lane: Lane, attempt: Attempt, is_long: bool) -> bool:
        """Take it as far as a thread can. Say whether this thread's job now counts as long."""
        if attempt.phase is NEW:
            attempt.prepare(monotonic())
            if attempt.phase is not READY or attempt.awaits or attempt.timeout is not None:
                return is_long
            if not is_long and (is_long := not attempt.task.may_wait):
                lane.threads.count_mine_as_long()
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
