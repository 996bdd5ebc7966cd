"""Hands outcomes from the channel's threads to the event loops that wait for them."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from taskiter_comms.calls import Outcome


class _LoopQueue:
    """The outcomes ready for one loop, which is woken once for a burst of them. Any thread may `put`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._ready: deque[tuple[asyncio.Future[Outcome], Outcome]] = deque()
        self._woken = False

    def put(self, future: asyncio.Future[Outcome], outcome: Outcome) -> None:
        self._ready.append((future, outcome))
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # The loop has been closed.
                for _ in range(2):  # A signal handler that raises costs the loop one callback, and the loop runs on.
                    self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        self._woken = False
        while self._ready:
            future, outcome = self._ready[0]
            if not future.done():
                future.set_result(outcome)
            self._ready.popleft()


class _LoopQueues:
    """
    One queue for each loop that has a call waiting. Only those calls keep a queue, and with it its loop, alive.

    A loop's entry is touched only by the thread that runs the loop.
    """

    def __init__(self) -> None:
        self._by_loop: weakref.WeakValueDictionary[int, _LoopQueue] = weakref.WeakValueDictionary()

    def expect(self) -> tuple[asyncio.Future[Outcome], Callable[[Outcome], None]]:
        """Return a future of the running loop, and the function by which any thread resolves it."""
        loop = asyncio.get_running_loop()
        queue = self._by_loop.get(id(loop))
        if queue is None:
            queue = self._by_loop[id(loop)] = _LoopQueue(loop)
        future: asyncio.Future[Outcome] = loop.create_future()
        return future, partial(queue.put, future)
