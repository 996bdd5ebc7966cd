"""
The segments of one try in a temporary file, in the order in which they came. Rows are numbered through all of them.

The checkpoint takes all its segments in that order. The result and the records take them as they are where they can,
and gather rows from them where they can't. Whatever leaves here is masked by all the secrets that are known by then.
"""

from __future__ import annotations

import pickle
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from operator import attrgetter

from taskiter_runner.core.extent import Selection
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.sdk.forked import count_of_secrets
from taskiter_runner.storage import segments
from taskiter_runner.storage.masking import masked_block
from taskiter_runner.storage.row_index import RowIndex
from taskiter_runner.storage.segments import COLUMNS, MOST_BYTES, MOST_ROWS, PARTS, Part, Segment
from taskiter_runner.storage.spill_file import SpillFile

_MOST_DECODED = 4
_FEW_ROWS = 100
_WASTED_DECODINGS = 3
"""After so many for a few rows each, as when the input has been shuffled, a part's rows are kept one by one."""


@dataclass(slots=True, eq=False)
class _StoredPart:
    file: SpillFile
    offset: int
    size: int
    count: int
    decoded_size: int
    wasted_decodings: int = 0
    single_rows: array[int] | None = None
    """Their offsets in the scratch file."""
    columns: Sequence[str] = ()
    """Those that the single rows have."""


@dataclass(slots=True)
class _StoredSegment:
    offset: int
    end: int
    rows: range
    hash_of_indexes: int
    secrets: int | None
    """How many were known when it was masked."""
    parts: dict[Part, _StoredPart] = field(default_factory=dict)
    """Those that are not empty."""


