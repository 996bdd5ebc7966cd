"""
One part of the rows in one state as links in index order, kept up to date while the items run.

The indexes are cut into sections, with one link each. Where a section's rows are exactly those of a segment of the
ledger, it stores the very bytes that the checkpoint has. Elsewhere it gathers its rows into a new one. A row changes
only by masking, so a section whose indexes still have the same rows is up to date. Only the others are written again.
"""

from __future__ import annotations

import sys
from bisect import insort
from itertools import compress, count
from typing import NamedTuple

from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.results import pieces, writer
from taskiter_runner.storage.results.format import Link
from taskiter_runner.storage.row_index import RowIndex
from taskiter_runner.storage.segments import MOST_BYTES, MOST_ROWS, Part
from taskiter_runner.storage.xcom_access import XComWriter

_NO_END = sys.maxsize
_SLACK = 1.5
"""A section may be so much larger than a segment, which it is once a few slow items have joined that."""


class _Section(NamedTuple):
    start: int
    stop: int
    rows: int
    digest: int
    links: list[Link]


class Sections:
    """For one thread at a time. If a method raises, the sections that it has written serve the next call."""

    def __init__(self, state: int, part: Part, ledger: Ledger, xcoms: XComWriter, *, may_inline: bool) -> None:
        self._state = state
        self._part = part
        self._ledger = ledger
        self._xcoms = xcoms
        self._may_inline = may_inline
        self._sections: list[_Section] = []
        self._looked_up_to: int | None = None

    @property
    def links(self) -> list[Link]:
        """Complete only after `refresh`."""
        return [link for section in self._sections for link in section.links]

    @property
    def rows(self) -> int:
        """How many are stored. Any thread may ask."""
        return sum(section.rows for section in self._sections.copy())

    def refresh(self, index: RowIndex) -> None:
        self._sections = [each for each in self._sections if self._is_up_to_date(each, index)]
        start = index.window.start
        for section in self._sections.copy():
            self._fill(index, start, section.start)
            start = section.stop
        self._fill(index, start, _NO_END)

    def work_ahead(self, most_sections: int) -> bool:
        """Write some full sections whose items have all finished, and say whether there may be more."""
        index = self._ledger.index
        start = next((each.stop for each in reversed(self._sections) if each.stop != _NO_END), index.window.start)
        stop = index.first_without_row()
        if stop == self._looked_up_to:
            return False
        has_more = self._fill(index, start, stop, most_sections)
        self._looked_up_to = None if has_more else stop
        return has_more

    def _is_up_to_date(self, section: _Section, index: RowIndex) -> bool:
        return section.digest == self._digest(*index.select(self._state, section.start, section.stop, section.rows + 1))

    def _fill(self, index: RowIndex, start: int, stop: int, most_full: int | None = None) -> bool:
        """:param most_full: If given, only full sections are written, and only so many."""
        ledger, part, most = self._ledger, self._part, int(_SLACK * MOST_ROWS)
        for written in count():
            indexes, rows = index.select(self._state, start, stop, most) if ledger.has(part) else ([], [])
            if not indexes or written == most_full:
                return bool(indexes)
            whole, is_large = ledger.whole_segment(rows, indexes), rows[0] in ledger.large_starts[part]
            size = whole if whole and (is_large or whole == len(rows)) else self._to_gather(rows)
            is_full = size < len(rows) or size == most or (size == whole and is_large)
            if most_full is not None and not is_full:
                break
            del indexes[size:], rows[size:]
            end = indexes[-1] + 1 if is_full else stop
            is_only = start == index.window.start and end == _NO_END
            inline = (pieces.INLINE_BYTES if is_only else pieces.TINY_BYTES) * self._may_inline
            if size == whole:
                links = writer.store(self._xcoms, part, *ledger.encoded(rows[0], part), indexes[0], inline_up_to=inline)
            else:
                block = ledger.gather(rows, [part]).moved_to(indexes)
                links = writer.store_block(self._xcoms, block, part, inline_up_to=inline)
            self._sections = [each for each in self._sections if each.stop <= start or each.start >= end]
            insort(
                self._sections,
                _Section(start, end, size, self._digest(indexes, rows), links),
                key=lambda each: each.start,
            )
            start = end
        return False

    def _to_gather(self, rows: list[int]) -> int:
        """Return how many of the first rows make a section. It ends where a large segment may be taken as it is."""
        starts = compress(count(1), map(self._ledger.large_starts[self._part].__contains__, rows[1:]))
        room = _SLACK * MOST_BYTES * (4 if self._part == "records" else 1)  # Records shrink most when compressed.
        return self._ledger.fitting(rows[: next(starts, len(rows))], [self._part], room)

    def _digest(self, indexes: list[int], rows: list[int]) -> int:
        return hash((self._ledger.masked_copies if self._part in ("records", "inputs") else 0, *indexes, *rows))
