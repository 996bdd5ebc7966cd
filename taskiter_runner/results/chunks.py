"""Which values of a mapped upstream to fetch, and the one chunk that is held."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class Chunks:
    """Values as they are stored, before the XCom backend has seen them. Any thread may read."""

    def __init__(self, fetch: Callable[[int, int], list[Any]], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._held: tuple[range, list[Any]] = (range(0), [])
        """The indexes asked for, and what came. Less came only if the sequence ends there."""
        self._fetching = threading.Lock()

    def holds(self, index: int) -> bool:
        return index in self._held[0]

    def stored(self, index: int, *, alone: bool = False) -> Any:
        """Return the value at an index of 0 or more. ``alone`` says that its neighbours won't be wanted."""
        asked, values = self._held
        if index not in asked:
            with self._fetching:
                asked, values = self._held
                if index not in asked:
                    asked = self._around(index, 1 if alone else self._size)
                    values = self._fetch(asked.start, asked.stop)
                    self._held = asked, values
        if index - asked.start >= len(values):
            raise IndexError(index)
        return values[index - asked.start]

    def _around(self, index: int, size: int) -> range:
        if index == self._held[0].start - 1:  # Reading backwards.
            return range(max(0, index - size + 1), index + 1)
        return range(index, index + size)