class Ledger:
    """One thread at a time adds to it, and any may read."""

    def __init__(self, window: range | Selection) -> None:
        self.file = SpillFile()
        self.index = RowIndex(window)
        self.rows = self.end = 0
        """Its number of rows, and the offset in `file` up to which `segment_at` knows it."""
        self.masked_copies = 0
        """How often a segment has turned out to show a secret that became known after it was added."""
        self.large_starts: dict[Part, set[int]] = {part: set() for part in PARTS}
        """The first rows of the segments in which that part is worth storing as it is."""
        self._segments: list[_StoredSegment] = []
        self._starts: list[int] = []
        self._widest_row = dict.fromkeys(PARTS, 0.0)
        self._decoded: dict[_StoredPart, OutcomeBlock] = {}
        self._reading = threading.RLock()

    def append(self, block: OutcomeBlock) -> range:
        """Return the numbers of its rows. It does not make them any index's."""
        secrets = count_of_secrets()
        return self._add(Segment.of(block if secrets == 0 else masked_block(block)), block.indexes, secrets)

    def restore(self, segment: Segment, indexes: list[int]) -> range:
        """The same for a segment of an earlier try."""
        return self._add(segment, indexes, 0)

    def has(self, part: Part) -> bool:
        return self._widest_row[part] > 0

    def segment_at(self, offset: int) -> tuple[Segment, int]:
        """Return the one that begins there in `file`, and where it ends."""
        stored = self._segments[self._number_at(offset)]
        parts, counts = zip(*[self.encoded(stored.rows.start, part) for part in PARTS], strict=True)
        return Segment(parts, counts), stored.end

    def mask_again(self, start: int, stop: int) -> None:
        """Have `masked_copies` count the segments between two offsets."""
        for segment in self._segments[self._number_at(start) : self._number_at(stop)]:
            with self._reading:
                self._masked(segment)

    def whole_segment(self, rows: list[int], indexes: list[int]) -> int:
        """Return how many of the first rows are exactly those of one segment, at the indexes that it gives them."""
        segment = self._segment_of(rows[0])
        count = len(segment.rows)
        is_whole = rows[:count] == list(segment.rows) and hash(tuple(indexes[:count])) == segment.hash_of_indexes
        return count if is_whole else 0

    def encoded(self, row: int, part: Part) -> tuple[bytes, int]:
        """Return a part of the segment with that row, and how many of its rows have something in it."""
        with self._reading:
            stored = self._masked(self._segment_of(row)).parts.get(part)
        return (stored.file.read(stored.offset, stored.size), stored.count) if stored else (b"", 0)

    def fitting(self, rows: Sequence[int], parts: Collection[Part], most: float) -> int:
        """Return how many of the first rows take about so many bytes, and at least 1."""
        if len(rows) * sum(self._widest_row[part] for part in parts) > most:
            for count, segment in enumerate(map(self._segment_of, rows)):
                sizes = [stored.decoded_size for part, stored in segment.parts.items() if part in parts]
                if (most := most - sum(sizes) / len(segment.rows)) < 0:
                    return max(1, count)
        return len(rows)

    def gather(self, rows: Sequence[int], parts: Collection[Part] = PARTS) -> OutcomeBlock:
        """Return some rows in that order, with the columns of some parts. Only the records have their indexes."""
        ordered, blocks, start = sorted(rows), [], 0
        with self._reading:
            while start < len(ordered):
                segment = self._masked(self._segment_of(ordered[start]))
                stop, first = bisect_left(ordered, segment.rows.stop, start), segment.rows.start
                blocks.append(self._rows_of(segment, [row - first for row in ordered[start:stop]], parts))
                start = stop
            if len(rows) > _FEW_ROWS:  # Only those who come back for a few rows at a time are worth the memory.
                self._decoded.clear()
        block = OutcomeBlock.joined(blocks)
        if ordered == list(rows):
            return block
        position_of = {row: position for position, row in enumerate(ordered)}
        return block.take([position_of[row] for row in rows])

    def in_blocks(self, rows: Sequence[int], parts: Collection[Part]) -> Iterator[tuple[Sequence[int], OutcomeBlock]]:
        """Gather any number of rows in bounded memory."""
        start = 0
        while some := rows[start : start + MOST_ROWS]:
            some = some[: self.fitting(some, parts, 8 * MOST_BYTES)]
            yield some, self.gather(some, parts)
            start += len(some)

    def in_order(self, state: int | None, part: Part, most: int = MOST_ROWS) -> Iterator[OutcomeBlock]:
        """Yield the rows of the indexes that are in a state, or in any, at most so many at a time."""
        start, stop = self.index.window.start, self.index.window.stop
        while (selected := self.index.select(state, start, stop, most))[0]:
            indexes, rows = selected
            count = self.fitting(rows, [part], 8 * MOST_BYTES)
            yield self.gather(rows[:count], [part]).moved_to(indexes[:count])
            start = indexes[count - 1] + 1

    def _add(self, segment: Segment, indexes: list[int], secrets: int | None) -> range:
        offset, rows = self.file.append(pieces := segment.framed()), range(self.rows, self.rows + len(indexes))
        stored = _StoredSegment(offset, self.file.end, rows, hash(tuple(indexes)), secrets)
        self._note_parts(stored, segment, self.file, offset + len(pieces[0]))
        self._segments.append(stored)
        self._starts.append(rows.start)
        self.rows, self.end = rows.stop, stored.end
        return rows

    def _note_parts(self, stored: _StoredSegment, segment: Segment, file: SpillFile, offset: int) -> None:
        for part, data, count in zip(PARTS, segment.parts, segment.counts, strict=True):
            if data:
                stored.parts[part] = _StoredPart(file, offset, len(data), count, size := segments.decoded_size(data))
                self._widest_row[part] = max(self._widest_row[part], size / len(stored.rows))
                if len(stored.rows) >= MOST_ROWS // 3 or size >= MOST_BYTES // 3:
                    self.large_starts[part].add(stored.rows.start)
            offset += len(data)

    def _number_at(self, offset: int) -> int:
        return bisect_left(self._segments, offset, key=attrgetter("offset"))

    def _segment_of(self, row: int) -> _StoredSegment:
        return self._segments[bisect_right(self._starts, row) - 1]

    @cached_property
    def _scratch(self) -> SpillFile:
        return SpillFile()

    def _masked(self, segment: _StoredSegment) -> _StoredSegment:
        """If it shows a secret that has become known since, a masked copy takes its place for readers."""
        if (secrets := count_of_secrets()) is None or secrets != segment.secrets:
            block = self._rows_of(segment, range(len(segment.rows)), PARTS)
            if (masked := masked_block(block)) is not block:
                copy, self.masked_copies = Segment.of(masked), self.masked_copies + 1
                self._note_parts(segment, copy, self._scratch, self._scratch.append(copy.parts))
            segment.secrets = secrets
        return segment

    def _rows_of(self, segment: _StoredSegment, positions: Sequence[int], parts: Collection[Part]) -> OutcomeBlock:
        block = OutcomeBlock([0] * len(positions))
        for part, stored in segment.parts.items():
            if part in parts:
                found = self._rows_in(stored, positions, is_few=len(positions) < len(segment.rows) // 8)
                for name in ("indexes", *COLUMNS[part]):
                    setattr(block, name, getattr(found, name))
        return block

    def _rows_in(self, stored: _StoredPart, positions: Sequence[int], *, is_few: bool) -> OutcomeBlock:
        if is_few and (offsets := stored.single_rows):
            read = self._scratch.read
            rows = [pickle.loads(read(offsets[at], offsets[at + 1] - offsets[at])) for at in positions]
            return OutcomeBlock(**dict(zip(stored.columns, map(list, zip(*rows, strict=True)), strict=True)))
        if (block := self._decoded.pop(stored, None)) is None:
            block = segments.decode(stored.file.read(stored.offset, stored.size))
            stored.wasted_decodings += is_few
            if is_few and stored.wasted_decodings >= _WASTED_DECODINGS:
                self._keep_singly(stored, block)
        if len(block) > 1:
            self._decoded[stored] = block
        if len(self._decoded) > _MOST_DECODED:
            del self._decoded[next(iter(self._decoded))]
        return block.take(positions)

    def _keep_singly(self, stored: _StoredPart, block: OutcomeBlock) -> None:
        """Only this process can reach the scratch file, and so can safely unpickle it."""
        stored.columns = [name for name in block.__struct_fields__ if getattr(block, name)]
        rows = list(map(pickle.dumps, zip(*(getattr(block, name) for name in stored.columns), strict=True)))
        stored.single_rows = array("q", accumulate(map(len, rows), initial=self._scratch.append([b"".join(rows)])))
