"""What an input is when its upstream did not succeed, or lies in a mapped task group. Both follow ``.expand()``."""

from __future__ import annotations

import logging
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.definitions.xcom_arg import PlainXComArg
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

from taskiter_runner.inputs.sources import Source
from taskiter_runner.sdk import shapes
from taskiter_runner.sdk.upstreams import is_in_loop
from taskiter_runner.sdk.xcom_args import Reference
from taskiter_runner.storage.keys import RECORDS_KEY

log = logging.getLogger("taskiter")

_FAILED = ("failed", "upstream_failed")


def resolve(value: Any, context: Any) -> Any:
    """Airflow 3.3 gives the outputs of a mapped task group as a list only if there are two or more."""
    if isinstance(value, PlainXComArg) and shapes.is_group_read_from_outside(value.operator, context["ti"].task):
        return LazyXComSequence(xcom_arg=value, ti=context["ti"])
    return value.resolve(context) if isinstance(value, Reference) else value


def is_skipped(inputs: Any, context: Any) -> bool:
    """
    Say whether an upstream of the input was skipped as a whole, and raise if one failed so.

    The instances of a mapped or iterated upstream that did not succeed only leave no value.
    """
    if not (upstreams := _tasks_of(inputs)) or (ti := context["ti"]).task.trigger_rule == "all_success":
        return False
    states = {task_id: _state(upstream, ti) for task_id, upstream in upstreams.items()}
    if is_in_loop(ti.task):  # The states may be a later pass's, so they only explain a value that is missing.
        states = {task_id: state for task_id, state in states.items() if not ti.xcom_pull(task_id)}
    whole = {task_id: state for task_id, state in states.items() if not _had_items(upstreams[task_id], state)}
    for task_id, state in states.items():
        if state in _FAILED and task_id in whole:
            raise AirflowFailException(f"there is nothing to iterate over, as {task_id} has ended as {state}")
        if state in _FAILED:
            log.warning("%s has ended as %s and has no result, so it gives no items", task_id, state)
    if skipped := [task_id for task_id, state in whole.items() if state == "skipped"]:
        log.info("There is nothing to iterate over, as %s was skipped", skipped[0])
    return bool(skipped)


def _tasks_of(inputs: Any) -> dict[str, Any]:
    """Return the tasks whose outputs are arguments of a product, rows, or all the rows."""
    values = inputs.values() if isinstance(inputs, dict) else [inputs] if isinstance(inputs, Reference) else inputs
    # A source takes its arguments as a @task does, however their tasks have ended.
    outputs = (value for value in values if isinstance(value, XComArg) and not isinstance(value, Source))
    references = (reference for output in outputs for reference in output.iter_references())
    # Records are there however their task has ended.
    return {task.task_id: task for task, key in references if not key.startswith(RECORDS_KEY)}


def _had_items(upstream: Any, state: str | None) -> bool:
    """Say whether this is an iterated task in whose place a mapped one would have been expanded."""
    if not shapes.is_iterated(upstream):
        return False
    return state != "upstream_failed" or not _tasks_of(upstream.recipe.inputs.value)


def _state(upstream: Any, ti: Any) -> str | None:
    """Return the state of the one instance that stands for the upstream; None if it has been expanded into several."""
    is_sibling = upstream.get_closest_mapped_task_group() and not shapes.is_group_read_from_outside(upstream, ti.task)
    index = ti.map_index if is_sibling else None
    found = ti.get_task_states(ti.dag_id, index, task_ids=[upstream.task_id], run_ids=[ti.run_id]).get(ti.run_id, {})
    return found.get(f"{upstream.task_id}_{index}" if is_sibling else upstream.task_id)  # type: ignore[no-any-return]
