"""`Block`, many items as columns, and `Slice`, the part of a block that one call takes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, Self

import msgspec

from taskiter_runner.core.keys import Key

MOST_IN_A_BLOCK = 1024
"""Unless a batch is larger. An item that runs for long keeps its whole block in memory."""

_ONE = [range(position, position + 1) for position in range(MOST_IN_A_BLOCK)]


class Columnar(msgspec.Struct):
    """Each field is a list with a value for each row. An empty list stands for one in which all are None."""

    indexes: list[int]

    def __len__(self) -> int:
        return len(self.indexes)

    def filled(self, column: list[Any]) -> list[Any]:
        """Return one of its columns at full length."""
        return column or [None] * len(self.indexes)

    def put(self, name: str, position: int, value: Any) -> None:
        """Set one value of a column that may be empty."""
        setattr(self, name, column := self.filled(getattr(self, name)))
        column[position] = value

    def cut(self, start: int, stop: int) -> Self:
        return type(self)(*[column[start:stop] for column in msgspec.structs.astuple(self)])

    def take(self, positions: Sequence[int]) -> Self:
        if len(positions) < 2:
            return self.cut(*((positions[0], positions[0] + 1) if positions else (0, 0)))
        if type(positions) is range:
            return self.cut(positions.start, positions.stop)
        chosen = itemgetter(*positions)
        return type(self)(*[list(chosen(column)) if column else [] for column in msgspec.structs.astuple(self)])

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        if len(blocks) < 2:
            return blocks[0] if blocks else cls([])
        columns: list[list[Any]] = []
        for pieces in zip(*map(msgspec.structs.astuple, blocks), strict=True):
            columns.append(column := list[Any]())
            for block, piece in zip(blocks, pieces, strict=True) if any(pieces) else ():
                column += piece or [None] * len(block.indexes)
        return cls(*columns)


class Member(msgspec.Struct, gc=False):
    """An item of a group, in a call of one of its steps."""

    flight: Any
    step: int
    after: int
    """Which runs of the steps before it the call comes after."""
    position: int | None = None
    """In a step that iterates, that of the call's value among the item's."""
    fingerprint: int = 0
    """That value's."""


class Charge(msgspec.Struct, gc=False):
    """What a call counts for."""

    values: tuple[str, ...]
    """One for each ``per``."""
    costs: tuple[float, ...]
    """One for each limit."""
    items: int = 1
    error: BaseException | None = None
    """Why it has none of those."""


class Block(Columnar):
    """Items on their way from the input to their calls. It refers to no task."""

    arguments: list[dict[str, Any]] = []
    """Never changed, and never handed to user code: an attempt gets a copy."""
    literals: list[Collection[str]] = []
    """The arguments that were written in the Dag file. Only they may be templates."""
    errors: list[BaseException | None] = []
    """Why an item's arguments could not be had."""
    keys: list[Key | None] = []
    """None if its index is all that names it."""
    labels: list[str | None] = []
    """That of the item which it came from."""
    of_arguments: list[int] = []
    """The fingerprint of an item's own arguments."""
    fingerprints: list[int] = []
    """That of all its input. It is final once the item's templates have been rendered."""
    previews: list[str | None] = []
    """Those that came cheaply with the fingerprints. They show all of an item."""
    render_errors: list[BaseException | None] = []
    """Why its templates could not be rendered for the fingerprint."""
    runs_alone: list[bool | None] = []
    """It would fail any batch that it is in."""
    stored_rows: list[int | None] = []
    """The row of the ledger that earlier tries have left for it."""
    has_failed: list[bool | None] = []
    """In an earlier try or run."""
    is_restored: list[bool | None] = []
    """Its source no longer gives it, so it was made from that row."""
    kept_steps: list[Any] = []
    """For an item of a group that has to run, what stands of its steps."""
    took: list[int] = []
    """In an incremental task, the flags for what its attempts have read from their context."""
    members: list[Member] = []
    """If it is on its way to a step."""
    common: list[dict[str, Any] | None] = []
    """Arguments that are equal for all items of a batch, and so are not made lists."""

    def singly(self) -> list[Slice]:
        """Return a slice for each item. There must be at most `MOST_IN_A_BLOCK`."""
        rest = (column or repeat(None) for column in (self.errors, self.keys, self.labels))
        return list(map(Slice, repeat(self), _ONE, self.indexes, self.arguments, self.literals, *rest))

    def single(self, position: int) -> Slice:
        return self._slice(range(position, position + 1), self.arguments[position], is_batch=False)

    def as_batch(self) -> Slice:
        """Return one slice of all its items, which must have the same argument names."""
        columns = {name: list(map(itemgetter(name), self.arguments)) for name in self.arguments[0]}
        batch = self._slice(range(len(self)), columns, is_batch=True)
        if self.members:
            batch.step, batch.members = self.members[0].step, self.members
            columns.update(self.filled(self.common)[0] or ())
        return batch

    def _slice(self, positions: range, arguments: dict[str, Any], *, is_batch: bool) -> Slice:
        at = positions.start
        error, key, label = (column[at] if column else None for column in (self.errors, self.keys, self.labels))
        return Slice(self, positions, self.indexes[at], arguments, self.literals[at], error, key, label, is_batch)  # type: ignore[arg-type]


class Slice(msgspec.Struct, gc=False):
    """
    The input of one indexed task: one item, or a batch. Its other fields are those of its first item.

    Thousands wait at a time, so the garbage collector is spared them. Nothing in one may refer back to it.
    """

    block: Block
    positions: range
    index: int
    arguments: dict[str, Any]
    """For a batch, a list under each name."""
    literals: Collection[str]
    error: BaseException | None = None
    key: Key | None = None
    label: str | None = None
    is_batch: bool = False
    state_name: str | None = None
    """In a worker process, what its keys in the task state store begin with."""
    step: int = 0
    """The number of the step that is called. A task that is no group has one."""
    members: Sequence[Member] = ()
    retries: int = 0
    """How many of the step's own it has used."""
    charge: Charge | None = None

    def has_failed_before(self, offset: int) -> bool:
        """Say whether one of its items has, in an earlier try or run. The calls of a step that iterates never have."""
        if self.members:
            member = self.members[offset]
            return member.position is None and bool(member.flight.item.has_failed_before(0))
        return bool(self.block.has_failed and self.block.has_failed[self.positions[offset]])

    def part(self, offsets: Sequence[int]) -> Slice:
        """Return a slice of some of its items."""
        if len(offsets) == len(self.positions):
            return self
        return self.block.take([self.positions[offset] for offset in offsets]).as_batch()
