"""
The channel between a task and its supervisor, safe for any number of callers.

`switch_on` makes the task's comms object safe. From then on forked and virtualenv children can call Airflow as they
are. A spawned child shares nothing with the task, so it is told where to call::

    ProcessPoolExecutor(initializer=connect_child, initargs=(child_address(),))

Importing this package imports nothing from Airflow.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from taskiter_comms.errors import ChannelClosed, LookupAborted

if TYPE_CHECKING:
    from taskiter_comms.relay import Address

__all__ = ["ChannelClosed", "LookupAborted", "child_address", "connect_child", "switch_on"]


def switch_on(comms: object, on_lost: Callable[[], object] | None = None) -> None:
    """
    Make ``comms.send`` and ``comms.asend`` safe from any mix of threads, loops and signal handlers.

    Call it on the main thread with ``task_runner.SUPERVISOR_COMMS``; calling it again only adds ``on_lost``. That is
    called once, on a thread of its own, as soon as the stream ends and just before the waiting calls fail with
    `ChannelClosed` or `LookupAborted`. Under ``dag.test()`` there is no supervisor to lose, and it is never called.
    """
    from taskiter_comms import adapter

    adapter.switch_on(comms, on_lost)


def child_address() -> Address:
    """Return what a spawned child passes to `connect_child`. It is picklable, and good until the task ends."""
    from taskiter_comms import adapter

    link = adapter.current_link()
    if link is None:
        raise RuntimeError("This process has no channel to share; call switch_on() first")
    return link.address


def connect_child(address: Address) -> None:
    """
    In a spawned child, send ``task_runner.SUPERVISOR_COMMS`` and the logs through the task.

    Call it before the child imports Airflow, which would otherwise try to set up the database that tasks are denied.
    """
    os.environ["PYTHON_OPERATORS_VIRTUAL_ENV_MODE"] = "1"
    from taskiter_comms import adapter

    adapter.connect_child(address)
