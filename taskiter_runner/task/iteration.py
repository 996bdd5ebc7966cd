"""One try of an iterated task, from opening its input to its conclusion. This module only connects the steps."""

from __future__ import annotations

from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from taskiter_comms.adapter import last_words
from taskiter_runner.core.extent import Extent
from taskiter_runner.core.outcome_block import FAILED
from taskiter_runner.core.stop import Stopped
from taskiter_runner.engine.feed import Feed
from taskiter_runner.engine.loop import Engine
from taskiter_runner.engine.processes.pool import Pool
from taskiter_runner.engine.running import Running
from taskiter_runner.engine.threads import in_own_thread
from taskiter_runner.inputs.blocks import BlockReader
from taskiter_runner.inputs.items import Items
from taskiter_runner.inputs.upstreams import is_skipped
from taskiter_runner.items.builder import Builder
from taskiter_runner.report.reporter import Reporter
from taskiter_runner.report.store import write_absence
from taskiter_runner.report.text import plural
from taskiter_runner.report.unfinished import Unfinished
from taskiter_runner.sdk import execution
from taskiter_runner.sdk.background import in_background
from taskiter_runner.storage import finals
from taskiter_runner.storage.checkpoints.resumption import Resumption
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.resuming.stored import StoredOutcomes
from taskiter_runner.task import conclude, gil, resuming, upstream_runs, watch, workers
from taskiter_runner.task.closing import Closing
from taskiter_runner.task.incremental import Incremental
from taskiter_runner.task.intake import Intake
from taskiter_runner.task.job import Job
from taskiter_runner.task.lanes import Lanes
from taskiter_runner.task.listing import Listing
from taskiter_runner.task.process_setup import set_up_for_items
from taskiter_runner.task.publisher import Publisher
from taskiter_runner.task.recorder import Recorder
from taskiter_runner.task.saver import Saver
from taskiter_runner.task.steps import Steps
from taskiter_runner.task.totals import Totals

_LAST_WORDS = (
    "The task's process died while these items were running. If one of them crashes it or uses up its memory, "
    'ItemPolicy(run_in="process") lets that item fail alone'
)


