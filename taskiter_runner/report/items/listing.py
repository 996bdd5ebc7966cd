"""A task's items in index order, some at a time. One call does a bounded amount of work, and says where to go on."""

from __future__ import annotations

from collections.abc import AsyncIterator, Container
from functools import partial
from itertools import islice

import msgspec

from taskiter_runner.core.keys import Key
from taskiter_runner.report.items.of_instance import InstanceItems
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.rest import Rest
from taskiter_runner.report.shares import causes_of
from taskiter_runner.report.tries import TaskTry
from taskiter_runner.storage.results.entries import Entries, Entry

_SHARES_AT_ONCE = 5


class Row(msgspec.Struct, kw_only=True):
    index: int
    state: str
    key: Key | None
    label: str | None
    preview: str | None
    error_type: str | None
    error_message: str | None
    attempts: int | None
    seconds: float | None
    try_number: int | None
    """The try in which it ran."""


class Found(msgspec.Struct):
    rows: list[Row]
    next: int | None
    """The index at which to go on, unless there is nothing more."""
    has_only_failures: bool = False
    is_behind: bool = False


def row_of(entry: Entry) -> Row:
    return Row(
        index=entry.index,
        state=entry.state,
        key=entry.own_key,
        label=entry.label,
        preview=entry.preview,
        error_type=entry.fault.type if entry.fault else None,
        error_message=entry.fault.message if entry.fault else None,
        attempts=entry.attempts,
        seconds=entry.seconds,
        try_number=entry.try_number,
    )


class Listing:
    """Between the instances are the indexes of shares that have not reported. Their items are unfinished."""

    def __init__(self, rest: Rest, found: TaskTry) -> None:
        reports = [report for _, report in found.reported]
        self.instances = [InstanceItems(rest, each, report) for each, report in found.reported]
        self.indexes = range(0)
        if reports:
            self.indexes = range(reports[0].total) if found.shares else self.instances[0].indexes
        self._is_earlier = found.is_earlier
        self._causes: Container[str] = {cause.id for cause in causes_of(reports)[0]}

    def instance_of(self, index: int) -> InstanceItems | None:
        return next((items for items in self.instances if index in items.indexes), None)

    async def entry(self, index: int) -> Entry | None:
        """None if there is no such item, or if all that is known is that it did not fail."""
        if items := self.instance_of(index):
            return await items.read(lambda entries: items.entry(entries, index))
        return Entry(index, "unfinished") if index in self.indexes and not self._is_earlier else None

    async def find(self, search: Search, start: int | None, limit: int) -> Found:
        """:param start: None at first, and then a `Found.next`. The item whose index the text spells comes first."""
        found = Found([], max(start or 0, search.indexes.start, self.indexes.start), self._is_earlier)
        if start is None and search.index is not None and (entry := await self.entry(search.index)):
            found.rows.append(row_of(entry))
            return found
        stop, read = min(search.indexes.stop, self.indexes.stop), 0
        while found.next is not None and found.next < stop and len(found.rows) <= limit and read < _SHARES_AT_ONCE:
            room = limit + 1 - len(found.rows)  # One more shows whether there are more.
            if (items := self.instance_of(found.next)) is None:
                entries, end = self._unreported(search, range(found.next, stop), room)
            elif search.state == "failed" and not (items.report.counts.failed or items.report.state == "running"):
                entries, end = [], items.indexes.stop
            else:
                indexes = range(found.next, min(stop, items.indexes.stop))
                entries, end = await items.read(partial(self._some, items, search, indexes, room))
                read += 1 if end == indexes.stop else _SHARES_AT_ONCE
                found.has_only_failures |= items.has_only_failures
                found.is_behind |= items.is_behind and not self._is_earlier
            found.rows += map(row_of, entries)
            found.next = end
        if len(found.rows) > limit:
            found.next = found.rows.pop().index
        elif found.next is not None and found.next >= stop:
            found.next = None
        return found

    async def all(self, search: Search) -> AsyncIterator[list[Row]]:
        start: int | None = 0
        while start is not None:
            found = await self.find(search, start, 5_000)
            yield found.rows
            start = found.next

    def _some(
        self, items: InstanceItems, search: Search, indexes: range, room: int, entries: Entries
    ) -> tuple[list[Entry], int]:
        candidates, end = items.scan(entries, search, indexes)
        fitting = (entry for entry in candidates if search.has_words(entry) and search.admits(entry, self._causes))
        return list(islice((entry for entry in fitting if entry.index != search.index), room)), end

    def _unreported(self, search: Search, indexes: range, room: int) -> tuple[list[Entry], int]:
        later = (items.indexes.start for items in self.instances if items.indexes.start > indexes.start)
        indexes = range(indexes.start, min([indexes.stop, *later]))
        fits = search.state in (None, "unfinished") and not (search.words or search.cause or self._is_earlier)
        return [Entry(index, "unfinished") for index in indexes[:room] if fits], indexes.stop
