"""
What earlier tries have left, and which of it counts for which item. The rules:

- A row with a key from an ``ItemPolicy.key`` is that key's, and any other is its index's. Of two, the later counts.
- An item gets the row of its key, or failing that, of its index. The row is kept if the fingerprints are the same.
- A failure is kept only if a rerun or a finished try holds it, and a success only if no resource has lost its work.
- What a batch's call has pushed, and its callback, are in one item's row. Its items are kept together or not at all.
- Until its item is reached, a success or a skip is presumed to be kept, at the index that it had.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from taskiter_runner.core import fingerprint as fingerprints
from taskiter_runner.core.item import Item, Key, identity_of, is_policy_key
from taskiter_runner.core.key_table import KeyTable
from taskiter_runner.core.outcome import State
from taskiter_runner.sdk.xcom_keys import check_key
from taskiter_runner.storage import codec, notes, rows
from taskiter_runner.storage.ledger import CODES, Ledger, Places

_STATES: dict[int, State] = {code: state for state, code in CODES.items()}
_SUCCESS, _FAILED = CODES["success"], CODES["failed"]
_CODES_OF_MARKS = {mark: CODES[state] for state, mark in rows.MARK_OF.items()} | {rows.WITHDRAWN: 0, rows.UNFINISHED: 0}
_HAS_EXTRAS, _HAS_PUSHES, _OWES_CALLBACK, _HAS_FINISHED, _IS_SETTLED, _IS_DISPLACED = (1 << bit for bit in range(6))
_NO_KEY, _TEXT_KEY = -1, -2
_NO_ENTRY = _NO_CALL = -1


class Call(NamedTuple):
    """A batch's call, by its try and the index of the item whose row has what it pushed."""

    try_number: int
    holder: int
    size: int


class Known(NamedTuple):
    """An item of an earlier try."""

    entry: int
    index: int  # type: ignore[assignment]
    try_number: int
    of_arguments: int
    is_plain: bool
    """Whether its arguments are all that its fingerprint covers."""
    is_keyed: bool
    has_finished: bool
    """Whether it has succeeded or skipped, even if that no longer counts."""
    is_done: bool
    """Whether it counts."""
    is_skipped: bool


