"""Reading the input on a thread of its own, no further than is asked for, and handing it on in blocks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

from taskiter_runner.core.block import Block
from taskiter_runner.core.stop import Stop

Given = tuple[dict[str, Any], Collection[str], BaseException | None]
"""An item as its input gives it: its arguments, which of those are literals, and why they could not be had."""

_LONGEST_WAIT = 0.05


class CutShort(Exception):
    """The input has failed with this one's cause, and the items that it gave until then are sound."""


class BlockReader:
    """
    An input may block at any item, so another thread makes the blocks, of whatever has come. That is one at a time.

    :param indexes: Those of the items, in order.
    :param close: Called on the reading thread when it reads no more.
    """

    def __init__(
        self, items: Iterator[Given], indexes: Iterable[int], stop: Stop, close: Callable[[], None] = lambda: None
    ) -> None:
        self.cut_short: CutShort | None = None
        self._items = items
        self._indexes = iter(indexes)
        self._stop = stop
        self._close = close
        self._read: list[Given] = []
        self._taken = self._allowed = 0
        self._has_come, self._may_go_on = threading.Event(), threading.Event()
        self._is_awaited = self._is_halted = self._has_ended = False

    def start(self) -> None:
        self._stop.thread("input", self._run)

    def halt(self) -> None:
        """For any thread."""
        self._is_halted = True
        self._may_go_on.set()

    @property
    def is_spent(self) -> bool:
        """Whether the input has ended or was cut short, and all of it has been taken."""
        return self._has_ended and not self._read

    def wait(self, ahead: int) -> None:
        """Let it read so many items beyond those taken, and wait a moment for the first."""
        self._allowed = self._taken + ahead
        self._may_go_on.set()
        self._has_come.clear()
        self._is_awaited = True
        if not (self._read or self._has_ended):
            self._has_come.wait(_LONGEST_WAIT)
        self._is_awaited = False

    def take(self, most: int) -> Block:
        """Return what has come, which may be nothing."""
        if not (count := min(most, len(self._read))):
            return Block([])
        items = self._read[:count]
        del self._read[:count]
        arguments, literals, errors = (list(map(itemgetter(field), items)) for field in range(3))
        self._taken += count
        has_errors = errors.count(None) < count
        return Block(list(islice(self._indexes, count)), arguments, literals, errors if has_errors else [])

    def _run(self) -> None:
        try:
            has_ended = self._read_all()
        except CutShort as cut:
            self.cut_short, has_ended = cut, True
        finally:
            self._close()
        self._has_ended = has_ended
        self._has_come.set()

    def _read_all(self) -> bool:
        add, stop = self._read.append, self._stop
        for count, item in enumerate(self._items, 1):
            add(item)
            if self._is_awaited:
                self._is_awaited = False
                self._has_come.set()
            while count >= self._allowed and not (stop.cause or self._is_halted):
                self._may_go_on.wait(_LONGEST_WAIT)
                self._may_go_on.clear()
            if stop.cause or self._is_halted:
                return False
        return True
