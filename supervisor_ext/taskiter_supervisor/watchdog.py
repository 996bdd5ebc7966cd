"""Kills a task whose own timeouts can't fire, because one of its threads holds the GIL."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from taskiter_comms import pulse
from taskiter_supervisor.holds import Hold, Usage

_LOOK_SECONDS = 0.4
_MARGIN_SECONDS = 2
"""A hold that ends this soon after its limit is left to the task, which then ends in good order."""
_WAKES_PER_SECOND = 200
_WAKES = re.compile(rb"\nvoluntary_ctxt_switches:\s*(\d+)")


class Watchdog:
    """For the supervisor's own thread."""

    def __init__(self, pid: int, file: BinaryIO, limits: pulse.Limits) -> None:
        self.file = file
        self._pid = pid
        self._limits = limits
        self._began = self._looked_at = time.monotonic()
        self._beat: pulse.Beat | None = None
        self._hold: Hold | None = None
        self._words: list[str] = []

    def complaint(self, last_words: Callable[[], list[str]]) -> str | None:
        """Return the text of a limit that has been passed. It looks only now and then, however often it is asked."""
        if (now := time.monotonic()) < self._looked_at + _LOOK_SECONDS:
            return None
        self._looked_at = now
        before, self._beat = self._beat, pulse.read(self.file)
        if self._beat is None or self._beat != before:
            self._hold = None
            return None
        words, self._words = self._words, last_words()
        if self._hold is None or words != self._words:  # Changing them took the GIL too.
            self._hold = Hold(self._beat.thread)
        self._hold.look(now, _usage_by_thread(self._beat.thread, self._pid, now))
        if (held := self._hold.seconds - _MARGIN_SECONDS) < 0 or pulse.read(self.file) != before:
            return None
        longest_hold, deadline = self._limits
        if longest_hold and held >= longest_hold[0] and (self._words or self._beat.has_abandoned_work):
            return longest_hold[1]
        return deadline[1] if deadline and now >= self._began + deadline[0] + _MARGIN_SECONDS else None

    def kill(self) -> None:
        """No handler of a gentler signal could run. Its children go too, as nothing else would end them."""
        with suppress(psutil.Error):
            task = psutil.Process(self._pid)
            for process in [task, *task.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()
        with suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)


def _usage_by_thread(pulse_thread: int, pid: int, now: float) -> dict[int, Usage]:
    """Where the system counts no wakes, the clock stands in for them."""
    by_the_clock = int(now * _WAKES_PER_SECOND)
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_STOPPED:
            return {}
        if not _wakes(pid, pulse_thread):
            return {pulse_thread: Usage(by_the_clock, 0.0)}
        return {each.id: Usage(_wakes(pid, each.id), each.user_time + each.system_time) for each in process.threads()}
    except psutil.Error:
        return {}


def _wakes(pid: int, thread: int) -> int:
    try:
        found = _WAKES.search(Path(f"/proc/{pid}/task/{thread}/status").read_bytes())
    except OSError:
        return 0
    return int(found[1]) if found else 0
