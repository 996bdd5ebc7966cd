"""
The calls that wait for the limits of their values, and hold no slot meanwhile. It reads no clock. The rules:

- Calls with the same values queue in their order. The first of a queue has a ticket, and so has each retry.
- A call that a value holds up stands in that value's line, and none with a later ticket passes it. So none starves.
- A call with several values lines up for the one with the longest gap first. It keeps that place while it waits for
  the others, which costs that value little. While its first value is paused or full, it keeps no other place.
- The first value is the one that a Retry-After, an adaptive width and ``stop_after`` are about.
- A value has no more calls under way than the task has slots, counting those that wait for a retry.
"""

from __future__ import annotations

import heapq
import itertools
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from taskiter_runner.core.block import Charge
from taskiter_runner.core.wait import MAX_WAITS, Reason, Wait
from taskiter_runner.engine.values import Value, Values
from taskiter_runner.engine.windows import Meter, Permit

_RETRIES_FIRST = -(2**62)


class Turn(NamedTuple):
    """A call's leave to take a slot. It must be given back to `Waitlist.end`."""

    values: list[Value]
    permit: Permit


class _Entry(NamedTuple):
    call: Any
    charge: Charge


@dataclass(slots=True, eq=False)
class _Queue:
    values: list[Value]
    entries: deque[_Entry]
    since: float
    is_retry: bool
    ticket: int = 0
    items: int = 0
    look_at: float = math.inf
    lines: Sequence[Value] = ()
    held_by: tuple[Reason, Value, Meter | None] | None = None


