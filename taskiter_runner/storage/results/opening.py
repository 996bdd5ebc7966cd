"""Telling a result's handle from a user's dict, and opening it. Any task that reads an XCom imports this."""

from __future__ import annotations

from typing import Any

from taskiter_runner.storage.marks import HANDLE_MARK, Origin


def opened(value: Any, origin: Origin, *, previous_pass: bool = False) -> Any:
    """Return an XCom's value, or if it is the handle of a result, that result."""
    if not has_mark(value) or not _is_handle(value, origin):
        return value
    from taskiter_runner.storage.results.iterable import open_result

    return open_result(value, previous_pass=previous_pass)


def opened_from(sequence: Any, value: Any) -> Any:
    """The same for a value of a `LazyXComSequence`."""
    if not has_mark(value):
        return value
    from taskiter_runner.sdk import xcoms

    return opened(value, Origin(*xcoms.address_of(sequence)))


def has_mark(value: Any) -> bool:
    return type(value) is dict and HANDLE_MARK in value


def _is_handle(value: dict[str, Any], origin: Origin) -> bool:
    """A handle names the task that it is stored under. One too damaged for that is known by where it is."""
    from taskiter_runner.sdk import xcoms

    if (value.get("dag_id"), value.get("task_id")) == (origin.dag_id, origin.task_id):
        return True
    return origin.key == xcoms.RETURN_KEY and xcoms.is_iterated(origin.dag_id, origin.task_id)
