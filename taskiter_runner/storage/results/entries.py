"""A handle's items one by one, with their values still encoded. The command and the tab read it without Airflow."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, repeat
from operator import attrgetter
from typing import Literal, NamedTuple, get_args

from taskiter_runner.core.keys import Key, Origin
from taskiter_runner.core.outcome import Fault, State, StepRow
from taskiter_runner.core.outcome_block import SKIPPED, STATES, STILL_FRESH, UPSTREAM_FAILED, OutcomeBlock
from taskiter_runner.storage.keys import RECORDS_KEY
from taskiter_runner.storage.results.format import Handle
from taskiter_runner.storage.results.merging import reader_of
from taskiter_runner.storage.results.reader import Fetch, PartReader

RecordState = Literal["success", "skipped", "failed", "unfinished"]
RECORD_STATES: tuple[RecordState, ...] = get_args(RecordState)
AnyState = RecordState | Literal["removed"]

_RAREST_FIRST: tuple[State, ...] = ("failed", "skipped", "success")
_COLUMNS = attrgetter(
    *("keys", "labels", "previews", "faults", "tries", "attempts", "microseconds", "ran_at", "flags", "steps"),
    *("reasons", "run_ids"),
)
_STEP_STATES: dict[int, str] = {**STATES, UPSTREAM_FAILED: "upstream_failed"}


@dataclass(frozen=True)
class StepRecord:
    """How one step of an iterated task group has ended for one item."""

    __module__ = "taskiter_runner"  # Stored values name the class by this path.

    state: str
    """``"success"``, ``"skipped"``, ``"failed"`` or ``"upstream_failed"``."""
    attempts: int
    """0 if a trigger rule or a branch has kept it from running."""
    seconds: float
    """How long its last attempt took, or all its calls if it iterates."""
    try_number: int
    error: str | None = None


class Entry(NamedTuple):
    """One item's row, but for its values. What is not known is None."""

    index: int  # type: ignore[assignment]
    state: RecordState
    own_key: Key | None = None
    label: str | None = None
    preview: str | None = None
    fault: Fault | None = None
    try_number: int | None = None
    attempts: int | None = None
    microseconds: int | None = None
    ran_at: int | None = None
    flags: int | None = None
    step_rows: tuple[StepRow, ...] | None = None
    reason: str | None = None
    run_id: str | None = None
    """The Dag run in which it ran, if that is an earlier one."""

    @classmethod
    def at(cls, block: OutcomeBlock, position: int) -> Entry:
        fields = [column[position] if column else None for column in _COLUMNS(block)]
        return cls(block.indexes[position], STATES[block.states[position]], *fields)

    @classmethod
    def all_in(cls, block: OutcomeBlock) -> Iterator[Entry]:
        columns = (column or repeat(None) for column in _COLUMNS(block))
        return map(cls, block.indexes, map(STATES.__getitem__, block.states), *columns)

    @property
    def key(self) -> Key:
        return self.index if self.own_key is None else self.own_key

    @property
    def origin(self) -> Origin:
        return self.key, self.label

    @property
    def seconds(self) -> float | None:
        return None if self.microseconds is None else self.microseconds / 1e6

    @property
    def steps(self) -> dict[str, StepRecord]:
        return {
            row.name: StepRecord(
                _STEP_STATES[row.state],
                row.attempts,
                row.microseconds / 1e6,
                row.try_number,
                None if row.state == SKIPPED else row.error,
            )
            for row in self.step_rows or ()
        }

    @property
    def is_fresh(self) -> bool:
        return self.state != "unfinished" and (self.run_id is None or self.has(STILL_FRESH))

    def has(self, flag: int) -> bool:
        return bool((self.flags or 0) & flag)

    def name_in(self, task: str) -> str:
        names = [f"key {self.key}" if self.key != self.index else None, self.label]
        return f"{task}[{self.index}]" + (f" ({', '.join(filter(None, names))})" if any(names) else "")


