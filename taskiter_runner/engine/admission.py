"""When an item may start: it needs a slot, its turn under the rate limit, no pause, and a run that is still open."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from taskiter_runner.core.policy import Rate, failures_allowed

_FAILURES_TO_JUDGE = 500
"""Fewer say too little about the rest of an input whose length is not known."""

_MARGIN = 1.01
"""A request takes a varying time to reach the server that counts it."""
_CATCH_UP = 0.25
"""Starts that were waiting, and that a busy machine delayed by up to this many seconds, may follow without a gap."""
_TIMER_SLACK = 0.02
"""And so many seconds for those that came later, as they may have been behind one that a late timer held back."""


@dataclass(slots=True)
class Permit:
    """One start's turn under the rate limit."""

    cost: float = 1
    used_at: float = math.inf
    """When the start really happened, which for a thread is later than the permit was given."""


class Admission:
    """
    It never waits and reads no clock: callers give the time, and are told until when to wait.

    Starts are spaced by their costs, and each also waits until its cost fits into the window that ends with it.
    One thread takes and frees slots, sits out and asks for permits. Any may call the rest.

    :param closes_after: With more failed items than this, nothing more starts. None for never.
    :param tolerated: For an input of unknown length, the percentage that may fail. It also closes when many items
        have failed, and more than that of those which have ended.
    """

    def __init__(
        self, width: int, rate: Rate | None = None, *, closes_after: int | None = None, tolerated: str | None = None
    ) -> None:
        self.ceiling = width
        self.width = width
        self.on_widening: Callable[[], object] = lambda: None
        self.taken = 0
        self.is_closed = False
        self.rate = rate
        self.tolerated = tolerated
        self._closes_after = math.inf if closes_after is None else closes_after
        self._failed = self._passed = 0
        self._paused_until = -math.inf
        self._lock = threading.Lock()
        self._next_start = -math.inf
        self._recent: deque[Permit] = deque()
        self._recent_cost = 0.0
        self._sitting_out = 0
        self.rated_seconds = 0.0
        """How long the starts so far take at the rate."""

    # -- Slots

    @property
    def has_free_slot(self) -> bool:
        return self.taken < self.width and not self.is_closed

    def take_slot(self) -> None:
        self.taken += 1

    def free_slot(self) -> None:
        self.taken -= 1

    def may_keep_slot(self) -> bool:
        """Say whether the holder of a slot, whose item has ended, may go on to another."""
        return self.taken <= self.width and not self.is_closed

    def set_width(self, width: int) -> None:
        """Below the slots that are taken, those are given up as their items end."""
        is_wider, self.width = width > self.width, width
        if is_wider:
            self.on_widening()

    def sit_out(self) -> None:
        """For the holder of a slot whose item waits for another attempt. It must `rejoin`."""
        self._sitting_out += 1

    @property
    def may_rejoin(self) -> bool:
        """False only while the width is below the slots that are taken."""
        return self.taken - self._sitting_out < self.width

    def rejoin(self) -> None:
        self._sitting_out -= 1

    # -- Starts

    def lets_start(self, now: float, permit: Permit | None) -> bool:
        return now >= self._paused_until and (permit is not None or self.rate is None)

    def opens_at(self, cost: float = 1) -> float:
        """Return when the next permit is due. That is infinity for as long as it depends on one that is unused."""
        due = max(self._paused_until, self._next_start)
        if self.rate:
            excess = self._recent_cost + cost - self.rate.starts
            for permit in self._recent:
                if excess <= 0:
                    break
                excess -= permit.cost
                due = max(due, permit.used_at + _MARGIN * self.rate.seconds)
        return due

    def permit(self, now: float, cost: float = 1, *, came_at: float) -> Permit:
        """For when `opens_at` has come. The caller, who has waited since ``came_at``, must set its ``used_at``."""
        permit, recent = Permit(cost), self._recent
        if self.rate and cost:
            window = _MARGIN * self.rate.seconds
            while recent and recent[0].used_at + window <= now:
                self._recent_cost -= recent.popleft().cost
            recent.append(permit)
            self._recent_cost += cost
            self.rated_seconds += self.rate.seconds * cost / self.rate.starts
            due = max(self._next_start, came_at - _TIMER_SLACK, self._paused_until, now - _CATCH_UP)
            is_first = self._next_start == -math.inf
            self._next_start = (now if is_first else due) + window * cost / self.rate.starts
        return permit

    # -- What outcomes change

    def pause(self, now: float, seconds: float) -> bool:
        """Say whether this begins a pause, and does not just fall within one or lengthen it."""
        with self._lock:
            until, self._paused_until = self._paused_until, max(self._paused_until, now + seconds)
        return now >= until

    def count_failure(self) -> None:
        with self._lock:
            self._failed = failed = self._failed + 1
            self.is_closed |= failed > self._closes_after
            if self.tolerated is not None and failed >= _FAILURES_TO_JUDGE:
                self.is_closed |= failed > failures_allowed(self.tolerated, failed + self._passed)

    def count_passes(self, count: int) -> None:
        """For items that have succeeded or were skipped, also in an earlier try. Only ``tolerated`` needs it."""
        with self._lock:
            self._passed += count
