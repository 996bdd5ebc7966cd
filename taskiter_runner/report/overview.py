"""What the tab and ``taskiter report`` show: a task's report, judged against the state Airflow has for it."""

from __future__ import annotations

import asyncio
import time
from typing import get_args

import httpx
import msgspec

from taskiter_runner.core.extent import Selection
from taskiter_runner.report import absence, clearing, text
from taskiter_runner.report.format import Report, State
from taskiter_runner.report.items.removed import removals_in
from taskiter_runner.report.pace import Pace, pace_of
from taskiter_runner.report.rest import ENDED, SHARES_SUFFIX, Instance, Rest, Task, with_rest
from taskiter_runner.report.shares import add_up, as_kept
from taskiter_runner.report.text import duration, plural
from taskiter_runner.report.tries import InstanceTry, TaskTry, collector_after, find_try
from taskiter_runner.storage import past_tries

_SILENT_SECONDS = 90
"""A running task reports at least every 15 seconds, even if nothing has changed."""
_WELL = ("success", "skipped")
_STATES: dict[str | None, State] = {state: state for state in get_args(State)}


class ShareStatus(msgspec.Struct):
    map_index: int
    task_state: str | None
    items: int | None
    done: int
    failed: int
    seconds: float | None = None
    """How long its try has run."""
    try_number: int | None = None


class Overview(msgspec.Struct, kw_only=True):
    task_state: str | None
    finished: bool
    """Nothing will change unless someone clears the task."""
    notes: list[str]
    on_clear: str | None = None
    pace: Pace | None = None
    shares: list[ShareStatus] = []
    report: Report | None = None
    size: int = 0
    without_outcome: int = 0
    cell_sizes: list[int] = []
    """How many items each cell of the map has, for a share that has only some of the indexes."""
    status: str | None = None
    """A report's state as Airflow's has it, or ``waiting`` for a retry or for a share's turn."""
    width: str | None = None
    """How many items run at a time, in words."""
    not_kept: str | None = None
    """The report's, as a sentence."""
    bottleneck: str | None = None
    """In a group, the name of that step."""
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
        await _add_earlier(overview, rest, found, try_number)
    elif found.shares:
        await _add_shares(overview, rest, found)
    else:
        await _add_one(overview, rest, found.runners[0])
    if report := overview.report:
        overview.notes += await _add_removals(report, rest, found) if report.is_incremental else []
        overview.not_kept = text.why_not_kept(report) if report.not_kept else None
        overview.pace, overview.width = pace_of(report), text.width(report)
        overview.size, overview.without_outcome = report.size, report.without_outcome
        overview.cell_sizes = _cell_sizes(report)
        overview.bottleneck = step.name if (step := text.bottleneck(report)) else None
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
        overview.notes.append("The input had no items.")
    elif state in ENDED and report.state in _WELL:
        overview.on_clear = clearing.after_success(report, "A clear")
    elif state in ENDED:
        overview.on_clear = await clearing.after_failure(rest, one.instance, report, "A clear")
    elif state == "up_for_retry":
        overview.on_clear = clearing.of_retry(report)


async def _add_removals(report: Report, rest: Rest, found: TaskTry) -> list[str]:
    """Only the collector of a spread task knows of them. Return the notes."""
    if (removals := await removals_in(rest, found)) is None:
        return []
    if removals.unknown:
        return [f"Nobody knows what has been removed, as {removals.unknown}."]
    if found.shares:
        report.removed = removals.removed.items
    absent = removals.absent.items
    return [f"Not counted as removed, as a failure may be why they are missing: {plural(absent, 'key')}."] * bool(
        absent
    )


