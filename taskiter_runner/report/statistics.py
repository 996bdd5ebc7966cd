"""Counts outcomes in memory that does not grow with the input."""

from __future__ import annotations

import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from taskiter_runner.core.extent import Extent, Selection
from taskiter_runner.core.keys import Key, is_policy_key
from taskiter_runner.core.outcome_block import FAILED, SKIPPED, SUCCESS, OutcomeBlock
from taskiter_runner.report.format import (
    LATENCY_EDGES,
    MAX_CELLS,
    MAX_SLOWEST,
    MAX_STEPS,
    Counts,
    ItemMap,
    TimedItem,
    Timeline,
)
from taskiter_runner.sdk.masking import one_line

_SECONDS = attrgetter("seconds")
_EDGES = [round(edge * 1e6, 3) for edge in LATENCY_EDGES]
"""In microseconds."""


class Statistics:
    """
    The counts, map, timeline, histogram and slowest items of one try. Not thread-safe.

    :param stored: How many outcomes earlier tries have left.
    :param width: Says what the width is now, if it adapts.
    """

    def __init__(self, extent: Extent, stored: int = 0, width: Callable[[], int] | None = None) -> None:
        self._width = width
        size = _cell_size(extent.total)
        self._extent = extent
        self.counts = Counts(unchecked=stored)
        self.map = ItemMap(size, extent.possible.start // size, [], [], [], [])
        self.timeline = Timeline(0.25, [], [], [width()] if width else [])
        self.latency = [0] * len(LATENCY_EDGES)
        self.slowest: list[TimedItem] = []

    def add(self, rows: OutcomeBlock, elapsed: float) -> None:
        """Count the items that had ended ``elapsed`` seconds into the try."""
        cells = self.map
        counts = self._count(
            {SUCCESS: cells.success, SKIPPED: cells.skipped, FAILED: cells.failed}, rows.indexes, rows.states
        )
        self.counts.success += counts[SUCCESS]
        self.counts.skipped += counts[SKIPPED]
        self.counts.failed += counts[FAILED]
        self.counts.retries += sum(filter(None, rows.attempts)) - len(rows)
        self.advance(elapsed)
        self.timeline.ended[-1] += len(rows)
        self.timeline.failed[-1] += counts[FAILED]
        if rows:
            self.timeline.last = round(elapsed, 3)
            self._add_latencies(ordered := sorted(rows.microseconds))  # type: ignore[type-var, arg-type]
            self._add_slowest(rows, ordered)  # type: ignore[arg-type]

    def add_kept(self, indexes: Sequence[int], states: Sequence[int], checked: int) -> None:
        """:param checked: How many unchecked outcomes have been reached, these among them."""
        counts = self._count({SUCCESS: self.map.kept, SKIPPED: self.map.kept, FAILED: self.map.failed}, indexes, states)
        self.counts.kept += (kept := counts[SUCCESS] + counts[SKIPPED])
        self.counts.failed += counts[FAILED]
        self.counts.unchecked -= checked
        self.counts.outdated += max(0, checked - kept)

    def cover(self, indexes: range | Selection) -> None:
        """Extend the map over these indexes. For an input that grows, its cells double whenever it is full."""
        cells = self.map
        layers = (cells.success, cells.kept, cells.skipped, cells.failed)
        while indexes.stop > cells.cell_size * MAX_CELLS:
            cells.cell_size *= 2
            _add_up_pairs(layers)
        for layer in layers if indexes else ():
            layer += [0] * ((indexes.stop - 1) // cells.cell_size + 1 - cells.first - len(layer))

    def advance(self, elapsed: float) -> None:
        """Extend the timeline to ``elapsed``, doubling its step whenever it is full."""
        timeline = self.timeline
        while elapsed >= timeline.step * MAX_STEPS:
            timeline.step *= 2
            _add_up_pairs((timeline.ended, timeline.failed))
            timeline.width = [timeline.width[at : at + 2][-1] for at in range(0, len(timeline.width), 2)]
        for series in (timeline.ended, timeline.failed):
            series += [0] * (int(elapsed / timeline.step) + 1 - len(series))
        if self._width:
            timeline.width += timeline.width[-1:] * (len(timeline.ended) - len(timeline.width))
            timeline.width[-1] = self._width()

    def _count(self, layers: dict[int, list[int]], indexes: Sequence[int], states: Sequence[int]) -> dict[int, int]:
        """Add items to the map's layer for their state, and return how many there are in each."""
        self.cover(self._extent.indexes)
        size, first, counts = self.map.cell_size, self.map.first, {state: states.count(state) for state in layers}
        for state, count in counts.items():
            own = indexes if count == len(indexes) else itertools.compress(indexes, map(state.__eq__, states))
            ordered, start = sorted(own) if count else [], 0
            while start < count:
                stop = bisect_left(ordered, ((cell := ordered[start] // size) + 1) * size, start)
                layers[state][cell - first] += stop - start
                start = stop
        return counts

    def _add_latencies(self, ordered: list[int]) -> None:
        counted, last = 0, len(_EDGES) - 1
        while counted < len(ordered):
            bucket = min(bisect_left(_EDGES, ordered[counted]), last)
            end = len(ordered) if bucket == last else bisect_right(ordered, _EDGES[bucket])
            self.latency[bucket] += end - counted
            counted = end

    def _add_slowest(self, rows: OutcomeBlock, ordered: list[int]) -> None:
        to_beat = self.slowest[-1].seconds * 1e6 if len(self.slowest) == MAX_SLOWEST else -1.0
        if ordered[-1] <= to_beat:
            return
        microseconds = [each or 0 for each in rows.microseconds]
        labels, keys = rows.filled(rows.labels), rows.filled(rows.keys)
        found = [
            TimedItem(rows.indexes[at], name_of(labels[at], keys[at]), microseconds[at] / 1e6, rows.attempts[at] or 1)
            for at in heapq.nlargest(MAX_SLOWEST, range(len(rows)), key=microseconds.__getitem__)
        ]
        self.slowest = heapq.nlargest(MAX_SLOWEST, [*self.slowest, *found], key=_SECONDS)


def name_of(label: str | None, key: Key | None) -> str | None:
    return one_line(label or (key if is_policy_key(key) else None))


def _add_up_pairs(all_series: Sequence[list[int]]) -> None:
    for series in all_series:
        series[:] = [sum(series[at : at + 2]) for at in range(0, len(series), 2)]


def _cell_size(total: int) -> int:
    """Return the least of 1, 2, 5, 10, 20, ... that fits ``total`` items into the map."""
    sizes: Iterator[int] = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return next(size for size in sizes if size * MAX_CELLS >= total)
