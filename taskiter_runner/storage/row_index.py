"""`RowIndex`: for each index of a try, its state and the number of the ledger's row that stands for it."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import compress

from taskiter_runner.core.extent import Selection
from taskiter_runner.core.outcome_block import STATES

_ONLY = {code: bytes(byte == code for byte in range(256)) for code in STATES}
_ROOM_AHEAD = _LOOKED_AT_ONCE = 16 * 1024


class RowIndex:
    """
    It takes 5 bytes an index, up to the highest so far. One thread writes, and any may read.

    An item may have moved, so the index that is written in its row does not count.

    :param window: The indexes that may get a row.
    """

    def __init__(self, window: range | Selection) -> None:
        self.window = window
        self._first = window.start
        self._rows = array("i")
        self._states = bytearray()
        """0 for an index that has no row."""
        self._filled = 0
        """For a `Selection`, up to where all its indexes are known to have one."""

    def set(self, indexes: Sequence[int], states: Iterable[int], rows: Iterable[int]) -> None:
        own_rows, own_states, first = self._rows, self._states, self._first
        if (highest := max(indexes, default=-1) - first) >= len(own_states):
            more = min(highest + _ROOM_AHEAD, self.window.stop - first) - len(own_states)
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
        if isinstance(self.window, Selection):
            mask, at = self.window.mask, self._filled
            while (at := mask.find(1, at)) >= 0 and self.has(at):
                self._filled = at = len(self._states) if (gap := self._states.find(0, at)) < 0 else gap
            return self.window.stop if at < 0 else at
        return self._first + (len(self._states) if (at := self._states.find(0)) < 0 else at)

    def select(self, state: int | None, start: int, stop: int, most: int) -> tuple[list[int], list[int]]:
        """Return the first indexes from ``start`` on that are in a state, or in any; and their rows."""
        indexes: list[int] = []
        rows: list[int] = []
        at, end = start - self._first, min(stop - self._first, len(self._states))
        while at < end and len(rows) < most and (state is None or (at := self._states.find(state, at, end)) >= 0):
            states = self._states[at : min(end, at + most - len(rows) + _LOOKED_AT_ONCE * bool(rows))]
            mask, these = states if state is None else states.translate(_ONLY[state]), slice(at, at + len(states))
            found: Iterable[Iterable[int]] = range(self._first + at, self._first + these.stop), self._rows[these]
            for column, own in zip((indexes, rows), found, strict=True):
                column += compress(own, mask) if 0 in mask else own
            at = these.stop
        del indexes[most:], rows[most:]
        return indexes, rows

    def copy(self) -> RowIndex:
        other = RowIndex(self.window)
        other._rows, other._states = self._rows[:], self._states[:]
        return other
