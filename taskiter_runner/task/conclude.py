"""What the task ends with, once its items have ended: its result, its state, and the tasks that it skips."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from airflow.sdk.definitions.retry_policy import RetryAction
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException, AirflowTaskTimeout

from taskiter_runner.report.text import item_name
from taskiter_runner.sdk import state as state_store
from taskiter_runner.sdk.assets import AssetEvents
from taskiter_runner.sdk.background import in_background
from taskiter_runner.sdk.instance import will_retry
from taskiter_runner.sdk.masking import ERROR_LENGTH, describe, masked
from taskiter_runner.storage.checkpoints import header
from taskiter_runner.storage.checkpoints.checkpoint import Checkpoint
from taskiter_runner.storage.checkpoints.rerun import Rerun, start_of
from taskiter_runner.task import followups, handles
from taskiter_runner.task.children import follows_a_skip, skip_children
from taskiter_runner.task.job import Job
from taskiter_runner.task.publisher import Publisher
from taskiter_runner.task.recorder import Recorder
from taskiter_runner.task.saver import Saver
from taskiter_runner.task.totals import Totals

log = logging.getLogger("taskiter")


class ItemsFailed(AirflowException):
    """More items failed than are tolerated."""


class ItemsFailedForGood(ItemsFailed, AirflowFailException):
    """And one of them forbids a retry."""


class Storing(NamedTuple):
    """What takes a try's outcomes to its ledger, from there to its checkpoint, and to its XComs."""

    recorder: Recorder
    saver: Saver
    publisher: Publisher


@dataclass
class Conclusion:
    error: BaseException | None = None
    """What the task raises to fail or to be skipped."""
    assets: AssetEvents = field(default_factory=AssetEvents)
    clean_up: Callable[[], None] = lambda: None
    """For when Airflow has stored the task's success."""
    own_error: str | None = None
    """In words, an error that belongs to no item."""

    @property
    def state(self) -> str:
        return "skipped" if isinstance(self.error, AirflowSkipException) else "failed" if self.error else "success"


def warn_of_long_expansion(job: Job, total: int) -> None:
    if total > handles.longest_expansion() and (expanding := handles.expanding_dependants(job)):
        log.warning(
            "%s expands over the results of these %s items, and [core] max_map_length is %s. "
            "Unless enough of them are skipped, this task will fail at its end; use .iterate() there",
            *(expanding, f"{total:,}", f"{handles.longest_expansion():,}"),
        )


def without_items(job: Job) -> Conclusion:
    if job.ti.try_number > 1:
        header.discard_any(
            storage := state_store.CheckpointStorage(job.ti, job.context["task_state_store"]), job.ti.try_number
        )
        with suppress(Exception):
            Rerun(storage, start_of(job.context)).remove(job.ti)
    if job.share:
        job.share.hand_over(job, handles.Results.empty(job))
        return Conclusion()
    if job.node.do_xcom_push:
        handles.push_handles(job, handles.Results.empty(job))
    return Conclusion(AirflowSkipException("The input is empty"))