class Entries:
    """Any thread may read. In order, that fetches each segment's parts once, and only those that are asked for."""

    def __init__(self, handle: Handle, fetch: Fetch) -> None:
        self.handle = handle
        self.values = reader_of(handle.values, fetch, "values")
        self.inputs = {state: reader_of(links, fetch, "inputs") for state, links in handle.inputs.items()}
        states = [state for state in _RAREST_FIRST if state in handle.records and state != handle.rest]
        self.records: dict[RecordState, PartReader] = {
            state: reader_of(handle.records[state], fetch, "records") for state in states
        }
        self._rest: RecordState = handle.rest

    def count(self, state: RecordState | None) -> int:
        if state is None:
            return self.handle.items
        if state == self._rest:
            return self.handle.items - sum(reader.length for reader in self.records.values())
        return self.records[state].length if state in self.records else 0

    def at(self, state: RecordState | None, position: int) -> Entry:
        """Return the entry at a position below `count`, among those in a state."""
        if state is None:
            return self.of(position)
        if state == self._rest:
            return Entry(self._rest_indexes[position], state)
        return Entry.at(*self.records[state].at(position))

    def of(self, index: int) -> Entry:
        for reader in self.records.values():
            if found := reader.find(index):
                return Entry.at(*found)
        return Entry(index, self._rest)

    def all(self, state: RecordState | None = None) -> Iterator[Entry]:
        if state in self.records:
            return _entries_in(self.records[state])
        return (self.at(state, position) for position in range(self.count(state)))

    def between(
        self, indexes: range, state: RecordState | None, may_match: Callable[[OutcomeBlock], bool] | None = None
    ) -> Iterator[Entry]:
        """
        Yield the entries of some indexes in order, holding one segment of each state.

        :param may_match: Spares making the entries of the blocks that it refuses. Items with no record are left out.
        """
        has_rest = state in (None, self._rest) and not may_match
        following = indexes.start
        by_state = (_entries_in(filter(may_match, each.between(indexes))) for each in self._readers_for(state))
        for entry in heapq.merge(*by_state):
            if has_rest and entry.index > following:
                yield from (Entry(at, self._rest) for at in range(following, entry.index))
            following = entry.index + 1
            if state in (None, entry.state):
                yield entry
        if has_rest:
            yield from (Entry(at, self._rest) for at in range(following, indexes.stop))

    def reach(self, indexes: range, state: RecordState | None, segments: int) -> range:
        """Return as many of the first indexes as `between` can do with so many segments of each state."""
        stops = (reader.reach(indexes.start, segments) for reader in self._readers_for(state))
        return range(indexes.start, min([indexes.stop, *filter(None, stops)]))

    def indexes_of(self, state: RecordState | None, *, fresh: bool) -> array[int]:
        """Return those of the items that have run lately, or of those that an incremental task has not had to run."""
        found = array("i")
        for block in (block for each, reader in self.records.items() if state in (None, each) for block in reader):
            found.extend(compress(block.indexes, map(fresh.__eq__, block.are_fresh())))
        return array("i", sorted(found)) if len(self.records) > 1 else found

    def value_of(self, entry: Entry) -> str | None:
        return self.values.text_of(entry.index) if entry.state == "success" else None

    def input_of(self, entry: Entry) -> str | None:
        has_one = entry.state != "unfinished" and entry.state in self.inputs
        return self.inputs[entry.state].text_of(entry.index) if has_one else None  # type: ignore[index]

    def _readers_for(self, state: RecordState | None) -> list[PartReader]:
        return [reader for each, reader in self.records.items() if state in (None, each, self._rest)]

    @cached_property
    def _rest_indexes(self) -> array[int]:
        has_record = bytearray(self.handle.items)
        for index in (index for reader in self.records.values() for block in reader for index in block.indexes):
            has_record[index] = 1
        return array("i", (index for index, found in enumerate(has_record) if not found))


def _entries_in(blocks: Iterable[OutcomeBlock]) -> Iterator[Entry]:
    return (entry for block in blocks for entry in Entry.all_in(block))


def checked_state(state: object) -> AnyState | None:
    """Return the state that a user has spelt."""
    spelt = state.strip().lower() if isinstance(state, str) else state
    states: tuple[AnyState, ...] = (*RECORD_STATES, "removed")
    for known in states:
        if spelt == known or (spelt, known) in (("succeeded", "success"), ("failure", "failed")):
            return known
    if state is not None:
        raise ValueError(f"state is {state!r}, but must be None or one of {', '.join(map(repr, states))}")
    return None


def selecting(state: object, fresh: object) -> str:
    """Return the key of a reference to some records."""
    if fresh not in (None, True, False):
        raise ValueError(f"fresh is {fresh!r}, but must be True, False or None")
    if (checked := checked_state(state)) == "removed" and fresh is not None:
        raise ValueError('state="removed" gives only what has been removed lately; leave out fresh')
    return f"{RECORDS_KEY}:{checked or ''}" + ("" if fresh is None else ":fresh" if fresh else ":unchanged")


def selected_by(key: str) -> tuple[AnyState | None, bool | None]:
    _, state, fresh, *_ = *key.split(":"), "", ""
    return checked_state(state or None), fresh == "fresh" if fresh else None
