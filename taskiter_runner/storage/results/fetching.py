"""Getting handles, accounts and pages from the XComs of another task."""

from __future__ import annotations

from typing import Any

import msgspec

from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import finals
from taskiter_runner.storage.keys import HANDLE_MARK, RECORDS_KEY
from taskiter_runner.storage.xcom_access import XComOwner
from taskiter_runner.storage.results.format import (
    READABLE_VERSIONS,
    VERSION,
    Account,
    Handle,
    ResultUnavailable,
    read_account,
)
from taskiter_runner.storage.results.pages import Fetch


def read_handle(stored: dict[str, Any], previous_pass: bool | None) -> Handle:
    """A handle that is too long for one XCom costs a request for each further piece."""
    version = stored.get(HANDLE_MARK)
    if type(version) is int and version > VERSION:
        raise ResultUnavailable(f"a result has format version {version}; upgrade airflow-taskiter on this worker")
    try:
        if type(version) is not int or version not in READABLE_VERSIONS:
            raise ValueError(f"its format version is {version!r:.40}")
        address = msgspec.convert({**stored, "parts": []}, Handle)
        holder = XComOwner(address.dag_id, address.run_id, address.task_id, previous_pass)
        return msgspec.convert(holder.whole(stored), Handle)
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
