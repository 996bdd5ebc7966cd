"""Cutting items into the slices that calls take, and gathering batches from them as they come. It reads no clock."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from operator import attrgetter

from taskiter_runner.core.block import MOST_IN_A_BLOCK, Block, Slice
from taskiter_runner.core.look_ahead import LookAhead
from taskiter_runner.engine.charges import Charges

_MOST_KINDS = 4096
"""With more short batches than this, the oldest goes as it is."""

Values = tuple[str, ...]


class Slicer:
    """Cuts batches, which may span blocks, from items of one kind."""

    def __init__(self, size: int, most_cost: float | None = None) -> None:
        self.waiting = 0
        """How many items are in no slice yet."""
        self.waiting_since = math.inf
        self._size = size
        self._most_cost = math.inf if most_cost is None else most_cost
        self._blocks: list[Block] = []
        self._costs: list[float] = []
        self._cost = 0.0

    def add(self, block: Block, now: float, costs: Sequence[float] = ()) -> list[Slice]:
        """Return the batches that are now full."""
        slices = []
        if block.errors or block.runs_alone:
            alone = [
                bool(a or b) for a, b in zip(block.filled(block.errors), block.filled(block.runs_alone), strict=True)
            ]
            slices = [block.cut(at, at + 1).as_batch() for at, is_alone in enumerate(alone) if is_alone]
            block = block.take(others := [at for at, is_alone in enumerate(alone) if not is_alone])
            costs = costs and [costs[at] for at in others]
        if block:
            self._blocks.append(block)
            self._costs += costs
            self._cost += sum(costs)
            self.waiting, self.waiting_since = self.waiting + len(block), min(self.waiting_since, now)
        if self.waiting >= self._size or self._cost >= self._most_cost:
            slices += self._cut(only_full=True)
            self.waiting_since = now if self.waiting else math.inf
        return slices

    @property
    def indexes(self) -> list[int]:
        """Those of the items that are waiting."""
        return [index for block in self._blocks for index in block.indexes]

    def rest(self) -> list[Slice]:
        self.waiting_since = math.inf
        return self._cut(only_full=False)

    def _cut(self, *, only_full: bool) -> list[Slice]:
        whole, costs, start, slices = Block.joined(self._blocks), self._costs, 0, []
        while start < len(whole):
            sums = list(accumulate(costs[start : start + self._size]))
            is_dear = bool(sums) and sums[-1] >= self._most_cost
            if only_full and len(whole) - start < self._size and not is_dear:
                break
            size = sum(each <= self._most_cost for each in sums) if is_dear else min(len(whole) - start, self._size)
            stop = start + _alike(whole, start, start + size)
            slices.append(whole.cut(start, stop).as_batch())
            start = stop
        self._blocks, self.waiting = [whole.cut(start, len(whole))], len(whole) - start
        self._costs = costs[start:]
        self._cost = sum(self._costs)
        return slices


class Gatherer:
    """
    Any thread may use it. Only items of one kind, and with the same values of ``per``, share a batch.

    :param size: None for single items.
    :param longest_wait: So many seconds an item waits for others. After that, a free slot takes its batch as it is.
    :param is_held_up: Says whether calls with some values wait already. Another may then as well fill up.
    """

    def __init__(
        self,
        size: int | None,
        longest_wait: float = 1,
        most_cost: float | None = None,
        charges: Charges | None = None,
        is_held_up: Callable[[Values], bool] = lambda _: False,
    ) -> None:
        self.size = size or 1
        self.waiting = 0
        self._is_batched = size is not None
        self._longest_wait, self._most_cost = longest_wait, most_cost
        self._charges, self._is_held_up = charges, is_held_up
        self.has_values = bool(charges and charges.pers)
        self._by_kind: dict[tuple[Hashable, Values], Slicer] = {}
        """The one that has waited longest is first."""
        self._look_ahead = LookAhead()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._by_kind)

    def add(self, block: Block, now: float, kind: Hashable = None) -> list[Slice]:
        """Return the slices that are now full."""
        if not (self._is_batched or self.has_values):
            return _singly(block)
        by_values = self._by_values(block) if self.has_values else {(): block}
        if not self._is_batched:
            singles = [each for own in by_values.values() for each in _singly(own)]
            return self._with_charges(sorted(singles, key=attrgetter("index")))
        slices = []
        for values, own in by_values.items():
            costs = self._charges.costs_in(own) if self._charges and self._most_cost else ()
            with self._lock:
                slices += self._gather((kind, values), own, now, costs)
        return self._with_charges(slices)

    def indexes(self) -> set[int]:
        """Return those of the items that wait."""
        with self._lock:
            return {index for slicer in self._by_kind.values() for index in slicer.indexes}

    def short_batches(self, now: float, *, can_more_come: bool) -> list[Slice]:
        """For when a slot is free: return those that have nothing to wait for, or have waited long enough."""
        due = []
        with self._lock:
            for kind, slicer in self._by_kind.items():
                if can_more_come and now - slicer.waiting_since < self._longest_wait:
                    break
                if not (can_more_come and self._is_held_up(kind[1])):
                    due.append(kind)
            slices = [batch for kind in due for batch in self._rest_of(kind)]
        return self._with_charges(slices)

    def _by_values(self, block: Block) -> dict[Values, Block]:
        """Each gets a block of its own, so that an item which waits keeps no other value's in memory."""
        assert self._charges is not None
        positions = defaultdict(list)
        for at, values in enumerate(self._charges.values_in(block)):
            positions[values].append(at)
        return {values: block if len(positions) == 1 else block.take(own) for values, own in positions.items()}

    def _with_charges(self, slices: list[Slice]) -> list[Slice]:
        """Here, as whoever takes them may be the event loop."""
        for each in slices if self.has_values else ():
            self._charges.of(each)  # type: ignore[union-attr]
        return slices

    def _gather(self, kind: tuple[Hashable, Values], block: Block, now: float, costs: Sequence[float]) -> list[Slice]:
        by_kind = self._by_kind
        slicer = by_kind.get(kind) or by_kind.setdefault(kind, Slicer(self.size, self._most_cost))
        before, since = slicer.waiting, slicer.waiting_since
        slices = slicer.add(block, now, costs)
        self.waiting += slicer.waiting - before
        if slicer.waiting_since != since or not slicer.waiting:
            del by_kind[kind]
            by_kind.update({kind: slicer} if slicer.waiting else {})
        if self.has_values and block and not block.members:  # A group has only so many items in flight.
            self._look_ahead.note(block.arguments[0])
            while len(by_kind) > 1 and (len(by_kind) > _MOST_KINDS or self.waiting > self._look_ahead.items):
                slices += self._rest_of(next(iter(by_kind)))
        return slices

    def _rest_of(self, kind: tuple[Hashable, Values]) -> list[Slice]:
        self.waiting -= (slicer := self._by_kind.pop(kind)).waiting
        return slicer.rest()


def _singly(block: Block) -> list[Slice]:
    if len(block) <= MOST_IN_A_BLOCK:
        return block.singly()
    parts = (block.cut(at, at + MOST_IN_A_BLOCK) for at in range(0, len(block), MOST_IN_A_BLOCK))
    return [each for part in parts for each in part.singly()]


def _alike(block: Block, start: int, stop: int) -> int:
    """A batch ends early at an item with other argument names, or whose values come from elsewhere."""
    arguments, literals = block.arguments[start:stop], block.literals[start:stop]
    names, size = arguments[0].keys(), len(arguments)
    if literals.count(literals[0]) == size and set(map(len, arguments)) == {len(names)} == {
        len(set[str]().union(*arguments))
    }:
        return size
    return next(at for at in range(size) if arguments[at].keys() != names or literals[at] != literals[0])
