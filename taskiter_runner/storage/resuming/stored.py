"""
The rows that earlier tries have left, and which of them stands for which item. Plain logic. The rules:

- A row with a key from an ``ItemPolicy.key`` is that key's, and any other is its index's. Of two, the later counts.
- An item gets the row of its key, or failing that, of its index.
- A row without an outcome may add to the steps of the row before it, if both are for the same arguments.
- A success or a skip no longer counts if it was withdrawn, or if a resource may have lost its work.
- Until its item is reached, one that counts and has a fingerprint is presumed to be kept, at the index that it had.
- An incremental task's rows from earlier runs come first. They count as those of try 0, and none is presumed.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress
from operator import mul
from typing import NamedTuple

from msgspec.structs import replace

from taskiter_runner.core import fingerprint
from taskiter_runner.core import outcome_block as stored_as
from taskiter_runner.core.block import Block
from taskiter_runner.core.extent import Selection
from taskiter_runner.core.key_table import KeyTable
from taskiter_runner.core.keys import Key, identity_of, is_policy_key
from taskiter_runner.core.outcome import StepRow
from taskiter_runner.core.outcome_block import (
    CALLED_BACK,
    FAILED,
    SKIPPED,
    UNFINISHED,
    WITHDRAWN,
    OutcomeBlock,
)

_OWES_CALLBACK, HAS_EXTRAS, _HAS_PUSHES, _HAS_FINISHED, _IS_KEYED, _IS_SETTLED, _IS_DISPLACED, _IS_REPLACED = (
    1 << bit for bit in range(8)
)
THIS_RUN, EARLIER_RUN, UNANNOUNCED = range(3)
"""The last is an earlier run's too, whose asset events are yet to be emitted."""
_NONE = -1
_DONE = (stored_as.SUCCESS, SKIPPED)


class Call(NamedTuple):
    """A batch's call, by its run, its try and the index of the item whose row has what it pushed."""

    run_id: str | None
    try_number: int
    holder: int
    size: int


class Losses(NamedTuple):
    """The tries whose work a resource may have lost, as a checkpoint's header names them."""

    unflushed: Collection[int] = ()
    voided: Collection[int] = ()

    def cover(self, try_number: int, *, owes_flush: bool) -> bool:
        return try_number in self.voided or (owes_flush and try_number in self.unflushed)


class StoredItem(NamedTuple):
    row: int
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


