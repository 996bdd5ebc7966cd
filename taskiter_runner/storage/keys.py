"""The keys under which things are stored, and what else every task must know of results before it has met one."""

from __future__ import annotations

from contextvars import ContextVar
from hashlib import blake2b
from typing import Any, NamedTuple

HANDLE_MARK = "__taskiter_result__"
RECORDS_KEY = "taskiter.records"
"""
The XCom with a try's `Account`. All whose keys begin like this go past the XCom backend, so that REST can read them.

What ``records()`` refers to is this, a colon and what it selects. Nothing is stored there.
"""
REMOVALS_KEY = f"{RECORDS_KEY}.removals"
PAGE_KEY = "taskiter.page"
COMBINED_KEY = "taskiter.keys"
"""The handle of all that the items have pushed, if that has too many keys for each to have an XCom."""
REPORT_KEY = "taskiter.report"
ABSENCE_KEY = f"{REPORT_KEY}.absence"
CHECKPOINT_KEY = "taskiter.checkpoint"
SHARE_KEY = "taskiter.share"
FINAL_KEY = "taskiter.final"
BEGUN_KEY = "taskiter.begun"
RECORD_CLASS = "taskiter_runner.ItemRecord"
STEP_CLASS = "taskiter_runner.StepRecord"
RESULT_CLASS = "taskiter_runner.XComIterable"

PUSHING: ContextVar[Any] = ContextVar("taskiter_pushing", default=None)
"""The task instance whose XCom is being serialized, if one is."""


class Origin(NamedTuple):
    """Where an XCom was read."""

    dag_id: str
    task_id: str
    key: str
    run_id: str | None = None
    map_index: int | None = None
    prior_dates: bool = False


def final_key(key: str, try_number: int) -> str:
    """Return where a try keeps the last value that it gave a key. A user's key may be too long to add to."""
    own = key.removeprefix("taskiter.")
    return f"{FINAL_KEY}.{try_number}.{blake2b(key.encode(), digest_size=12).hexdigest() if own == key else own}"
