"""Worker processes as the place where items run."""

from __future__ import annotations

from taskiter_runner.indexed.builder import Builder
from taskiter_runner.indexed.task import IndexedTask
from taskiter_runner.run.place import Place
from taskiter_runner.run.processes.pool import Pool
from taskiter_runner.run.processes.task import ProcessTask


class Processes(Place):
    is_remote = True

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._pool = pool = Pool(builder)
        self.task_for = lambda item: ProcessTask(builder, item, pool)

    def reserve(self, task: IndexedTask) -> None:
        assert isinstance(task, ProcessTask)
        task.reserve()

    def check_shared_values(self) -> None:
        super().check_shared_values()
        self._pool.check_shared_values()

    def close(self) -> None:
        self._pool.close()
