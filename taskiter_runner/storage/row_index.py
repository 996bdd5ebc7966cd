"""`RowIndex`: for each index of a try, its state and the number of the ledger's row that stands for it."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import compress, islice

from taskiter_runner.core.outcome_block import STATES

_ONLY = {code: bytes(byte == code for byte in range(256)) for code in STATES}
_ROOM_AHEAD = 16 * 1024


class RowIndex:
    """
    It takes 5 bytes an index, up to the highest so far. One thread writes, and any may read.

    An item may have moved, so the index that is written in its row does not count.

    :param window: The indexes that may get a row.
    """

    def __init__(self, window: range) -> None:
        self.window = window
        self._first = window.start
        self._rows = array("i")
        self._states = bytearray()
        """0 for an index that has no row."""

    def set(self, indexes: Sequence[int], states: Iterable[int], rows: Iterable[int]) -> None:
        own_rows, own_states, first = self._rows, self._states, self._first
        if (highest := max(indexes, default=-1) - first) >= len(own_states):
            more = min(highest + _ROOM_AHEAD, len(self.window)) - len(own_states)
            own_rows += array("i", [0]) * more
            own_states += bytes(more)
        if type(rows) is range and indexes and indexes == list(range(start := indexes[0], start + len(rows))):
            own_rows[start - first : start - first + len(rows)] = array("i", rows)
            own_states[start - first : start - first + len(rows)] = bytes(states)
            return
        for index, state, row in zip(indexes, states, rows, strict=False):
            own_rows[index - first] = row  # First, for a reader's sake.
            own_states[index - first] = state

    def has(self, index: int) -> bool:
        return index - self._first < len(self._states) and self._states[index - self._first] != 0

    def row_of(self, index: int) -> int:
        return self._rows[index - self._first]

    def first_without_row(self) -> int:
        return self._first + (len(self._states) if (at := self._states.find(0)) < 0 else at)

    def select(self, state: int | None, start: int, stop: int, most: int) -> tuple[list[int], list[int]]:
        """Return the first indexes from ``start`` on that are in a state, or in any; and their rows."""
        states = self._states[start - self._first : stop - self._first]
        mask = states if state is None else states.translate(_ONLY[state])
        if (skipped := len(mask) - len(mask.lstrip(b"\0"))) == len(mask):
            return [], []
        mask, start = mask[skipped:].rstrip(b"\0"), start + skipped
        if 0 not in (head := mask[:most]):
            at = start - self._first
            return list(range(start, start + len(head))), self._rows[at : at + len(head)].tolist()
        indexes = list(islice(compress(range(start, stop), mask), most))
        return indexes, list(compress(self._rows[start - self._first : indexes[-1] + 1 - self._first], mask))

    def copy(self) -> RowIndex:
        other = RowIndex(self.window)
        other._rows, other._states = self._rows[:], self._states[:]
        return other
