"""
The engine's clock, which an item can move on. So a timeout comes when an item is stuck, and never because it is slow.

It moves for all items of the task, so a task that has timeouts runs one at a time.
"""

import asyncio
import ctypes
import os
import threading
import time
from pathlib import Path

from taskiter_runner.engine import loop, timeouts
from taskiter_runner.engine.attempt import Attempt

LONG = 600
"""Seconds that never pass by themselves, and that one `skip_ahead` passes, jitter included."""
_SKIPS = Path(os.environ["AIRFLOW_HOME"], f"skips-{os.getpid()}")  # Worker processes inherit it.
_SKIPS.touch()
_time_left = Attempt.time_left


def skip_ahead():
    with _SKIPS.open("a") as file:
        file.write("\n")


def skip_ahead_and_hold_the_gil():
    ctypes.PyDLL(None).system(f"echo >> '{_SKIPS}'; exec sleep 600".encode())


def _now():
    return time.monotonic() + 2 * LONG * _SKIPS.stat().st_size


def _looking_often(attempt, now):
    """Nothing wakes the loop when a thread moves the clock."""
    return _time_left(attempt, now) if attempt.awaits else min(_time_left(attempt, now), 0.05)


loop.monotonic = timeouts.monotonic = _now
Attempt.time_left = _looking_often
asyncio.BaseEventLoop.time = lambda _: _now() if threading.current_thread().name == "taskiter-run" else time.monotonic()