def after_items(
    job: Job, storing: Storing, *, of_input: BaseException | None = None, of_teardown: BaseException | None = None
) -> Conclusion:
    """Takes the errors of the input and of a resource. Raises if the task fails for any other reason of its own."""
    job.stop.check()
    recorder, saver, publisher = storing
    totals = recorder.totals
    has_failed = of_teardown is not None or totals.has_too_many_failures
    if of_input is not None and not (isinstance(of_input, AirflowSkipException) and has_failed):
        return _without_result(job, storing, of_input)
    if of_teardown is not None and not totals.has_too_many_failures:
        return _without_result(job, storing, of_teardown)
    if not (indexes := totals.extent.indexes) and not job.policy.incremental:
        recorder.followups.finish()
        publish_records(publisher, "skipped")
        return without_items(job)
    if totals.braked_by and totals.failed == totals.held:  # The calls that failed were tolerated by their step.
        return _without_result(job, storing, ItemsFailed(_of_brake(totals)))
    if totals.has_too_many_failures:
        saver.save()
        saver.finish_followups()
        saver.end_unfinished()
        own_error = in_words(of_teardown) if of_teardown else _of_brake(totals) if totals.braked_by else None
        return Conclusion(_fail(job, recorder, publisher, own_error), own_error=own_error)
    if totals.unfinished or not totals.extent.is_known:
        raise RuntimeError(f"{job.name} lost track of some of its items; this is a bug in airflow-taskiter")
    # Callbacks wait for a checkpoint, and the result for what they push.
    if saver.has_waiting_callbacks and not (saver.save() or saver.save()):
        raise RuntimeError("the last checkpoint can't be stored, and some items' callbacks wait for it")
    saver.wait_for_followups()
    saving = in_background(saver.save)
    handle = publisher.publish(Conclusion(_skip_if_all(job, totals.skipped, len(indexes))).state)
    saving.result()
    saver.save()  # It raises if the outcomes have lost their trust meanwhile, and then the handle lacks them.
    results = handles.Results(
        handle, publisher.pushed, totals.skipped, totals.failed, totals.assets, *totals.ends_of_steps
    )
    (job.share.hand_over if job.share else handles.push_handles)(job, results)
    job.stop.check()
    saver.checkpoint.end(is_finished=not job.policy.incremental)  # After a clear, that one keeps its outcomes.
    conclusion = Conclusion() if job.share else with_results(job, results)
    _arrange_clean_up(job, conclusion, saver.checkpoint)
    return conclusion


def _without_result(job: Job, storing: Storing, error: BaseException) -> Conclusion:
    """The outcomes are sound, and are kept for the next try."""
    _, saver, publisher = storing
    saver.save()
    saver.finish_followups()
    conclusion = Conclusion(error)
    if conclusion.state == "skipped":
        saver.checkpoint.end(is_finished=True)
        _arrange_clean_up(job, conclusion, saver.checkpoint)
    else:
        saver.end_unfinished()
        conclusion.own_error = in_words(error)
    publish_records(publisher, conclusion.state, conclusion.own_error)
    return conclusion


def in_words(error: BaseException) -> str:
    """Return it with the notes that say whose it is."""
    notes = [*map(str, getattr(error, "__notes__", ()))]
    if type(error) is AirflowTaskTimeout:  # Its own message has only a process id.
        notes.append("The task has reached its execution_timeout, which is for all its items together")
    return masked(". ".join([describe(error), *notes]), 2 * ERROR_LENGTH)


def with_results(job: Job, results: handles.Results) -> Conclusion:
    """For the results of the whole input, once they are pushed."""
    children, group = job.node.downstream_list, job.recipe.group
    skipped = [child for child in children if follows_a_skip(child, job, results)]
    has_more_to_give = len(skipped) < len(children) or (group is not None and results.assets.has_outlets)
    if not has_more_to_give and (skip := _skip_if_all(job, results.skipped, results.handle.items)):
        return Conclusion(skip)
    skip_children(job, skipped, results)
    results.assets.is_of_items = job.policy.incremental
    results.assets.of_steps = [outlet for step in group.steps for outlet in step.field("outlets")] if group else []
    return Conclusion(None, results.assets)


def _skip_if_all(job: Job, skipped: int, items: int) -> AirflowSkipException | None:
    """An incremental task is not skipped, as the tasks that read what it has removed must run."""
    return AirflowSkipException("Every item was skipped") if skipped == items and not job.policy.incremental else None


def _arrange_clean_up(job: Job, conclusion: Conclusion, checkpoint: Checkpoint) -> None:
    """Have the checkpoint removed when the task has succeeded or is skipped."""
    wipe_backend = state_store.postpone_wipe(job.context["task_state_store"])

    def clean_up() -> None:
        wipe_backend()
        if checkpoint.header.finished:
            checkpoint.discard()

    conclusion.clean_up = clean_up
    # The supervisor reports a skip only after this process has ended, so that is as late as it can be done.
    job.node.on_skipped_callback = [lambda _: clean_up()]


