"""
The width that a service can bear, found by trying. It reads no clock.

- Until the first overload, each success adds a slot, which doubles the width with each round of calls.
- Each overloaded call takes a slot away. As many calls are refused as there are too many, so that lands on the limit.
- From there it tries one slot more now and then. If the service takes that, it grows ever faster again.
"""

from __future__ import annotations

import math
import threading
from typing import Protocol

FIRST_WIDTH = 4
_FEWEST_BETWEEN_TRIES = 20
"""So many successes, and two rounds more, come before each try of a width that was too much."""
_PAUSES_BETWEEN_TRIES = 10
"""If a refusal came with a pause, a try costs that much time, so they are this many times as far apart."""
_LONGEST_BETWEEN_TRIES = 600


class Slots(Protocol):
    ceiling: int
    width: int
    taken: int

    def set_width(self, width: int) -> None: ...


class Adaptive:
    """Steers the width of some slots, up to its ceiling. Any thread may use it."""

    def __init__(self, slots: Slots) -> None:
        self.refusing_since = math.inf
        """The first overload since the last success."""
        self._slots = slots
        self._lock = threading.Lock()
        self._too_much = 0
        """The width that last overloaded the service."""
        self._earned = 0.0
        self._next_try = -math.inf
        slots.set_width(min(FIRST_WIDTH, slots.ceiling))

    def count_success(self, now: float) -> None:
        slots = self._slots
        self.refusing_since = math.inf
        with self._lock:
            width = slots.width
            if width >= slots.ceiling or slots.taken < width or now < self._next_try:
                return  # A width that is not in use has not been shown to be safe.
            if width < self._too_much:
                self._earned += 1 / (_FEWEST_BETWEEN_TRIES + 2 * width)
            else:
                self._earned += min(1, (1 + width - self._too_much) / width)
            if self._earned >= 1:
                self._earned -= 1
                slots.set_width(width + 1)

    def count_overload(self, now: float, *, pause: float, narrows: bool) -> None:
        with self._lock:
            self.refusing_since = min(self.refusing_since, now)
            if narrows:
                self._slots.set_width(width := max(1, self._slots.width - 1))
                self._too_much, self._earned = width + 1, 0
                self._next_try = max(self._next_try, now + min(_PAUSES_BETWEEN_TRIES * pause, _LONGEST_BETWEEN_TRIES))
