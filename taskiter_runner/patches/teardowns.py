"""Letting a teardown free what a partly failed setup has made. Every Dag imports this module, so it imports little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from taskiter_runner.sdk.shapes import is_iterated


def validate(wrapped: Callable[..., Any], dag: Any, args: Any, kwargs: Any) -> Any:
    for setup in [task for task in dag.tasks if task.is_setup and is_iterated(task)]:
        from airflow.sdk import TriggerRule

        from taskiter_runner.sdk.taken import keys_taken_by
        from taskiter_runner.storage.marks import RECORDS_KEY

        for task in setup.downstream_list:
            takes_records = any(key.startswith(RECORDS_KEY) for key in keys_taken_by(task, setup.task_id))
            if takes_records and task.trigger_rule == TriggerRule.ALL_DONE_SETUP_SUCCESS:
                task.trigger_rule = TriggerRule.ALL_DONE
    return wrapped(*args, **kwargs)
