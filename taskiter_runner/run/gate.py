"""What every start waits for: the rate limit, and the end of a pause that a server asked for."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from taskiter_runner.policy import Rate

_MARGIN = 1.01
"""A request takes a varying time to reach the server that counts it."""
_CATCH_UP = 0.25
"""Starts that were waiting, and that a busy machine held back by up to this many seconds, are made good."""
_TIMER_SLACK = 0.02
"""And so many seconds for those that came later, as they may have been behind one that a late timer held back."""


@dataclass(slots=True)
class Permit:
    used_at: float = math.inf
    """When the start really happened, which for a thread is later than the permit was given."""


class Gate:
    """
    Starts are spaced evenly, and each also waits until the start ``rate.starts`` before it is a whole window old.

    Any thread may `pause` and ask `is_open`; `enter` is for the loop.
    """

    def __init__(self, rate: Rate | None) -> None:
        self._rate = rate
        self._paused_until = 0.0
        self._pausing = threading.Lock()
        self._next_start = 0.0
        self._recent: deque[Permit] = deque(maxlen=rate.starts if rate else 0)
        self._queue = asyncio.Lock()

    def is_open(self) -> bool:
        """Say whether a start needs no `enter`."""
        return self._rate is None and (not self._paused_until or time.monotonic() >= self._paused_until)

    def pause(self, seconds: float) -> bool:
        """Say whether this begins a pause, and does not just fall within one or lengthen it."""
        with self._pausing:
            now, until = time.monotonic(), self._paused_until
            self._paused_until = max(until, now + seconds)
        return now >= until

    async def enter(self, is_called_off: Callable[[], bool]) -> Permit | None:
        """Wait for a permit, unless the start is called off first. The caller must set its ``used_at``."""
        came_at = time.monotonic()
        async with self._queue:
            while not is_called_off() and (delay := self._opens_at() - time.monotonic()) > 0:
                await asyncio.sleep(0.005 if delay == math.inf else min(delay, 0.5))
            if is_called_off():
                return None
            self._recent.append(permit := Permit())
            if self._rate:
                spacing = _MARGIN * self._rate.seconds / self._rate.starts
                now = time.monotonic()
                due = max(self._next_start, came_at - _TIMER_SLACK, self._paused_until, now - _CATCH_UP)
                self._next_start = (due if self._next_start else now) + spacing
            return permit

    def _opens_at(self) -> float:
        is_full = self._rate and len(self._recent) == self._rate.starts
        window_ends = self._recent[0].used_at + _MARGIN * self._rate.seconds if self._rate and is_full else 0
        return max(self._paused_until, self._next_start, window_ends)
