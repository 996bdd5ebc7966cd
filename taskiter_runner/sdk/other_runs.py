"""What lasts from one Dag run to the next, and what a task can learn of other runs."""

from __future__ import annotations

from collections.abc import Collection

from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import comms

from taskiter_runner.sdk.xcoms import send

_MOST_KEYS = 10_000

States = dict[str, dict[str, str | None]]
"""By run id, and then by task id. That of a mapped instance has an underscore and its map index after it."""


def variable_keys(prefix: str) -> list[str]:
    """`Variable` would ask the worker's secrets backends and its cache, which never hold what is written here."""
    reply = send(comms.GetVariableKeys(prefix=prefix, limit=_MOST_KEYS))
    if reply.total_entries > _MOST_KEYS:
        raise RuntimeError(f"there are over {_MOST_KEYS:,} variables whose keys begin with {prefix}; delete them")
    return list(reply.keys)


def get_variable(key: str) -> str | None:
    try:
        reply = send(comms.GetVariable(key=key))
        if isinstance(reply, comms.ErrorResponse):
            raise AirflowRuntimeError(reply)
    except AirflowRuntimeError as error:
        if error.error.error != ErrorType.VARIABLE_NOT_FOUND:
            raise
        return None
    return reply.value or ""


def put_variable(key: str, value: str, description: str) -> None:
    send(comms.PutVariable(key=key, value=value, description=description))


def delete_variable(key: str) -> None:
    send(comms.DeleteVariable(key=key))


def task_states(dag_id: str, task_ids: Collection[str], run_id: str | None = None) -> States:
    """In one run, or in all."""
    request = comms.GetTaskStates(dag_id=dag_id, task_ids=sorted(task_ids), run_ids=[run_id] if run_id else None)
    return send(request).task_states  # type: ignore[no-any-return]


def has_succeeded(dag_id: str, run_id: str) -> bool:
    return bool(send(comms.GetDRCount(dag_id=dag_id, run_ids=[run_id], states=["success"])).count)