async def _add_earlier(overview: Overview, rest: Rest, found: TaskTry, number: int) -> None:
    overview.is_earlier_try = True
    if not any(each.past for each in found.runners):
        overview.notes.append(absence.of_earlier_try(number))
        return
    overview.notes.append(f"This is try {number}, an earlier one. Of its items' records, only the failed ones remain.")
    reports = [report for _, report in found.reported]
    if any(each.is_earlier and report.state == "running" for each, report in found.reported):
        overview.notes.append("It was cut off by a clear or a kill. These are its last figures; more may have ended.")
    for report in reports:
        _stop(report)
    states = [_ending_of(each) for each in found.runners]
    status = next((state for state in ("failed", "stopped", "success") if state in states), "skipped")
    if found.shares and status in _WELL and (collector := await collector_after(rest, found, number)):
        status = collector["state"]
        overview.notes += [_not_accepted(reports[0].name)] if status == "failed" else []
    overview.report = _sum_of(found, _STATES.get(status, "failed")) if found.shares else reports[0]
    overview.report.try_number, overview.status = number, status
    have_ended_well = all(report.state in _WELL for report in reports)
    overview.are_failures_tolerated = status in _WELL and have_ended_well and overview.report.counts.failed > 0
    overview.shares = [_share(each, state) for each, state in zip(found.shares, states, strict=False)]
    if any(report.counts.failed > past_tries.MOST_FAILURES for report in reports):
        overview.notes.append(f"Beyond the first {past_tries.MOST_FAILURES:,} failures, only the indexes are kept.")
    if lacking := sum(not each.report for each in found.shares):
        overview.notes.append(f"Nothing is kept of that try of {plural(lacking, 'share')}, shown here as unfinished.")


def _ending_of(one: InstanceTry) -> str | None:
    """Airflow notes a try that was cleared while it ran as failed."""
    state, own = one.then["state"], one.report and one.report.state
    return own if own == "stopped" and state != "success" else state if state in ENDED else own or "failed"


def _sum_of(found: TaskTry, state: State) -> Report:
    return add_up([as_kept(report) if found.is_left_alone(each) else report for each, report in found.reported], state)


def _not_accepted(name: str) -> str:
    return f"No share failed, but together they were not accepted; the log of {name} says why."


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

    overview.notes += [note for each in shares for note in _settle_share(each)][:5]
    if others := sum(bool(each.report) for each in shares) - len(reports):
        overview.notes.append(f"Left out: {plural(others, 'share')} that ran over another input.")
    overview.report = whole = _sum_of(found, _STATES.get(state, "failed"))
    at_work = [each.instance["state"] == "running" for each in (*shares, found.own) if each]
    overview.status = "waiting" if state == "running" and not any(at_work) else whole.state
    have_ended_well = all(report.state in _WELL for report in reports)
    overview.are_failures_tolerated = state in _WELL and have_ended_well and whole.counts.failed > 0

    if overview.shares_to_clear:
        clear = f"A clear of the failed instances of {shares_id}, with downstream tasks,"
        first = next(each.instance for each in shares if each.instance["state"] == "failed")
        leaving = [report for report in reports if report.state in _WELL]
        overview.on_clear = await clearing.after_failure(rest, first, whole, clear, leaving)
    elif overview.finished:
        overview.on_clear = clearing.after_success(whole, f"A clear of {shares_id}, with downstream tasks,")
        if state == "failed":
            overview.notes.insert(0, _not_accepted(whole.name))
        if state == "failed" and whole.counts.failed:
            overview.on_clear = f"To run only the failed items, rerun them. {overview.on_clear}"
    if overview.finished and found.own:
        overview.notes.append(f"Clearing {shares_id.removesuffix(SHARES_SUFFIX)} alone runs no item.")


def _share(one: InstanceTry, state: str | None) -> ShareStatus:
    if (report := one.report) is None:
        return ShareStatus(one.instance["map_index"], state, None, 0, 0)
    figures = report.size, report.counts.done, report.counts.failed, report.seconds, report.try_number
    return ShareStatus(one.instance["map_index"], state, *figures)


def _settle_share(one: InstanceTry) -> list[str]:
    who = f"Share {one.instance['map_index']}"
    if one.report and one.stands_in:
        _stop(one.report)
        return [f"{who} is being retried, and has not reported yet. Its figures are from try {one.report.try_number}."]
    return _settle(one.report, one.instance, who) if one.report else []


def _stop(report: Report) -> None:
    if report.state == "running":
        report.state, report.counts.running, report.longest_running = "stopped", 0, []
        report.counts.retrying = 0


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


def _cell_sizes(report: Report) -> list[int]:
    if not isinstance(own := report.indexes, Selection):
        return []
    first, size = report.map.first, report.map.cell_size
    return [own.mask.count(1, cell * size, (cell + 1) * size) for cell in range(first, first + len(report.map.kept))]


def _cuts(report: Report) -> list[str]:
    if "failed_bitmap" in report.cut:
        return ["Only a final report has the index of every failed item; this one has the first."]
    return []
