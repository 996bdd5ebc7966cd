"""Finding, fetching and checking the parts that a list of links names: a result's values, or some records or inputs."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, compress
from typing import Any, NamedTuple

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.sdk.background import ReadingLock
from taskiter_runner.storage import segments
from taskiter_runner.storage.legacy import results as legacy
from taskiter_runner.storage.results import pieces
from taskiter_runner.storage.results.format import Link, ResultUnavailable

Fetch = Callable[[str, str], Any]
"""From a task id and a key to what is stored there."""


class Fetched(NamedTuple):
    positions: range
    block: OutcomeBlock
    """Only the rows that have something in the part."""


class PartReader:
    """The rows that have something in one part, as one sequence. One segment is held. Any thread may read."""

    def __init__(self, links: list[Link], fetch: Fetch, part: segments.Part) -> None:
        self._links = links
        self._fetch = fetch
        self._part = part
        self._starts = list(accumulate((link.count for link in links), initial=0))
        self._firsts = [link.first for link in links]
        self._held: Fetched | None = None
        self._fetching = ReadingLock()
        self.length = self._starts[-1]

    def __iter__(self) -> Iterator[OutcomeBlock]:
        return (self.around(start).block for start in self._starts[:-1])

    def between(self, indexes: range) -> Iterator[OutcomeBlock]:
        """Yield the rows of some indexes, reading a segment only when it is reached."""
        for ordinal in range(max(0, self._ordinal_of(indexes.start)), self._ordinal_of(indexes.stop - 1) + 1):
            block = self.around(self._starts[ordinal]).block
            yield block.cut(bisect_left(block.indexes, indexes.start), bisect_left(block.indexes, indexes.stop))

    def reach(self, index: int, count: int) -> int | None:
        """Return the first index beyond so many segments from this index on, if there is one."""
        beyond = max(0, self._ordinal_of(index)) + count
        return self.first_index(beyond) if beyond < len(self._links) else None

    def held(self, position: int) -> Fetched | None:
        held = self._held
        return held if held is not None and position in held.positions else None

    def around(self, position: int) -> Fetched:
        """Return the segment that holds a position below `length`, or raise `ResultUnavailable`."""
        if held := self.held(position):
            return held
        with self._fetching:
            self._held = fetched = self.held(position) or self._read(bisect_right(self._starts, position) - 1)
        return fetched

    def at(self, position: int) -> tuple[OutcomeBlock, int]:
        """Return the block with the row at a position, and the row's position in that."""
        positions, block = self.around(position)
        return block, position - positions.start

    def find(self, index: int) -> tuple[OutcomeBlock, int] | None:
        """The same for an index, if it has a row."""
        fetched = self._held
        if fetched is None or not fetched.block.indexes[0] <= index <= fetched.block.indexes[-1]:
            fetched = self.segment_at(index)
        if fetched is None:
            return None
        at = bisect_left(indexes := fetched.block.indexes, index)
        return (fetched.block, at) if at < len(indexes) and indexes[at] == index else None

    def segment_at(self, index: int) -> Fetched | None:
        """Return the last that begins at or before an index."""
        return None if (ordinal := self._ordinal_of(index)) < 0 else self.around(self._starts[ordinal])

    def text_of(self, index: int) -> str | None:
        """Return an index's value or input, still encoded."""
        return None if (found := self.find(index)) is None else getattr(found[0], self._part)[found[1]]

    def texts_at(self, indexes: list[int]) -> list[str | None]:
        """The same for many, in order."""
        found = OutcomeBlock.joined(list(self.between(range(indexes[0], indexes[-1] + 1))))
        texts: list[str | None] = getattr(found, self._part)
        if found.indexes == indexes or not found:
            return texts
        return list(map(dict(zip(found.indexes, texts, strict=True)).get, indexes))

    def texts(self) -> Iterator[tuple[int, str]]:
        for block in self:
            yield from zip(block.indexes, getattr(block, self._part), strict=True)

    def _ordinal_of(self, index: int) -> int:
        """Return that of the last segment that begins at or before an index, or -1."""
        return bisect_right(range(len(self._links)), index, key=self.first_index) - 1

    def first_index(self, ordinal: int) -> int:
        if (first := self._firsts[ordinal]) is None:
            first = self._firsts[ordinal] = self.around(self._starts[ordinal]).block.indexes[0]
        return first

    def _read(self, ordinal: int) -> Fetched:
        link = self._links[ordinal]
        try:
            block = self._block_of(link)
            if self._part != "records" and not all(column := block.filled(getattr(block, self._part))):
                block = block.take(list(compress(range(len(block)), column)))
            if len(block) != link.count:
                raise LookupError("it is damaged")
        except Exception as error:
            raise ResultUnavailable(
                f"page {ordinal} of the result of {link.task_id} can't be read: {error}. "
                f"If {link.task_id} was cleared meanwhile, clear the tasks downstream of it too"
            ) from error
        return Fetched(range(self._starts[ordinal], self._starts[ordinal + 1]), block)

    def _block_of(self, link: Link) -> OutcomeBlock:
        if link.legacy:
            return legacy.block_of(link.legacy, link.name, link.inline or self._fetch(link.task_id, link.name))
        found = (
            [("", link.inline)] if link.inline else ((key, self._fetch(link.task_id, key)) for key in link.xcom_keys())
        )
        return segments.decode(pieces.joined(found))