class Waitlist:
    """Any thread may use it."""

    def __init__(self, width: int, meters: Sequence[Meter], *, adapts: bool) -> None:
        self.on_news: Callable[[], object] = lambda: None
        """Called when a call may be due before the time that `watch` has returned."""
        self.items = 0
        """How many wait."""
        self._values = Values(width, meters, adapts=adapts)
        self._queues: dict[tuple[str, ...], _Queue] = {}
        self._retries: set[_Queue] = set()
        self._looks: list[tuple[float, int, _Queue]] = []
        self._numbers = itertools.count()
        self._watched_until = -math.inf
        self._lock = threading.Lock()

    def add(self, call: Any, charge: Charge, now: float) -> None:
        with self._lock:
            if (queue := self._queues.get(charge.values)) is None:
                queue = self._queues[charge.values] = self._new_queue(charge, now, now, is_retry=False)
            self._put(queue, call, charge)

    def add_retry(self, call: Any, charge: Charge, now: float, due: float) -> None:
        """For one whose earlier attempt has not yet given back its turn."""
        with self._lock:
            self._retries.add(queue := self._new_queue(charge, now, max(now, due), is_retry=True))
            queue.values[0].taken += 1
            queue.values[0].sit_out()
            self._put(queue, call, charge)

    def take(self, now: float) -> tuple[Any, Turn] | None:
        """Return a call that may take a slot. So may one of a value that is stopped, in order to be called off."""
        with self._lock:
            looks = self._looks
            while looks and looks[0][0] <= now:
                at, _, queue = heapq.heappop(looks)
                if at == queue.look_at:
                    queue.look_at = math.inf
                    if queue.values[0].is_stopped or self._is_due(queue, now):
                        return self._start(queue, now)
            return None

    def end(self, turn: Turn, now: float) -> None:
        with self._lock:
            turn.permit.used_at = min(turn.permit.used_at, now)
            first = turn.values[0]
            first.taken -= 1
            self._values.release(turn.values)
            self._wake_first_in_line(first, now)
            if first.is_stopped and first.sitting_out:
                for queue in self._retries:
                    if queue.values[0] is first:
                        self._look(queue, now)

    def watch(self, *, has_free_slot: bool) -> float:
        """Return when to `take` again, which may be never."""
        with self._lock:
            due = self._looks[0][0] if self._looks else math.inf
            self._watched_until = due if has_free_slot else -math.inf
            return due if has_free_slot else math.inf

    def has_calls_of(self, values: tuple[str, ...]) -> bool:
        return values in self._queues

    def take_retries(self) -> list[Any]:
        """For when nothing will start any more."""
        with self._lock:
            retries, self._retries = self._retries, set()
            return [queue.entries[0].call for queue in retries]

    def steer(self, now: float, ceiling: int) -> None:
        with self._lock:
            self._values.set_ceiling(ceiling)
            for queue in (*self._queues.values(), *self._retries):
                self._look(queue, max(now, queue.since))

    def waits(self, now: float) -> list[Wait]:
        """Return those that most items have, with nothing masked."""
        items = Counter[tuple[Reason, Value, Meter | None]]()
        with self._lock:
            for queue in (*self._queues.values(), *self._retries):
                if (first := queue.values[0]).paused_until > now:
                    items["retry_after", first, None] += queue.items
                elif queue.held_by:
                    items[queue.held_by] += queue.items
        found = [
            Wait(reason, None, meter.text if meter else None, value.name, count, _seconds_left(reason, value, now))
            for (reason, value, meter), count in items.items()
        ]
        return heapq.nlargest(MAX_WAITS // 2, found, key=lambda wait: (wait.seconds is not None, wait.items))

    def _new_queue(self, charge: Charge, now: float, due: float, *, is_retry: bool) -> _Queue:
        queue = _Queue(self._values.hold(charge.values, now), deque(), due, is_retry)
        queue.ticket = next(self._numbers) + _RETRIES_FIRST * is_retry
        self._look(queue, now if queue.values[0].is_stopped else due)
        return queue

    def _put(self, queue: _Queue, call: Any, charge: Charge) -> None:
        queue.entries.append(_Entry(call, charge))
        queue.items += charge.items
        self.items += charge.items

    def _look(self, queue: _Queue, at: float) -> None:
        if at < queue.look_at:
            queue.look_at = at
            heapq.heappush(self._looks, (at, next(self._numbers), queue))
            if at < self._watched_until:
                self._watched_until = -math.inf
                self.on_news()

    def _is_due(self, queue: _Queue, now: float) -> bool:
        """If not, it stands in line, and is looked at when its time has come or it moves to the front."""
        values, costs = queue.values, queue.entries[0].charge.costs
        first = values[0]
        if not (first.may_rejoin if queue.is_retry else first.taken < first.width):
            return self._hold(queue, [first], ("width", first, None), now)
        if first.paused_until > now:
            self._look(queue, first.paused_until)
            return self._hold(queue, [first], None, now)
        ordered = values if len(values) == 1 else sorted(values, key=lambda value: -value.longest_gap(costs))
        for count, value in enumerate(ordered, 1):
            if (ahead := value.first_in_line()) is not None and ahead.ticket < queue.ticket:
                return self._hold(queue, ordered[:count], ahead.held_by, now)
            due, meter = value.last_to_open(now, costs)
            if due > now:
                self._look(queue, due)
                return self._hold(queue, ordered[:count], ("limit", value, meter), now)
        return True

    def _hold(
        self, queue: _Queue, lines: Sequence[Value], by: tuple[Reason, Value, Meter | None] | None, now: float
    ) -> bool:
        for value in queue.lines:
            if value not in lines:
                value.leave_line(queue.ticket)
                self._wake_first_in_line(value, now)
        for value in lines:
            value.join_line(queue.ticket, queue)
        queue.lines, queue.held_by = lines, by
        return False

    def _wake_first_in_line(self, value: Value, now: float) -> None:
        if (queue := value.first_in_line()) is not None:
            self._look(queue, now)

    def _start(self, queue: _Queue, now: float) -> tuple[Any, Turn]:
        call, charge = queue.entries.popleft()
        values, permit = queue.values, Permit(charge.costs)
        self._hold(queue, (), queue.held_by, now)
        queue.items -= charge.items
        self.items -= charge.items
        permit.too_dear = next(filter(None, (value.too_dear(charge.costs) for value in values)), None)
        for value in () if permit.too_dear or values[0].is_stopped else values:
            value.count_start(now, permit, came_at=queue.since)
        if queue.is_retry:
            values[0].rejoin()
            self._retries.discard(queue)
        else:
            values[0].taken += 1
        if queue.entries:
            self._values.hold(charge.values, now)
            queue.ticket = next(self._numbers)
            self._look(queue, now)
        elif not queue.is_retry:
            del self._queues[charge.values]
        return call, Turn(values, permit)


def _seconds_left(reason: Reason, value: Value, now: float) -> float | None:
    return round(value.paused_until - now, 3) if reason == "retry_after" else None
