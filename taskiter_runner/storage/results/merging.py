"""Reading a part of a spread task's result, whose shares have their rows in between each other's."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from sys import maxsize
from typing import NamedTuple

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.storage import segments
from taskiter_runner.storage.results.format import Link
from taskiter_runner.storage.results.reader import Fetch, Fetched, PartReader


def reader_of(links: list[Link], fetch: Fetch, part: segments.Part) -> PartReader:
    return (MergingReader if len({link.share for link in links}) > 1 else PartReader)(links, fetch, part)


class _Span(NamedTuple):
    """From where a segment begins to where the next of any share does."""

    indexes: range
    shares: list[PartReader]
    before: int
    """How many rows the earlier passes of a loop have."""
    most_before: int
    """With all those of the segments that begin before it."""


class MergingReader(PartReader):
    """It holds one segment of each share, and the rows of one span in index order."""

    def __init__(self, links: list[Link], fetch: Fetch, part: segments.Part) -> None:
        super().__init__(links, fetch, part)
        self._spans: list[_Span] = []
        self._last: tuple[int, Fetched] | None = None
        count = 0
        for _, of_pass in groupby(links, attrgetter("loop_pass")):
            by_share, counts, before = defaultdict(list), Counter[int](), count
            for link in of_pass:
                by_share[link.share].append(link)
            shares = [PartReader(own, fetch, part) for own in by_share.values()]
            for share, own in zip(shares, by_share.values(), strict=True):
                for ordinal, link in enumerate(own):
                    counts[share.first_index(ordinal)] += link.count
            for first, stop in zip(firsts := sorted(counts), [*firsts[1:], maxsize], strict=True):
                self._spans.append(_Span(range(first, stop), shares, before, count))
                count += counts[first]

    def __iter__(self) -> Iterator[OutcomeBlock]:
        """In blocks that are about as large as a segment."""
        for ordinal, span in enumerate(self._spans):
            block = self._rows_of(ordinal).block
            size = max(1, -(-len(block) // len(span.shares)))
            yield from (block.cut(start, start + size) for start in range(0, len(block), size))

    def between(self, indexes: range) -> Iterator[OutcomeBlock]:
        for ordinal in range(max(0, self._span_of(indexes.start)), self._span_of(indexes.stop - 1) + 1):
            block = self._rows_of(ordinal).block
            yield block.cut(bisect_left(block.indexes, indexes.start), bisect_left(block.indexes, indexes.stop))

    def reach(self, index: int, count: int) -> int | None:
        beyond = max(0, self._span_of(index)) + count
        return self._spans[beyond].indexes.start if beyond < len(self._spans) else None

    def held(self, position: int) -> Fetched | None:
        last = self._last
        return last[1] if last is not None and position in last[1].positions else None

    def around(self, position: int) -> Fetched:
        if held := self.held(position):
            return held
        ordinal = bisect_right(self._spans, position, key=attrgetter("most_before")) - 1
        if (last := self._last) is not None and last[1].positions.stop <= position:
            ordinal = max(ordinal, last[0] + 1)
        while position >= (fetched := self._rows_of(ordinal)).positions.stop:
            ordinal += 1
        return fetched

    def find(self, index: int) -> tuple[OutcomeBlock, int] | None:
        if (ordinal := self._span_of(index)) < 0:
            return None
        block = self._rows_of(ordinal).block
        at = bisect_left(block.indexes, index)
        return (block, at) if at < len(block) and block.indexes[at] == index else None

    def _span_of(self, index: int) -> int:
        return bisect_right(self._spans, index, key=attrgetter("indexes.start")) - 1

    def _rows_of(self, ordinal: int) -> Fetched:
        if (last := self._last) is not None and last[0] == ordinal:
            return last[1]
        with self._fetching:
            span, blocks = self._spans[ordinal], []
            start = span.before
            for fetched in filter(None, (share.segment_at(span.indexes.start) for share in span.shares)):
                first, stop = (bisect_left(fetched.block.indexes, at) for at in (span.indexes.start, span.indexes.stop))
                start += fetched.positions.start + first
                blocks += [fetched.block.cut(first, stop)] if first < stop else []
            block = OutcomeBlock.joined(blocks)
            block = block.take(sorted(range(len(block)), key=block.indexes.__getitem__))
            self._last = last = ordinal, Fetched(range(start, start + len(block)), block)
        return last[1]
