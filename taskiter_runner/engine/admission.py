"""
When a call may start. It never waits and reads no clock: callers give the time, and are told until when to wait.

A call needs a slot, its turn under every limit, no pause, and a run that is still open. It waits for the limits that
all calls share in its slot, right before it starts. It waits for those of its values in the `Waitlist`, with no slot.
"""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Sequence

from taskiter_runner.core.outcome import Outcome
from taskiter_runner.core.policy import failures_allowed
from taskiter_runner.core.wait import MAX_WAITS, Wait
from taskiter_runner.engine.scope import Scope
from taskiter_runner.engine.waitlist import Waitlist
from taskiter_runner.engine.windows import Meter, Permit
from taskiter_runner.sdk.masking import one_line

log = logging.getLogger("taskiter")

_FAILURES_TO_JUDGE = 500
"""Fewer say too little about the rest of an input whose length is not known."""
_LOOK_WHILE_PAUSED = 0.25


class Admission(Scope):
    """
    :param stop_after: After so many failed items in a row no more start; with ``per``, none of that value.
    :param closes_after: With more failed items than this, nothing more starts. None for never.
    :param tolerated: For an input of unknown length, the percentage that may fail. It also closes when many items
        have failed, and more than that of those which have ended.
    """

    def __init__(
        self,
        width: int,
        meters: Sequence[Meter] = (),
        *,
        adaptive: bool = False,
        stop_after: int | None = None,
        closes_after: int | None = None,
        tolerated: str | None = None,
    ) -> None:
        self.on_change: Callable[[], object] = lambda: None
        """Called when more may start than before."""
        self.on_stop: Callable[[], object] = self.close
        """Called when ``stop_after`` stops all its calls."""
        of_values = [meter for meter in meters if meter.per is not None]
        of_all = (meter for meter in meters if meter.per is None)
        super().__init__(width, of_all, threading.Lock(), adapts=adaptive and not of_values)
        self.meters = meters
        self.waitlist = Waitlist(width, of_values, adapts=adaptive) if of_values else None
        self.adapts = adaptive
        self.stop_after = stop_after
        self.stopped_values = 0
        self.tolerated = tolerated
        self.is_closed = False
        self.paused_by: str | None = None
        """The option that a template has set to 0."""
        self.is_plain = not meters
        """Whether only a server's pause can keep a call that has a slot from starting."""
        self.paused_until = -math.inf
        self.awaiting_permits = 0
        """How many items do. The driver counts them."""
        self._holds_longest: Meter | None = None
        self._left: dict[str | None, int] = {}
        """For the first values that were stopped, how many items each has left unfinished."""
        self._closes_after = math.inf if closes_after is None else closes_after
        self._failed = self._passed = 0

    # -- Slots

    @property
    def has_free_slot(self) -> bool:
        return self.taken < self.width and not (self.is_closed or self.paused_by)

    def take_slot(self) -> None:
        self.taken += 1

    def free_slot(self) -> None:
        self.taken -= 1

    def may_keep_slot(self) -> bool:
        """Say whether the holder of a slot, whose item has ended, may go on to another."""
        return self.taken <= self.width and not (self.is_closed or self.paused_by)

    def set_width(self, width: int) -> None:
        is_wider, self.width = width > self.width, width
        if is_wider:
            self.on_change()

    def steer(self, now: float, ceiling: int, paused_by: str | None) -> None:
        """For when a template has changed. The meters have their new rates."""
        with self._lock:
            if self.paused_by and not paused_by:  # The starts that it has held are not made up for.
                self.paused_until = max(self.paused_until, now)
            self.paused_by = paused_by
            self._update()
        self.set_ceiling(ceiling)
        if self.waitlist is not None:
            self.waitlist.steer(now, ceiling)
        self.on_change()

    # -- Starts

    @property
    def is_barred(self) -> bool:
        """Whether none of its calls will start any more."""
        return self.is_closed or self.is_stopped

    def lets_start(self, now: float, permit: Permit | None) -> bool:
        return now >= self.paused_until and not self.paused_by and (permit is not None or not self.windows)

    def opens_at(self, now: float, costs: Sequence[float]) -> float:
        """Return when the next permit is due, or at least when to ask again."""
        if self.paused_by:
            return now + _LOOK_WHILE_PAUSED
        due, meter = self.last_to_open(now, costs)
        if due > now:
            self._holds_longest = meter
        return due

    def permit(self, now: float, costs: Sequence[float], *, came_at: float) -> Permit:
        """For when `opens_at` has come. The caller, who has waited since ``came_at``, must set its ``used_at``."""
        if not (permit := Permit(costs, too_dear=self.too_dear(costs))).too_dear:
            self.count_start(now, permit, came_at=came_at)
        return permit

    # -- What outcomes change

    def count(self, outcome: Outcome, scope: Scope | None) -> None:
        """For items that have ended for good. ``scope`` is this, or that of their value if they have one."""
        failed = len(outcome.errors or ())
        self.count_passes(len(outcome.values) - failed)
        for _ in range(failed):
            self.count_failure()
        if self.stop_after and scope is not None and scope.count_in_a_row(outcome, self.stop_after):
            self._note_stop(scope)

    def count_failure(self) -> None:
        with self._lock:
            self._failed = failed = self._failed + 1
            self.is_closed |= failed > self._closes_after
            if self.tolerated is not None and failed >= _FAILURES_TO_JUDGE:
                self.is_closed |= failed > failures_allowed(self.tolerated, failed + self._passed)
            self._update()

    def count_passes(self, count: int) -> None:
        """For items that have succeeded or were skipped, also in an earlier try. Only ``tolerated`` needs it."""
        with self._lock:
            self._passed += count

    def count_left(self, scope: Scope, items: int) -> None:
        """For items that will not start."""
        with self._lock:
            if scope.name in self._left:
                self._left[scope.name] += items

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._update()

    def _note_stop(self, scope: Scope) -> None:
        with self._lock:
            self.stopped_values += scope is not self
            if is_named := len(self._left) < MAX_WAITS:
                self._left[scope.name] = 0
            self._update()
        if is_named:
            of_value = "" if scope.name is None else f" of {one_line(scope.name)!r}"
            log.warning("%s items%s in a row have failed, so no more of them start", self.stop_after, of_value)
        if scope is self:
            self.on_stop()

    def _update(self) -> None:
        self.is_plain = not (self.meters or self.paused_by or self.is_barred)

    # -- For the report

    @property
    def rated_seconds(self) -> float:
        """How long the starts so far take under the limit that is tightest for them."""
        return max((meter.longest for meter in self.meters), default=0.0)

    def stops(self) -> list[Wait]:
        with self._lock:
            return [Wait("stopped", value=one_line(name), items=items) for name, items in self._left.items()]

    def waits(self, now: float) -> list[Wait]:
        """Any thread may ask."""
        found, items = self.stops(), self.awaiting_permits
        if self.paused_by:
            return [Wait("paused", limit=self.paused_by), *found]
        if self.paused_until > now:
            found.append(Wait("retry_after", items=items, seconds=round(self.paused_until - now, 3)))
        elif items and (meter := self._holds_longest):
            found.append(Wait("limit", limit=one_line(meter.text), items=items))
        for wait in self.waitlist.waits(now) if self.waitlist is not None else ():
            wait.value, wait.limit = one_line(wait.value), one_line(wait.limit)
            found.append(wait)
        return found
