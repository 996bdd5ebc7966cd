"""
A sign of life that needs the GIL, by which the supervisor tells that something in the task holds it.

A thread writes its native id and a count to memory that the two processes share. The supervisor sends that memory in
answer to a `handshake.PULSE` request, which has the `Limits`.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from taskiter_comms import last_words

LINES = 2
_BEAT_SECONDS = 0.1


class Limits(NamedTuple):
    """When the supervisor is to kill the task, and what it then logs before the last words."""

    longest_hold: tuple[float, str] | None
    """How many seconds the GIL may be held at a stretch while there are last words, or work has been abandoned."""
    deadline: tuple[float, str] | None
    """In how many seconds it may no longer be held at all."""


class Pulse:
    """The task's side. Any thread may use it."""

    def __init__(self, descriptor: int) -> None:
        self._is_over = threading.Event()
        has_begun = threading.Event()
        self._memory = last_words.LastWords(descriptor)
        self._has_abandoned = False
        write = self._memory.line(0)
        threading.Thread(target=self._beat, args=(write, has_begun), name="taskiter-pulse", daemon=True).start()
        has_begun.wait()

    def note_abandoned_work(self) -> None:
        """It has no last words and may go on for ever. So from now on the limits always hold, even after `end`."""
        self._has_abandoned = True
        self._memory.line(1)(b"abandoned")

    def end(self) -> None:
        if not self._has_abandoned:
            self._is_over.set()

    def _beat(self, write: Callable[[bytes], None], has_begun: threading.Event) -> None:
        for count in itertools.count():
            write(b"%d %d" % (threading.get_native_id(), count))
            has_begun.set()
            if self._is_over.wait(_BEAT_SECONDS):
                return write(b"")


class Beat(NamedTuple):
    thread: int
    number: int
    has_abandoned_work: bool


def read(file: BinaryIO) -> Beat | None:
    """For the supervisor. None if there is no pulse to watch, or if a beat is just being written."""
    try:
        beat, *abandoned = last_words.read(file)
        thread, number = map(int, beat.split())
    except ValueError:
        return None
    return Beat(thread, number, bool(abandoned))
