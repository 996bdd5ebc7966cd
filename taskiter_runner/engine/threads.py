"""The threads that blocking steps run in."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from taskiter_runner.core import thread_life
from taskiter_runner.sdk.log_stream import threads_at_the_log

T = TypeVar("T")

FEW_THREADS = 32
"""Enough for any number of brief jobs, and the least that async items get for ``to_thread``."""

_IDLE_SECONDS = 1


class ThreadJob(Future[T]):
    thread: int | None = None
    """The identifier of its thread, while it runs."""
    is_long = False
    is_last = False
    """Set if it has timed out. What its thread keeps may be broken, so that thread takes no other job."""


WATCHED_JOBS: ContextVar[set[ThreadJob[Any]] | None] = ContextVar("taskiter_watched_jobs", default=None)
"""If set, it holds the caller's unfinished jobs. An async item's ``to_thread`` can hang like any step."""


class Threads(ThreadPoolExecutor):
    """
    A pool whose threads can be abandoned, and end when idle unless they keep something. Any thread may use it.

    A job runs in a copy of its submitter's context variables. A long job gets a thread at once, up to ``most``. Brief
    jobs share `FEW_THREADS`, so that 1,000 operators which only defer don't start 1,000 threads.

    It shares nothing with its base class, whose threads are joined at exit, but asyncio asks for that type.
    """

    def __init__(self, most: int) -> None:
        super().__init__(max_workers=1)
        self.most = max(most, FEW_THREADS)
        self.abandoned = 0
        """How many threads are still busy with work that nobody waits for. They don't count towards ``most``."""
        self.begun = 0
        """How many jobs have got a thread."""
        self._alive = self._idle = self._long = 0
        self._queue: deque[tuple[ThreadJob[Any], Callable[[], Any]]] = deque()
        self._busy: dict[int, ThreadJob[Any]] = {}
        self._changed = threading.Condition()
        self._is_closed = False
        self._identifiers: set[int] = set()

    @property
    def has_backlog(self) -> bool:
        return len(self._queue) > self._idle

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> ThreadJob[T]:
        return self._submit(partial(fn, *args, **kwargs), is_long=True)

    def submit_brief(self, fn: Callable[..., T], /, *args: Any) -> ThreadJob[T]:
        return self._submit(partial(fn, *args), is_long=False)

    def allow(self, most: int) -> None:
        """Raise ``most``."""
        with self._changed:
            self.most = max(self.most, most)
            self._grow()

    def count_mine_as_long(self) -> None:
        """For a job that finds that it may block after all."""
        if not (job := self._busy[threading.get_ident()]).is_long:
            with self._changed:
                self._count_as_long(job)

    def count_all_as_long(self) -> None:
        """For when the running jobs have turned out to block, so that those behind them get threads."""
        at_the_log = threads_at_the_log()
        with self._changed:
            brief = {thread: job for thread, job in self._busy.items() if not job.is_long}
            if 2 * len(at_the_log & brief.keys()) > len(brief):  # More threads would only join that queue.
                return
            for job in brief.values():
                self._count_as_long(job)

    def abandon(self, future: Future[Any]) -> None:
        self._count_abandoned(1)
        future.add_done_callback(lambda _: self._count_abandoned(-1))

    def close(self, *, busy_too: bool) -> list[Future[None]]:
        """Have each thread end once it is idle. The futures are done when they have closed what they keep."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            threads = self._identifiers if busy_too else self._identifiers - self._busy.keys()
            return [closing for thread in threads if (closing := thread_life.closing_of(thread))]

    def _submit(self, work: Callable[[], T], *, is_long: bool) -> ThreadJob[T]:
        job: ThreadJob[T] = ThreadJob()
        if (watched := WATCHED_JOBS.get()) is not None:
            watched.add(job)
            job.add_done_callback(watched.discard)
        with self._changed:
            self._queue.append((job, partial(copy_context().run, work)))
            self._changed.notify()
            self._count_as_long(job) if is_long else self._grow()
        return job

    def _count_as_long(self, job: ThreadJob[Any]) -> None:
        self._long += not job.is_long
        job.is_long = True
        self._grow()

    def _count_abandoned(self, change: int) -> None:
        with self._changed:
            self.abandoned += change
            self._grow()

    def _grow(self) -> None:
        while self.has_backlog and self._alive < min(FEW_THREADS + self._long, self.most + self.abandoned):
            threading.Thread(target=self._work, name="taskiter-item", daemon=True).start()
            self._alive += 1
            self._idle += 1

    def _work(self) -> None:
        with self._changed:
            self._identifiers.add(threading.get_ident())
        try:
            self._take_jobs()
        finally:
            thread_life.close_mine()
            with self._changed:
                self._identifiers.remove(threading.get_ident())

    def _take_jobs(self) -> None:
        while (entry := self._next()) is not None:
            job, work = entry
            try:
                finish = partial(job.set_result, work()) if job.set_running_or_notify_cancel() else None
            except BaseException as error:
                finish = partial(job.set_exception, error)
            if job.is_last:
                job.thread = None  # A teardown is not to be interrupted.
                thread_life.close_mine()  # Before the thread that takes its place opens the same.
            with self._changed:  # Idle before the caller hears, or its next job would start another thread.
                del self._busy[threading.get_ident()]
                job.thread = None
                self._long -= job.is_long
                if is_last := job.is_last:
                    self._alive -= 1
                    self._grow()
                else:
                    self._idle += 1
            if finish:
                finish()
            if is_last:
                return
            del entry, job, work, finish

    def _next(self) -> tuple[ThreadJob[Any], Callable[[], Any]] | None:
        with self._changed:
            is_wanted = self._alive <= self.most + self.abandoned
            if is_wanted:
                patience = None if thread_life.keeps_something() else _IDLE_SECONDS
                self._changed.wait_for(lambda: self._queue or self._is_closed, patience)
            self._idle -= 1
            if is_wanted and self._queue:
                job, _ = entry = self._queue.popleft()
                job.thread = thread = threading.get_ident()
                self._busy[thread] = job
                self.begun += 1
                return entry
            self._alive -= 1
            self._changed.notify()
            return None


class Congestion:
    """Tells, from a look every `LOOK_SECONDS` at a pool that has a backlog, that its threads are blocked."""

    LOOK_SECONDS = 0.025

    def __init__(self, now: float, cpu_seconds: float, begun: int) -> None:
        self._last = now, cpu_seconds, begun
        self._idle_looks = self._stalled_looks = 0

    def is_blocked(self, now: float, cpu_seconds: float, begun: int) -> bool:
        """More threads help if the process has had nothing to do, or if no job has got a thread for long."""
        (then, cpu_then, begun_then), self._last = self._last, (now, cpu_seconds, begun)
        is_punctual = now - then < 1.2 * self.LOOK_SECONDS  # Otherwise the CPU may have been another process's.
        is_idle = is_punctual and cpu_seconds - cpu_then < 0.15 * (now - then)
        self._idle_looks = self._idle_looks + 1 if is_idle else 0
        self._stalled_looks = self._stalled_looks + 1 if begun == begun_then else 0
        if is_blocked := self._idle_looks >= 3 or self._stalled_looks >= 12:
            self._idle_looks = self._stalled_looks = 0
        return is_blocked


def in_own_thread(work: Callable[[], object]) -> Future[None]:
    """For what ends an item, which may hang and must not wait for the pool. Its errors are its own to log."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        finally:
            done.set_result(None)

    threading.Thread(target=copy_context().run, args=(run,), name="taskiter-kill", daemon=True).start()
    return done
