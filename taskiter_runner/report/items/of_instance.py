"""The items of one task instance in one try: from its records, and where it lacks those, from its report."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby, takewhile
from operator import attrgetter
from typing import TypeVar

from taskiter_runner.core.outcome import Fault
from taskiter_runner.report.accounts import InstanceRecords, on_a_reader, records_of
from taskiter_runner.report.causes import OTHER
from taskiter_runner.report.format import Failure, Report, UnfinishedItem
from taskiter_runner.report.items.row import Row, row_of
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.rest import Rest
from taskiter_runner.report.tries import InstanceTry
from taskiter_runner.storage.results.entries import Entries, Entry, RecordState
from taskiter_runner.storage.results.format import VERSION, Handle, ResultUnavailable

T = TypeVar("T")

_INDEXES_AT_ONCE = 100_000
"""Where there are no segments to count."""
_NO_RECORDS = Handle(VERSION, "", "", "", 0)


class InstanceItems:
    """For one coroutine at a time."""

    def __init__(self, rest: Rest, one: InstanceTry, report: Report) -> None:
        self.instance = one.instance
        self.report = report
        self.indexes = report.indexes
        self.is_running = report.state == "running" and one.instance["state"] == "running" and one.past is None
        self.unfinished = {item.index: item for item in report.unfinished}
        self._rest = rest
        self._past = one.past
        self._records: InstanceRecords | None = None

    @property
    def has_only_failures(self) -> bool:
        """After a `read`. So it is for an earlier try, and for one that an earlier release ran."""
        return self._records is None

    @property
    def is_behind(self) -> bool:
        """After a `read`: whether items may have ended since its records were stored."""
        return self._records.account.state == "running" if self._records else self.report.state == "running"

    async def read(self, reader: Callable[[Entries], T]) -> T:
        """A running task replaces its segments, so one that has gone is looked for again under its new name."""
        for _ in range(2):
            with suppress(ResultUnavailable):
                return await self._read(reader)
            self._records = None
        return await self._read(reader)

    def may_have(self, state: RecordState | None, indexes: range) -> bool:
        """Say whether it is worth reading for the items in that state among those indexes."""
        if self.indexes.start >= indexes.stop or indexes.start >= self.indexes.stop:
            return False
        counts = {"failed": self.report.counts.failed, "unfinished": self.report.size - self.report.counts.done}
        return self.report.state == "running" or bool(counts.get(state or "", True))

    def reach(self, search: Search, indexes: range, segments: int, entries: Entries) -> int:
        """For a reader. Return the index up to which `scan` takes no more than so many segments of each state."""
        start = max(indexes.start, self.indexes.start)
        stop = entries.reach(range(start, indexes.stop), search.state, segments).stop
        is_from_report = (not self._records or self.is_behind) and self.report.counts.failed > _INDEXES_AT_ONCE
        return min(stop, start + _INDEXES_AT_ONCE) if is_from_report else stop

    def scan(self, entries: Entries, search: Search, indexes: range) -> Iterator[Entry]:
        """For a reader. Yield the entries that may fit, in index order."""
        indexes = range(max(indexes.start, self.indexes.start), min(indexes.stop, self.indexes.stop))
        found: Iterable[Entry] = ()
        if self._records:
            found = entries.between(indexes, search.state, search.may_match if search.words else None)
            found = (entry for entry in found if entry.index in self.indexes) if self.report.own else found
        unfinished = self._still_unfinished(entries, indexes)
        if self._records and not (self.is_behind or unfinished):
            return iter(found)
        merged = heapq.merge(unfinished, found, self._failures(indexes), key=lambda entry: entry.index)
        same = (list(group) for _, group in groupby(merged, key=lambda entry: entry.index))
        return (group[-1] if group[0] == Entry(group[0].index, "unfinished") else group[0] for group in same)

    def entry(self, entries: Entries, index: int) -> Entry | None:
        """For a reader. None if all that is known is that it did not fail."""
        return next(self.scan(entries, Search(), range(index, index + 1)), None)

    def row_of(self, entry: Entry) -> Row:
        row = row_of(entry)
        if self.is_running and entry.state == "unfinished" and (item := self.unfinished.get(entry.index)):
            row.state = "running" if item.is_running else "unfinished" if item.retry_in is None else "retrying"
        return row

    async def _read(self, reader: Callable[[Entries], T]) -> T:
        if self._records is None and self._past is None:
            self._records = await records_of(self._rest, self.instance, self.report.ti_id)
        if self._records:
            return await self._records.read(reader)
        if self._past is None and "failures" in self.report.cut:  # As while it waits for a retry on Airflow 3.4.
            self._past = await self._rest.past_try(self.instance, self.report.try_number)
        return await on_a_reader(lambda: reader(Entries(_NO_RECORDS, lambda *_: None)))

    def _still_unfinished(self, entries: Entries, indexes: range) -> list[Entry]:
        """The records may be later than the report. One of an earlier try no longer stands for an item that runs."""
        named = (item for item in self.report.unfinished if item.index in indexes)
        made, own = attrgetter("run_id", "try_number"), (None, self.report.try_number)
        return [_entry_without_outcome(item) for item in named if made(entries.of(item.index)) != own]

    def _failures(self, indexes: range) -> Iterator[Entry]:
        for index in takewhile(lambda index: index < indexes.stop, self.report.failed_indexes(indexes.start)):
            yield self._described.get(index) or Entry(index, "failed")

    @cached_property
    def _described(self) -> dict[int, Entry]:
        listed = map(self._entry_of, self.report.failures)
        return {entry.index: entry for entry in (*listed, *(self._past.failed_entries() if self._past else ()))}

    def _entry_of(self, failure: Failure) -> Entry:
        cause = next(cause for cause in self.report.causes if cause.id == failure.cause)
        kind, _, message = failure.message.partition(": ")
        fault = Fault(kind, message) if cause.id == OTHER else Fault(cause.type, failure.message, cause.where)
        return Entry(
            failure.index,
            "failed",
            None,
            failure.label,
            None,
            fault,
            None,
            failure.attempts,
            round(failure.seconds * 1e6),
        )


def _entry_without_outcome(item: UnfinishedItem) -> Entry:
    kind, _, message = (item.error or "").partition(": ")
    fault = Fault(kind, message) if kind else None
    return Entry(item.index, "unfinished", item.key, item.label, item.preview, fault, None, item.attempts)
