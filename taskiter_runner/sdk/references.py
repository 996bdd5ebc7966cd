"""Which XComs of one task another takes as arguments."""

from __future__ import annotations

from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator

from taskiter_runner.sdk.node import references_in
from taskiter_runner.sdk.shapes import is_iterated
from taskiter_runner.sdk.shares import DisguisedMappedOperator


def keys_taken_by(task: Any, task_id: str) -> set[str]:
    return {key for producer, key in references_of(task) if producer.task_id == task_id}


def references_of(task: Any) -> list[tuple[Any, str]]:
    if isinstance(task, DisguisedMappedOperator):  # The shares of a spread task hold nothing of its arguments.
        (task,) = (each for each in task.downstream_list if getattr(each, "shares_id", None) == task.task_id)
    if is_iterated(task):
        arguments = task.taken
    elif isinstance(task, MappedOperator):
        expanded = getattr(task, "op_kwargs_expand_input", task.expand_input)
        arguments = references_in([task.partial_kwargs, expanded.value])
    else:
        arguments = references_in([getattr(task, name, None) for name in task.template_fields])
    return list(XComArg.iter_xcom_references(arguments))