class Iteration:
    """`run` is for the main thread, which then calls the methods of `watch.Watched` as that module describes."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._running = Running()
        self._engine: Engine | None = None
        self._closing: Closing | None = None
        self._intake: Intake | None = None
        self._incremental: Incremental | None = None
        self._reporter: Reporter | None = None
        self._storing: conclude.Storing | None = None
        self._closings = iter([True])
        self._conclusion: conclude.Conclusion | None = None

    def run(self) -> conclude.Conclusion:
        """Raises if the task fails for a reason that belongs to no item."""
        with set_up_for_items(self._job):
            watch.watch(self, self._job.stop)
        assert self._conclusion is not None
        return self._conclusion

    def drive(self) -> None:
        job, stop = self._job, self._job.stop
        stop.check()
        finals.begin(job.ti)
        # Its claim comes first, as that says what has become of the XComs of the try before.
        self._incremental = incremental = Incremental(job) if job.policy.incremental else None
        upstreams = in_background(upstream_runs.of, job)
        items, extent = self._open_input()
        if not extent.possible and (incremental is None or is_skipped(job.recipe.inputs.value, job.context)):
            self._close_report("empty")
            self._conclusion = conclude.without_items(job)
            return
        conclude.warn_of_long_expansion(job, extent.total)
        steps, ledger = Steps(job), Ledger(extent.possible)
        builder = steps.builder
        stored = StoredOutcomes(extent.possible, len(extent.indexes))
        before = incremental.begin(job, steps, ledger, stored) if incremental else upstreams.result()
        this_try = resuming.this_try(job, builder.fingerprints, before)
        checkpoint = (resumption := resuming.resume(job, this_try, ledger, stored, incremental)).checkpoint
        builder.state_names.resume((checkpoint.header.basis or this_try.basis).began, stored.restarts_of)
        has_inherited = incremental is not None and incremental.earlier.run_id is not None
        if next(stored.presumed(), None) is not None or (job.steps and stored) or has_inherited:
            job.resources.guard_files()
        listing = Listing(builder, ledger, stored, checkpoint.header) if this_try.has_source and items.reader else None
        admission = (lanes := Lanes(job, steps, extent)).admission
        self._reporter = reporter = self._open_report(extent, lanes, ledger, stored, resumption, builder)
        # It forks, so it comes once the logs are set up and before the threads that record and read start.
        pool = workers.start_pool(steps) if steps.in_processes else None
        self._closing = closing = Closing(job, items.reader, pool)
        totals = Totals(extent, job.policy.tolerated_failures, lambda: admission.is_closed, lanes.counts, lanes.brake)
        recorder = Recorder(builder, ledger, stored, totals, reporter, listing, lanes)
        saver = Saver(recorder, checkpoint, stop, partial(_check_shared_values, steps, pool), listing)
        has_names = bool(job.policy.key or builder.labels.are_own or items.origin)
        conditions = incremental.conditions if incremental else None
        publisher = Publisher(job, recorder, saver, this_try, conditions, is_share=bool(job.share), has_names=has_names)
        self._storing = conclude.Storing(recorder, saver, publisher)
        stop.thread("reporter", reporter.tick_until_closed)
        is_all_remote = len(steps.in_processes) == len(steps.factories)
        words = None if is_all_remote else last_words(execution.channel(), _LAST_WORDS, lanes.most_calls)
        self._running = Running(words, pulse := gil.have_watched(job))
        reader = BlockReader(items.read_at(extent.possible), extent.possible, stop, closing.close_source)
        self._intake = intake = Intake(
            steps, items, reader, extent, stored, listing, recorder, saver, admission, is_retry=this_try.is_retry
        )
        upstream = incremental.claiming(intake) if incremental else intake
        feed = Feed(upstream, lanes.gatherer(), stop, recorder.pressure, may_be_slow=not extent.is_known)
        self._engine = Engine(*lanes.connect(feed, recorder.add, self._running, pool), around=closing.on_loop)
        with lanes.steered():
            self._engine.run()
        stop.check()
        of_teardown = closing.after_items()
        intake.drain()
        recorder.close()
        saver.checkpoint.note_flush(job.resources.flush())
        of_input = intake.error or intake.doubt
        self._conclusion = conclude.after_items(job, self._storing, of_input=of_input, of_teardown=of_teardown)
        if incremental and publisher.is_published:
            is_read = extent.is_known and not (of_input or of_teardown or totals.unfinished or job.policy.max_items)
            incremental.conclude(is_read=is_read, has_unnamed=intake.has_unnamed)
        self._close_report(self._conclusion.state, self._conclusion.own_error)
        if pulse:  # After a stop it beats on, as an item may still be running.
            pulse.end()

    def interrupt(self) -> list[Future[None]]:
        return self._closing.after_stop(self._end_items) if self._closing else []

    def save_what_is_finished(self) -> None:
        stop = self._job.stop
        assert stop.cause is not None
        state, error = "stopped" if watch.was_told_to(stop) else "failed", conclude.in_words(stop.cause)
        if self._storing is None or self._closing is None:
            return self._close_report(state, error)
        recorder, saver, publisher = self._storing
        if self._intake:
            with suppress(Stopped, Exception):  # As from reading a lazy upstream for a fingerprint.
                self._intake.drain()
        recorder.close()
        # On a thread, as many records may take longer than there is, and the checkpoint matters more.
        publish = partial(in_own_thread, lambda: conclude.publish_records(publisher, state, error, outlasts_stop=True))
        records = None if recorder.awaits_flush else publish()
        with suppress(Exception):  # It refuses outcomes that can't be trusted.
            saver.save()
        saver.checkpoint.note_flush(flush := self._closing.flush_after_stop())
        records = publish() if records is None or flush in ("failed", "emptied") else records
        saver.end_unfinished()
        self._close_report(state, error)
        with suppress(Exception):
            saver.finish_followups()
        records.result()
        if self._incremental and publisher.is_published:
            with suppress(Exception):  # Then the next run keeps none of its outcomes.
                self._incremental.conclude(is_read=False)

    def _open_report(
        self,
        extent: Extent,
        lanes: Lanes,
        ledger: Ledger,
        stored: StoredOutcomes,
        resumption: Resumption,
        builder: Builder,
    ) -> Reporter:
        job, admission = self._job, lanes.admission
        return Reporter(
            job.ti,
            name=job.shown_name,
            extent=extent,
            concurrency=lambda: admission.ceiling,
            policy=job.policy,
            presumed=map(stored.indexes.__getitem__, stored.presumed()),
            failed_records=lambda: ledger.in_order(FAILED, "records"),
            running=lambda: len(self._running),
            longest_running=lambda count: self._running.oldest(count),
            due_retries=lambda now: self._running.due_retries(now),
            unfinished=Unfinished(builder.labels, has_previews=job.policy.keep_inputs != "none"),
            not_kept=partial(self._not_kept, resumption),
            of_runs=self._incremental.for_report if self._incremental else dict,
            storing=self._storing_in_words,
            width=(lambda: admission.width) if admission.adaptive else None,
            batch_size=job.policy.batch_size,
            share=job.share.number if job.share else None,
            steps=lanes.counts,
            waits=lanes.waits,
        )

    def _not_kept(self, resumption: Resumption) -> str | None:
        of_runs = self._incremental.earlier.not_kept if self._incremental else None
        return of_runs or resumption.not_kept or (self._storing.recorder.not_kept if self._storing else None)

    def _storing_in_words(self) -> str | None:
        if self._storing is None:
            return None
        recorder, saver, publisher = self._storing
        behind = f"{saver.checkpoint.unsaved_bytes / 1e6:,.0f} MB"
        if recorder.closed.is_set():
            return f"storing results, with {plural(publisher.unstored, 'item')} and {behind} of checkpoint to go"
        return f"waiting for the API server to store {behind} of results" if saver.is_holding_up_items else None

    def _end_items(self) -> list[Future[None]]:
        killings = self._running.kill_all()
        return [*killings, *self._engine.cancel()] if self._engine else killings

    def _open_input(self) -> tuple[Items, Extent]:
        job = self._job
        if job.share:
            return job.share.open(job)
        items = job.recipe.open(job.context, job.stop.check)
        return items, Extent(items.total)

    def _close_report(self, state: str, error: str | None = None) -> None:
        if not next(self._closings, False):
            return
        if self._reporter is None:
            write_absence(self._job.ti, "empty" if state == "empty" else "early", error)
        else:
            self._reporter.close(state, error)


def _check_shared_values(steps: Steps, pool: Pool | None) -> None:
    steps.check_shared_values()
    if pool:
        pool.check_shared_values()
