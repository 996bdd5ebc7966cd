"""Where items run, as ``ItemPolicy.run_in`` says."""

from __future__ import annotations

from taskiter_runner.indexed.builder import Builder


class Place:
    """The task's own process. Any thread may use it."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.job = builder.job
        self.task_for = builder.task_for

    def check_shared_values(self) -> None:
        self.builder.check_shared_values()


def place_for(builder: Builder) -> Place:
    """It may fork, so call it once the logs are set up and before the threads that record and read start."""
    return Place(builder)
