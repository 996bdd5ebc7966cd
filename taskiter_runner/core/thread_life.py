"""
What a thread that runs items keeps from one item to the next, such as a connection, is closed on that same thread.

A thread that keeps something lives until the run ends, unless an item times out on it: then it runs no other.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

log = logging.getLogger("taskiter")


class _Own(threading.local):
    def __init__(self) -> None:
        self.closers: list[Callable[[], object]] = []


_own = _Own()
_closings: dict[int, Future[None]] = {}


def close_with_thread(close: Callable[[], object]) -> None:
    """Have this called on the calling thread when that has run its last item."""
    if not _own.closers:
        _closings[threading.get_ident()] = Future()
    _own.closers.append(close)


def closing_of(thread: int) -> Future[None] | None:
    """Return what is done once that thread has closed all it keeps, or None if it keeps nothing."""
    return _closings.get(thread)


def keeps_something() -> bool:
    return bool(_own.closers)


def close_mine() -> None:
    """Close what the calling thread keeps, the latest first."""
    while _own.closers:
        try:
            _own.closers.pop()()
        except BaseException:  # Also an interruption.
            log.exception("What a thread kept for its items could not be closed")
    if closing := _closings.pop(threading.get_ident(), None):
        closing.set_result(None)