class StoredOutcomes:
    """
    Rows are numbered in the order in which they are added, as in the ledger. One takes 18 bytes, or 36 with a key.

    Adding comes before all else. Then any thread may read, and one at a time may `settle`.

    :param window: The indexes that this try may have.
    :param expected: About how many items there are.
    """

    def __init__(self, window: range | Selection, expected: int = 0) -> None:
        self.holds_failures_up_to = 0
        """The failures of this try and those before it are kept."""
        self.losses = Losses()
        """To be set before any row is added."""
        self.withdrawals = 0
        """How many rows have taken an outcome back."""
        self.inherited = 0
        """How many of the first rows are from earlier runs' accounts, and so in no checkpoint."""
        self.origins = bytearray()
        """`THIS_RUN` or another. It ends with the last row that has needed it."""
        self.states = bytearray()
        """0 for a row that is no outcome, or no longer counts."""
        self.flags = bytearray()
        self.indexes, self.tries, self.fingerprints = array("i"), array("I"), array("Q")
        self._window = window
        self._expected = expected
        self._lost: set[int] = set()
        """The rows whose work a resource may have lost."""
        self._had_failed: set[int] = set()
        self._restarts: dict[int, int] = {}
        self._bound_to_index: dict[int, int] = {}
        """For an earlier run's row whose item has read its index, that."""
        self._with_steps: dict[int, int] = {}
        """For a row that adds to the steps of another, that one."""
        self._by_key: KeyTable | None = None
        self._by_index = array("i")
        self._of_arguments, self._inherited_keys, self._call_numbers = array("Q"), array("i"), array("i")
        """Each ends with the last row that has needed it."""
        self._calls: dict[Call, int] = {}
        self._numbered: list[Call] = []
        self._holders: dict[int, int] = {}
        """By a call's number, the row that has what it pushed."""

    def __len__(self) -> int:
        return len(self.states)

    # -- Before the items

    def add(self, block: OutcomeBlock, unreadable: Iterable[int] = ()) -> None:
        """:param unreadable: The positions of the rows whose values can't be had again."""
        first = len(self)
        self._add_columns(block)
        self._add_states(block, first)
        for position, key in enumerate(block.filled(block.keys)):
            self._enter(first + position, key, block.states[position], bool(block.steps and block.steps[position]))
        for position in compress(range(len(block)), block.calls):
            self._add_call(first + position, block, position)
        self.void(first + position for position in unreadable)

    def void(self, rows: Iterable[int]) -> None:
        """Their items have to run again, whole."""
        for row in rows:
            self.states[row] = 0
            self._with_steps.pop(row, None)
            self.flags[row] &= ~HAS_EXTRAS

    def chosen(self, indexes: Iterable[int], keys: Iterable[str], is_for_failure: Callable[[int], bool]) -> list[int]:
        """
        Return the rows of some items, in order.

        :param is_for_failure: Says so for the failures of a try, by its number.
        """
        wanted = set(indexes)  # Whoever chose an item that had no record yet did not know its key.
        rows = {self._with_key(key) for key in keys}
        own = range(self.inherited, len(self))
        rows.update(compress(own, map(wanted.__contains__, self.indexes[own.start :])) if wanted else ())
        failed = compress(range(len(self)), map(FAILED.__eq__, self.states))
        rows.update(row for row in failed if is_for_failure(self.tries[row]))
        return sorted(row for row in rows if row is not None and not self.flags[row] & (_IS_DISPLACED | _IS_REPLACED))

    def have_failed(self, block: Block) -> list[bool | None]:
        return [
            row is not None and (self.states[row] == FAILED or row in self._had_failed) for row in block.stored_rows
        ]

    def standing(self) -> list[int]:
        return [row for row, flags in enumerate(self.flags) if not flags & (_IS_DISPLACED | _IS_REPLACED)]

    def withdrawal(
        self, rows: Sequence[int], block: OutcomeBlock, try_number: int, steps: Collection[str] | None = None
    ) -> OutcomeBlock:
        """
        Return the rows by which some items run again, in this try and in any that resumes from it.

        :param block: Their records, and their inputs, with which they can run without their source.
        :param steps: In a group, if only these are to run again, with those after them and any that are left.
        """
        block = block.without_flags(stored_as.OWES_CALLBACK | stored_as.OWES_FLUSH | stored_as.HAS_PUSHES)
        for position in block.positions_in(FAILED):
            block.flag(position, stored_as.HAD_FAILED)
        tries, attempts = block.filled(block.tries).copy(), block.filled(block.attempts).copy()
        for position, row in enumerate(rows):
            if self.flags[row] & _HAS_FINISHED and self.states[row]:  # One that a clear has dropped stays so.
                tries[position], attempts[position] = try_number, 1
        block = replace(block, states=[WITHDRAWN] * len(block), tries=tries, attempts=attempts, calls=[], assets=[])
        block.steps = [tuple(StepRow(name, WITHDRAWN, try_number, 0) for name in steps)] * len(block) if steps else []
        return block

    @property
    def has_unflushed(self) -> bool:
        return bool(self._lost)

    def has_pushes_of_unknown_calls(self) -> bool:
        """Say whether batches could split up items that have shared a call, whose rows don't say which."""
        rows = (row for row, flags in enumerate(self.flags) if flags & _HAS_PUSHES and self.states[row])
        return any(_at(self._call_numbers, row) == _NONE for row in rows)

    # -- For the items

    def rows_for(self, block: Block) -> list[int | None]:
        by_index, first = self._by_index, self._window.start
        rows: list[int | None] = [
            row if index - first < len(by_index) and (row := by_index[index - first]) != _NONE else None
            for index in block.indexes
        ]
        for position, key in enumerate(block.keys if self._by_key is not None else ()):
            if is_policy_key(key) and (row_of_key := self._with_key(key)) is not None:
                rows[position] = row_of_key
        if bound := self._bound_to_index:
            self.void(row for row, at in zip(rows, block.indexes, strict=True) if row in bound and bound[row] != at)
        return rows

    def new_keys(self, block: Block) -> Iterator[str]:
        """Yield those of its keys that no row has."""
        for key, row in zip(block.keys, block.filled(block.stored_rows), strict=False):
            if type(key) is str and (row is None or not self.flags[row] & _IS_KEYED):
                yield key

    def is_done(self, row: int) -> bool:
        return self.states[row] in _DONE

    def rows_with_steps(self, row: int | None) -> list[int]:
        """Return the rows that together have the steps of an item, the oldest first."""
        rows = []
        while row is not None:
            rows += [row] if self.flags[row] & HAS_EXTRAS else []
            row = self._with_steps.get(row)
        return rows[::-1]

    def has_fingerprint(self, row: int | None) -> bool:
        return row is not None and self.fingerprints[row] != fingerprint.NONE

    def owes_callback(self, row: int) -> bool:
        return bool(self.flags[row] & _OWES_CALLBACK)

    def is_owed_through_no_fault(self, row: int) -> bool:
        """For an item that has to run: say whether it had finished, and nobody has taken that back."""
        return row in self._lost or self.is_done(row)

    @property
    def has_keys(self) -> bool:
        return self._by_key is not None

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def call_of(self, row: int) -> Call | None:
        """Return the call that it was in, if it can be kept only together with all the other items of that."""
        if (number := _at(self._call_numbers, row)) == _NONE:
            return None
        holder = self._holders.get(number)
        is_bound = holder is None or self.flags[holder] & (_HAS_PUSHES | _OWES_CALLBACK | _IS_REPLACED)
        return self._numbered[number] if is_bound else None

    def restarts_of(self, row: int | None) -> int:
        """Return how often an outcome of its item has been taken back."""
        return 0 if row is None else self._restarts.get(row, 0)

    def of_arguments(self, row: int) -> int:
        return self._of_arguments[row] if row < len(self._of_arguments) else self.fingerprints[row]

    def renamed(self, rows: Sequence[int], keys: Sequence[Key | None]) -> list[int]:
        """Return the positions of the items whose rows name them otherwise than they are named now."""
        if not (keys or self._inherited_keys or self.has_keys):
            return []
        return [
            position
            for position, (row, key) in enumerate(zip(rows, keys or [None] * len(rows), strict=True))
            if bool(self.flags[row] & _IS_KEYED) != (type(key) is str)
            or _at(self._inherited_keys, row) != (key if type(key) is int else _NONE)
        ]

    def items(self) -> Iterator[StoredItem]:
        return (self.item(row) for row, flags in enumerate(self.flags) if not flags & _IS_REPLACED)

    def item(self, row: int) -> StoredItem:
        of_arguments, flags = self.of_arguments(row), self.flags[row]
        return StoredItem(
            row,
            self.indexes[row],
            self.tries[row],
            of_arguments,
            is_plain=self.fingerprints[row] == of_arguments != fingerprint.NONE,
            is_keyed=bool(flags & _IS_KEYED),
            has_finished=bool(flags & _HAS_FINISHED),
            is_done=self.is_done(row),
            is_skipped=self.states[row] == SKIPPED,
        )

    def presumed(self) -> Iterator[int]:
        """Yield the rows that are presumed to be kept."""
        return self._presumed_among(range(self.inherited, len(self)))

    def unreached(self) -> list[int]:
        """Return the rows of the keys that no item has had."""
        mask = _IS_KEYED | _IS_SETTLED | _IS_REPLACED
        return list(compress(range(len(self)), self.flags.translate(bytes(n & mask == _IS_KEYED for n in range(256)))))

    def count_from(self, origin: int, rows: Iterable[int]) -> int:
        origins = self.origins
        return sum(row < len(origins) and origins[row] == origin for row in rows) if origin in origins else 0

    def settle(self, rows: Iterable[int | None]) -> list[int]:
        """Their items have been reached. Return the indexes at which some of them were presumed to be kept."""
        known, flags = dict.fromkeys(row for row in rows if row is not None), self.flags
        presumed = list(map(self.indexes.__getitem__, self._presumed_among(known)))
        for row in known:
            flags[row] |= _IS_SETTLED
        return presumed

    def _presumed_among(self, rows: Iterable[int]) -> Iterator[int]:
        states, flags, fingerprints, first = self.states, self.flags, self.fingerprints, self.inherited
        own = (row for row in rows if row >= first) if first else rows
        return (row for row in own if states[row] in _DONE and fingerprints[row] and not flags[row] & _IS_SETTLED)

    # -- Adding

    def _add_columns(self, block: OutcomeBlock) -> None:
        fingerprints = block.all_fingerprints()
        if block.of_arguments:
            self._of_arguments += self.fingerprints[len(self._of_arguments) :]
            pairs = zip(block.of_arguments, fingerprints, strict=True)
            self._of_arguments.extend([whole if own is None else own for own, whole in pairs])
        if int in set(map(type, block.keys)):
            _fill(self._inherited_keys, len(self))
            self._inherited_keys.extend([key if type(key) is int else _NONE for key in block.keys])
        self.indexes.extend(block.indexes)
        self.fingerprints.extend(fingerprints)
        tries = [number or 0 for number in block.filled(block.tries)]
        if block.run_ids:
            self.origins += bytes(len(self) - len(self.origins))
            self.origins.extend(
                THIS_RUN if not run else UNANNOUNCED if flags and flags & stored_as.OWES_EVENTS else EARLIER_RUN
                for run, flags in zip(block.run_ids, block.filled(block.flags), strict=True)
            )
            are_made_here = (
                not run or state == WITHDRAWN for run, state in zip(block.run_ids, block.states, strict=True)
            )
            tries = list(map(mul, tries, are_made_here))
        self.tries.extend(tries)

    def _add_states(self, block: OutcomeBlock, first: int) -> None:
        self.states.extend(block.states)
        self.flags += bytes([_HAS_FINISHED]) * len(block)
        if not (block.flags or block.assets or block.steps or self.losses.voided or max(block.states) > SKIPPED):
            return
        columns = (block.filled(column) for column in (block.flags, block.assets, block.faults, block.attempts))
        for row, (state, own, assets, fault, attempts) in enumerate(zip(block.states, *columns, strict=True), first):
            own, number = own or 0, self.tries[row]
            has_finished = state != FAILED if state <= FAILED else fault is None and attempts is not None
            flags = _HAS_FINISHED * has_finished + _OWES_CALLBACK * bool(own & stored_as.OWES_CALLBACK)
            if own & stored_as.HAS_PUSHES or assets or (block.steps and block.steps[row - first]):
                flags += HAS_EXTRAS + _HAS_PUSHES * bool(own & stored_as.HAS_PUSHES)
            if state < FAILED and self.losses.cover(number, owes_flush=bool(own & stored_as.OWES_FLUSH)):
                self._lost.add(row)
            self.flags[row], self.states[row] = flags, 0 if state > FAILED or row in self._lost else state
            self.withdrawals += state == WITHDRAWN
            if own & stored_as.HAD_FAILED:
                self._had_failed.add(row)
            if own & stored_as.TOOK_INDEX and row < self.inherited:
                self._bound_to_index[row] = self.indexes[row]

    def _enter(self, row: int, key: Key | None, state: int, has_steps: bool) -> None:
        """Make it its item's row."""
        at, before = self.indexes[row] - self._window.start, _NONE
        if state == CALLED_BACK:
            owing = self._with_key(key) if type(key) is str else _at(self._by_index, at)
            if owing is not None and owing != _NONE:
                self.flags[owing] &= ~_OWES_CALLBACK
            return self._retire(row)
        if type(key) is str:
            if self._by_key is None:
                self._by_key = KeyTable(self._expected)
            self.flags[row] |= _IS_KEYED
            before = self._by_key.swap(identity_of(key), row, _NONE)
        elif self.indexes[row] in self._window:
            if at >= len(self._by_index):
                _fill(self._by_index, at + 1024)
            before, self._by_index[at] = self._by_index[at], row
        else:
            return self._retire(row)
        if before != _NONE:
            if state == WITHDRAWN and (number := _at(self._call_numbers, before)) != _NONE:
                self._set_call(row, number)  # So that the call's items run again in their order.
            adds_steps = state == UNFINISHED or (state == WITHDRAWN and has_steps)
            if adds_steps and row >= self.inherited and self.of_arguments(before) == self.of_arguments(row):
                self._with_steps[row] = before
            if before in self._restarts:  # Even if it is another item: that has run under this count.
                self._restarts[row] = self._restarts[before]
            if type(key) is str or self.of_arguments(before) == self.of_arguments(row):
                self._retire(before)
            else:  # It is never kept, but a source still owes it.
                self.flags[before] |= _IS_DISPLACED | _IS_SETTLED
                self._lost.discard(before)
        if not self.states[row] and state != UNFINISHED:
            self._restarts[row] = self._restarts.get(row, 0) + 1

    def _retire(self, row: int) -> None:
        self.flags[row] |= _IS_REPLACED
        self.states[row] = 0
        self._lost.discard(row)

    def _add_call(self, row: int, block: OutcomeBlock, position: int) -> None:
        run_id = block.run_ids[position] if block.run_ids else None
        call = Call(run_id, block.filled(block.tries)[position] or 0, *block.calls[position])  # type: ignore[misc]
        if (number := self._calls.setdefault(call, len(self._numbered))) == len(self._numbered):
            self._numbered.append(call)
        self._set_call(row, number)
        ran_at = block.ran_at[position] if block.ran_at else None
        if call.holder == (block.indexes[position] if ran_at is None else ran_at):
            self._holders[number] = row

    def _set_call(self, row: int, number: int) -> None:
        _fill(self._call_numbers, row + 1)
        self._call_numbers[row] = number

    def _with_key(self, key: str) -> int | None:
        return None if self._by_key is None else self._by_key.get(identity_of(key))


def _at(column: array[int], position: int) -> int:
    return column[position] if 0 <= position < len(column) else _NONE


def _fill(column: array[int], length: int) -> None:
    column += array("i", [_NONE]) * (length - len(column))
