"""A task's items in index order, some at a time. One call does a bounded amount of work, and says where to go on."""

from __future__ import annotations

import asyncio
import heapq
import re
from collections.abc import AsyncIterator, Iterator
from functools import cached_property, partial
from itertools import islice
from operator import attrgetter

import msgspec

from taskiter_runner.core.extent import Selection
from taskiter_runner.core.outcome import Fault
from taskiter_runner.report.causes import ids_of
from taskiter_runner.report.items.of_instance import InstanceItems
from taskiter_runner.report.items.row import Row, row_of
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.rest import Rest
from taskiter_runner.report.shares import causes_of
from taskiter_runner.report.tries import TaskTry
from taskiter_runner.storage.results.entries import Entries, Entry

SEGMENTS_AT_ONCE = 10
_SHARES_AT_ONCE = 5
"""Where they follow each other. Those that have their items in between each other's are all read."""
_INDEX = attrgetter("index")


class Found(msgspec.Struct):
    """What is in one stretch of the indexes."""

    rows: list[Row] = []
    first: list[Row] = []
    """The item whose key or index the text spells. It is in no stretch's `rows`."""
    matches: int = 0
    """If they were counted."""
    more: int | None = None
    """The index of the first match for which there was no room."""
    next: int | None = None
    """Where the next stretch begins, unless this is the last."""
    has_only_failures: bool = False
    is_behind: bool = False


class Listing:
    """The indexes that no instance has are those of shares that have not reported. Their items are unfinished."""

    def __init__(self, rest: Rest, found: TaskTry) -> None:
        reports = [report for _, report in found.reported]
        self.instances = [InstanceItems(rest, each, report) for each, report in found.reported]
        self.indexes: range | Selection = range(0)
        if reports:
            self.indexes = range(reports[0].total) if found.shares else self.instances[0].indexes
        self._is_earlier = found.is_earlier
        causes, renamed = causes_of(reports)
        self._causes = {cause.id for cause in causes}
        self._listed = {one.index: renamed.get(one.cause, one.cause) for each in reports for one in each.failures}

    def instance_of(self, index: int) -> InstanceItems | None:
        return next((items for items in self.instances if index in items.indexes), None)

    async def entry(self, index: int) -> Entry | None:
        """None if there is no such item, or if all that is known is that it did not fail."""
        if items := self.instance_of(index):
            return await items.read(lambda entries: items.entry(entries, index))
        return Entry(index, "unfinished") if index in self.indexes and not self._is_earlier else None

    async def find(self, search: Search, start: int | None, limit: int, *, counts: bool = False) -> Found:
        """
        :param start: None at first, and then a `Found.more` or a `Found.next`.
        :param counts: Whether to go through the whole stretch, to count the matches and to find a key.
        """
        stop = min(search.indexes.stop, self.indexes.stop)
        stretch = range(max(start or 0, search.indexes.start, self.indexes.start), stop)
        if start is None and search.index is not None and (entry := await self.entry(search.index)):
            items = self.instance_of(entry.index)
            row = items.row_of(entry) if items else row_of(entry)
            return Found([], [row], 1, None, stretch.start, self._is_earlier)
        instances, stretch = await self._within_reach(search, stretch)
        scans = (each.read(partial(self._some, each, search, stretch, limit + 1, counts)) for each in instances)
        parts = [*await asyncio.gather(*scans), self._unreported(search, stretch, limit + 1, counts)]
        rows = list(islice(heapq.merge(*(part.rows for part in parts), key=_INDEX), limit + 1))
        return Found(
            rows[:limit],
            [row for part in parts for row in part.first],
            sum(part.matches for part in parts),
            rows[limit].index if len(rows) > limit else None,
            stretch.stop if stretch.stop < stop else None,
            self._is_earlier or any(each.has_only_failures for each in instances),
            not self._is_earlier and any(each.is_behind for each in instances),
        )

    async def all(self, search: Search) -> AsyncIterator[list[Row]]:
        start: int | None = 0
        while start is not None:
            found = await self.find(search, start, 5_000)
            yield [*found.first, *found.rows]
            start = found.next if found.more is None else found.more

    async def _within_reach(self, search: Search, indexes: range) -> tuple[list[InstanceItems], range]:
        """Return the first of some indexes, as many as take a bounded effort, and the instances that have them."""
        instances = [each for each in self.instances if each.may_have(search.state, indexes)]
        if later := [each.indexes.start for each in instances[_SHARES_AT_ONCE:] if each.indexes.start > indexes.start]:
            indexes = range(indexes.start, later[0])
            instances = [each for each in instances if each.indexes.start < indexes.stop]
        segments = max(2, SEGMENTS_AT_ONCE // (len(instances) or 1))
        stops = await asyncio.gather(*(each.read(partial(each.reach, search, indexes, segments)) for each in instances))
        return instances, range(indexes.start, min([indexes.stop, *stops]))

    def _some(
        self, items: InstanceItems, search: Search, indexes: range, room: int, counts: bool, entries: Entries
    ) -> Found:
        found = Found()
        for entry in items.scan(entries, search, indexes):
            if entry.index == search.index or not (search.has_words(entry) and search.admits(entry, self._cause_of)):
                continue
            found.matches += 1
            if search.is_key_of(entry):
                found.first.append(items.row_of(entry))
            elif len(found.rows) < room:
                found.rows.append(items.row_of(entry))
            if len(found.rows) == room and not counts:
                break
        return found

    def _cause_of(self, index: int, fault: Fault) -> str:
        """The release that wrote the report may have told causes apart in another way."""
        return self._listed.get(index) or ids_of(fault).among(self._causes)

    def _unreported(self, search: Search, indexes: range, room: int, counts: bool) -> Found:
        fits = search.state in (None, "unfinished") and not (search.words or search.cause or search.step)
        if (
            not fits
            or search.has_run is not None
            or self._is_earlier
            or sum(len(each.indexes) for each in self.instances) >= len(self.indexes)
        ):
            return Found()
        gaps: Iterator[re.Match[bytes]] = re.compile(b"\0").finditer(self._reported, indexes.start, indexes.stop)
        rows = [row_of(Entry(gap.start(), "unfinished")) for gap in islice(gaps, room)]
        return Found(rows, matches=self._reported.count(0, indexes.start, indexes.stop) if counts else 0)

    @cached_property
    def _reported(self) -> bytes:
        """A byte for each index, which is 1 if some instance has it."""
        bits = 0
        for own in (each.indexes for each in self.instances):
            mask = own.mask if isinstance(own, Selection) else b"\1" * len(own)
            bits |= int.from_bytes(mask, "little") << 8 * own.start
        return bits.to_bytes(self.indexes.stop, "little")
