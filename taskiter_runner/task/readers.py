"""Whether what an incremental task has changed in a run has reached the tasks that read it."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any

from taskiter_runner.sdk import other_runs
from taskiter_runner.sdk.references import keys_taken_by
from taskiter_runner.storage.keys import RECORDS_KEY
from taskiter_runner.storage.results.entries import selecting


class Readers:
    """That the Dag run has succeeded is not enough: it also does if a reader was skipped, or is not a last task."""

    def __init__(self, dag: Any, name: str, run_id: str) -> None:
        self._taken = {child.task_id: keys_taken_by(child, name) for child in dag.get_task(name).downstream_list}
        self._is_green = cache(lambda: other_runs.has_succeeded(dag.dag_id, run_id))
        self._states = cache(lambda task_id: other_runs.task_states(dag.dag_id, [task_id], run_id).get(run_id, {}))

    def have_had_fresh(self) -> bool:
        return self._have_had({selecting(None, True), selecting("success", True)})

    def have_had_removed(self) -> bool:
        return self._have_had({selecting("removed", None)})

    def _have_had(self, keys: Collection[str]) -> bool:
        """If no task names those records, any may get them from the result, or from all the records."""
        readers = [child for child, taken in self._taken.items() if not taken.isdisjoint(keys)]
        return self._is_green() and all(map(self._has_run, readers or filter(self._may_read_any, self._taken)))

    def _may_read_any(self, task_id: str) -> bool:
        wide = selecting(None, None), selecting("success", None)
        return any(key in wide or not key.startswith(RECORDS_KEY) for key in self._taken[task_id])

    def _has_run(self, task_id: str) -> bool:
        states = set(self._states(task_id).values()) - {"removed"}
        return not states or ("success" in states and states <= {"success", "skipped"})
