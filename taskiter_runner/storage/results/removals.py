"""What an incremental task has stored of the keys that have left its input."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import msgspec

from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import claims, finals
from taskiter_runner.storage.keys import REMOVALS_KEY
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.fetching import accounts_of, fetch_for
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
    back = _come_back(holder, removals, fetch) if removals and removals.removed.items and not removals.unknown else ()
    return records_in(removals, holder.task_id, fetch, has_result=has_result, error=error, but=back)


def _come_back(holder: XComOwner, removals: Removals, fetch: Fetch) -> set[int]:
    """Return the indexes of the keys that a later run has again. Deleted now, they would never be made anew."""
    if not (later := claims.later_than(holder.dag_id, holder.task_id, holder.run_id, removals.try_number)):
        return set()
    index_of = {entry.key: entry.index for entry in Entries(removals.removed, fetch).all("success")}
    accounts = {
        ran: accounts_of(XComOwner(holder.dag_id, *ran)) for ran in {(each.run_id, each.task_id) for each in later}
    }
    touched = set[int]()
    for claim in later:
        has_account = any(each.ti_id == claim.ti_id for each in accounts[claim.run_id, claim.task_id])
        is_needed = claim.touched is None or claim.state == "whole"
        if is_needed and not claim.shares and (claim.state == "running" or not has_account):
            raise ResultUnavailable(
                f"{holder.task_id} has run again in {claim.run_id}, and what was removed in {holder.run_id} may have "
                "come back there. Leave it to the next run, which reports what is still to be removed"
            )
        touched |= claims.unpacked(claim.touched or b"") if claim.state != "whole" else set()
    back = {index for key, index in index_of.items() if touched and claims.hash_of_key(str(key)) in touched}
    wholes = (removals_of(holder._replace(run_id=each.run_id)) for each in later if each.state == "whole")
    results = [account.result for found in accounts.values() for account in found]
    for result in (*results, *(each.absent for each in wholes if each)):
        for block in (block for reader in Entries(result, fetch_for(result)).records.values() for block in reader):
            back.update(map(index_of.__getitem__, index_of.keys() & set(block.keys)))
    return back


def records_in(
    removals: Removals | None,
    task_id: str,
    fetch: Fetch,
    *,
    has_result: bool,
    error: str | None = None,
    but: Collection[int] = (),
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
    return Records(task_id, passes, "removed", error, but=but)
