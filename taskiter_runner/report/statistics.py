"""Counts outcomes in memory that does not grow with the input."""

from __future__ import annotations

import copy
import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

import msgspec

from taskiter_runner.core.extent import Extent
from taskiter_runner.core.outcome import Outcome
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


class Statistics:
    """
    The counts, map, timeline, histogram and slowest items of one try. Not thread-safe.

    :param presumed: The indexes at which earlier tries have left an outcome, whose items are yet to be reached.
    :param width: Says what the width is now, if it adapts.
    """

    def __init__(self, extent: Extent, presumed: Iterable[int] = (), width: Callable[[], int] | None = None) -> None:
        self._width = width
        self._presumed = Counter[int]()
        self._grain = _cell_size(extent.total) if extent.is_known else 1024
        self._presumed.update(index // self._grain for index in presumed)
        size = _cell_size(extent.total)
        self._extent = extent
        self.counts = Counts()
        self.map = ItemMap(size, extent.possible.start // size, [], [], [], [])
        self.timeline = Timeline(0.25, [], [], [width()] if width else [])
        self.latency = [0] * len(LATENCY_EDGES)
        self.slowest: list[TimedItem] = []

    def add(self, batch: Sequence[Outcome], elapsed: float) -> list[Outcome]:
        """Count a batch that arrived ``elapsed`` seconds into the try, and return its failed outcomes."""
        self.cover(self._extent.indexes)
        cells, size, first = self.map, self.map.cell_size, self.map.first
        success = cells.success
        seconds: list[float] = []
        failed: list[Outcome] = []
        held: list[Outcome] = []
        skipped = attempts = 0
        for outcome in batch:  # The only code of the report that runs for every item.
            cell = outcome.index // size - first
            if outcome.kept:
                (cells.failed if outcome.state == "failed" else cells.kept)[cell] += 1
                held += [outcome] if outcome.state == "failed" else []
                continue
            seconds.append(outcome.seconds)
            attempts += outcome.attempts
            if outcome.state == "success":
                success[cell] += 1
            elif outcome.state == "skipped":
                cells.skipped[cell] += 1
                skipped += 1
            else:
                cells.failed[cell] += 1
                failed.append(outcome)

        self.counts.success += len(seconds) - skipped - len(failed)
        self.counts.kept += len(batch) - len(seconds) - len(held)
        self.counts.skipped += skipped
        self.counts.failed += len(failed) + len(held)
        self.counts.retries += attempts - len(seconds)
        self.advance(elapsed)
        self.timeline.ended[-1] += len(seconds)
        self.timeline.failed[-1] += len(failed)
        if seconds:
            seconds.sort()
            self._add_latencies(seconds)
            self._add_slowest(batch, seconds)
        return failed + held

    def settle(self, indexes: Iterable[int]) -> None:
        """The items that were presumed to be kept at these indexes have been reached."""
        self._presumed.subtract(Counter(index // self._grain for index in indexes))

    @property
    def presumed(self) -> int:
        return self._presumed.total()

    def with_presumed(self, indexes: range) -> tuple[Counts, ItemMap]:
        """Return copies in which the presumed items count as kept, as far as there is room for them."""
        counts, cells = copy.copy(self.counts), msgspec.convert(msgspec.to_builtins(self.map), ItemMap)
        counts.kept += min(self.presumed, len(indexes) - counts.done)
        size = cells.cell_size
        for grain, count in self._presumed.items():
            for at in range(grain * self._grain // size, -(-(grain + 1) * self._grain // size)):
                if 0 <= (cell := at - cells.first) < len(cells.kept):
                    room = min(indexes.stop, (at + 1) * size) - max(indexes.start, at * size)
                    done = cells.success[cell] + cells.kept[cell] + cells.skipped[cell] + cells.failed[cell]
                    cells.kept[cell] += (shown := min(count, room - done))
                    count -= shown
        return counts, cells

    def cover(self, indexes: range) -> None:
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

    def _add_latencies(self, ordered: list[float]) -> None:
        counted, last = 0, len(LATENCY_EDGES) - 1
        while counted < len(ordered):
            bucket = min(bisect_left(LATENCY_EDGES, ordered[counted]), last)
            end = len(ordered) if bucket == last else bisect_right(ordered, LATENCY_EDGES[bucket])
            self.latency[bucket] += end - counted
            counted = end

    def _add_slowest(self, batch: Sequence[Outcome], ordered: list[float]) -> None:
        to_beat = self.slowest[-1].seconds if len(self.slowest) == MAX_SLOWEST else -1.0
        if ordered[-1] <= to_beat:
            return
        least = max(to_beat, ordered[-MAX_SLOWEST:][0])
        candidates = [outcome for outcome in batch if outcome.seconds >= least and not outcome.kept]
        ranked: list[TimedItem | Outcome] = heapq.nlargest(MAX_SLOWEST, [*self.slowest, *candidates], key=_SECONDS)
        self.slowest = [
            one if isinstance(one, TimedItem) else TimedItem(one.index, one_line(one.label), one.seconds, one.attempts)
            for one in ranked
        ]


def _add_up_pairs(all_series: Sequence[list[int]]) -> None:
    for series in all_series:
        series[:] = [sum(series[at : at + 2]) for at in range(0, len(series), 2)]


def _cell_size(total: int) -> int:
    """Return the least of 1, 2, 5, 10, 20, ... that fits ``total`` items into the map."""
    sizes: Iterator[int] = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return next(size for size in sizes if size * MAX_CELLS >= total)
