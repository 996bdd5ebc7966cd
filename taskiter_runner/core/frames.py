"""Where each thread is."""

from __future__ import annotations

import gc
import sys
from types import FrameType


def current_frames() -> dict[int, FrameType]:
    """By thread. Python 3.11 may collect garbage while it holds its list of threads, and a finalizer then deadlocks."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collects:
            gc.enable()
