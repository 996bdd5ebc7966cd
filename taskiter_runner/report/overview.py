"""What the tab and ``taskiter report`` show: a task's report, judged against the state Airflow has for it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

import httpx
import msgspec

from taskiter_runner.report import absence, text
from taskiter_runner.report.format import Report, State
from taskiter_runner.report.pace import Pace, pace_of
from taskiter_runner.report.rest import ENDED, SHARES_SUFFIX, Instance, Rest, Task, with_rest
from taskiter_runner.report.shares import add_up
from taskiter_runner.report.text import duration, plural
from taskiter_runner.report.tries import InstanceTry, TaskTry, find_try

_SILENT_SECONDS = 90
"""A running task reports at least every 15 seconds, even if nothing has changed."""
_WELL = ("success", "skipped")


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
    status: str | None = None
    """A report's state as Airflow's has it, or ``waiting`` for a retry or for a share's turn."""
    width: str | None = None
    """How many items run at a time, in words."""
    are_failures_tolerated: bool = False
    shares_to_clear: list[int] = []
    earlier_tries: list[int] = []
    is_earlier_try: bool = False


def fetch(url: str, login: str | httpx.Auth, task: Task, try_number: int | None = None) -> Overview:
    """Read one overview from the API server at ``url``. Raises `RestError`, `UnreadableReport` or httpx's errors."""
    return with_rest(url, login, lambda rest: read(rest, task, try_number))


async def read(rest: Rest, task: Task, try_number: int | None = None) -> Overview:
    return await overview_of(rest, await find_try(rest, task, try_number), try_number)


async def overview_of(rest: Rest, found: TaskTry, try_number: int | None) -> Overview:
    state = _state_of_shares(found) if found.shares else found.runners[0].instance["state"]
    overview = Overview(task_state=state, finished=state in ENDED, notes=[], earlier_tries=found.earlier_tries)
    if try_number and found.is_earlier:
        _add_earlier(overview, found, try_number)
    elif found.shares:
        await _add_shares(overview, rest, found)
    else:
        await _add_one(overview, rest, found.runners[0])
    if report := overview.report:
        overview.pace, overview.width = pace_of(report), text.width(report)
        overview.notes += _cuts(report)
        overview.notes += [f"The task is {report.storing}."] if report.storing and report.state == "running" else []
        states = {share.task_state for share in overview.shares}
        if overview.status == "waiting" or "up_for_retry" in states:
            overview.pace.seconds_left = None
    return overview


async def _add_one(overview: Overview, rest: Rest, one: InstanceTry) -> None:
    state = overview.task_state
    if (report := one.report) is None:
        overview.notes.append(await absence.explain(rest, one.instance))
        return
    overview.notes += _settle(report, one.instance, f"Try {report.try_number}")
    overview.report = report
    overview.status = "waiting" if state == "up_for_retry" else state if state in ENDED else report.state
    overview.are_failures_tolerated = report.state in _WELL and report.counts.failed > 0
    if not report.size and report.is_total_known:
        overview.notes.append("The source gave no items.")
    elif state in ENDED and report.state in _WELL:
        overview.on_clear = f"A clear runs all {plural(report.size, 'item')} again."
    elif state in ENDED:
        overview.on_clear = await _after_failure(rest, report, "A clear")
    elif state == "up_for_retry":
        overview.on_clear = f"The retry runs {_left(report, report.counts.failed)}."


def _add_earlier(overview: Overview, found: TaskTry, number: int) -> None:
    overview.is_earlier_try = True
    if not any(each.past for each in found.runners):
        overview.notes.append(absence.of_earlier_try(number))
        return
    reports = [report for _, report in found.reported]
    for report in reports:
        _stop(report)
    worst = next(state for state in ("failed", "stopped", *_WELL) if any(state == each.state for each in reports))
    overview.report = add_up(reports, worst) if found.shares else reports[0]  # type: ignore[arg-type]
    overview.report.try_number, overview.status = number, worst
    overview.are_failures_tolerated = worst in _WELL and overview.report.counts.failed > 0
    overview.shares = [_share(each, report.state) for each, report in found.reported if found.shares]
    overview.notes.append(f"This is try {number}, an earlier one. Of its items, only those that failed are kept.")
    if lacking := len(found.runners) - len(reports):
        overview.notes.append(f"Nothing is kept of that try of {plural(lacking, 'share')}, shown here as unfinished.")


def _state_of_shares(found: TaskTry) -> str | None:
    states = {share.instance["state"] for share in found.shares}
    if not states <= ENDED:
        return "running"
    if found.own and (state := found.own.instance["state"]) != "upstream_failed":
        return state if state in ENDED else "running"
    return next((state for state in ("failed", "upstream_failed", "success") if state in states), "skipped")


