"""Being told to end: by SIGTERM, or by the loss of the supervisor. Every iterated task's Dag file imports this."""

from __future__ import annotations

import _thread
import os
import time

from airflow.sdk.exceptions import AirflowException

from taskiter_runner import options
from taskiter_runner.core.stop import Stop


class Killed(AirflowException):
    """The task was told to end. Airflow retries it if it has a try left."""


def kill(stop: Stop, reason: str) -> None:
    """Set the flag, and bound the life of the process. A signal handler may call it."""
    stop.set(Killed(reason), is_kill=True)
    _thread.start_new_thread(_end_process_in_time, (time.monotonic(),))  # Unlike threading, it takes no lock.


def switch_channel_on(stop: Stop) -> None:
    """From now on, any thread may call Airflow, and the loss of the supervisor is a kill."""
    import taskiter_comms
    from taskiter_runner.sdk.execution import channel

    taskiter_comms.switch_on(channel(), on_lost=lambda: kill(stop, "the supervisor has gone"))


def _end_process_in_time(since: float) -> None:
    from taskiter_runner.engine.children import descendants, kill_all
    from taskiter_runner.sdk.execution import has_own_process

    if has_own_process():
        try:
            time.sleep(max(0, since + 0.9 * options.kill_grace_seconds() - time.monotonic()))
            kill_all(descendants())
        finally:
            os._exit(1)
