"""A batch that a worker runs."""

from __future__ import annotations

from typing import Any

from taskiter_runner.engine.processes.task import ProcessTask
from taskiter_runner.engine.processes.wire import PackedError
from taskiter_runner.items.batch_task import NamedAsBatch


class BatchProcessTask(NamedAsBatch, ProcessTask):
    def row_for(self, result: Any) -> Any:
        return result.with_errors(PackedError.unpack)
