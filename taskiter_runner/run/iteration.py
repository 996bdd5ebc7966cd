"""One try of an iterated task, from opening its input to its conclusion. This module only connects the steps."""

from __future__ import annotations

import gc
import secrets
from concurrent.futures import Future
from contextlib import suppress

import taskiter_comms
from taskiter_runner import conclude
from taskiter_runner.indexed.builder import Builder
from taskiter_runner.inputs.feed import Feed
from taskiter_runner.inputs.items import Items
from taskiter_runner.job import Job
from taskiter_runner.patches import lookups
from taskiter_runner.policy import failures_allowed
from taskiter_runner.record.checkpoint import Checkpoint
from taskiter_runner.record.ledger import Ledger
from taskiter_runner.record.recorder import Recorder
from taskiter_runner.record.tally import Tally
from taskiter_runner.report.reporter import Reporter
from taskiter_runner.run import watch
from taskiter_runner.run.attempts import Attempts
from taskiter_runner.run.cpus import usable_cpus
from taskiter_runner.run.place import place_for
from taskiter_runner.run.running import Running
from taskiter_runner.run.slots import Slots
from taskiter_runner.sdk import execution, process
from taskiter_runner.sdk.state import CheckpointStorage


class Iteration:
    """`run` is for the main thread, which then calls the methods of `watch.Watched` as that module describes."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._shares = job.share.across if job.share else 1
        self._running = Running()
        self._slots: Slots | None = None
        self._recorder: Recorder | None = None
        self._reporter: Reporter | None = None
        self._closings = iter([True])
        self._conclusion: conclude.Conclusion | None = None

    def run(self) -> conclude.Conclusion:
        """Raises if the task fails for a reason that belongs to no item."""
        stop = self._job.stop
        taskiter_comms.switch_on(execution.channel(), on_lost=lambda: stop.kill("the supervisor has gone"))
        lookups.shared = self._job.lookups
        gc.freeze()  # Airflow's own objects would make each full collection take a tenth of a second.
        process.log_any_text()
        try:
            with process.guarded_forks():
                watch.watch(self, stop)
        finally:
            gc.unfreeze()
            lookups.shared = None
        assert self._conclusion is not None
        return self._conclusion

    def drive(self) -> None:
        job, stop = self._job, self._job.stop
        stop.check()
        items, window = self._open_input()
        if not window:
            self._conclusion = conclude.without_items(job)
            return
        conclude.warn_of_long_expansion(job, items.total)
        builder, ledger = Builder(job), Ledger(window)
        checkpoint = self._resumed_checkpoint(builder, ledger)
        width, allowed = self._concurrency(), failures_allowed(job.policy.tolerated_failures, items.total)
        self._reporter = reporter = Reporter(
            job.ti,
            name=job.name,
            window=window,
            total=items.total,
            concurrency=width,
            policy=job.policy,
            stored=ledger.restored,
            running=self._running.__len__,
        )
        tally = Tally(ledger, window, lists_failures=allowed > 0)
        place = place_for(builder)  # It may fork, so it comes before the recorder's threads.
        self._recorder = recorder = Recorder(job, ledger, checkpoint, tally, reporter, place.check_shared_values)
        feed = Feed(items.read(window), stop, recorder.is_behind)
        attempts = Attempts(place, feed, recorder, self._running, width=width, allowed=allowed, shares=self._shares)
        self._slots = Slots(attempts, feed, stop, width)
        self._slots.run()
        stop.check()
        recorder.close()
        self._conclusion = conclude.after_items(job, recorder, total=len(window), allowed=allowed)
        self._close_report(self._conclusion.state)

    def interrupt(self) -> list[Future[None]]:
        killings = self._running.kill_all()
        return [*killings, self._slots.cancel()] if self._slots else killings

    def save_what_is_finished(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            with suppress(Exception):  # It refuses outcomes that can't be trusted.
                self._recorder.save()
        self._close_report("stopped" if watch.was_told_to(self._job.stop) else "failed")
        if self._recorder is not None:
            self._recorder.followups.finish()

    def _open_input(self) -> tuple[Items, range]:
        job = self._job
        if job.share:
            return job.share.open(job)
        items = job.recipe.inputs.open(job.context, job.stop.check)
        return items, range(items.total)

    def _resumed_checkpoint(self, builder: Builder, ledger: Ledger) -> Checkpoint:
        job = self._job
        retries = job.node.retries or 0
        checkpoint = Checkpoint(
            CheckpointStorage(job.ti, job.context["task_state_store"]),
            ledger,
            inputs=builder.inputs_digest or secrets.token_hex(16),
            code=builder.code_digest(),
            # A clear moves max_tries, and a retry does not. Editing retries as well could move it back.
            this_round=f"{job.ti.max_tries}/{retries}",
        )
        checkpoint.resume(job.stop.check, expected=job.ti.try_number > job.ti.max_tries - retries + 1)
        return checkpoint

    def _concurrency(self) -> int:
        node = self._job.node
        limits = [limit for limit in (node.max_active_tis_per_dag, node.max_active_tis_per_dagrun) if limit]
        # Such a limit also bounds how many shares run at once, so together they stay within it.
        return self._job.recipe.concurrency or (max(1, min(limits) // self._shares) if limits else usable_cpus())

    def _close_report(self, state: str) -> None:
        if self._reporter is not None and next(self._closings, False):
            self._reporter.close(state)
