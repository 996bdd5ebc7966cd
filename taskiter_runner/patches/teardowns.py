"""
Letting a teardown free what a partly failed setup has made. Every Dag imports this module, so it imports little.

To the scheduler such a setup has simply failed. So its teardown is started however it has ended, and looks for itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from taskiter_runner.sdk.shapes import is_iterated

_CHECKED = "_checked_teardowns"
"""On an iterated setup: the ids of those that must not run if nothing has succeeded."""


def validate(wrapped: Callable[..., Any], dag: Any, args: Any, kwargs: Any) -> Any:
    for task in [task for task in dag.tasks if task.is_teardown]:
        if task.trigger_rule == "all_done_setup_success" and (setups := list(filter(is_iterated, _setups_of(task)))):
            from airflow.sdk import TriggerRule

            from taskiter_runner.sdk.references import keys_taken_by
            from taskiter_runner.storage.keys import RECORDS_KEY

            task.trigger_rule = TriggerRule.ALL_DONE
            if not any(key.startswith(RECORDS_KEY) for each in setups for key in keys_taken_by(task, each.task_id)):
                vars(setups[0]).setdefault(_CHECKED, set()).add(task.task_id)
    return wrapped(*args, **kwargs)


def prepare(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    ti = args[0] if args else kwargs["ti"]
    setups = _setups_of(ti.task) if ti.task.is_teardown else []
    if any(ti.task_id in vars(setup).get(_CHECKED, ()) for setup in filter(is_iterated, setups)):
        from taskiter_runner.task.teardowns import require_a_setup

        require_a_setup(ti, setups)
    return wrapped(*args, **kwargs)


def _setups_of(teardown: Any) -> list[Any]:
    return [task for task in teardown.upstream_list if task.is_setup]
