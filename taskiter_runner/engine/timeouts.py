"""Taking a step that has a time limit, and ending what it has left running when the time is up."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any

from taskiter_runner.core.ambient import turns
from taskiter_runner.core.ambient.owners import Job
from taskiter_runner.core.ambient.threads import give_up_jobs
from taskiter_runner.engine.attempt import Attempt
from taskiter_runner.engine.interrupts import interrupt
from taskiter_runner.engine.running import Running
from taskiter_runner.engine.threads import WATCHED_JOBS, ThreadJob, Threads

_SECONDS_TO_END = 1
"""How long a timed-out thread has, after its on_kill() is called, before it is abandoned."""

Submit = Callable[[Callable[[Attempt], float | None]], Future[float | None]]


class Timeouts:
    """For the loop. Unlike any other, such a step is ended by the loop and not by its thread, so the two can't race."""

    def __init__(self, threads: Threads, running: Running) -> None:
        self._threads = threads
        self._running = running

    async def take_step(self, attempt: Attempt, submit: Submit) -> None:
        """The caller has set `WATCHED_JOBS`."""
        if await (self._wait(attempt) if attempt.awaits else self._call(attempt, submit)):
            await self._end_what_runs(attempt)
            attempt.time_out(monotonic())

    async def _wait(self, attempt: Attempt) -> bool:
        """Say whether the time ran out."""
        await turns.until_uncontended()
        if not attempt.begin_step(now := monotonic()):
            return False
        async with asyncio.timeout(attempt.time_left(now)) as limit:
            await attempt.wait()
        if not limit.expired():
            attempt.end_step(monotonic())
        return limit.expired()

    async def _call(self, attempt: Attempt, submit: Submit) -> bool:
        """Say whether the time ran out. It does not run while the step waits for a thread."""
        if attempt.time_left(monotonic()) <= 0:
            return True
        job = submit(_begin_and_call)
        done = asyncio.wrap_future(job)
        while not job.done():
            if (left := attempt.time_left(monotonic())) <= 0:
                return True
            await asyncio.wait([done], timeout=left)
        if (ended_at := job.result()) is not None:
            attempt.end_step(ended_at)
        return False

    async def _end_what_runs(self, attempt: Attempt) -> None:
        """Interrupt its threads, call its ``on_kill()``, and abandon those that don't end soon."""
        task, threads = attempt.task, self._threads
        jobs = list(WATCHED_JOBS.get() or ())
        for submitted in give_up_jobs(task):
            _interrupt(submitted)
        for job in () if task.is_remote else jobs:  # First, as on_kill() may close what they are reading.
            job.is_last = True
            _interrupt(job)
        busy: list[Future[Any]] = [*jobs, *filter(None, [self._running.kill(task)])]
        with suppress(TimeoutError):
            async with asyncio.timeout(None if task.is_remote else _SECONDS_TO_END):
                for future in busy:
                    if not future.done():
                        with suppress(Exception):
                            await asyncio.wrap_future(future)
        for future in busy:
            if not future.done():
                threads.abandon(future)
        if threads.abandoned > threads.most:
            raise RuntimeError(
                f"{threads.abandoned} threads are still busy with items that timed out, and the limit is "
                f'{threads.most}; give the blocking call a timeout of its own, or use run_in="process"'
            )


def _begin_and_call(attempt: Attempt) -> float | None:
    """On a thread. Return when the step ended, or None if it did not begin."""
    if not attempt.task.is_equipped:
        attempt.task.equip()
    if not attempt.begin_step(monotonic()):
        return None
    attempt.call()
    return monotonic()


def _interrupt(job: ThreadJob[Any] | Job) -> None:
    interrupt(job.thread, lambda: job.thread is not None, awaits_a_wait=True)
