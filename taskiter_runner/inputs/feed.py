"""Reading items ahead of those that are running, on a thread of its own and in bounded memory."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from taskiter_runner.core.item import Item
from taskiter_runner.core.stop import Stop

_FEWEST_AHEAD = 32
_MOST_AHEAD = 2048


class CutShort(Exception):
    """The input has failed with this one's cause, and the items that it gave until then are sound."""


class Feed:
    """
    Any thread may `take` and `halt`. It keeps about a fifth of a second's worth of items ready.

    :param must_wait: Says that what comes after the items has fallen behind.
    :param close: Called on the feed's thread when it reads no more.
    """

    weight = 1
    """How many items each thing that it reads stands for."""

    def __init__(
        self, items: Iterator[Item], stop: Stop, must_wait: Callable[[], bool], close: Callable[[], None] = lambda: None
    ) -> None:
        self.is_halted = False
        self.error: BaseException | None = None
        """Why the input was cut short."""
        self._close = close
        self._items = items
        self._stop = stop
        self._must_wait = must_wait
        self._ready: deque[Item] = deque()
        self._fewest, self._most = (max(2, each // self.weight) for each in (_FEWEST_AHEAD, _MOST_AHEAD))
        self._ahead = self._fewest
        self._running_low = threading.Event()
        self._is_full = False
        self._is_awaited = False
        self._is_read = False

    def start(self, wake: Callable[[], object]) -> None:
        """``wake`` is called, on the feed's thread, when there is news for a caller whom `take` gave nothing."""
        self._stop.thread("feed", lambda: self._read(wake))

    def take(self) -> Item | None:
        if self.is_halted or self._stop.cause:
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

    def halt(self) -> None:
        self.is_halted = True

    @property
    def is_spent(self) -> bool:
        """Whether `take` will never again give an item."""
        return self.is_halted or bool(self._stop.cause) or (self._is_read and not self._ready)

    def _read(self, wake: Callable[[], object]) -> None:
        try:
            self._read_ahead(wake)
        except CutShort as cut:
            self.error = cut.__cause__
        finally:
            self._close()
        self._is_read = True
        wake()

    def _read_ahead(self, wake: Callable[[], object]) -> None:
        ready, stop, weight, unchecked = self._ready, self._stop, self.weight, 0
        for item in self._items:
            ready.append(item)
            if self._is_awaited:
                self._is_awaited = False
                wake()
            if len(ready) >= self._ahead:
                self._rest()
            if (unchecked := unchecked + weight) >= 256:
                unchecked = 0
                self._let_the_rest_catch_up()
            if stop.cause or self.is_halted:
                return

    def _let_the_rest_catch_up(self) -> None:
        while self._must_wait() and not self.is_halted:
            self._stop.sleep(0.02)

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
