"""
Whether a spread task was begun by a release up to 0.2.0, whose shares each had one run of indexes.

Its shares go on like that for as long as one of them has outcomes from then. A share follows those that have succeeded,
or else those that have begun, or else its own checkpoint. Should they come to disagree, as when two start at the same
moment of which only one has run before, the collector fails and says what to clear.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.background import in_background
from taskiter_runner.sdk.state import CheckpointStorage
from taskiter_runner.storage.checkpoints.header import read_header
from taskiter_runner.storage.checkpoints.rerun import Rerun, start_of
from taskiter_runner.storage.keys import CHECKPOINT_KEY, RECORDS_KEY, SHARE_KEY
from taskiter_runner.storage.legacy import checkpoints as legacy
from taskiter_runner.storage.results.format import Account, ResultUnavailable, read_account
from taskiter_runner.storage.results.summary import read_summary
from taskiter_runner.storage.xcom_access import XComOwner

_WINDOW_KEY = "taskiter.window"
"""In a share's state store: its checkpoint is of today's format, and for one run of indexes."""
_SHARES_ASKED = 4


def states_of_shares(ti: Any, shares_id: str) -> dict[int, str | None]:
    found = ti.get_task_states(ti.dag_id, task_ids=[shares_id], run_ids=[ti.run_id]).get(ti.run_id, {})
    return {int(key.rpartition("_")[2]): state for key, state in found.items() if key != shares_id}


def has_windows(parent: Parent, across: int) -> bool:
    ti = parent.ti
    holder, storage = (
        XComOwner(ti.dag_id, ti.run_id, ti.task_id),
        CheckpointStorage(ti, parent.context["task_state_store"]),
    )
    accounts = in_background(_first_stored, holder, RECORDS_KEY)
    is_noted = ti.try_number > 1 and bool(storage.get(_WINDOW_KEY))
    if of_successes := _of_successes(ti, holder, across):
        answer = any(of_successes)
    else:
        others = [each for each in (_half_done(each, holder) for each in accounts.result()) if each]
        answer = all(map(_has_window, others)) and (
            bool(others) or (ti.try_number > 1 and _has_own(parent, storage, is_noted=is_noted))
        )
    if answer != is_noted:
        storage.set(_WINDOW_KEY, True) if answer else storage.delete(_WINDOW_KEY)
    return answer


def _first_stored(holder: XComOwner, key: str) -> list[Any]:
    return xcoms.fetch_stored(holder.dag_id, holder.run_id, holder.task_id, key, 0, _SHARES_ASKED, previous_pass=False)


def _of_successes(ti: Any, holder: XComOwner, across: int) -> list[bool]:
    """Say it for some of the shares that have succeeded. One that was cleared may still have its summary."""
    summaries = []
    for stored in _first_stored(holder, SHARE_KEY):
        with suppress(ValueError):
            summaries.append(read_summary(xcoms.load(stored), holder))
    states = states_of_shares(ti, ti.task_id) if summaries else {}
    return [each.own is None for each in summaries if each.across == across and states.get(each.number) == "success"]


def _half_done(stored: Any, holder: XComOwner) -> Account | None:
    try:
        account = read_account(stored, holder.whole)
    except ResultUnavailable:  # Its share is replacing it.
        return None
    return None if account.is_finished else account


def _has_own(parent: Parent, storage: CheckpointStorage, *, is_noted: bool) -> bool:
    if (rerun := Rerun(storage, start_of(parent.context))).pending:
        return all(map(_has_window, rerun.pending))
    if is_noted:
        with suppress(ValueError):  # The try will say so when it resumes.
            return (header := read_header(storage, parent.ti.try_number)) is not None and header.finished is None
    return legacy.is_header(stored := storage.get(CHECKPOINT_KEY)) and not stored.get("finished")


def _has_window(account: Account) -> bool:
    return account.own is None and account.stop - account.start < account.result.items
