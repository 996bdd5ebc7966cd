"""
The main thread's part: it runs no item and makes no request, so a signal always finds it free to end the run.

Once the stop flag is set, and counting in shares of ``[taskiter] kill_grace_seconds``:

- at once, each running operator's ``on_kill()`` is called, coroutines are cancelled and a last checkpoint is written;
- by 0.5, child processes are killed, whether or not those calls have returned;
- by 0.7, the task fails with the flag's cause, leaving the rest for its terminal state and callbacks;
- at 0.9, if the cause was a signal or the loss of the supervisor, the process ends whatever it is doing.
"""

from __future__ import annotations

import signal
import threading
import time
from concurrent import futures
from typing import Protocol

from airflow.sdk.exceptions import AirflowTaskTimeout

from taskiter_runner import options
from taskiter_runner.core.stop import Stop
from taskiter_runner.engine.children import descendants, kill_all
from taskiter_runner.sdk import execution, process
from taskiter_runner.task.killing import Killed


class Watched(Protocol):
    def drive(self) -> None:
        """Do all the work."""

    def interrupt(self) -> list[futures.Future[None]]:
        """Tell what is running to end, without waiting for it."""

    def save_what_is_finished(self) -> None: ...


def watch(run: Watched, stop: Stop) -> None:
    """Return when the run has ended by itself. Raise the flag's cause if it was stopped, or if it failed."""
    options.kill_grace_seconds()  # A bad value is refused now, and not when the run is stopped.
    if is_main := threading.current_thread() is threading.main_thread() and execution.has_own_process():
        process.die_of_segfaults()
    others = set() if execution.has_own_process() else descendants()
    try:
        try:
            driver = stop.thread("run", run.drive)
            while driver.is_alive() and not stop.cause:
                stop.turns += 1
                driver.join(0.02)
        finally:
            if is_main:  # While a timeout would still be caught: it must not cut the winding down short.
                signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException as error:  # execution_timeout, or Ctrl-C.
        stop.set(error)
    if not stop.cause:
        return
    saver = stop.thread("last-checkpoint", run.save_what_is_finished)
    children = descendants()  # Now, since on_kill() may end a process and orphan its children.
    futures.wait(run.interrupt(), time_left(stop, 0.5))
    kill_all((children | descendants()) - others)
    saver.join(time_left(stop, 0.7))
    kill_all(descendants() - others)  # A thread may have started another meanwhile.
    raise stop.cause


def was_told_to(stop: Stop) -> bool:
    """Say whether the run was stopped from outside, and not by a failure of its own."""
    return isinstance(stop.cause, Killed | AirflowTaskTimeout | KeyboardInterrupt)


def time_left(stop: Stop, share: float) -> float:
    """Return the seconds until a share of the grace has passed since the stop."""
    return max(0, stop.at + share * options.kill_grace_seconds() - time.monotonic())
