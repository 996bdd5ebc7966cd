"""Why a task instance has no report to show. Nothing in REST says whether a task iterates, so this goes by traces."""

from __future__ import annotations

from contextlib import suppress

import msgspec

from taskiter_runner.report import ABSENCE_KEY, KEY
from taskiter_runner.report.format import Absence
from taskiter_runner.report.rest import ENDED, SHARES_SUFFIX, Instance, Rest
from taskiter_runner.storage import past_tries


async def stored_absence(rest: Rest, instance: Instance) -> Absence | None:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(await rest.xcoms(instance).get(ABSENCE_KEY), Absence)
    return None


async def is_empty(rest: Rest, instance: Instance) -> bool:
    absence = await stored_absence(rest, instance) if instance["state"] in ENDED else None
    return absence == Absence(instance["id"], "empty")


async def explain(rest: Rest, instance: Instance) -> str:
    state = instance["state"]
    if state in ("running", "deferred"):
        return "This try has reported no items so far. If the task iterates, they will show once it has its input."
    if state == "restarting":
        return "This task was cleared, and its last try is being stopped."
    if state == "upstream_failed":
        return "This task did not run, as an upstream task failed."
    if state == "removed":
        return "This task instance is no longer part of the Dag run."
    if state not in (*ENDED, "up_for_retry"):
        return "This try hasn't started. If the task iterates, its items will show once it does."
    absence = await stored_absence(rest, instance)
    if absence and (absence.ti_id == instance["id"] or state == "up_for_retry"):
        return _as_it_said(absence, instance)
    if state == "up_for_retry":
        return "The last try failed without reporting any items, and Airflow will retry it."
    # A clear leaves the process id, and the XComs, of the try before.
    if instance.get("pid") is None or absence or await rest.xcoms(instance).get(KEY) is not None:
        if state == "success":
            return "This task was marked as a success, or had nothing to do. No item ran in this try."
        if state == "failed":
            return "This task was marked as failed, or failed to start: it ended before its first item."
        return "This task was skipped before it started, so no item ran."
    if state == "success":
        return "There are no items to show: this task doesn't iterate, or its XComs have been deleted."
    return "There are no items to show: this task doesn't iterate, or it ended before its first item."


def of_earlier_try(number: int) -> str:
    return (
        f"Nothing is kept of try {number}. A try is kept if it reached its items, "
        f"until {past_tries.TRIES} more have run or the task's state is discarded."
    )


def _as_it_said(absence: Absence, instance: Instance) -> str:
    if absence.reason == "early":
        marked = ", and was marked as a success" if instance["state"] == "success" else ""
        return f"This try ended before its first item{marked}. {absence.error or 'Its log says why.'}"
    if instance["state"] == "skipped":
        return "The input was empty, so the task was skipped."
    if instance["task_id"].endswith(SHARES_SUFFIX):
        return "This share is empty: the input has fewer items than there are shares."
    return "The input was empty."
