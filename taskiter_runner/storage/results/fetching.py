"""Getting handles, accounts and segments from the XComs of another task."""

from __future__ import annotations

from typing import Any

import msgspec

from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import finals
from taskiter_runner.storage.keys import HANDLE_MARK, RECORDS_KEY
from taskiter_runner.storage.results.format import (
    VERSION,
    Account,
    Handle,
    ResultUnavailable,
    read_account,
    upgraded_handle,
)
from taskiter_runner.storage.results.reader import Fetch
from taskiter_runner.storage.xcom_access import XComOwner


def whole_handle(stored: dict[str, Any], previous_pass: bool | None) -> tuple[Handle, Any]:
    """Return it, and the value that was stored. One that is too long for an XCom costs a request for each piece."""
    version = stored.get(HANDLE_MARK)
    if type(version) is int and version > VERSION:
        raise ResultUnavailable(f"a result has format version {version}; upgrade airflow-taskiter on this worker")
    try:
        whole = XComOwner(stored["dag_id"], stored["run_id"], stored["task_id"], previous_pass).whole(stored)
        return msgspec.convert(upgraded_handle(whole), Handle), whole
    except Exception as error:
        raise ResultUnavailable(
            f"the handle of a result is damaged or can't be read: {error}. Clear its task with downstream tasks"
        ) from error


def fetch_for(handle: Handle, previous_pass: bool | None = False) -> Fetch:
    return lambda task_id, key: XComOwner(handle.dag_id, handle.run_id, task_id, previous_pass).get(key)


def accounts_of(holder: XComOwner, map_index: int | None = None) -> list[Account]:
    """Return the account of one instance, or of all that have one."""
    if map_index is None:
        stored = finals.latest_of_all(holder, RECORDS_KEY, list(finals.all_stored(holder, RECORDS_KEY)))
    else:
        found = xcoms.fetch_one_stored(holder.dag_id, holder.run_id, holder.task_id, RECORDS_KEY, map_index)
        stored = list(filter(None, [finals.latest(holder, RECORDS_KEY, found, map_index)]))
    return [read_account(first, holder.whole) for first in finals.ended(holder, RECORDS_KEY, stored)]
