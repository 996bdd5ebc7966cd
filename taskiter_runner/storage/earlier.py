"""
What earlier tries have left, and which of it counts for which item. The rules:

- A row with a key from an ``ItemPolicy.key`` is that key's, and any other is its index's. Of two, the later counts.
- An item gets the row of its key, or failing that, of its index. The row is kept if the fingerprints are the same.
- A failure is kept only if a rerun or a finished try holds it.
- Until its item is reached, a success or a skip is presumed to be kept, at the index that it had.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator

from taskiter_runner.core import fingerprint as fingerprints
from taskiter_runner.core.item import Item, Key, is_policy_key
from taskiter_runner.core.key_table import KeyTable
from taskiter_runner.core.outcome import State
from taskiter_runner.sdk.xcom_keys import check_key
from taskiter_runner.storage import codec, notes, rows
from taskiter_runner.storage.ledger import CODES, Ledger, Places

_STATES: dict[int, State] = {code: state for state, code in CODES.items()}
_SUCCESS, _FAILED = CODES["success"], CODES["failed"]
_CODES_OF_MARKS = {mark: CODES[state] for state, mark in rows.MARK_OF.items()} | {rows.WITHDRAWN: 0}
_HAS_EXTRAS, _IS_SETTLED = 1, 2
_NO_KEY, _TEXT_KEY = -1, -2
_NO_ENTRY = -1


class Earlier:
    """
    An entry takes about 30 bytes, or 45 with a key.

    Restoring and withdrawing come before all else. Then any thread may call `kept_state`, and one at a time the rest.

    :param expected: About how many items there are.
    """

    def __init__(self, ledger: Ledger, expected: int = 0) -> None:
        self.holds_failures_up_to = 0
        """The failures of this try and those before it are kept."""
        self.withdrawals = 0
        """How many rows have taken an outcome back."""
        self._ledger = ledger
        self._window = ledger.places.window
        self._expected = expected
        self._by_key: KeyTable | None = None
        self._by_index = array("i")
        self._offsets, self._fingerprints = array("q"), array("Q")
        self._indexes, self._keys = array("i"), array("i")
        self._codes, self._flags = bytearray(), bytearray()
        self._tries = array("I")

    def __bool__(self) -> bool:
        return bool(self._codes)

    # -- Before the items

    def restore(self, text: str) -> list[Exception]:
        """Take over some rows, and return the errors of those whose values can't be had again."""
        errors, offset = [], self._ledger.end
        self._ledger.write(text)  # First, so that whatever raises, no entry points past the file's end.
        for row in text.split("\n")[:-1]:
            index, fingerprint, value, extras = rows.read(row)
            note, code = notes.decode(rows.note_in(row)), _CODES_OF_MARKS.get(value, _SUCCESS)
            self.withdrawals += not code
            if extras or codec.needs_serde(value):
                try:
                    _check_values(value, extras)
                except Exception as error:
                    errors.append(error)
                    code = 0
            if (entry := self._entry_for(index, note.key)) is not None:
                self._offsets[entry], self._fingerprints[entry], self._indexes[entry] = (
                    offset,
                    fingerprints.parts_of(fingerprint)[1],
                    index,
                )
                self._keys[entry], self._tries[entry] = _key_number(note.key), note.try_number or 0
                self._codes[entry], self._flags[entry] = code, _HAS_EXTRAS * bool(extras)
            offset += len(row) + 1
        return errors

    def withdraw(self, indexes: Iterable[int], keys: Iterable[str], is_for_failure: Callable[[int], bool]) -> None:
        """
        Add rows by which some items run again, in this try and in any that resumes from it.

        :param is_for_failure: Says so for the failures of a try, by its number.
        """
        wanted = set(indexes)  # Whoever chose an item that had no record yet did not know its key.
        chosen = {self._with_key(key) for key in keys} | {e for e, index in enumerate(self._indexes) if index in wanted}
        chosen |= {
            entry for entry, code in enumerate(self._codes) if code == _FAILED and is_for_failure(self._tries[entry])
        }
        self._withdraw(sorted(entry for entry in chosen if entry is not None))

    def withdraw_all(self) -> None:
        self._withdraw(range(len(self._codes)))

    def _withdraw(self, entries: Iterable[int]) -> None:
        for entry in entries:
            key = self.note_of(entry).key if self._keys[entry] == _TEXT_KEY else None
            row = rows.write(self._indexes[entry], fingerprints.NONE, rows.WITHDRAWN, None)
            self.restore(f"{rows.with_note(row, notes.encode([notes.Note(key=key)])[0])}\n")

    # -- For each item

    def kept_state(self, item: Item, fingerprint: int) -> State | None:
        """Return how this very item ended in an earlier try, if that stands."""
        if (entry := self.entry_of(item)) is None:
            return None
        fingerprint = fingerprints.parts_of(fingerprint)[1]
        if fingerprint == fingerprints.NONE or self._fingerprints[entry] != fingerprint:
            self._fingerprints[entry] = fingerprints.NONE
            return None
        if (code := self._codes[entry]) == _FAILED and self._tries[entry] > self.holds_failures_up_to:
            return None
        return _STATES.get(code)

    def entry_of(self, item: Item) -> int | None:
        entry = self._with_key(item.key) if is_policy_key(item.key) else None
        return self._at_index(item.index) if entry is None else entry

    def settle(self, entry: int) -> int | None:
        """Its item has an outcome in this try. Return the index at which it was presumed to be kept, if it was."""
        flags = self._flags[entry]
        self._flags[entry] = flags | _IS_SETTLED
        return None if flags & _IS_SETTLED or self._codes[entry] in (0, _FAILED) else self._indexes[entry]

    def offset_of(self, entry: int) -> int:
        return self._offsets[entry]

    def has_key(self, entry: int, key: Key | None) -> bool:
        """For the entry of an item: say whether its row names it as it is named now."""
        return self._keys[entry] == _key_number(key)

    def note_of(self, entry: int) -> notes.Note:
        return notes.decode(rows.note_in(self.row_of(entry)))

    def row_of(self, entry: int) -> str:
        return self._ledger.row_at(self._offsets[entry])

    def has_extras(self, entry: int) -> bool:
        return bool(self._flags[entry] & _HAS_EXTRAS)

    # -- Of the items that are yet to be reached

    def presumed_indexes(self) -> Iterator[int]:
        return (self._indexes[entry] for entry in self._presumed())

    def with_presumed(self, places: Places, indexes: range) -> Places:
        """Return places in which those of some indexes that have no row have the one that is presumed to be kept."""
        complete = places
        for entry in self._presumed() if places.first_without_row() < indexes.stop else ():
            index = self._indexes[entry]
            if index in indexes and self._fingerprints[entry] != fingerprints.NONE and not places.has(index):
                complete = places.copy() if complete is places else complete
                complete.set([index], [self._codes[entry]], [self._offsets[entry]])
        return complete

    def _presumed(self) -> Iterator[int]:
        pairs = enumerate(zip(self._codes, self._flags, strict=True))
        return (entry for entry, (code, flags) in pairs if code and code != _FAILED and not flags & _IS_SETTLED)

    def _with_key(self, key: str) -> int | None:
        return None if self._by_key is None else self._by_key.get(key)

    def _at_index(self, index: int) -> int | None:
        at = index - self._window.start
        return entry if 0 <= at < len(self._by_index) and (entry := self._by_index[at]) != _NO_ENTRY else None

    def _entry_for(self, index: int, key: Key | None) -> int | None:
        """None for a row that no item of this try can have."""
        new = len(self._codes)
        if is_policy_key(key):
            if self._by_key is None:
                self._by_key = KeyTable(self._expected)
            entry = self._by_key.setdefault(key, new)
        elif index in self._window:
            if (at := index - self._window.start) >= len(self._by_index):
                self._by_index += array("i", [_NO_ENTRY]) * (at + 1024 - len(self._by_index))
            if (entry := self._by_index[at]) == _NO_ENTRY:
                entry = self._by_index[at] = new
        else:
            return None
        if entry == new:
            for column in (self._offsets, self._fingerprints, self._indexes, self._keys, self._tries):
                column.append(0)
            self._codes.append(0)
            self._flags.append(0)
        return entry


def _key_number(key: Key | None) -> int:
    return key if isinstance(key, int) else _NO_KEY if key is None else _TEXT_KEY


def _check_values(value: str, extras: str) -> None:
    pushed = dict(rows.pushed_in(extras))
    for key in pushed:
        check_key(key)  # An earlier release stored such rows, and could then never publish them.
    for text in filter(codec.needs_serde, (value, *pushed.values())):
        codec.decode(text)
