"""The one object through which a run reports: it decides when to log, to store and to emit metrics."""

from __future__ import annotations

import copy
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import msgspec
import structlog

from taskiter_runner.core.block import Block
from taskiter_runner.core.extent import Extent, packed
from taskiter_runner.core.outcome import FailedItem, StepCounts
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.core.wait import Wait
from taskiter_runner.report import store, text
from taskiter_runner.report.attribution import attribute_output
from taskiter_runner.report.causes import OTHER
from taskiter_runner.report.failures import ALWAYS_LISTED, Failures
from taskiter_runner.report.format import MAX_SLOWEST, VERSION, Report, RunningItem, State, encode
from taskiter_runner.report.metrics import Metrics
from taskiter_runner.report.statistics import Statistics, name_of
from taskiter_runner.report.unfinished import MAX_LISTED, Unfinished
from taskiter_runner.sdk.masking import masked, masked_key, without_secrets
from taskiter_runner.storage.masking import MOST_SEARCHED

if TYPE_CHECKING:
    from taskiter_runner.engine.running import DueRetry

PROGRESS_SECONDS = 10.0
METRICS_SECONDS = 5.0
FIRST_STORE_SECONDS = 1.0
STORE_SECONDS = (2.0, 15.0)
"""The live report's interval grows from the first to the second, as a thirtieth of the time so far."""
LIVE_BITMAP_BYTES = 32_000
CLOSE_SECONDS = 60.0
STOPPED_CLOSE_SECONDS = 0.8

log = structlog.get_logger(logger_name="taskiter")


