"""The starts that one rate limit has allowed lately, and when it allows the next. It reads no clock."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from taskiter_runner.core.policy import Rate

MARGIN = 1.01
"""A request takes a varying time to reach the server that counts it."""
_CATCH_UP = 0.25
"""Starts that were waiting, and that a busy machine delayed by up to this many seconds, may follow without a gap."""
_TIMER_SLACK = 0.02
"""And so many seconds for those that came later, as they may have been behind one that a late timer held back."""
_HELD_BY_ANOTHER = 0.05
"""Among several limits, this part of a window. Or each start would be followed by the longest of its gaps."""


@dataclass(slots=True, eq=False)
class Meter:
    """One of a policy's limits as it stands now. A template may change its text and its rate at any time."""

    number: int
    """Its place among a call's costs."""
    text: str
    rate: Rate
    """This task instance's, which for a share is a part of what the text says."""
    per: int | None = None
    """Its place among a call's values, if each value has the limit to itself."""
    is_alone: bool = True
    taken_over_at: float = -math.inf
    """For a share that follows another: when that one may have made its last start."""
    has_costs: bool = False
    longest: float = 0.0
    """How long the starts so far take at the rate, for the value that has had most."""


@dataclass(slots=True)
class Permit:
    """One start's turn under some limits."""

    costs: Sequence[float]
    used_at: float = math.inf
    """When the start really happened, which for a thread is later than the permit was given."""
    too_dear: Meter | None = None
    """If set, no window of that limit has room for the call, which must not start."""


class Window:
    """
    Starts are spaced by their costs, and each also waits until its cost fits into the window that ends with it.

    For one thread at a time.
    """

    __slots__ = ("_last_cost", "_last_due", "_recent", "_recent_cost", "_seconds", "meter")

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self._recent: deque[Permit] = deque()
        self._recent_cost = self._last_cost = self._seconds = 0.0
        self._last_due = -math.inf

    def gap(self, cost: float) -> float:
        starts, seconds = self.meter.rate
        return MARGIN * seconds * min(1, cost / starts)

    def opens_at(self, now: float, cost: float) -> float:
        """A permit that is yet to be used counts as used now, so the answer may be too early. Ask again by then."""
        starts, seconds = self.meter.rate
        if not 0 < cost <= starts:
            return -math.inf
        due, excess = self._last_due + self.gap(self._last_cost), self._recent_cost + cost - starts
        if self._last_due == -math.inf:
            due = self.meter.taken_over_at + self.gap(starts if self.meter.has_costs else 1)
        for permit in self._recent:
            if excess <= 1e-9:
                break
            excess -= permit.costs[self.meter.number]
            due = max(due, min(permit.used_at, now) + MARGIN * seconds)
        return due

    def add(self, now: float, permit: Permit, *, came_at: float, not_before: float) -> None:
        """For when `opens_at` has come, to a start that has waited since ``came_at``."""
        meter, recent = self.meter, self._recent
        if not (cost := permit.costs[meter.number]):
            return
        seconds = meter.rate.seconds
        while recent and recent[0].used_at + MARGIN * seconds <= now:
            self._recent_cost -= recent.popleft().costs[meter.number]
        self._recent_cost = self._recent_cost + cost if recent else cost
        recent.append(permit)
        earliest = max(came_at - _TIMER_SLACK, now - _CATCH_UP)
        if not meter.is_alone:
            earliest = min(earliest, now - _HELD_BY_ANOTHER * seconds)
        due = max(self._last_due + self.gap(self._last_cost), earliest, not_before)
        self._last_due, self._last_cost = now if self._last_due == -math.inf else due, cost
        self._seconds += self.gap(cost) / MARGIN
        meter.longest = max(meter.longest, self._seconds)

    def as_numbers(self, now: float) -> list[float]:
        """Return what still counts of it, once every permit is used: pairs of a time and a cost."""
        number, since = self.meter.number, now - MARGIN * self.meter.rate.seconds
        return [each for one in self._recent if one.used_at > since for each in (one.used_at, one.costs[number])]

    def restore(self, numbers: Sequence[float]) -> None:
        for used_at, cost in zip(numbers[::2], numbers[1::2], strict=True):
            self._recent.append(Permit([cost] * (self.meter.number + 1), used_at))
            self._recent_cost += cost
            self._last_due, self._last_cost = used_at, cost