def _fail(job: Job, recorder: Recorder, publisher: Publisher, own_error: str | None) -> ItemsFailed:
    """Fire the failed items' callbacks in place of the task's, and return the task's error."""
    totals, decision, node = recorder.totals, recorder.followups.decision, job.node
    # Failures that a rerun leaves as they are would be there in each retry too.
    forbids_retry = totals.forbids_retry is not None or totals.held == totals.failed
    is_final = forbids_retry or (decision is not None and decision.action is RetryAction.FAIL)
    publish_records(publisher, "failed", own_error)  # Before the callbacks, which may tell someone to look.
    if decision is not None:
        node.retry_policy = followups.Decided(decision)
    if totals.held < totals.failed and (is_final or decision is None or decision.action.value != "reschedule"):
        state = "up_for_retry" if will_retry(job.ti) and not is_final else "failed"
        pushed = recorder.followups.call_back_failures(state)
        node.on_failure_callback, node.on_retry_callback = [], []
        _publish_callbacks_pushes(job, recorder, publisher, pushed)
    kind = ItemsFailedForGood if forbids_retry else ItemsFailed
    error = kind(failure_message(job.shown_name, totals))
    error.__cause__ = (totals.forbids_retry or totals.first_failures[0]).error
    return error


def publish_records(publisher: Publisher, state: str, error: str | None = None, *, outlasts_stop: bool = False) -> None:
    """For a try that fails anyway."""
    try:
        publisher.publish(state, error, outlasts_stop=outlasts_stop)
    except Exception as failure:
        log.error("The items' records could not be stored, so records() may lack the latest: %s", describe(failure))


def _publish_callbacks_pushes(
    job: Job, recorder: Recorder, publisher: Publisher, of_failures: list[tuple[int, dict[str, str]]]
) -> None:
    """A failed task has no result, but what its callbacks push can be read, as after ``.expand()``."""
    if not (keys := recorder.followups.pushed_keys):
        return
    if job.share:
        return followups.log_undelivered(job.name, keys, "a spread task's XComs are published only when it succeeds")
    results = handles.Results.empty(job, recorder.totals.extent.total)
    try:
        results.pushed = publisher.write_pushed(heapq.merge(of_failures, publisher.pushes(), key=itemgetter(0)), keys)
        handles.push_pushed_keys(job, results)
    except Exception as error:
        followups.log_undelivered(job.name, keys, describe(error))


def _of_brake(totals: Totals) -> str:
    rest = "" if totals.extent.is_known else " and the rest of the input"
    return f"{totals.braked_by}, so stop_after left {totals.unfinished:,}{rest} unfinished, for the next try to resume"


def failure_message(name: str, totals: Totals) -> str:
    so_far = "" if totals.extent.is_known else " so far"
    summary = f"{totals.failed:,} of {len(totals.extent.indexes):,} items{so_far} failed"
    if totals.braked_by:
        summary += f"; {_of_brake(totals)}"
    elif totals.failed <= totals.allowed:
        summary += f", which is more than {totals.tolerated} of the {totals.finished:,} that have ended"
    elif totals.allowed:
        summary += f", and {totals.allowed:,} may"
    if totals.unfinished and not totals.braked_by:
        summary += f"; fail_fast left {totals.unfinished:,} unstarted"
    if totals.held:
        summary += f"; {totals.held:,} of them in earlier tries, and this rerun left those as they were"
    lines = [f"{item_name(name, each)}: {each.fault}" for each in totals.first_failures]
    if totals.failed > len(lines):
        lines.append(f"and {totals.failed - len(lines):,} more")
    return "\n  ".join([f"{summary}:", *lines])
