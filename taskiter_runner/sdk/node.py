"""How a Dag node passes for the operator that it wraps, and which of its fields are really the items'."""

from __future__ import annotations

import sys
from typing import Any

from airflow.sdk import BaseOperator

from taskiter_runner.sdk import features
from taskiter_runner.sdk.constructor import BASE_DEFAULTS
from taskiter_runner.sdk.pattern import Pattern
from taskiter_runner.sdk.xcom_args import Node, Reference

_HOOKS = {"pre_execute": "_pre_execute_hook", "post_execute": "_post_execute_hook"}
_KEPT_AS = {**_HOOKS, "task_display_name": "_task_display_name", "logger_name": "_logger_name"}
_NOT_PASSED_ON = ("task_id", "dag", "task_group", "params", "default_args", "map_index_template")
_ONLY_FOR_ITEMS = ("on_execute_callback", "on_success_callback", "on_skipped_callback")
_FOR_BOTH = ("on_failure_callback", "on_retry_callback", "inlets", "outlets")


class DisguisedOperator(BaseOperator):
    """Has the wrapped operator's name and colours, and none of the flags with which a scheduler bypasses the worker."""

    inherits_from_skipmixin = True

    def look_like(self, pattern: Pattern) -> None:
        mapped = pattern.mapped
        self._wrapped_type = mapped.task_type
        self._task_module = pattern.operator_class.__module__
        self.custom_operator_name = mapped.operator_name
        self.ui_color, self.ui_fgcolor = mapped.ui_color, mapped.ui_fgcolor
        self.returns_dag_result = mapped.returns_dag_result
        vars(self)["deserialization_allowed_class_fields"] = pattern.operator_class.deserialization_allowed_class_fields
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


def references_in(value: Any) -> list[Any]:
    """Find those that Airflow would. Its own search recurses, and looks at a part as often as it occurs."""
    found, waiting, seen = [], [value], set()
    while waiting:
        if type(part := waiting.pop()) in (int, str) or id(part) in seen:
            continue
        if isinstance(part, Reference | Node):
            found.append(part)
        elif isinstance(part, tuple | set | list | dict):
            seen.add(id(part))
            waiting += part.values() if isinstance(part, dict) else part
    return found[::-1]


def loop_around(operator: Any) -> Any:
    """Return the Dag loop that a task is in, or None. Airflow 3.3 has no such module."""
    loops = sys.modules.get("airflow.sdk.definitions._internal.loop")
    return loops and loops.get_enclosing_loop(operator)


def check_definable(pattern: Pattern) -> None:
    """Refuse a task whose definition needs a feature that is lost."""
    mapped = pattern.mapped
    features.require(features.ITERATION, *features.needed_by(pattern.operator_class))
    if not pattern.is_decorated:
        features.require(features.CLASSIC_OPERATORS)
    # These two can't wait for the task to run: other tasks would get the bare handles of the results that are stored.
    if mapped.get_closest_mapped_task_group() or loop_around(mapped):
        features.require(features.MAPPED_VALUES)
    if not features.works(features.XCOM_BACKENDS):
        from taskiter_runner.sdk import xcoms

        xcoms.check_backend()


def check_runnable(node: BaseOperator, item_fields: dict[str, Any]) -> None:
    """The same before the first item, for what may have been added to the task or its Dag since it was defined."""
    from taskiter_runner.sdk import execution, state

    needs = {
        features.ITERATION: True,
        features.DAG_TEST: not execution.has_own_process(),
        features.ASSET_EVENTS: node.outlets,
        features.CALLBACKS: any(value for name, value in item_fields.items() if name.endswith("callback")),
        features.EXPANDING: next(node.iter_mapped_dependants(), None),
        features.LATE_WIPE: state.is_backend_wiped(),
        features.TEARDOWNS: node.is_setup,
    }
    features.require(*(feature for feature, is_needed in needs.items() if is_needed))


def take_item_fields(node: BaseOperator, pattern: Pattern) -> dict[str, Any]:
    """
    Return what each item's operator gets from the node, and take from the node what must not also run for it.

    They are read now, and not when the task was defined, so that a cluster policy's changes count.
    """
    fields = {name: getattr(node, _HOOKS.get(name, name)) for name in (*_HOOKS, *_ONLY_FOR_ITEMS, *_FOR_BOTH)}
    fields = {name: value for name, value in fields.items() if value or name in pattern.base_arguments}
    others = {name: value for name, value in changed_base_fields(node, pattern).items() if name not in fields}
    vars(node).update(dict.fromkeys(_HOOKS.values()), **{name: [] for name in _ONLY_FOR_ITEMS})
    return fields | others


def changed_base_fields(node: BaseOperator, pattern: Pattern) -> dict[str, Any]:
    """Return those of the arguments that any operator takes whose value on the node is not the one it was given."""
    changed = {}
    for name, default in BASE_DEFAULTS.items():
        given = pattern.base_arguments.get(name, default)
        value = vars(node).get(_KEPT_AS.get(name, name), given)
        if name not in _NOT_PASSED_ON and value is not given and (value or given) and value != given:
            changed[name] = value
    return changed
