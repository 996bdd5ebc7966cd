"""What the tab and ``taskiter report`` show: a task's report, judged against the state Airflow has for it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

import msgspec

from taskiter_runner.report.format import Report, State
from taskiter_runner.report.pace import Pace, pace_of
from taskiter_runner.report.rest import ENDED, Instance, Rest, RestError, Task, with_rest
from taskiter_runner.report.shares import add_up
from taskiter_runner.report.text import duration, plural

_SILENT_SECONDS = 90
"""A running task reports at least every 15 seconds, even if nothing has changed."""


class ShareStatus(msgspec.Struct):
    map_index: int
    task_state: str | None
    items: int | None
    done: int
    failed: int


class Overview(msgspec.Struct, kw_only=True):
    task_state: str | None
    finished: bool
    """Nothing will change unless someone clears the task."""
    notes: list[str]
    on_clear: str | None = None
    pace: Pace | None = None
    shares: list[ShareStatus] = []
    report: Report | None = None


def fetch(url: str, token: str, task: Task) -> Overview:
    """Read one overview from the API server at ``url``. Raises `RestError`, `UnreadableReport` or httpx's errors."""
    return with_rest(url, token, lambda rest: read(rest, task))


async def read(rest: Rest, task: Task) -> Overview:
    instance = await rest.instance(task)
    if instance and (report := await rest.report(instance)):
        return await _of_one(rest, instance, report)
    if shares := await rest.shares(task):
        return await _of_shares(rest, instance, shares)
    if instance is None:
        raise RestError(404, f"There is no task instance {task}. If the task is mapped, give a map index.")
    return _without_report(instance["state"])


def _without_report(state: str | None) -> Overview:
    if state == "success":
        note = "This task doesn't iterate, so it has no items to show."
    elif state in ENDED:
        note = "There are no items to show: this task doesn't iterate, or it ended before its first item."
    elif state in ("running", "deferred"):
        note = "There are no items to show yet: this task doesn't iterate, or it is still reading its input."
    else:
        note = "This try hasn't started. If the task iterates, its items will show once it does."
    return Overview(task_state=state, finished=state in ENDED, notes=[note])


async def _of_one(rest: Rest, instance: Instance, report: Report) -> Overview:
    state = instance["state"]
    notes = _settle(report, instance, f"Try {report.try_number}")
    on_clear = None
    if state in ENDED and report.state in ("success", "skipped"):
        on_clear = f"A clear runs all {plural(report.size, 'item')} again."
    elif state in ENDED:
        on_clear = await _after_failure(rest, report, "A clear")
    elif state == "up_for_retry":
        on_clear = f"The retry runs {_left(report.counts.failed, report.size - report.counts.done)}."
    return Overview(
        task_state=state,
        finished=state in ENDED,
        notes=notes + _cuts(report),
        on_clear=on_clear,
        pace=pace_of(report),
        report=report,
    )


async def _of_shares(rest: Rest, collector: Instance | None, instances: list[Instance]) -> Overview:
    pairs = list(zip(instances, await asyncio.gather(*map(rest.report, instances)), strict=True))
    states = {instance["state"] for instance in instances}
    finished = states <= ENDED and (collector is None or collector["state"] in ENDED)
    if not states <= ENDED:
        task_state = "running"
    elif collector and collector["state"] != "upstream_failed":
        task_state = collector["state"] if finished else "running"
    else:
        task_state = next((state for state in ("failed", "upstream_failed", "success") if state in states), "skipped")
    if not (reports := [report for _, report in pairs if report]):
        return _without_report(task_state)

    notes = [n for one, report in pairs if report for n in _settle(report, one, f"Share {one['map_index']}")][:5]
    newest = max(reports, key=lambda report: report.started_at)
    if others := [report for report in reports if report.total != newest.total]:
        reports = [report for report in reports if report.total == newest.total]
        notes.append(f"Left out: {plural(len(others), 'share')} that ran over an input of another length.")
    endings: dict[str | None, State] = {"running": "running", "success": "success", "skipped": "skipped"}
    whole = add_up(reports, endings.get(task_state, "failed"))

    on_clear = None
    shares_id = instances[0]["task_id"]
    if finished and "failed" in states:
        ended_well = [report for report in reports if report.state in ("success", "skipped")]
        clear = f"A clear of the failed instances of {shares_id}, with downstream tasks,"
        on_clear = await _after_failure(rest, whole, clear, leaving=ended_well)
    elif finished:
        on_clear = f"A clear of {shares_id}, with downstream tasks, runs all {plural(whole.size, 'item')} again."
        if task_state == "failed":
            notes.insert(0, f"No share failed, but together they were not accepted; the log of {whole.name} says why.")
    return Overview(
        task_state=task_state,
        finished=finished,
        notes=notes + _cuts(whole),
        on_clear=on_clear,
        pace=pace_of(whole),
        shares=[_share(instance, report) for instance, report in pairs],
        report=whole,
    )


def _share(instance: Instance, report: Report | None) -> ShareStatus:
    figures = (report.size, report.counts.done, report.counts.failed) if report else (None, 0, 0)
    return ShareStatus(instance["map_index"], instance["state"], *figures)


def _settle(report: Report, instance: Instance, who: str) -> list[str]:
    """Correct a report whose process died before it could close it, and explain where report and Airflow differ."""
    state, notes = instance["state"], []
    if report.state == "running" and (state in ENDED or state == "up_for_retry"):
        report.state, report.counts.running = "stopped", 0
        notes.append(f"{who} ended without a final report, as after a hard kill. These are its last known figures.")
    elif report.state == "running" and (silence := time.time() - report.updated_at) > _SILENT_SECONDS:
        notes.append(f"{who} last reported {duration(silence)} ago; its worker may be lost or cut off.")
    elif state == "failed" and report.state == "success":
        notes.append(f"{who} got through its items, and failed or was marked failed afterwards; see its log.")
    if state == "up_for_retry":
        notes.append(f"{who} failed and Airflow will retry it. These figures are from the try that failed.")
    return notes


def _cuts(report: Report) -> list[str]:
    notes = []
    if "failures" in report.cut:
        notes.append(f"Labels and messages are kept for {len(report.failures):,} of {report.counts.failed:,} failures.")
    if "failed_bitmap" in report.cut:
        notes.append("Only a final report has the index of every failed item; this one has the first.")
    return notes


async def _after_failure(rest: Rest, report: Report, clear: str, leaving: Sequence[Report] = ()) -> str:
    """``leaving`` has the shares that the clear does not touch."""
    failed = report.counts.failed - sum(share.counts.failed for share in leaving)
    left = _left(failed, report.size - report.counts.done)
    if await rest.clear_keeps_state():
        return f"{clear} runs {left}."
    everything = plural(report.size - sum(share.size for share in leaving), "item")
    return f'{clear} runs {left}. That needs "Keep task state"; without it, all {everything} run again.'


def _left(failed: int, unfinished: int) -> str:
    parts = [f"{count:,} {what}" for what, count in (("failed", failed), ("unfinished", unfinished)) if count]
    if not parts:
        return "only items whose outcome was not stored or whose input has changed"
    return f"the {' and '.join(parts)} item{'' if failed + unfinished == 1 else 's'}, and any whose input has changed"
