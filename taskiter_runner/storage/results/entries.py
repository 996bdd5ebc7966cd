"""A handle's items one by one, with their values still encoded. The command and the tab read it without Airflow."""

from __future__ import annotations

import heapq
import json
from array import array
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import repeat
from typing import Literal, NamedTuple, get_args

from taskiter_runner.core.item import Key, Origin
from taskiter_runner.core.outcome import Fault, State
from taskiter_runner.storage import notes
from taskiter_runner.storage.results.format import Handle
from taskiter_runner.storage.results.pages import Fetch, Pages

RecordState = Literal["success", "skipped", "failed", "unfinished"]
RECORD_STATES: tuple[RecordState, ...] = get_args(RecordState)

_RAREST_FIRST: tuple[State, ...] = ("failed", "skipped", "success")


class Entry(NamedTuple):
    index: int  # type: ignore[assignment]
    state: RecordState
    note: notes.Note
    fingerprint: str = "0"
    assets: str = ""

    @property
    def key(self) -> Key:
        return self.index if self.note.key is None else self.note.key

    @property
    def origin(self) -> Origin:
        return self.key, self.note.label

    def name_in(self, task: str) -> str:
        names = [f"key {self.key}" if self.key != self.index else None, self.note.label]
        return f"{task}[{self.index}]" + (f" ({', '.join(filter(None, names))})" if any(names) else "")


class Entries:
    """
    Any thread may read. In order, that takes one request for each page of the columns that are asked for.

    A handle without notes knows only its values and its failures. The other items were skipped.
    """

    def __init__(self, handle: Handle, fetch: Fetch) -> None:
        self.handle = handle
        self.values = Pages(handle.parts, fetch)
        self._inputs = {state: Pages(parts, fetch) for state, parts in handle.inputs.items()}
        self._rest: RecordState = "skipped" if handle.notes is None else "unfinished"
        self._notes: dict[RecordState, Pages]
        if handle.notes is None:
            self._notes = {"failed": Pages(handle.failures, fetch), "success": self.values}
        else:
            self._notes = {state: Pages(handle.notes[state], fetch) for state in _RAREST_FIRST if state in handle.notes}

    def count(self, state: RecordState | None) -> int:
        if state is None:
            return self.handle.items
        if state == self._rest:
            return self.handle.items - sum(pages.length for pages in self._notes.values())
        return self._notes[state].length if state in self._notes else 0

    def at(self, state: RecordState | None, position: int) -> Entry:
        """Return the entry at a position below `count`, among those in a state."""
        if state is None:
            return self.of(position)
        if state == self._rest:
            return Entry(self._rest_indexes[position], state, notes.Note())
        return self._entry(state, *self._notes[state].at(position))

    def of(self, index: int) -> Entry:
        for state, pages in self._notes.items():
            if (line := pages.find(index)) is not None:
                return self._entry(state, index, line)
        return Entry(index, self._rest, notes.Note())

    def all(self, state: RecordState | None = None) -> Iterator[Entry]:
        if state in self._notes:
            return (self._entry(state, index, line) for index, line in self._notes[state].items())
        return (self.at(state, position) for position in range(self.count(state)))

    def between(
        self, indexes: range, state: RecordState | None, may_match: Callable[[str], bool] | None = None
    ) -> Iterator[Entry]:
        """
        Yield the entries of some indexes in order, holding one page of each state.

        :param may_match: Sees one note or many as stored, which spares decoding them. Items with none are left out.
        """
        has_rest = state in (None, self._rest) and not may_match
        following = indexes.start
        columns = self._columns_for(state).items()
        lines = [zip(pages.between(indexes, may_match), repeat(each)) for each, pages in columns]
        for (index, line), each in heapq.merge(*lines):
            if has_rest and index > following:
                yield from (Entry(at, self._rest, notes.Note()) for at in range(following, index))
            following = index + 1
            if state in (None, each):
                yield self._entry(each, index, line)
        if has_rest:
            yield from (Entry(at, self._rest, notes.Note()) for at in range(following, indexes.stop))

    def reach(self, indexes: range, state: RecordState | None, pages: int) -> range:
        """Return as many of the first indexes as `between` can do with so many pages of each state."""
        stops = (column.reach(indexes.start, pages) for column in self._columns_for(state).values())
        return range(indexes.start, min([indexes.stop, *filter(None, stops)]))

    def value_of(self, entry: Entry) -> str | None:
        return self.values.find(entry.index) if entry.state == "success" else None

    def input_of(self, entry: Entry) -> str | None:
        return (
            None
            if entry.state == "unfinished" or entry.state not in self._inputs
            else self._inputs[entry.state].find(entry.index)
        )

    def _columns_for(self, state: RecordState | None) -> dict[RecordState, Pages]:
        return {each: pages for each, pages in self._notes.items() if state in (None, each, self._rest)}

    def _entry(self, state: RecordState, index: int, line: str) -> Entry:
        if self.handle.notes is not None:
            fingerprint, _, rest = line.partition(" ")
            note, _, assets = rest.partition("\t")
            return Entry(index, state, notes.decode(note), fingerprint, assets)
        if state == "success":
            return Entry(index, state, notes.Note())
        label, error = json.loads(line)
        kind, _, message = error.partition(": ")
        return Entry(index, state, notes.Note(label=label, fault=Fault(kind, message)))

    @cached_property
    def _rest_indexes(self) -> array[int]:
        is_noted = bytearray(self.handle.items)
        for pages in self._notes.values():
            for first, count in (run for lines in pages for run in lines.page.runs):
                is_noted[first : first + count] = b"\1" * count
        return array("i", (index for index, noted in enumerate(is_noted) if not noted))


def checked_state(state: object) -> RecordState | None:
    """Return the state that a user has spelt."""
    spelt = state.strip().lower() if isinstance(state, str) else state
    for known in RECORD_STATES:
        if spelt == known or (spelt, known) in (("succeeded", "success"), ("failure", "failed")):
            return known
    if state is not None:
        raise ValueError(f"state is {state!r}, but must be None or one of {', '.join(map(repr, RECORD_STATES))}")
    return None
