"""One try of an iterated task, from opening its input to its conclusion. This module only connects the steps."""

from __future__ import annotations

from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from taskiter_comms.adapter import last_words
from taskiter_runner.core.extent import Extent
from taskiter_runner.core.outcome_block import FAILED
from taskiter_runner.core.policy import failures_allowed, is_percentage, parse_rate, seconds
from taskiter_runner.core.stop import Stopped
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import Rules
from taskiter_runner.engine.cost import Cost, warn_of_uncounted_unit
from taskiter_runner.engine.feed import Feed, Slicer
from taskiter_runner.engine.loop import Engine
from taskiter_runner.engine.processes.pool import Pool
from taskiter_runner.engine.processes.task import ProcessTask
from taskiter_runner.engine.retries import Retries
from taskiter_runner.engine.running import Running
from taskiter_runner.engine.threads import in_own_thread
from taskiter_runner.inputs.blocks import BlockReader
from taskiter_runner.inputs.items import Items
from taskiter_runner.items.builder import Builder
from taskiter_runner.items.factory import TaskFactory
from taskiter_runner.report.reporter import Reporter
from taskiter_runner.report.store import write_absence
from taskiter_runner.report.text import plural
from taskiter_runner.sdk import execution
from taskiter_runner.sdk.background import in_background
from taskiter_runner.storage import finals
from taskiter_runner.storage.checkpoints.resumption import Resumption
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.resuming.stored import StoredOutcomes
from taskiter_runner.task import conclude, gil, resuming, upstream_runs, watch, workers
from taskiter_runner.task.closing import Closing
from taskiter_runner.task.cpus import usable_cpus
from taskiter_runner.task.intake import Intake
from taskiter_runner.task.job import Job
from taskiter_runner.task.listing import Listing
from taskiter_runner.task.process_setup import set_up_for_items
from taskiter_runner.task.publisher import Publisher
from taskiter_runner.task.recorder import Recorder
from taskiter_runner.task.saver import Saver
from taskiter_runner.task.totals import Totals

_LAST_WORDS = (
    "The task's process died while these items were running. If one of them crashes it or uses up its memory, "
    'ItemPolicy(run_in="process") lets that item fail alone'
)


