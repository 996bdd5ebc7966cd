"""Where items run, as ``ItemPolicy.run_in`` says."""

from __future__ import annotations

from collections.abc import Callable

from taskiter_runner.indexed.builder import Builder
from taskiter_runner.indexed.task import IndexedTask
from taskiter_runner.inputs.items import Item


class Place:
    """The task's own process. Any thread may use it."""

    is_remote = False
    """Whether a task only blocks until its item has run elsewhere, and its ``on_kill()`` is sure to end that."""

    def __init__(self, builder: Builder) -> None:
        self.job = builder.job
        self.task_for: Callable[[Item], IndexedTask] = builder.task_for
        self._builder = builder

    def reserve(self, task: IndexedTask) -> None:
        """Make ready for a prepared task that is going to run."""

    def check_shared_values(self) -> None:
        self._builder.check_shared_values()

    def close(self) -> None:
        """For when all items have ended by themselves. After a stop, `watch` ends what is left."""


def place_for(builder: Builder) -> Place:
    """It may fork, so call it once the logs are set up and before the threads that record and read start."""
    if builder.job.policy.run_in == "thread":
        return Place(builder)
    from taskiter_runner.run.processes.place import Processes

    return Processes(builder)