class Earlier:
    """
    An entry takes about 45 bytes, or 60 with a key.

    Restoring and withdrawing come before all else. Then any thread may call `kept_state`, and one at a time the rest.

    :param expected: About how many items there are.
    :param is_batched: Whether this try has batches, without which the items of a call can't be kept together.
    :param has_outputs: Whether items push XComs through ``multiple_outputs``, which are their own even in a batch.
    """

    def __init__(
        self, ledger: Ledger, expected: int = 0, *, is_batched: bool = False, has_outputs: bool = False
    ) -> None:
        self.holds_failures_up_to = 0
        """The failures of this try and those before it are kept."""
        self.withdrawals = 0
        """How many rows have taken an outcome back."""
        self._ledger = ledger
        self._window = ledger.places.window
        self._expected = expected
        self._is_batched, self._has_outputs = is_batched, has_outputs
        self._unflushed: Collection[int] = ()
        self._voided: Collection[int] = ()
        self._lost: set[int] = set()
        """The entries whose work a resource may have lost."""
        self._restarts: Counter[int] = Counter()
        self._by_key: KeyTable | None = None
        self._by_index = array("i")
        self._offsets, self._fingerprints, self._of_arguments = array("q"), array("Q"), array("Q")
        self._indexes, self._keys, self._call_numbers = array("i"), array("i"), array("i")
        self._codes, self._flags = bytearray(), bytearray()
        self._tries = array("I")
        self._calls: dict[Call, int] = {}
        self._holders = array("i")
        """By a call's number, the entry whose row has what it pushed."""
        self._numbered: list[Call] = []

    def __len__(self) -> int:
        return len(self._codes)

    # -- Before the items

    def distrust(self, *, unflushed: Collection[int], voided: Collection[int]) -> None:
        """Before any row: name the tries, as the checkpoint's header does."""
        self._unflushed, self._voided = unflushed, voided

    def restore(self, text: str) -> list[Exception]:
        """Take over some rows, and return the errors of those whose values can't be had again."""
        errors, offset = [], self._ledger.end
        self._ledger.write(text)  # First, so that whatever raises, no entry points past the file's end.
        for row in text.split("\n")[:-1]:
            try:
                self._restore(row, offset)
            except _Unreadable as error:
                errors.append(error.args[0])
            offset += len(row) + 1
        return errors

    @property
    def has_unflushed(self) -> bool:
        return bool(self._lost)

    def is_owed_through_no_fault(self, entry: int) -> bool:
        """For an item that has to run: say whether it had finished, and nobody has taken that back."""
        return entry in self._lost or self._codes[entry] not in (0, _FAILED)

    def has_pushes_of_unknown_calls(self) -> bool:
        """Say whether batches would now split up items that may have shared a call, as under an earlier release."""
        if not self._is_batched or self._has_outputs:
            return False
        entries = zip(self._flags, self._codes, self._call_numbers, strict=True)
        return any(flags & _HAS_PUSHES and code and call == _NO_CALL for flags, code, call in entries)

    def withdraw(
        self, indexes: Iterable[int], keys: Iterable[str], is_for_failure: Callable[[int], bool], try_number: int
    ) -> None:
        """
        Add rows by which some items run again, in this try and in any that resumes from it.

        :param is_for_failure: Says so for the failures of a try, by its number.
        """
        wanted = set(indexes)  # Whoever chose an item that had no record yet did not know its key.
        chosen = {self._with_key(key) for key in keys} | {e for e, index in enumerate(self._indexes) if index in wanted}
        chosen |= {
            entry for entry, code in enumerate(self._codes) if code == _FAILED and is_for_failure(self._tries[entry])
        }
        self._withdraw(sorted(entry for entry in chosen if entry is not None), try_number)

    def withdraw_all(self, try_number: int) -> None:
        self._withdraw(range(len(self._codes)), try_number)

    def _withdraw(self, entries: Iterable[int], try_number: int) -> None:
        """The row keeps what is needed to run the item without its source."""
        for entry in (entry for entry in entries if not self._flags[entry] & _IS_DISPLACED):
            before = self.row_of(entry)
            note = notes.decode(rows.note_in(before))
            note.call, note.owes = None, None
            if self._flags[entry] & _HAS_FINISHED and self._codes[entry]:  # One that a clear has dropped stays so.
                note.try_number, note.attempts = try_number, 1
            row = rows.write(self._indexes[entry], rows.read(before)[1], rows.WITHDRAWN, None)
            self.restore(f"{rows.with_note(rows.with_ending_of(before, row), notes.encode([note])[0])}\n")

    def _restore(self, row: str, offset: int) -> None:
        index, fingerprint, value, extras = rows.read(row)
        note, code = notes.decode(rows.note_in(row)), _CODES_OF_MARKS.get(value, _SUCCESS)
        of_arguments, whole = fingerprints.parts_of(fingerprint)
        self.withdrawals += value == rows.WITHDRAWN
        if value == rows.CALLED_BACK:
            entry = self._with_key(note.key) if is_policy_key(note.key) else self._at_index(index)
            if entry is not None:
                self._flags[entry] &= ~_OWES_CALLBACK
            return
        if (entry := self._entry_for(index, note.key, of_arguments)) is None:
            return
        number, owes = note.try_number or 0, note.owes or ()
        has_finished = code != _FAILED if code else note.fault is None and note.attempts is not None
        flags = _HAS_FINISHED * has_finished + _OWES_CALLBACK * ("callback" in owes)
        if extras:
            flags += _HAS_EXTRAS + _HAS_PUSHES * any(rows.pushed_in(extras))
        self._lost.discard(entry)
        if code and has_finished and (number in self._voided or ("flush" in owes and number in self._unflushed)):
            self._lost.add(entry)
            code = 0
        if not code and value != rows.UNFINISHED:
            self._restarts[entry] += 1
        self._offsets[entry], self._indexes[entry], self._tries[entry] = offset, index, number
        self._fingerprints[entry], self._of_arguments[entry] = whole, of_arguments
        self._keys[entry], self._codes[entry], self._flags[entry] = _key_number(note.key), code, flags
        self._call_numbers[entry] = _NO_CALL if note.call is None else self._call_number(Call(number, *note.call))
        if note.call and note.call[0] == (index if note.ran_at is None else note.ran_at):
            self._holders[self._call_numbers[entry]] = entry
        if extras or codec.needs_serde(value):
            try:
                _check_values(value, extras)
            except Exception as error:
                self._codes[entry] = 0
                raise _Unreadable(error) from None

    def _call_number(self, call: Call) -> int:
        if call not in self._calls:
            self._calls[call] = len(self._numbered)
            self._numbered.append(call)
            self._holders.append(_NO_ENTRY)
        return self._calls[call]

    # -- For each item

    def kept_state(self, item: Item, fingerprint: int) -> State | None:
        """Return how this very item ended in an earlier try, if that stands. In a batch, `call_of` must agree."""
        if (entry := self.entry_of(item)) is None:
            return None
        if item.earlier is None:
            whole = fingerprints.parts_of(fingerprint)[1]
            if whole == fingerprints.NONE or self._fingerprints[entry] != whole:
                self._fingerprints[entry] = fingerprints.NONE
                return None
        if (code := self._codes[entry]) == _FAILED and self._tries[entry] > self.holds_failures_up_to:
            return None
        if self._calls and not self._is_batched and self.call_of(item):
            return None
        return _STATES.get(code)

    def call_of(self, item: Item) -> Call | None:
        """Return the call that it was in, if it can be kept only together with all the other items of that."""
        if not self._calls or (entry := self.entry_of(item)) is None or (number := self._call_numbers[entry]) < 0:
            return None
        holder = self._holders[number]
        is_loose = holder != _NO_ENTRY and self._call_numbers[holder] == number
        return None if is_loose and not self._flags[holder] & (_HAS_PUSHES | _OWES_CALLBACK) else self._numbered[number]

    def owes_callback(self, item: Item) -> bool:
        return (entry := self.entry_of(item)) is not None and bool(self._flags[entry] & _OWES_CALLBACK)

    def restarts_of(self, item: Item) -> int:
        """Return how often an outcome of it has been taken back."""
        return self._restarts[entry] if self._restarts and (entry := self.entry_of(item)) is not None else 0

    def may_be_done(self, item: Item, of_arguments: int) -> bool:
        """For an item with no whole fingerprint in this try: say whether a stored success or skip may be its own."""
        if item.earlier is not None:
            return False
        if (entry := self.entry_of(item)) is None:  # Without its arguments it has no key either.
            return item.error is not None and self._by_key is not None and item.index in self._indexes_of_done
        is_done = self._codes[entry] not in (0, _FAILED)
        return is_done and (item.error is not None or self._of_arguments[entry] == of_arguments != fingerprints.NONE)

    @cached_property
    def _indexes_of_done(self) -> set[int]:
        return set(self.presumed_indexes())

    def entry_of(self, item: Item) -> int | None:
        if item.earlier is not None:
            return item.earlier
        entry = self._with_key(item.key) if is_policy_key(item.key) else None
        return self._at_index(item.index) if entry is None else entry

    def settle(self, entry: int) -> int | None:
        """Its item has an outcome in this try. Return the index at which it was presumed to be kept, if it was."""
        flags = self._flags[entry]
        self._flags[entry] = flags | _IS_SETTLED
        return None if flags & _IS_SETTLED or self._codes[entry] in (0, _FAILED) else self._indexes[entry]

    def known(self, entry: int) -> Known:
        return Known(
            entry,
            self._indexes[entry],
            self._tries[entry],
            self._of_arguments[entry],
            is_plain=self._fingerprints[entry] == self._of_arguments[entry] != fingerprints.NONE,
            is_keyed=self._keys[entry] == _TEXT_KEY,
            has_finished=bool(self._flags[entry] & _HAS_FINISHED),
            is_done=self._codes[entry] not in (0, _FAILED),
            is_skipped=self._codes[entry] == CODES["skipped"],
        )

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
        return None if self._by_key is None else self._by_key.get(identity_of(key))

    def _at_index(self, index: int) -> int | None:
        at = index - self._window.start
        return entry if 0 <= at < len(self._by_index) and (entry := self._by_index[at]) != _NO_ENTRY else None

    def _entry_for(self, index: int, key: Key | None, of_arguments: int) -> int | None:
        """None for a row that no item of this try can have."""
        new = len(self._codes)
        if is_policy_key(key):
            if self._by_key is None:
                self._by_key = KeyTable(self._expected)
            entry = self._by_key.setdefault(identity_of(key), new)
        elif index in self._window:
            if (at := index - self._window.start) >= len(self._by_index):
                self._by_index += array("i", [_NO_ENTRY]) * (at + 1024 - len(self._by_index))
            if (entry := self._by_index[at]) != _NO_ENTRY and self._of_arguments[entry] != of_arguments:
                self._flags[entry] |= _IS_DISPLACED | _IS_SETTLED  # It is never kept, but a source still owes it.
                self._lost.discard(entry)
                if entry in self._restarts:  # The new item has run under that count.
                    self._restarts[new] = self._restarts[entry]
                entry = _NO_ENTRY
            if entry == _NO_ENTRY:
                entry = self._by_index[at] = new
        else:
            return None
        if entry == new:
            for column in (self._offsets, self._fingerprints, self._of_arguments, self._indexes, self._keys):
                column.append(0)
            for column in (self._tries, self._call_numbers):
                column.append(0)
            self._codes.append(0)
            self._flags.append(0)
        return entry


class _Unreadable(Exception):
    """Its argument is the error of a value that can't be deserialized."""


def _key_number(key: Key | None) -> int:
    return key if isinstance(key, int) else _NO_KEY if key is None else _TEXT_KEY


def _check_values(value: str, extras: str) -> None:
    pushed = dict(rows.pushed_in(extras))
    for key in pushed:
        check_key(key)  # An earlier release stored such rows, and could then never publish them.
    for text in filter(codec.needs_serde, (value, *pushed.values())):
        codec.decode(text)
