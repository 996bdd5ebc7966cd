"""Telling a result's handle from a user's dict, and opening it. Any task that reads an XCom imports this."""

from __future__ import annotations

from typing import Any

from taskiter_runner.sdk import features
from taskiter_runner.storage.keys import HANDLE_MARK, Origin


def opened(value: Any, origin: Origin, *, previous_pass: bool = False) -> Any:
    """Return an XCom's value, or if it is the handle of a result, that result."""
    if value is None and may_be_elsewhere(origin):
        node = _iterated_task(origin)
        if node is None or (value := _latest(None, origin)) is None:
            from taskiter_runner.storage.results import unlisted

            return None if previous_pass else unlisted.find(origin, node)
    elif is_lost_object(value, origin):
        value = _latest(None, origin) or _without_a_later_one(value, origin)
        return opened(value, origin, previous_pass=previous_pass) if has_mark(value) else value
    elif not has_mark(value) or not _is_handle(value, origin):
        return value
    elif value.get("try_number"):
        value = _latest(value, origin._replace(run_id=value["run_id"], map_index=value["map_index"]))
    if value is None:
        return None
    from taskiter_runner.storage.results.iterable import open_result

    return open_result(value, previous_pass=previous_pass)


def is_object_path(value: Any) -> bool:
    """Object storage answers for a missing object with its path, as after a late write of an earlier try's."""
    return type(value) is str and "://" in value


def is_lost_object(value: Any, origin: Origin) -> bool:
    return is_object_path(value) and origin.run_id is not None and _iterated_task(origin) is not None


def _without_a_later_one(path: str, origin: Origin) -> str:
    from taskiter_runner.storage.results.format import ResultUnavailable

    if origin.key == "return_value":
        raise ResultUnavailable(f"the result of {origin.task_id} is missing from the XCom backend; clear that task")
    return path  # It may be an operator's link.


def may_be_elsewhere(origin: Origin) -> bool:
    """Say whether there is perhaps a result where no handle was found. It takes no request."""
    if origin.run_id is None or origin.key.startswith("taskiter."):
        return False
    if _running_dag(origin) is None:
        return origin.key != "return_value" and features.ITERATION.misfit is None
    return _iterated_task(origin) is not None


def _iterated_task(origin: Origin) -> Any:
    node = None if (dag := _running_dag(origin)) is None else dag.task_dict.get(origin.task_id)
    return node if getattr(type(node), "is_taskiter_node", False) else None


def _running_dag(origin: Origin) -> Any:
    """None unless it is the one that was asked."""
    from airflow.sdk import get_current_context

    try:
        dag = get_current_context()["dag"]
    except (RuntimeError, KeyError):
        return None
    return dag if dag.dag_id == origin.dag_id else None


def _latest(found: dict[str, Any] | None, origin: Origin) -> Any:
    from taskiter_runner.storage import finals
    from taskiter_runner.storage.xcom_access import XComOwner

    holder = XComOwner(origin.dag_id, str(origin.run_id), origin.task_id)
    return finals.latest(holder, origin.key, found, -1 if origin.map_index is None else origin.map_index)


def opened_from(sequence: Any, value: Any) -> Any:
    """The same for a value of a `LazyXComSequence`."""
    if not has_mark(value):
        return value
    from taskiter_runner.sdk import xcoms

    return opened(value, Origin(*xcoms.address_of(sequence)), previous_pass=xcoms.reads_previous_pass(sequence))


def has_mark(value: Any) -> bool:
    return type(value) is dict and HANDLE_MARK in value


def _is_handle(value: dict[str, Any], origin: Origin) -> bool:
    """A handle names the task that it is stored under. One too damaged for that is known by where it is."""
    from taskiter_runner.sdk import xcoms

    if (value.get("dag_id"), value.get("task_id")) == (origin.dag_id, origin.task_id):
        return True
    return origin.key == xcoms.RETURN_KEY and xcoms.is_iterated(origin.dag_id, origin.task_id)
