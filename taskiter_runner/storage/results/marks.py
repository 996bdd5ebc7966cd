"""What every task must know of results before it has met one. This module imports nothing of the package."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NamedTuple

HANDLE_MARK = "__taskiter_result__"
RESULT_CLASS = "taskiter_runner.XComIterable"

PUSHING: ContextVar[Any] = ContextVar("taskiter_pushing", default=None)
"""The task instance whose XCom is being serialized, if one is."""


class Origin(NamedTuple):
    """Where an XCom was read."""

    dag_id: str
    task_id: str
    key: str
