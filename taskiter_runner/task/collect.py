"""The collector's try: it reads the shares' summaries, and ends as the task would have without spreading."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

from taskiter_runner.inputs.upstreams import is_skipped
from taskiter_runner.items.keys import Keys
from taskiter_runner.report.text import plural
from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import finals
from taskiter_runner.storage.keys import COMBINED_KEY, SHARE_KEY
from taskiter_runner.storage.results import keyed
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.fetching import fetch_for
from taskiter_runner.storage.results.format import Handle
from taskiter_runner.storage.results.opening import is_object_path
from taskiter_runner.storage.results.summary import Summary, read_summary
from taskiter_runner.storage.xcom_access import XComOwner, XComWriter
from taskiter_runner.task import conclude, handles
from taskiter_runner.task.incremental import Incremental
from taskiter_runner.task.job import Job
from taskiter_runner.task.spread import across as acrosses
from taskiter_runner.task.spread import identity
from taskiter_runner.task.spread.carrying_on import states_of_shares
from taskiter_runner.task.spread.join import Join, SharesUnusable

log = logging.getLogger("taskiter")

_SUMMARIES_AT_ONCE = 64


def collect(job: Job, across: int) -> conclude.Conclusion:
    finals.begin(job.ti)
    incremental = Incremental(job) if job.policy.incremental else None
    join = Join(job.name, across)
    join.check_states(states_of_shares(job.ti, join.shares_id))
    present = identity.of(job)
    shares = join.tiling(_summaries(job, join.shares_id, across), present.input)
    join.check_arguments(shares, present)
    _combine_keys(job, shares)
    results = join.results(shares, handles.Results.empty(job, shares[0].total), job.policy.tolerated_failures)
    if job.policy.key:
        _check_keys(job, results.handle)
    log.info(
        "Collected %s items from %s: %s skipped, %s failed. To run them again, clear %s with downstream tasks",
        *(f"{shares[0].total:,}", join.shares_id, f"{results.skipped:,}", f"{results.failed:,}", join.shares_id),
    )
    if not shares[0].total and (incremental is None or is_skipped(job.recipe.inputs.value, job.context)):
        return conclude.without_items(job)
    if incremental:
        incremental.collect(results.handle, acrosses.numbers(across), identity.layout(present, across))
        if incremental.removed is not None:
            log.info("%s removed", plural(incremental.removed, "key"))
    handles.push_handles(job, results)
    job.stop.check()
    return conclude.with_results(job, results)


def _combine_keys(job: Job, shares: list[Summary]) -> None:
    """If one share has all its keys in one result, a reader will look only there."""
    if any(COMBINED_KEY in share.pushed for share in shares):
        writer, fetch = XComWriter(job.ti, job.stop.check), fetch_for(handles.Results.empty(job).handle)
        for share in shares:
            share.pushed = keyed.as_combined(writer, share.pushed, fetch)


def _check_keys(job: Job, whole: Handle) -> None:
    """Each share has seen only its own."""
    keys, entries = Keys(job.name, None, {}, whole.items), Entries(whole, fetch_for(whole))
    in_order = entries.between(range(whole.items), None)
    while some := list(islice(in_order, 1000)):
        job.stop.check()
        keys.check_unique([entry.own_key for entry in some], [entry.index for entry in some])


def _summaries(job: Job, shares_id: str, across: int) -> list[Summary]:
    holder = XComOwner(job.ti.dag_id, job.ti.run_id, shares_id)
    summaries = []
    found = [xcoms.load(stored) for stored in _stored_summaries(holder, len(acrosses.numbers(across)))]
    found = [each for each in found if not is_object_path(each)]  # A later try's stands for it.
    for value in finals.latest_of_all(holder, SHARE_KEY, found):
        job.stop.check()
        try:
            summaries.append(read_summary(value, holder))
        except ValueError as error:
            raise SharesUnusable(
                f"the summary of a share can't be read: {error}. Clear {shares_id} with downstream tasks"
            ) from None
    return summaries


def _stored_summaries(holder: XComOwner, count: int) -> Iterator[Any]:
    """Beyond ``count`` there may be those of removed instances."""
    for start in range(0, count, _SUMMARIES_AT_ONCE):
        stop = min(count, start + _SUMMARIES_AT_ONCE)
        yield from xcoms.fetch_stored(
            holder.dag_id, holder.run_id, holder.task_id, SHARE_KEY, start, stop, previous_pass=False
        )
