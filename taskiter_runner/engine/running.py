"""The indexed tasks that are running: calling their ``on_kill()``, and naming them should this process die."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import NamedTuple

from taskiter_comms.last_words import LastWords
from taskiter_comms.pulse import Pulse
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.engine.threads import in_own_thread
from taskiter_runner.items.task import IndexedTask
from taskiter_runner.sdk.masking import describe

log = logging.getLogger("taskiter")

_Line = Callable[[bytes], object]


class DueRetry(NamedTuple):
    at: float
    attempts: int
    """How many the item has had."""
    error: str


class Running:
    """
    Any thread may call any method. A task is removed once: by its end, or by what kills it.

    :param last_words: Gets a line for each, and must have one for every slot.
    :param pulse: Hears of each that is killed, as its thread may run on.
    """

    def __init__(self, last_words: LastWords | None = None, pulse: Pulse | None = None) -> None:
        self._lines: dict[IndexedTask, tuple[_Line, float]] = {}
        """With when each began, and in that order."""
        self._last_words = last_words
        self._pulse = pulse
        self._free_lines: list[_Line] = []
        self._new_lines = itertools.count()
        self._retries: dict[int, DueRetry] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, task: IndexedTask, now: float) -> None:
        try:
            line = self._free_lines.pop()
        except IndexError:
            line = _no_line if self._last_words is None else self._last_words.line(next(self._new_lines))
        if self._last_words is not None:
            line(task.early_name().encode())
        self._lines[task] = line, now

    def oldest(self, count: int) -> list[tuple[IndexedTask, float]]:
        return [(task, began) for task, (_, began) in itertools.islice(self._lines.copy().items(), count)]

    def note_retry(self, failure: Outcome, at: float) -> None:
        if failure.errors and at > monotonic():
            given, errors = failure.slice, {id(error): error for error in failure.errors.values()}
            retries = {each: DueRetry(at, failure.attempts, describe(error)) for each, error in errors.items()}
            for offset, error in failure.errors.items():
                self._retries[given.block.indexes[given.positions[offset]]] = retries[id(error)]

    def due_retries(self, now: float) -> dict[int, DueRetry]:
        """Return, by index, those of the items that are waiting for one."""
        for index, retry in self._retries.copy().items():
            if retry.at <= now and self._retries.get(index) is retry:
                self._retries.pop(index, None)
        return self._retries.copy()

    def remove(self, task: IndexedTask) -> bool:
        """Say whether this call did it."""
        if (entry := self._lines.pop(task, None)) is None:
            return False
        line = entry[0]
        line(b"")
        self._free_lines.append(line)
        return True

    def kill_all(self) -> list[Future[None]]:
        """For after the stop flag is set, when a task that has not started never will."""
        return [killing for task in list(self._lines) if (killing := self.kill(task))]

    def kill(self, task: IndexedTask) -> Future[None] | None:
        """Return the call of its ``on_kill()``, if it has one and this is the first to ask."""
        if self._pulse is not None and not task.is_remote:
            self._pulse.note_abandoned_work()
        return in_own_thread(lambda: _call_on_kill(task)) if self.remove(task) and task.has_on_kill else None


def _no_line(text: bytes) -> None:
    pass


def _call_on_kill(task: IndexedTask) -> None:
    CURRENT.set(task)
    try:
        task.on_kill()
    except BaseException:
        log.exception("on_kill() of %s failed", task.name)