class Iteration:
    """`run` is for the main thread, which then calls the methods of `watch.Watched` as that module describes."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._shares = job.share.across if job.share else 1
        self._running = Running()
        self._engine: Engine | None = None
        self._closing: Closing | None = None
        self._intake: Intake | None = None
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
        upstreams = in_background(upstream_runs.of, job)
        items, extent = self._open_input()
        if not extent.possible:
            self._close_report("empty")
            self._conclusion = conclude.without_items(job)
            return
        conclude.warn_of_long_expansion(job, extent.total)
        builder, ledger = Builder(job), Ledger(extent.possible)
        this_try = resuming.this_try(job, builder.fingerprints, upstreams.result())
        stored = StoredOutcomes(extent.possible, len(extent.indexes))
        checkpoint = (resumption := resuming.resume(job, this_try, ledger, stored)).checkpoint
        builder.state_names.resume((checkpoint.header.basis or this_try.basis).began, stored.restarts_of)
        if next(stored.presumed(), None) is not None:
            job.resources.guard_files()
        listing = Listing(builder, ledger, stored, checkpoint.header) if items.reader else None
        admission, factory = self._admission(extent), TaskFactory(builder)
        self._reporter = reporter = self._open_report(extent, admission, ledger, stored, resumption)
        # It forks, so it comes once the logs are set up and before the threads that record and read start.
        pool = workers.start_pool(factory) if job.policy.run_in == "process" else None
        self._closing = closing = Closing(job, items.reader, pool)
        totals = Totals(extent, job.policy.tolerated_failures, lambda: admission.is_closed)
        recorder = Recorder(builder, ledger, stored, totals, reporter, listing)
        saver = Saver(recorder, checkpoint, stop, (pool or builder).check_shared_values, listing)
        has_names = bool(job.policy.key or builder.labels.are_own or items.origin)
        publisher = Publisher(job, recorder, saver, this_try, is_share=bool(job.share), has_names=has_names)
        self._storing = conclude.Storing(recorder, saver, publisher)
        stop.thread("reporter", reporter.tick_until_closed)
        words = None if pool else last_words(execution.channel(), _LAST_WORDS, admission.ceiling)
        self._running = Running(words, pulse := gil.have_watched(job))
        reader = BlockReader(items.read(extent.possible), extent.possible.start, stop, closing.close_source)
        self._intake = intake = Intake(factory, items, reader, extent, stored, listing, recorder, admission)
        feed = Feed(intake, Slicer(job.policy.batch_size), stop, recorder.pressure, may_be_slow=not extent.is_known)
        rules, is_async = self._rules(factory, pool, recorder, admission), job.recipe.pattern.seems_async and not pool
        self._engine = Engine(rules, feed, prepares_on_loop=is_async, around=closing.on_loop)
        self._engine.run()
        stop.check()
        of_teardown = closing.after_items()
        intake.drain()
        recorder.close()
        saver.checkpoint.note_flush(job.resources.flush())
        of_input = intake.error or intake.doubt
        self._conclusion = conclude.after_items(job, self._storing, of_input=of_input, of_teardown=of_teardown)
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

    def _open_report(
        self, extent: Extent, admission: Admission, ledger: Ledger, stored: StoredOutcomes, resumption: Resumption
    ) -> Reporter:
        job = self._job
        return Reporter(
            job.ti,
            name=job.shown_name,
            extent=extent,
            concurrency=admission.ceiling,
            policy=job.policy,
            presumed=map(stored.indexes.__getitem__, stored.presumed()),
            failed_records=lambda: ledger.in_order(FAILED, "records"),
            running=lambda: len(self._running),
            longest_running=lambda count: self._running.oldest(count),
            not_kept=lambda: resumption.not_kept or (self._storing.recorder.not_kept if self._storing else None),
            storing=self._storing_in_words,
            width=(lambda: admission.width) if job.policy.adaptive else None,
            batch_size=job.policy.batch_size,
        )

    def _storing_in_words(self) -> str | None:
        if self._storing is None:
            return None
        recorder, saver, publisher = self._storing
        behind = f"{saver.checkpoint.unsaved_bytes / 1e6:,.0f} MB"
        if recorder.closed.is_set():
            return f"storing results, with {plural(publisher.unstored, 'item')} and {behind} of checkpoint to go"
        return f"waiting for the API server to store {behind} of results" if saver.is_holding_up_items else None

    def _rules(self, factory: TaskFactory, pool: Pool | None, recorder: Recorder, admission: Admission) -> Rules:
        policy, retries = self._job.policy, Retries(self._job.policy, admission)
        warn_of_uncounted_unit(policy)
        cost = (
            Cost(policy.cost, admission.rate, factory.builder.partial_arguments)
            if policy.cost and admission.rate
            else None
        )
        return Rules(
            task_for=partial(ProcessTask, factory, pool) if pool else factory.task_for,
            record=recorder.add,
            admission=admission,
            running=self._running,
            stop=self._job.stop,
            retries=retries,
            adaptive=retries.adaptive,
            cost_of=cost.of if cost else None,
            timeout=None if policy.timeout is None else seconds(policy.timeout),
            labels_need_tasks=factory.builder.labels.needs_context,
            splits=policy.split_failed_batches,
        )

    def _end_items(self) -> list[Future[None]]:
        killings = self._running.kill_all()
        return [*killings, *self._engine.cancel()] if self._engine else killings

    def _open_input(self) -> tuple[Items, Extent]:
        job = self._job
        if job.share:
            return job.share.open(job)
        items = job.recipe.inputs.open(job.context, job.stop.check)
        return items, Extent(items.total)

    def _admission(self, extent: Extent) -> Admission:
        policy = self._job.policy
        rate = parse_rate(policy.rate_limit) if policy.rate_limit else None
        tolerated = policy.tolerated_failures
        return Admission(
            self._concurrency(),
            rate and rate.share(self._shares),
            closes_after=failures_allowed(tolerated, extent.most) if policy.fail_fast else None,
            tolerated=tolerated if policy.fail_fast and not extent.is_known and is_percentage(tolerated) else None,
        )

    def _concurrency(self) -> int:
        node = self._job.node
        limits = [limit for limit in (node.max_active_tis_per_dag, node.max_active_tis_per_dagrun) if limit]
        # Such a limit also bounds how many shares run at once, so together they stay within it.
        return self._job.recipe.concurrency or (max(1, min(limits) // self._shares) if limits else usable_cpus())

    def _close_report(self, state: str, error: str | None = None) -> None:
        if not next(self._closings, False):
            return
        if self._reporter is None:
            write_absence(self._job.ti, "empty" if state == "empty" else "early", error)
        else:
            self._reporter.close(state, error)