class Reporter:
    """
    Reports on one try of an iterated task. None of its methods raises an `Exception`.

    Recording and ticking each have a thread of their own. `close` comes after the last `record`, but may meet a tick.

    :param name: The task id that the user wrote.
    :param presumed: The indexes of the outcomes that the checkpoint holds. They are unchecked until they are reached.
    :param failed_records: Gives those of the failures so far, in index order.
    :param running: Says how many items are running now.
    :param longest_running: Gives so many of their indexed tasks, the oldest first, with when each began.
    :param due_retries: Gives the items that wait for a retry at that time.
    :param not_kept: Says why outcomes that were stored run again, if some do.
    :param storing: Says how far storing has got, if that is what the task is waiting for.
    :param width: Says what the width is now, if it adapts.
    :param steps: Gives the counts of a group's steps.
    :param of_runs: Gives the report's fields for an incremental task.
    :param waits: Says what keeps calls from starting.
    """

    def __init__(
        self,
        ti: Any,
        *,
        name: str,
        extent: Extent,
        concurrency: Callable[[], int],
        policy: object,
        presumed: Iterable[int],
        failed_records: Callable[[], Iterable[OutcomeBlock]],
        running: Callable[[], int],
        longest_running: Callable[[int], Sequence[tuple[Any, float]]] = lambda _: (),
        unfinished: Unfinished,
        due_retries: Callable[[float], Mapping[int, DueRetry]] = lambda _: {},
        not_kept: Callable[[], str | None] = lambda: None,
        storing: Callable[[], str | None] = lambda: None,
        width: Callable[[], int] | None = None,
        batch_size: int | None = None,
        share: int | None = None,
        steps: Callable[[], list[StepCounts]] = list,
        of_runs: Callable[[], dict[str, Any]] = dict,
        waits: Callable[[], list[Wait]] = list,
    ) -> None:
        self._ti = ti
        self._name = name
        self._running = running
        self._steps, self._of_runs = steps, of_runs
        self._concurrency, self._waits = concurrency, waits
        self._longest_running = longest_running
        self._unfinished, self._due_retries = unfinished, due_retries
        self._extent = extent
        self._not_kept = not_kept
        self._statistics = Statistics(extent, stored := sum(1 for _ in presumed), width)
        self._failed_records = failed_records
        self._storing_phase = storing
        self._done_in_history = 0
        self._failures = Failures(extent.possible.start)
        self._metrics = Metrics(ti.stats_tags)
        self._began = time.monotonic()
        self._constants: dict[str, Any] = {
            "version": VERSION,
            "name": name,
            "ti_id": str(ti.id),
            "try_number": ti.try_number,
            "started_at": time.time(),
            "batch_size": batch_size,
            "share": share,
            "policy": "",
            "most_searched": MOST_SEARCHED,
        }
        self._counting = threading.Lock()
        self._storing = threading.Lock()
        self._closed = threading.Event()
        self._progress_at, self._metrics_at, self._store_at = PROGRESS_SECONDS, METRICS_SECONDS, FIRST_STORE_SECONDS
        self._warned: set[str] = set()
        self._undo_attribution: Callable[[], None] = lambda: None
        with self._harmless("open the report"):
            if policy is not None and not repr(policy).endswith("()"):
                self._constants["policy"] = masked(repr(policy), 500)
            log.info(text.opening(self._snapshot("running"), stored))
            self._undo_attribution = attribute_output(name)

    def expect(self, items: Block) -> None:
        """For items that are about to run."""
        with self._harmless("note the items that are about to run"):
            self._unfinished.add(items)

    def record(self, rows: OutcomeBlock, failures: Sequence[FailedItem]) -> None:
        """For items that have run."""
        with self._harmless("count finished items"):
            with self._counting:
                self._statistics.add(rows, self._elapsed())
                self._unfinished.remove(rows.indexes)
            self._metrics.sample(rows)
            self._add_failures(failures)

    def record_kept(
        self,
        indexes: Sequence[int],
        states: Sequence[int],
        failures: Sequence[FailedItem],
        settled: Iterable[int],
        unchanged: int = 0,
    ) -> None:
        """:param settled: The indexes at which items were presumed to be kept, that have now been reached."""
        with self._harmless("count finished items"):
            with self._counting:
                self._statistics.add_kept(indexes, states, sum(1 for _ in settled))
                self._statistics.counts.unchanged += unchanged
            self._add_failures(failures)

    def tick_until_closed(self) -> None:
        while not self._closed.wait(0.1):
            self.tick()

    def tick(self) -> None:
        now = self._elapsed()
        if self._closed.is_set() or now < min(self._progress_at, self._metrics_at, self._store_at):
            return
        with self._harmless("report progress"), self._storing:
            report = self._snapshot("running")
            if now >= self._progress_at and not self._closed.is_set():
                self._progress_at = now + PROGRESS_SECONDS
                log.info(f"{self._name}: {text.progress(report)}")
            if now >= self._metrics_at and not self._closed.is_set():
                self._metrics_at = now + METRICS_SECONDS
                with self._harmless("emit metrics"):
                    self._metrics.emit(report)
            if now >= self._store_at and not self._closed.is_set():
                self._store_live(report, now)

    def close(self, state: str, error: str | None = None) -> None:
        """Log the summary and store the final report. ``state`` is success, failed, skipped or stopped."""
        self._constants["error"] = error
        self._closed.set()
        with self._harmless("restore the output streams"):
            self._undo_attribution()
        with self._harmless("close the report"):
            patience = STOPPED_CLOSE_SECONDS if state == "stopped" else CLOSE_SECONDS
            report = self._snapshot(cast(State, state))
            # On a thread, so that an API server that doesn't answer can't keep a killed task alive.
            writer = threading.Thread(target=self._store_final, args=[report], name="taskiter-report", daemon=True)
            writer.start()
            for line in text.summary(report):
                log.info(line)
            with self._harmless("emit metrics"):
                self._metrics.emit(report)
            writer.join(patience)
            if writer.is_alive():
                log.warning(f"The final report was not stored within {patience:g} s")

    def _add_failures(self, failures: Sequence[FailedItem]) -> None:
        with self._counting:
            firsts = [(*first, one.error) for one in failures if (first := self._failures.add(one))]
        for cause, failure, error in firsts:
            what = failure.message if cause.id == OTHER else f"{cause.type}: {failure.message}"
            log.error(f"{text.item_name(self._name, failure)} failed: {what}", exc_info=error)
        for cause in {cause.id: cause for cause, _, _ in firsts if cause.count >= ALWAYS_LISTED}.values():
            log.info(f"Further failures of this cause ({cause.type}) are counted, but not logged")

    def _store(self, report: Report) -> None:
        """A try that is cleared or killed can write nothing more, so its history must keep up while it runs."""
        store.write(self._ti, encoded := encode(report))
        if report.state != "running" or report.counts.done > self._done_in_history:
            store.write_history(self._ti, encoded, self._failed_records() if report.counts.failed else ())
            self._done_in_history = report.counts.done

    def _store_live(self, report: Report, now: float) -> None:
        try:
            self._store(report)
        finally:
            self._store_at = self._elapsed() + min(max(now / 30, STORE_SECONDS[0]), STORE_SECONDS[1])

    def _store_final(self, report: Report) -> None:
        with self._harmless("store the final report"), self._storing:  # A live report must not land after it.
            self._store(report)

    def _snapshot(self, state: State) -> Report:
        statistics, failures = self._statistics, self._failures
        running = self._running() if state == "running" else 0
        tasks, now = self._longest_running(MAX_LISTED) if running else (), time.monotonic()
        oldest = [
            RunningItem(task.index, name_of(task.label, task.slice.key), round(now - began, 3))
            for task, began in tasks[:MAX_SLOWEST]
        ]
        retries = self._due_retries(now)
        at_work = {task.slice.block.indexes[at] for task, _ in tasks for at in task.slice.positions}
        unfinished = self._unfinished.listed(at_work, retries, now)
        with self._counting:
            elapsed = self._elapsed()
            is_known, indexes = self._extent.is_known, self._extent.indexes  # In this order, as they may be growing.
            statistics.cover(indexes)
            statistics.advance(elapsed)
            bitmap = bytes(failures.bitmap)
            counts = msgspec.structs.replace(statistics.counts, running=running)
            report = Report(
                **self._constants,
                **self._of_runs(),
                state=state,
                not_kept=self._not_kept(),
                storing=self._storing_phase() if state == "running" else None,
                start=indexes.start,
                stop=indexes.stop,
                own=packed(indexes),
                total=self._extent.total if is_known else indexes.stop,
                is_total_known=is_known,
                updated_at=self._constants["started_at"] + elapsed,
                counts=counts,
                map=copy.deepcopy(statistics.map),
                timeline=copy.deepcopy(statistics.timeline),
                latency=list(statistics.latency),
                slowest=list(statistics.slowest),
                longest_running=oldest,
                unfinished=unfinished,
                steps=self._steps(),
                concurrency=self._concurrency(),
                waits=[wait for wait in self._waits() if state == "running" or wait.reason == "stopped"],
                causes=failures.causes,
                failures=sorted(failures.listed, key=lambda failure: failure.index),
                failed_bitmap=b"",
                cut=["causes"] if failures.has_ungrouped else [],
            )
        if is_known:  # The items of the others have left the input.
            counts.unchecked = max(0, min(counts.unchecked, len(indexes) - counts.done - running))
        counts.retrying = len(retries) if state == "running" else 0
        _mask_again(report)
        if len(report.failures) < report.counts.failed:
            report.cut.append("failures")
        report.failed_bitmap = zlib.compress(bitmap)
        if state == "running" and len(report.failed_bitmap) > LIVE_BITMAP_BYTES:
            report.failed_bitmap = zlib.compress(bitmap[:LIVE_BITMAP_BYTES])
            report.cut.append("failed_bitmap")
        return report

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    @contextmanager
    def _harmless(self, doing: str) -> Iterator[None]:
        """Turn an error into one warning for each kind of work."""
        try:
            yield
        except Exception:
            if doing not in self._warned:
                self._warned.add(doing)
                log.warning(f"Could not {doing}; the items are not affected", exc_info=True)


def _mask_again(report: Report) -> None:
    """The task may have come to know a secret since these were noted."""
    for each in (*report.failures, *report.slowest, *report.causes, *report.unfinished):
        for field in ("label", "message", "traceback", "error", "preview"):
            if text := getattr(each, field, None):
                setattr(each, field, without_secrets(text))
    for item in report.unfinished:
        item.key = masked_key(item.key) if isinstance(item.key, str) else item.key
