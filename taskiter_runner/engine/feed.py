"""Keeping slices ready for the slots, on a thread of its own and in bounded memory."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from taskiter_runner.core.backpressure import Backpressure
from taskiter_runner.core.block import MOST_IN_A_BLOCK, Block, Slice
from taskiter_runner.core.stop import Stop
from taskiter_runner.engine.gathering import Gatherer

_FEWEST_AHEAD = 32
_MOST_AHEAD = 3072


class Upstream(Protocol):
    has_kept: bool
    """Whether the last block that it read had items that keep an earlier outcome."""

    def next_block(self, ahead: int, most: int) -> Block | None:
        """
        Return some items that have to run, or None at the end. It waits only a moment, so the block may be empty.

        :param ahead: How many items of the input may be read now, of which it takes ``most``.
        """

    def halt(self) -> None: ...


class Feed:
    """
    Any thread may `take` and `halt`. It keeps about a fifth of a second's worth of items ready.

    :param pressure: While it is on, nothing is read or given.
    :param may_be_slow: Whether the items come from a source, and so may be long in coming.
    """

    def __init__(
        self, upstream: Upstream, gatherer: Gatherer, stop: Stop, pressure: Backpressure, *, may_be_slow: bool = False
    ) -> None:
        self.is_halted = False
        self._upstream = upstream
        self._gatherer = gatherer
        self._stop = stop
        self._pressure = pressure
        self._may_be_slow = may_be_slow
        self._ready: deque[Slice] = deque()
        self._fewest, self._most = (max(2, each // gatherer.size) for each in (_FEWEST_AHEAD, _MOST_AHEAD))
        self._ahead = self._fewest
        """In slices."""
        self._running_low = threading.Event()
        self._is_full = self._is_awaited = self._is_read = False

    def start(self, wake: Callable[[], object]) -> None:
        """``wake`` is called, on another thread, when there is news for a caller whom `take` gave nothing."""
        self._pressure.on_release = wake
        self._stop.thread("feed", lambda: self._run(wake))

    def is_held(self) -> bool:
        """Say whether nothing may start for now."""
        return self.is_halted or bool(self._stop.cause) or self._pressure.is_on

    def take(self) -> Slice | None:
        if self.is_halted or self._stop.cause or self._pressure.is_on:
            return None
        if self._is_full and len(self._ready) <= self._ahead // 2:
            self._is_full = False
            self._running_low.set()
        try:
            return self._ready.popleft()
        except IndexError:
            self._is_awaited = True
        try:
            return self._ready.popleft()  # It may have come just before the flag was raised.
        except IndexError:
            return None

    def look(self) -> None:
        """It needs none."""

    def halt(self) -> None:
        self.is_halted = True
        self._upstream.halt()

    @property
    def is_spent(self) -> bool:
        """Whether `take` will never again give a slice."""
        return self.is_halted or bool(self._stop.cause) or (self._is_read and not self._ready)

    def _run(self, wake: Callable[[], object]) -> None:
        gatherer, ready = self._gatherer, self._ready
        while not (self.is_halted or self._stop.cause):
            if self._pressure.is_on:
                self._stop.sleep(0.005)
            elif len(ready) >= self._ahead:
                self._rest()
            else:
                waiting = 0 if gatherer.has_values else gatherer.waiting  # Those of many values fill no batch soon.
                room = max(1, (self._ahead - len(ready)) * gatherer.size - waiting)
                if (block := self._upstream.next_block(room, max(MOST_IN_A_BLOCK, 2 * gatherer.size))) is None:
                    ready.extend(gatherer.short_batches(time.monotonic(), can_more_come=False))
                    break
                ready.extend(gatherer.add(block, now := time.monotonic()))
                if self._is_awaited and self._may_be_slow and not ready:
                    ready.extend(gatherer.short_batches(now, can_more_come=True))
                if self._is_awaited and ready:
                    self._is_awaited = False
                    wake()
                if not block and self._upstream.has_kept:  # Kept items take no room, and would pass a few at a time.
                    self._ahead = min(self._ahead * 2, self._most)
        self._is_read = True
        wake()

    def _rest(self) -> None:
        began = time.monotonic()
        self._running_low.clear()
        self._is_full = True
        while len(self._ready) > self._ahead // 2 and not (self._stop.cause or self.is_halted):
            self._running_low.wait(0.1)
            self._running_low.clear()
        rested = time.monotonic() - began
        if rested < 0.1:
            self._ahead = min(self._ahead * 2, self._most)
        elif rested > 0.5:
            self._ahead = max(self._ahead // 2, self._fewest)
