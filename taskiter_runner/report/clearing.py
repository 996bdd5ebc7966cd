"""What a clear or a retry of a task will run, in words. Only the next try can compare inputs, so it is a least."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from taskiter_runner.report.accounts import records_of
from taskiter_runner.report.format import Report
from taskiter_runner.report.rest import Instance, Rest, task_of
from taskiter_runner.report.text import plural
from taskiter_runner.storage.basis import upstream_name
from taskiter_runner.storage.checkpoints.trust import listed
from taskiter_runner.storage.results.format import ResultUnavailable


def of_retry(report: Report) -> str:
    return f"The retry runs {_left(report, report.counts.failed)}. Any other runs if its input has changed."


def after_success(report: Report, clear: str) -> str:
    if report.is_incremental:
        return f"{clear} keeps the outcomes of unchanged items, as the task is incremental. A rerun forces them."
    return f"{clear} runs all {plural(report.size, 'item')} again."


async def after_failure(
    rest: Rest, instance: Instance, report: Report, clear: str, leaving: Sequence[Report] = ()
) -> str:
    """
    :param instance: One that the clear is for.
    :param leaving: The shares that it does not touch.
    """
    left = _left(report, report.counts.failed - sum(share.counts.failed for share in leaving))
    everything = plural(report.size - sum(share.size for share in leaving), "item")
    if not report.is_incremental and (upstreams := await _upstreams_run_since(rest, instance)):
        return (
            f"{clear} runs all {everything}, as {listed(upstreams)} upstream has run again since. "
            f"If that was only a rerun of chosen items, it runs {left}."
        )
    said = (
        f"{clear} runs {left}. Any other runs if its input has changed, "
        "and all do if an upstream task runs again or a shared argument changes."
    )
    if await rest.clear_keeps_state():
        return said
    return f'{said} The others are kept only with "Keep task state"; without it, all {everything} run again.'


async def _upstreams_run_since(rest: Rest, instance: Instance) -> list[str]:
    if not (ended := instance.get("end_date")):
        return []
    later = await rest.started_since(task_of(instance), ended) - {instance["task_id"]}
    with suppress(ResultUnavailable):
        if later and (records := await records_of(rest, instance)) and (basis := records.account.basis):
            return sorted(each for each in later if upstream_name(each) in (basis.upstreams or ()))
    return []


def _left(report: Report, failed: int) -> str:
    unfinished = report.without_outcome
    parts = [f"{count:,} {what}" for what, count in (("failed", failed), ("unfinished", unfinished)) if count]
    unread = "" if report.is_total_known else " and those that the source has yet to give"
    if not parts:
        return f"the items whose outcome was not stored{unread}"
    return f"at least the {' and '.join(parts)} item{'' if failed + unfinished == 1 else 's'}{unread}"
