"""What every task must know of results before it has met one. This module imports nothing of the package."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NamedTuple

HANDLE_MARK = "__taskiter_result__"
RECORDS_KEY = "taskiter.records"
"""
The XCom with a try's `Account`. All whose keys begin like this go past the XCom backend, so that REST can read them.

What ``records()`` refers to is this, a colon and a state. Nothing is stored there.
"""
PAGE_KEY = "taskiter.page"
RECORD_CLASS = "taskiter_runner.ItemRecord"
RESULT_CLASS = "taskiter_runner.XComIterable"

PUSHING: ContextVar[Any] = ContextVar("taskiter_pushing", default=None)
"""The task instance whose XCom is being serialized, if one is."""


class Origin(NamedTuple):
    """Where an XCom was read."""

    dag_id: str
    task_id: str
    key: str
