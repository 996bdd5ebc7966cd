"""
The stop flag.

- It is set once, by a signal handler or any thread, with no lock. The first cause is the one that the task fails with.
- It is asked before every read, start, retry and wait. After it is set, no item starts and none is recorded.
- The main thread watches it, and then winds the run down; see `taskiter_runner.task.watch`.

The threads of a try, whose names begin with "taskiter-":

- Main: watches the stop flag, takes signals, and winds a stopped run down. Blocks on: nothing.
- run: opens the input and the checkpoint, runs the event loop, and concludes. On the loop are async items, sources
  and resources, triggers and every wait. Blocks on: requests, before and after the items.
- input: reads items into blocks, and runs a sync source and ``.map()`` functions. Blocks on: requests; user code; the
  items falling behind.
- feed: identifies, resolves and slices blocks. Blocks on: a key's function; the items falling behind.
- item (many): builds and runs sync items, one after another until one has to wait; the loop then takes that one over.
  It opens and closes its own resources and hook clients. Blocks on: user code.
- resource (many): opens, holds and closes one sync resource of the task. Blocks on: user code.
- recorder: every 50 ms, writes the finished items to the ledger and counts them. Blocks on: the disk.
- checkpoints: stores checkpoints. Blocks on: requests.
- records: stores the result and the records while the items run. Blocks on: requests.
- followups: runs success and skip callbacks once their outcome is stored, and ``retry_policy``. Blocks on: user code.
- reporter, report: log progress and store the live report; store the last one. Blocks on: requests.
- requests*: make requests that others don't wait for, such as storing a page or reading ahead. Blocks on: requests.
- steering: renders the templates in ``task_concurrency`` and ``rate_limit`` every 10 s. Blocks on: requests.
- fork-server: with ``run_in="process"``, hears from the process that forks the workers. Blocks on: its pipe.
- pulse: with a timeout, shows the supervisor ten times a second that the GIL can be had. Blocks on: nothing.
- kill (many): after a timeout or a stop, does one thing that may hang: an ``on_kill()``, an interruption, closing the
  resources, or storing the last records. Blocks on: user code; requests.
- last-checkpoint: after a stop, stores what has finished. Blocks on: requests.
- channel-*, relay*: own the socket to the supervisor, and pass on the requests of child processes. Blocks on: the
  sockets.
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
