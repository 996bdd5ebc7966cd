"""Gathering the batches of a step from the items as they reach it. It reads no clock."""

from __future__ import annotations

import threading
from collections.abc import Hashable

from taskiter_runner.core.block import Block, Slice
from taskiter_runner.engine.feed import LONGEST_WAIT, Slicer


class Gatherer:
    """Any thread may use it. Only items of one kind, whose partial arguments are equal, share a batch."""

    def __init__(self, batch_size: int) -> None:
        self._size = batch_size
        self._by_kind: dict[Hashable, Slicer] = {}
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._by_kind)

    def add(self, kind: Hashable, block: Block, now: float) -> list[Slice]:
        """Return the batches that are now full."""
        with self._lock:
            slicer = self._by_kind.get(kind) or self._by_kind.setdefault(kind, Slicer(self._size))
            batches = slicer.add(block, now)
            if not slicer.waiting:
                del self._by_kind[kind]
            return batches

    def indexes(self) -> set[int]:
        """Return those of the items that wait."""
        with self._lock:
            return {index for slicer in self._by_kind.values() for index in slicer.indexes}

    def short_batches(self, now: float, *, can_more_come: bool) -> list[Slice]:
        """For when a slot is free: return those that have nothing to wait for, or have waited long enough."""
        with self._lock:
            due = [
                kind
                for kind, slicer in self._by_kind.items()
                if not can_more_come or now - slicer.waiting_since >= LONGEST_WAIT
            ]
            return [batch for kind in due for batch in self._by_kind.pop(kind).rest()]
