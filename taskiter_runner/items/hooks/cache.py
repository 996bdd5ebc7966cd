"""What one thread keeps for its next items, and when the calling code may have it."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSkipException

from taskiter_runner.core import thread_life
from taskiter_runner.core.current import CURRENT
from taskiter_runner.items.hooks.keys import Key, SetUp

log = logging.getLogger("taskiter")

MOST_KEPT = 16
"""For each thread. Beyond that, what has been unused for longest is closed."""

_ITEMS = str(Path(__file__).parents[1])
_STEPS = ("execute", "resume")


class Kept(Protocol):
    def close(self) -> None: ...


class ThreadCache:
    """
    Only its own thread uses it. What is in use is out of the cache, so no two hooks ever have the same thing.

    It goes when its thread ends, and a thread on which an item has timed out ends with that item.
    """

    def __init__(self) -> None:
        self.task: Any = None
        """The indexed task whose blocking step is running, once that has used a hook."""
        self.is_building = False
        """Whether a set-up is running. What that makes on the way is part of what it builds."""
        self.step_state: dict[object, Any] = {}
        """For each way of reuse, what it needs to remember until the step ends."""
        self._kept: list[tuple[Key, Kept]] = []
        self._endings: list[Callable[[bool], object]] = []
        self._is_closed_with_thread = False

    def build(self, set_up: SetUp) -> Any:
        self.is_building = True
        try:
            return set_up.run()
        finally:
            self.is_building = False

    def take(self, key: Key) -> Any:
        for position in reversed(range(len(self._kept))):
            if self._kept[position][0] == key:
                return self._kept.pop(position)[1]
        return None

    def put(self, key: Key, kept: Kept) -> None:
        if not self._is_closed_with_thread:
            self._is_closed_with_thread = True
            _stocked.add(self)
            thread_life.close_with_thread(self._close)
        self._kept.append((key, kept))
        if len(self._kept) > MOST_KEPT:
            self._kept.pop(0)[1].close()

    def at_end_of_step(self, ending: Callable[[bool], object]) -> None:
        """:param ending: Is told whether the step has failed."""
        self._endings.append(ending)

    def begin_step(self, task: Any) -> None:
        self.task = task
        task.before_leaving_thread(self._end_step)

    def _end_step(self, error: BaseException | None) -> None:
        has_failed = isinstance(error, Exception) and not isinstance(
            error, AirflowSkipException | AirflowRescheduleException
        )
        self.task, self.step_state = None, {}
        while self._endings:
            try:
                self._endings.pop()(has_failed)
            except Exception as failure:
                log.debug("What a hook has built is not reused: %r", failure)

    def _close(self) -> None:
        self._is_closed_with_thread = False
        _stocked.discard(self)
        while self._kept:
            self._kept.pop()[1].close()


class _Own(threading.local):
    def __init__(self) -> None:
        self.cache = ThreadCache()


_own = _Own()
_stocked: set[ThreadCache] = set()
"""A forked child must not let go of its parent's connections, as some drivers would then log out."""


def cache_of_step() -> ThreadCache | None:
    """
    Return the thread's cache if the caller is the blocking step of an item, on the thread that runs it.

    Anywhere else, such as in a coroutine, a callback, a resource or a thread that the item has started, a hook may be
    in use for longer than the step, or beside another item's.
    """
    if (task := CURRENT.get()) is None or asyncio._get_running_loop() is not None:
        return None
    cache = _own.cache
    if cache.task is not task:
        if cache.task is not None or not _is_in_step(sys._getframe()):
            return None
        cache.begin_step(task)
    return None if cache.is_building else cache


def _is_in_step(frame: FrameType | None) -> bool:
    """It looks at the stack, because marking the step would cost the items that use no hook."""
    while frame is not None:
        if frame.f_code.co_name in _STEPS and frame.f_code.co_filename.startswith(_ITEMS):
            return True
        frame = frame.f_back
    return False


def _start_afresh_in_child() -> None:
    _stocked.add(_own.cache)
    _own.cache = ThreadCache()


os.register_at_fork(after_in_child=_start_afresh_in_child)
