"""
Whether what an incremental task has changed in a run has reached the tasks that read it. The rules:

- The Dag run has succeeded, and no task after this one has failed. A run is judged by its last tasks alone.
- No reader was skipped, unless the Dag asks for that with a branch or a trigger rule. Such a one may never run.
- The readers are the tasks that name those records. If there is none, they are all that could ask for them.
"""

from __future__ import annotations

import logging
from collections.abc import Collection
from functools import cached_property
from typing import Any

from taskiter_runner.sdk import other_runs
from taskiter_runner.sdk.references import keys_taken_by
from taskiter_runner.sdk.shapes import is_iterated
from taskiter_runner.storage.keys import RECORDS_KEY
from taskiter_runner.storage.results.entries import selecting

log = logging.getLogger("taskiter")

_SKIPPED_WHEN_ALL_IS_WELL = ("one_failed", "all_failed", "all_skipped")


class Readers:
    def __init__(self, task: Any, run_id: str) -> None:
        self._task, self._run_id = task, run_id

    @cached_property
    def have_had_fresh(self) -> bool:
        return self._have_had("fresh", {selecting(None, True), selecting("success", True)})

    @cached_property
    def have_had_removed(self) -> bool:
        return self._have_had("removed", {selecting("removed", None)})

    def _have_had(self, kind: str, keys: Collection[str]) -> bool:
        if not self._is_green:
            return False
        why = "a task after this one has failed" if {"failed", "upstream_failed"} & self._states_after else None
        if not why and "skipped" in self._states_after:
            skipped = (each.task_id for each in self._readers(keys) if self._was_passed_over(each))
            why = next((f"{task_id} was skipped" for task_id in skipped), None)
        if why:
            log.info("Any %s records of the run %s are given again, as %s there", kind, self._run_id, why)
        return not why

    @cached_property
    def _is_green(self) -> bool:
        return other_runs.has_succeeded(self._task.dag_id, self._run_id)

    @cached_property
    def _states_after(self) -> set[str | None]:
        return self._states(self._task.get_flat_relative_ids(upstream=False))

    def _states(self, task_ids: Collection[str]) -> set[str | None]:
        found = other_runs.task_states(self._task.dag_id, task_ids, self._run_id) if task_ids else {}
        return set(found.get(self._run_id, {}).values()) - {"removed"}

    def _readers(self, keys: Collection[str]) -> list[Any]:
        taken = [(child, keys_taken_by(child, self._task.task_id)) for child in self._task.downstream_list]
        wide = selecting(None, None), selecting("success", None)
        return [child for child, own in taken if not own.isdisjoint(keys)] or [
            child for child, own in taken if any(key in wide or not key.startswith(RECORDS_KEY) for key in own)
        ]

    def _was_passed_over(self, reader: Any) -> bool:
        before = self._task.get_flat_relative_ids(upstream=True)
        between = [each for each in reader.get_flat_relatives(upstream=True) if each.task_id not in before]
        has_branch = any(not is_iterated(each) and each.inherits_from_skipmixin for each in between)
        is_meant = has_branch or reader.trigger_rule in _SKIPPED_WHEN_ALL_IS_WELL
        return not is_meant and self._states([reader.task_id]) == {"skipped"}
