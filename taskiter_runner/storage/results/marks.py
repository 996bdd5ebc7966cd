"""What every task must know of results before it has met one. This module imports nothing of the package."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NamedTuple

HANDLE_MARK = "__taskiter_result__"
RECORDS_KEY = "taskiter.records"
"""The XCom with the handle of a try's records. What ``records()`` refers to is this, a dot and a state."""
RESULT_CLASS = "taskiter_runner.XComIterable"

PUSHING: ContextVar[Any] = ContextVar("taskiter_pushing", default=None)
"""The task instance whose XCom is being serialized, if one is."""


class Origin(NamedTuple):
    """Where an XCom was read."""

    dag_id: str
    task_id: str
    key: str
