"""For the unit tests of Dags that iterate. docs/testing.md shows each name in use."""

from taskiter_runner.testing.made import make_result
from taskiter_runner.testing.reading import TaskRun, read_task
from taskiter_runner.testing.running import run_task

__all__ = ["TaskRun", "make_result", "read_task", "run_task"]
