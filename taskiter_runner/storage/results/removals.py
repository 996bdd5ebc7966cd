"""What an incremental task has stored of the keys that have left its input."""

from __future__ import annotations

from typing import Any

import msgspec

from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import finals
from taskiter_runner.storage.keys import REMOVALS_KEY
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.fetching import fetch_for
from taskiter_runner.storage.results.format import VERSION, Handle, Removals, ResultUnavailable
from taskiter_runner.storage.results.reader import Fetch
from taskiter_runner.storage.results.records import Records
from taskiter_runner.storage.xcom_access import XComOwner


def removals_of(holder: XComOwner) -> Removals | None:
    """None unless its latest try has ended. Raises `ResultUnavailable`."""
    stored = finals.latest(holder, REMOVALS_KEY, xcoms.fetch_one_stored(*holder[:3], REMOVALS_KEY, -1), -1)
    try:
        return None if stored is None else msgspec.convert(holder.whole(stored), Removals)
    except (LookupError, TypeError, ValueError) as error:
        raise ResultUnavailable(f"the list of what {holder.task_id} has removed is damaged: {error}") from error


def removed_records(holder: XComOwner, *, has_result: bool, error: str | None = None) -> Records[Any]:
    """:param has_result: Whether the task has finished, and so must have said what is removed."""
    removals = removals_of(holder)
    fetch = fetch_for(Handle(VERSION, holder.dag_id, holder.run_id, holder.task_id, 0))
    return records_in(removals, holder.task_id, fetch, has_result=has_result, error=error)


def records_in(
    removals: Removals | None, task_id: str, fetch: Fetch, *, has_result: bool, error: str | None = None
) -> Records[Any]:
    if removals is None and has_result:
        raise ResultUnavailable(
            f"{task_id} has not stored what has left its input. That takes ItemPolicy(incremental=True)"
        )
    if removals and removals.unknown:
        raise ResultUnavailable(
            f"nobody knows what has left the input of {task_id}, as {removals.unknown}. Compare what you have "
            'stored with its records of the state "success". The next run reports removals again'
        )
    passes = [Entries(removals.removed, fetch)] if removals else []
    return Records(task_id, passes, "removed", error)
