"""Keeping so many items going at once, on one event loop."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from taskiter_runner.inputs.feed import Feed
from taskiter_runner.inputs.items import Item
from taskiter_runner.run.attempts import Attempts
from taskiter_runner.run.stop import Stop, Stopped


class Slots:
    """Each taken slot is an asyncio task with its own variables. Any thread may `cancel`; the rest is for the loop."""

    def __init__(self, attempts: Attempts, feed: Feed, stop: Stop, width: int) -> None:
        self._ended: Future[None] = Future()
        self._attempts = attempts
        self._feed = feed
        self._stop = stop
        self._width = width
        self._taken: dict[int, asyncio.Task[None]] = {}
        self._variables = contextvars.copy_context()
        self._all_free = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self) -> None:
        """Return when the feed is spent and every item taken from it has ended."""
        try:
            asyncio.run(self._run())
        finally:
            self._ended.set_result(None)
        self._attempts.close()

    def cancel(self) -> Future[None]:
        """Cancel every coroutine. The future is done when they have ended."""
        self._call_on_loop(self._all_free.set)  # asyncio.run() then cancels what is left, and waits for it.
        return self._ended

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(self._attempts.threads)
        self._feed.start(wake=lambda: self._call_on_loop(self._fill))
        self._fill()
        await self._all_free.wait()

    def _fill(self) -> None:
        assert self._loop is not None
        taken = self._taken
        while len(taken) < self._width and (item := self._feed.take()) is not None:
            taken[item.index] = self._loop.create_task(self._hold(item), context=self._variables.copy())
        if not taken and self._feed.is_spent:
            self._all_free.set()

    async def _hold(self, item: Item) -> None:
        try:
            await self._attempts.run(item)
        except Stopped:
            pass
        except BaseException as error:  # Ours: an item's own errors are its outcome.
            self._stop.set(error)
        finally:
            del self._taken[item.index]
            self._fill()

    def _call_on_loop(self, function: Callable[[], None]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(function)
