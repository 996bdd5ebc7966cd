"""How a Dag node passes for the operator that it wraps, and which of its fields are really the items'."""

from __future__ import annotations

from typing import Any

from airflow.sdk import BaseOperator

from taskiter_runner.sdk.pattern import Pattern

_HOOKS = {"pre_execute": "_pre_execute_hook", "post_execute": "_post_execute_hook"}
_ONLY_FOR_ITEMS = ("on_execute_callback", "on_success_callback", "on_skipped_callback")
_FOR_BOTH = ("on_failure_callback", "on_retry_callback", "inlets", "outlets")


class DisguisedOperator(BaseOperator):
    """Has the wrapped operator's name and colours, and none of the flags with which a scheduler bypasses the worker."""

    _can_skip_downstream = True

    def look_like(self, pattern: Pattern) -> None:
        mapped = pattern.mapped
        self._wrapped_type = mapped.task_type
        self._task_module = mapped._task_module
        self.custom_operator_name = mapped.operator_name
        self.ui_color, self.ui_fgcolor = mapped.ui_color, mapped.ui_fgcolor
        self.returns_dag_result = mapped.returns_dag_result
        for flag in ("is_setup", "is_teardown", "on_failure_fail_dagrun"):
            if mapped.partial_kwargs.get(flag):
                setattr(self, flag, True)

    @property
    def task_type(self) -> str:
        return getattr(self, "_wrapped_type", type(self).__name__)


def arguments_for(pattern: Pattern) -> dict[str, Any]:
    """Return the constructor's arguments for the node."""
    mapped = pattern.mapped
    prefix = mapped.task_group.child_id("") if mapped.task_group else ""
    arguments = {
        **pattern.base_arguments,
        "task_id": mapped.task_id.removeprefix(prefix),  # The constructor adds it again.
        "map_index_template": None,  # It names items; Airflow would render it for the whole task.
        **{name: getattr(mapped, name) for name in ("dag", "task_group", "params", "start_date", "end_date")},
    }
    if pattern.is_decorated:
        arguments["multiple_outputs"] = mapped.multiple_outputs  # type: ignore[attr-defined]
    return arguments


def loop_around(operator: Any) -> Any:
    """Return the Dag loop that a task is in, or None. Airflow 3.3 has no such class."""
    group = operator.task_group
    while group is not None and type(group).__name__ != "LoopTaskGroup":
        group = group.parent_group
    return group


def take_item_fields(node: BaseOperator, pattern: Pattern) -> dict[str, Any]:
    """
    Return what each item's operator gets from the node, and take from the node what must not also run for it.

    They are read now, and not when the task was defined, so that a cluster policy's changes count.
    """
    fields = {name: getattr(node, _HOOKS.get(name, name)) for name in (*_HOOKS, *_ONLY_FOR_ITEMS, *_FOR_BOTH)}
    vars(node).update(dict.fromkeys(_HOOKS.values()), **{name: [] for name in _ONLY_FOR_ITEMS})
    return {name: value for name, value in fields.items() if value or name in pattern.base_arguments}
