"""Keeping slices ready for the slots, on a thread of its own and in bounded memory."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from taskiter_runner.core.backpressure import Backpressure
from taskiter_runner.core.block import MOST_IN_A_BLOCK, Block, Slice
from taskiter_runner.core.stop import Stop

LONGEST_WAIT = 1.0
"""So many seconds an item of a source waits for others. After that, a free slot takes its batch as it is."""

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


class Slicer:
    """
    Cuts blocks into the slices that calls take: single items, or batches that may span blocks. It reads no clock.

    :param batch_size: None for single items.
    """

    def __init__(self, batch_size: int | None) -> None:
        self.size = batch_size or 1
        self.waiting = 0
        """How many items are in no slice yet."""
        self.waiting_since = math.inf
        self._is_batched = batch_size is not None
        self._blocks: list[Block] = []

    def add(self, block: Block, now: float) -> list[Slice]:
        """Return the slices that are now full."""
        if not self._is_batched:
            parts = range(0, len(block), MOST_IN_A_BLOCK)
            return (
                block.singly()
                if len(parts) == 1
                else [s for at in parts for s in block.cut(at, at + MOST_IN_A_BLOCK).singly()]
            )
        slices = []
        if block.errors or block.runs_alone:
            alone = [
                bool(a or b) for a, b in zip(block.filled(block.errors), block.filled(block.runs_alone), strict=True)
            ]
            slices = [block.cut(at, at + 1).as_batch() for at, is_alone in enumerate(alone) if is_alone]
            block = block.take([at for at, is_alone in enumerate(alone) if not is_alone])
        if block:
            self._blocks.append(block)
            self.waiting, self.waiting_since = self.waiting + len(block), min(self.waiting_since, now)
        if self.waiting >= self.size:
            slices += self._cut(self.size)
            self.waiting_since = now if self.waiting else math.inf
        return slices

    @property
    def indexes(self) -> list[int]:
        """Those of the items that are waiting."""
        return [index for block in self._blocks for index in block.indexes]

    def rest(self) -> list[Slice]:
        self.waiting_since = math.inf
        return self._cut(1)

    def _cut(self, at_least: int) -> list[Slice]:
        whole, start, slices = Block.joined(self._blocks), 0, []
        while len(whole) - start >= at_least:
            stop = start + _alike(whole, start, min(len(whole), start + self.size))
            slices.append(whole.cut(start, stop).as_batch())
            start = stop
        self._blocks, self.waiting = [whole.cut(start, len(whole))], len(whole) - start
        return slices


class Feed:
    """
    Any thread may `take` and `halt`. It keeps about a fifth of a second's worth of items ready.

    :param pressure: While it is on, nothing is read or given.
    :param may_be_slow: Whether the items come from a source, and so may be long in coming.
    """

    def __init__(
        self, upstream: Upstream, slicer: Slicer, stop: Stop, pressure: Backpressure, *, may_be_slow: bool = False
    ) -> None:
        self.is_halted = False
        self._upstream = upstream
        self._slicer = slicer
        self._stop = stop
        self._pressure = pressure
        self._longest_wait = LONGEST_WAIT if may_be_slow else math.inf
        self._ready: deque[Slice] = deque()
        self._fewest, self._most = (max(2, each // slicer.size) for each in (_FEWEST_AHEAD, _MOST_AHEAD))
        self._ahead = self._fewest
        """In slices."""
        self._running_low = threading.Event()
        self._is_full = self._is_awaited = self._is_read = False

    def start(self, wake: Callable[[], object]) -> None:
        """``wake`` is called, on another thread, when there is news for a caller whom `take` gave nothing."""
        self._pressure.on_release = wake
        self._stop.thread("feed", lambda: self._run(wake))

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
        slicer, ready = self._slicer, self._ready
        while not (self.is_halted or self._stop.cause):
            if self._pressure.is_on:
                self._stop.sleep(0.005)
            elif len(ready) >= self._ahead:
                self._rest()
            else:
                room = max(1, (self._ahead - len(ready)) * slicer.size - slicer.waiting)
                if (block := self._upstream.next_block(room, max(MOST_IN_A_BLOCK, 2 * slicer.size))) is None:
                    ready.extend(slicer.rest())
                    break
                ready.extend(slicer.add(block, now := time.monotonic()))
                if self._is_awaited and not ready and now - slicer.waiting_since >= self._longest_wait:
                    ready.extend(slicer.rest())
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


def _alike(block: Block, start: int, stop: int) -> int:
    """A batch ends early at an item with other argument names, or whose values come from elsewhere."""
    arguments, literals = block.arguments[start:stop], block.literals[start:stop]
    names, size = arguments[0].keys(), len(arguments)
    if literals.count(literals[0]) == size and set(map(len, arguments)) == {len(names)} == {
        len(set[str]().union(*arguments))
    }:
        return size
    return next(at for at in range(size) if arguments[at].keys() != names or literals[at] != literals[0])
