"""
Asking Airflow without holding up the caller's thread or loop.

The logic that reads a result, a mapped upstream or the state store is written once, as blocking code. For an async
caller it runs on one loop of ours, where each of its requests becomes an ``asend``, so that waiting takes no thread.
That is not the caller's loop, which a sync reader of the same values may block while it waits for its turn.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from taskiter_comms.awaiting import AWAITING

T = TypeVar("T")

_starting = threading.Lock()


def in_background(function: Callable[..., T], *args: Any) -> Future[T]:
    """Call it on one of a few threads."""
    return _executor(os.getpid()).submit(contextvars.copy_context().run, function, *args)


def on_own_loop(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        loop = _loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


async def awaited(function: Callable[..., T], *args: Any, has_own_io: bool) -> T:
    """
    Return what a blocking function does. It runs to its end even if the caller is cancelled, as others may share it.

    :param has_own_io: It may block on more than Airflow, such as a backend's storage. It then takes one of a few
        threads. So it does in a task whose channel is not switched on, where ``asend`` is not safe.
    """
    from taskiter_comms.adapter import current_link

    if has_own_io or current_link() is None:
        return await asyncio.wrap_future(in_background(function, *args))
    return await asyncio.shield(asyncio.wrap_future(on_own_loop(_with_requests_awaited(function, *args))))


async def until_done(future: Future[Any]) -> None:
    """Unlike awaiting it, this neither raises its error nor cancels it."""
    done = asyncio.wrap_future(future)
    done.add_done_callback(lambda _: done.cancelled() or done.exception())
    await asyncio.wait([done])


def wait_until_done(future: Future[Any]) -> None:
    """For any thread, and for a function that is `awaited`."""
    if (wait := AWAITING.get()) is not None and not future.done():
        wait(until_done(future))
    future.exception()


class ReadingLock:
    """A lock that may be held across requests, also by a function that is `awaited`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue = asyncio.Lock()

    def __enter__(self) -> None:
        if (wait := AWAITING.get()) is None:
            self._lock.acquire()
        else:
            wait(self._acquire())

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    async def _acquire(self) -> None:
        async with self._queue:
            while not self._lock.acquire(blocking=False):
                await asyncio.sleep(0.002)


async def _with_requests_awaited(function: Callable[..., T], *args: Any) -> T:
    import greenback

    AWAITING.set(greenback.await_)
    return await greenback.with_portal_run_sync(function, *args)


@cache
def _executor(_pid: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(8, thread_name_prefix="taskiter-requests")


@cache
def _loop(_pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="taskiter-requests-loop", daemon=True).start()
    return loop


def _after_fork() -> None:
    global _starting
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
