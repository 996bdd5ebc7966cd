"""
The ledger's rows of one state as pages, kept up to date while the items run.

The indexes are cut into sections, each with pages of its own. A row never changes, so a section whose indexes still
have the same offsets is up to date, and only the others are written again.
"""

from __future__ import annotations

import sys
from array import array
from collections.abc import Sequence
from hashlib import blake2b
from itertools import compress
from typing import Literal, NamedTuple, get_args

from taskiter_runner.core.outcome import State
from taskiter_runner.storage import rows
from taskiter_runner.storage.ledger import Ledger, Places
from taskiter_runner.storage.masking import masked_rows
from taskiter_runner.storage.xcom_access import XComWriter
from taskiter_runner.storage.results.format import Part
from taskiter_runner.storage.results.writer import PartWriter

SECTION_ROWS = 24_000
SECTION_BYTES = 4_000_000

Column = Literal["values", "notes", "inputs"]

_NO_END = sys.maxsize
_ROWS_AT_ONCE = 1000
"""Taken apart, rows need several times their size."""


class _Section(NamedTuple):
    start: int
    stop: int
    digest: bytes
    parts: dict[Column, list[Part]]


class Shelf:
    """For one thread at a time. If a method raises, the sections that it has written serve the next call."""

    def __init__(self, state: State, ledger: Ledger, parcels: XComWriter, *, may_inline: bool) -> None:
        self._state = state
        self._ledger = ledger
        self._parcels = parcels
        self._may_inline = may_inline
        self._sections: list[_Section] = []

    def parts(self, column: Column) -> list[Part]:
        """Complete only after `refresh`."""
        return [part for section in self._sections for part in section.parts[column]]

    def refresh(self, places: Places) -> None:
        self._sections = [each for each in self._sections if self._is_up_to_date(each, places)]
        start = places.window.start
        for section in self._sections.copy():
            self._fill(places, start, section.start)
            start = section.stop
        self._fill(places, start, _NO_END)

    def work_ahead(self) -> None:
        """Write the full sections whose items have all finished. That work is not done twice."""
        places = self._ledger.places
        full = [section for section in self._sections if section.stop != _NO_END]
        self._fill(places, full[-1].stop if full else places.window.start, places.first_without_row(), only_full=True)

    def _is_up_to_date(self, section: _Section, places: Places) -> bool:
        return section.digest == _digest(*places.select(self._state, section.start, section.stop, SECTION_ROWS + 1))

    def _fill(self, places: Places, start: int, stop: int, *, only_full: bool = False) -> None:
        while start < stop:
            indexes, offsets = places.select(self._state, start, stop, SECTION_ROWS)
            is_small = len(indexes) < SECTION_ROWS and self._ledger.end - min(offsets, default=0) < SECTION_BYTES
            if not indexes or (only_full and is_small):
                return
            found = self._ledger.rows_at(offsets, SECTION_BYTES)
            is_full = len(found) == SECTION_ROWS or sum(map(len, found)) > SECTION_BYTES
            if only_full and not is_full:
                return
            del indexes[len(found) :], offsets[len(found) :]
            end = indexes[-1] + 1 if is_full else stop
            is_alone = start == places.window.start and end == _NO_END
            section = _Section(start, end, _digest(indexes, offsets), self._write(indexes, found, is_alone))
            others = [each for each in self._sections if each.stop <= start or each.start >= end]
            self._sections, start = sorted([*others, section], key=lambda each: each.start), end

    def _write(self, indexes: list[int], found: list[str], is_alone: bool) -> dict[Column, list[Part]]:
        writers = {column: PartWriter(self._parcels, for_notes=column == "notes") for column in get_args(Column)}
        for start in range(0, len(indexes), _ROWS_AT_ONCE):
            some = indexes[start : start + _ROWS_AT_ONCE]
            for column, texts in self._columns(found[:_ROWS_AT_ONCE], some).items():
                writers[column].add(list(compress(some, texts)), list(filter(None, texts)))
            del found[:_ROWS_AT_ONCE]
        return {column: writer.finish(may_inline=self._may_inline and is_alone) for column, writer in writers.items()}

    def _columns(self, found: list[str], indexes: list[int]) -> dict[Column, Sequence[str]]:
        """A row that has nothing for a column has an empty text there."""
        columns = rows.columns_of(masked_rows(found), indexes)
        notes = list(map(" ".join, zip(columns.fingerprints, columns.notes, strict=True)))
        for at in compress(range(len(notes)), columns.extras):
            if assets := rows.assets_in(columns.extras[at]):
                notes[at] += f"\t{assets}"
        values = columns.values
        if self._state != "success" or rows.NO_VALUE in values:
            values = ["" if value in rows.MARKS else value for value in values]
        return {"values": values, "notes": notes, "inputs": columns.inputs}


def _digest(indexes: list[int], offsets: list[int]) -> bytes:
    return blake2b(array("q", indexes + offsets), digest_size=16).digest()
