"""
The stop flag.

- It is set once, by a signal handler or any thread, with no lock. The first cause is the one that the task fails with.
- It is asked before every read, start, retry and wait. After it is set, no item starts and none is recorded.
- The main thread watches it, and then winds the run down; see `taskiter_runner.task.watch`.
"""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable


class Stopped(BaseException):
    """Unwinds a thread of ours once the flag is set. It is no Exception, so that nothing takes it for a failed item."""


class Stop:
    def __init__(self) -> None:
        self._causes: list[tuple[BaseException, float, bool]] = []
        self.cause: BaseException | None = None
        self.turns = 0
        """How often the main thread has looked at it. A signal's handler runs on that thread, between two looks."""

    def set(self, cause: BaseException, *, is_kill: bool = False) -> None:
        self._causes.append((cause, time.monotonic(), is_kill))  # Atomic, so that racing callers agree on the first.
        self.cause = self._causes[0][0]

    @property
    def at(self) -> float:
        """When it was set, on the monotonic clock."""
        return self._causes[0][1]

    def was_signalled(self) -> bool:
        """Say whether the task has been told to end, first waiting for the handler of any signal that is under way."""
        enough = self.turns + 2
        while self.turns < enough and not self.cause:
            time.sleep(0.005)
        return bool(self.cause) and self._causes[0][2]

    def check(self) -> None:
        if self.cause:
            raise Stopped

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        self.check()

    def thread(self, name: str, work: Callable[[], object]) -> threading.Thread:
        """Start a thread that can't keep the process alive, and whose failure stops the run."""

        def run() -> None:
            try:
                work()
            except Stopped:
                pass
            except BaseException as error:
                self.set(error)

        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(run,), name=f"taskiter-{name}", daemon=True
        )
        thread.start()
        return thread