async def _add_shares(overview: Overview, rest: Rest, found: TaskTry) -> None:
    shares, state = found.shares, overview.task_state
    empty = await asyncio.gather(*(absence.is_empty(rest, each.instance) for each in shares if not each.report))
    overview.shares = [_share(each, each.instance["state"]) for each in shares]
    for status, is_empty in zip([each for each in overview.shares if each.items is None], empty, strict=True):
        status.items = 0 if is_empty else None
    failed = [each.map_index for each in overview.shares if each.task_state == "failed"]
    shares_id = shares[0].instance["task_id"]
    if overview.finished and failed:
        overview.shares_to_clear = failed
    if not (reports := [report for _, report in found.reported]):
        leading = next((each for each in shares if each.instance["state"] in ("running", "failed")), shares[0])
        overview.notes.append("The input was empty." if all(empty) else await absence.explain(rest, leading.instance))
        return

    named = [(each.report, each.instance, f"Share {each.instance['map_index']}") for each in shares if each.report]
    overview.notes += [note for each in named for note in _settle(*each)][:5]
    if others := len(named) - len(reports):
        overview.notes.append(f"Left out: {plural(others, 'share')} that ran over an input of another length.")
    endings: dict[str | None, State] = {"running": "running", "success": "success", "skipped": "skipped"}
    overview.report = whole = add_up(reports, endings.get(state, "failed"))
    at_work = [each.instance["state"] == "running" for each in (*shares, found.own) if each]
    overview.status = "waiting" if state == "running" and not any(at_work) else whole.state
    have_ended_well = all(report.state in _WELL for report in reports)
    overview.are_failures_tolerated = state in _WELL and have_ended_well and whole.counts.failed > 0

    if overview.shares_to_clear:
        clear = f"A clear of the failed instances of {shares_id}, with downstream tasks,"
        overview.on_clear = await _after_failure(rest, whole, clear, [one for one in reports if one.state in _WELL])
    elif overview.finished:
        overview.on_clear = (
            f"A clear of {shares_id}, with downstream tasks, runs all {plural(whole.size, 'item')} again."
        )
        if state == "failed":
            overview.shares_to_clear = [each.map_index for each in overview.shares if each.failed]
            note = f"No share failed, but together they were not accepted; the log of {whole.name} says why."
            overview.notes.insert(0, note)
    if overview.finished and found.own:
        overview.notes.append(f"Clearing {shares_id.removesuffix(SHARES_SUFFIX)} alone runs no item.")


def _share(one: InstanceTry, state: str | None) -> ShareStatus:
    figures = (report.size, report.counts.done, report.counts.failed) if (report := one.report) else (None, 0, 0)
    return ShareStatus(one.instance["map_index"], state, *figures)


def _stop(report: Report) -> None:
    if report.state == "running":
        report.state, report.counts.running, report.longest_running = "stopped", 0, []


def _settle(report: Report, instance: Instance, who: str) -> list[str]:
    """Correct a report whose process died before it could close it, and explain where report and Airflow differ."""
    state, notes = instance["state"], []
    if report.state == "running" and (state in ENDED or state == "up_for_retry"):
        _stop(report)
        notes.append(
            f"{who} is without a final report: it is still being stopped, or was killed hard. "
            "These are its last known figures."
        )
    elif report.state == "running" and (silence := time.time() - report.updated_at) > _SILENT_SECONDS:
        notes.append(f"{who} last reported {duration(silence)} ago; its worker may be lost or cut off.")
    elif state == "failed" and report.state == "success":
        notes.append(f"{who} got through its items, and failed or was marked failed afterwards; see its log.")
    if state == "success" and report.state in ("failed", "stopped"):
        notes.append(f"{who} did not succeed by itself: it was marked as a success.")
    if state == "up_for_retry":
        notes.append(f"{who} failed and Airflow will retry it. These figures are from the try that failed.")
    return notes


def _cuts(report: Report) -> list[str]:
    if "failed_bitmap" in report.cut:
        return ["Only a final report has the index of every failed item; this one has the first."]
    return []


async def _after_failure(rest: Rest, report: Report, clear: str, leaving: Sequence[Report] = ()) -> str:
    """``leaving`` has the shares that the clear does not touch."""
    failed = report.counts.failed - sum(share.counts.failed for share in leaving)
    left = _left(report, failed)
    if await rest.clear_keeps_state():
        return f"{clear} runs {left}."
    everything = plural(report.size - sum(share.size for share in leaving), "item")
    return f'{clear} runs {left}. That needs "Keep task state"; without it, all {everything} run again.'


def _left(report: Report, failed: int) -> str:
    unfinished = report.size - report.counts.done
    parts = [f"{count:,} {what}" for what, count in (("failed", failed), ("unfinished", unfinished)) if count]
    unread = "" if report.is_total_known else ", those that the source has yet to give"
    if not parts:
        return f"only items whose outcome was not stored{unread} or whose input has changed"
    items = f"the {' and '.join(parts)} item{'' if failed + unfinished == 1 else 's'}"
    return f"{items}{unread}, and any whose input has changed"
