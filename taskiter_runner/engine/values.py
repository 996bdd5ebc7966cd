"""The values of ``per``: a scope for each that is in use, and a few bytes for each of the others. It reads no clock."""

from __future__ import annotations

import heapq
import math
import struct
import threading
from array import array
from collections.abc import Sequence
from typing import Any

from taskiter_runner.engine.scope import Scope
from taskiter_runner.engine.windows import MARGIN, Meter

_FEWEST_TO_SWEEP = 1024
_HEAD = struct.Struct("ddI?")
"""Until when it matters, until when it is paused, its failures in a row, and whether it is stopped."""


class Value(Scope):
    """One value of one ``per``, with the line of those who wait for it."""

    users = 0

    def __init__(self, name: str, width: int, meters: Sequence[Meter], lock: threading.Lock, *, adapts: bool) -> None:
        super().__init__(width, meters, lock, adapts=adapts)
        self.name: str = name
        self._line: dict[int, Any] = {}
        self._tickets: list[int] = []

    def longest_gap(self, costs: Sequence[float]) -> float:
        return max(window.gap(costs[window.meter.number]) for window in self.windows)

    def join_line(self, ticket: int, waiter: Any) -> None:
        if ticket not in self._line:
            self._line[ticket] = waiter
            heapq.heappush(self._tickets, ticket)

    def leave_line(self, ticket: int) -> None:
        del self._line[ticket]

    def first_in_line(self) -> Any:
        tickets = self._tickets
        while tickets and tickets[0] not in self._line:
            heapq.heappop(tickets)
        return self._line[tickets[0]] if tickets else None

    def packed(self, now: float) -> bytes | None:
        """Return all that must be remembered of it while nobody uses it, if anything must. Its width need not."""
        numbers, matters_until = array("d"), self.paused_until
        for window in self.windows:
            if own := window.as_numbers(now):
                matters_until = max(matters_until, max(own[::2]) + MARGIN * window.meter.rate.seconds)
            numbers.extend([len(own), *own])
        if self.failures_in_a_row or self.is_stopped:
            matters_until = math.inf
        head = _HEAD.pack(matters_until, self.paused_until, self.failures_in_a_row, self.is_stopped)
        return head + numbers.tobytes() if matters_until > now else None

    def restore(self, packed: bytes) -> None:
        _, self.paused_until, self.failures_in_a_row, self.is_stopped = _HEAD.unpack_from(packed)
        numbers, at = array("d", packed[_HEAD.size :]), 0
        for window in self.windows:
            window.restore(numbers[at + 1 : (at := at + 1 + int(numbers[at]))])


class Values:
    """For one thread at a time."""

    def __init__(self, width: int, meters: Sequence[Meter], *, adapts: bool) -> None:
        pers = range(len({meter.per for meter in meters}))
        self._width, self._adapts = width, adapts
        self._meters = [[meter for meter in meters if meter.per == per] for per in pers]
        self._live: list[dict[str, Value]] = [{} for _ in pers]
        self._packed: list[dict[str, bytes]] = [{} for _ in pers]
        self._pack_at = [_FEWEST_TO_SWEEP for _ in pers]
        self._forget_at = [_FEWEST_TO_SWEEP for _ in pers]
        self._lock = threading.Lock()

    def hold(self, names: Sequence[str], now: float) -> list[Value]:
        """Return a call's. They stay the same objects until as many have been given to `release`."""
        values = [self._live[per].get(name) or self._make(per, name, now) for per, name in enumerate(names)]
        for value in values:
            value.users += 1
        return values

    def release(self, values: Sequence[Value]) -> None:
        for value in values:
            value.users -= 1

    def set_ceiling(self, ceiling: int) -> None:
        self._width = ceiling
        for value in self._live[0].values():
            value.set_ceiling(ceiling)

    def _make(self, per: int, name: str, now: float) -> Value:
        if len(self._live[per]) >= self._pack_at[per]:
            self._sweep(per, now)
        value = Value(name, self._width, self._meters[per], self._lock, adapts=self._adapts and not per)
        if packed := self._packed[per].pop(name, None):
            value.restore(packed)
        self._live[per][name] = value
        return value

    def _sweep(self, per: int, now: float) -> None:
        live, packed = self._live[per], self._packed[per]
        for name in [name for name, value in live.items() if not value.users]:
            if own := live.pop(name).packed(now):
                packed[name] = own
        self._pack_at[per] = max(_FEWEST_TO_SWEEP, 2 * len(live))
        if len(packed) >= self._forget_at[per]:
            for name in [name for name, own in packed.items() if _HEAD.unpack_from(own)[0] <= now]:
                del packed[name]
            self._forget_at[per] = max(_FEWEST_TO_SWEEP, 2 * len(packed))
