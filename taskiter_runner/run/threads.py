"""The threads that sync items run in."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from taskiter_runner.indexed.current import CURRENT

T = TypeVar("T")

_IDLE_SECONDS = 1


class Threads(ThreadPoolExecutor):
    """
    A pool whose threads can be abandoned, end when idle, and have a limit that can change. Any thread may use it.
    A job runs in a copy of its submitter's context variables.

    It shares nothing with its base class, whose threads are joined at exit, but asyncio asks for that type.
    """

    def __init__(self, limit: int) -> None:
        super().__init__(max_workers=1)
        self.abandoned = 0
        """How many threads are still busy with work that nobody waits for. They don't count towards the limit."""
        self._limit = limit
        self._alive = self._idle = 0
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        if (task := CURRENT.get()) is not None:  # Also for an async item's to_thread(), which can hang like any step.
            task.in_thread = future
        with self._changed:
            self._jobs.append((future, partial(copy_context().run, fn, *args, **kwargs)))
            self._changed.notify()
            self._grow()
        return future

    def set_limit(self, limit: int) -> None:
        with self._changed:
            self._limit = limit
            self._grow()

    def abandon(self, future: Future[Any]) -> None:
        self._count_abandoned(1)
        future.add_done_callback(lambda _: self._count_abandoned(-1))

    def _count_abandoned(self, change: int) -> None:
        with self._changed:
            self.abandoned += change
            self._grow()

    def _grow(self) -> None:
        while len(self._jobs) > self._idle and self._alive < self._limit + self.abandoned:
            threading.Thread(target=self._work, name="taskiter-item", daemon=True).start()
            self._alive += 1
            self._idle += 1

    def _work(self) -> None:
        while (job := self._next()) is not None:
            future, work = job
            try:
                finish = partial(future.set_result, work()) if future.set_running_or_notify_cancel() else None
            except BaseException as error:
                finish = partial(future.set_exception, error)
            with self._changed:  # Idle before the caller hears, or its next job would start another thread.
                self._idle += 1
            if finish:
                finish()
            del job, future, work, finish

    def _next(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        with self._changed:
            is_wanted = self._alive <= self._limit + self.abandoned
            has_job = is_wanted and self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS)
            self._idle -= 1
            if has_job:
                return self._jobs.popleft()
            self._alive -= 1
            self._changed.notify()
            return None
