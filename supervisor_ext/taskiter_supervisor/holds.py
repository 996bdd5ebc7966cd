"""
Telling from outside a process for how long one thread has held its GIL. It is plain logic over the system's counters.

A thread that waits for the GIL wakes every 5 ms to ask for it, and uses next to no CPU. The rules:

- The pulse's thread is such a waiter whenever the pulse stands still. If it doesn't wake, the process is stopped or
  starved of CPU, and that time proves nothing.
- A thread that has been waiting like it, and then stops waking or uses CPU, has got the GIL. The hold starts anew.
- Turns too short to show in that way go to the waiters by chance. So the pulse must have missed many for each thread.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_WAKES_PER_LOOK = 40
_WAKES_PER_THREAD = 30
_CPU_NOISE = 0.025
"""The system counts in hundredths of a second."""


class Usage(NamedTuple):
    """Of one thread."""

    wakes: int
    cpu_seconds: float


class Hold:
    """What is known since the pulse was last seen to beat."""

    def __init__(self, pulse_thread: int) -> None:
        self.seconds = 0.0
        """For how long the GIL has surely been held. It is 0 until that is beyond chance."""
        self._pulse_thread = pulse_thread
        self._before: Mapping[int, Usage] = {}
        self._waiters: set[int] = set()
        self._since = 0.0
        self._missed = 0

    def look(self, now: float, threads: Mapping[int, Usage]) -> None:
        if self._pulse_thread not in self._before:
            self._before, self._since = threads, now
            return
        used = {
            thread: Usage(usage.wakes - before.wakes, usage.cpu_seconds - before.cpu_seconds)
            for thread, usage in threads.items()
            if (before := self._before.get(thread))
        }
        if (pulse := used.get(self._pulse_thread)) is None or pulse.wakes < _WAKES_PER_LOOK:
            return
        idle = {thread for thread, usage in used.items() if usage.cpu_seconds <= pulse.cpu_seconds + _CPU_NOISE}
        if all(thread in idle and used[thread].wakes >= pulse.wakes / 4 for thread in self._waiters):
            self._missed += pulse.wakes
        else:
            self._since, self._missed, self._waiters = now, 0, set()
        self._before = threads
        self._waiters |= {thread for thread in idle if pulse.wakes / 2 <= used[thread].wakes <= pulse.wakes * 2}
        rivals = sum(usage.wakes >= pulse.wakes / 4 or thread not in idle for thread, usage in used.items())
        self.seconds = now - self._since if self._missed >= _WAKES_PER_THREAD * rivals else 0.0
