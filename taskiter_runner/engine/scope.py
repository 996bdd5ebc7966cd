"""What some calls have in common as they start: slots, windows, a pause and a brake. It reads no clock."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence

from taskiter_runner.core.outcome import Outcome
from taskiter_runner.engine.adaptive import Adaptive
from taskiter_runner.engine.windows import Meter, Permit, Window


class Scope:
    """
    That of all calls of a task or a step, or of those with one value of ``per``.

    One thread at a time takes and frees slots, sits out and asks for permits. Any may call the rest.
    """

    name: str | None = None
    """The value, if it is that of one."""
    adaptive: Adaptive | None = None
    paused_until = -math.inf
    """As a server has asked."""
    failures_in_a_row = 0
    is_stopped = False
    """Set for good by ``stop_after``."""
    sitting_out = 0

    def __init__(self, width: int, meters: Iterable[Meter], lock: threading.Lock, *, adapts: bool) -> None:
        self.ceiling = self.width = width
        self.taken = 0
        self.windows = [*map(Window, meters)]
        self._lock = lock
        if adapts:
            self.adaptive = Adaptive(self)

    # -- Slots

    def set_width(self, width: int) -> None:
        """Below the slots that are taken, those are given up as their items end."""
        self.width = width

    def set_ceiling(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self.set_width(ceiling if self.adaptive is None else min(self.width, ceiling))

    def sit_out(self) -> None:
        """For the holder of a slot whose item waits for another attempt. It must `rejoin`."""
        self.sitting_out += 1

    @property
    def may_rejoin(self) -> bool:
        """False only while the width is below the slots that are taken."""
        return self.taken - self.sitting_out < self.width

    def rejoin(self) -> None:
        self.sitting_out -= 1

    # -- Starts

    def last_to_open(self, now: float, costs: Sequence[float]) -> tuple[float, Meter | None]:
        """Return when the pause and every window let a call start, and the limit that holds it longest, if one does."""
        due, meter = self.paused_until, None
        for window in self.windows:
            if (own := window.opens_at(now, costs[window.meter.number])) > due:
                due, meter = own, window.meter
        return due, meter

    def too_dear(self, costs: Sequence[float]) -> Meter | None:
        return next((each.meter for each in self.windows if costs[each.meter.number] > each.meter.rate.starts), None)

    def count_start(self, now: float, permit: Permit, *, came_at: float) -> None:
        for window in self.windows:
            window.add(now, permit, came_at=came_at, not_before=self.paused_until)

    # -- What outcomes change

    def pause(self, now: float, seconds: float) -> bool:
        """Say whether this begins a pause, and does not just fall within one or lengthen it."""
        with self._lock:
            until, self.paused_until = self.paused_until, max(self.paused_until, now + seconds)
        return now >= until

    def count_in_a_row(self, outcome: Outcome, most: int) -> bool:
        """
        Say whether this stops it. A skip says nothing of the service, so it neither counts nor ends a row.

        Nor does an item that fails again: the bad items of a whole input follow one another once the others are kept.
        """
        with self._lock:
            was_stopped = self.is_stopped
            for offset in range(len(outcome.values)):
                if outcome.errors and offset in outcome.errors:
                    self.failures_in_a_row += not outcome.slice.has_failed_before(offset)
                    self.is_stopped |= self.failures_in_a_row >= most
                elif offset not in (outcome.skips or ()):
                    self.failures_in_a_row = 0
            return self.is_stopped and not was_stopped
