"""Taking outcomes from the threads that run items, and passing them on in batches."""

from __future__ import annotations

import contextvars
import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from taskiter_runner import options
from taskiter_runner.core.outcome import Flush, Outcome
from taskiter_runner.engine.children import GroupSignalDoubt
from taskiter_runner.items.parent import Parent
from taskiter_runner.report.reporter import Reporter
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage import rows
from taskiter_runner.storage.checkpoints.checkpoint import SLOT_BYTES, Checkpoint
from taskiter_runner.storage.ledger import Places
from taskiter_runner.task.bookkeeper import Bookkeeper
from taskiter_runner.task.followups import Followups, log_undelivered
from taskiter_runner.task.remainder import Listing
from taskiter_runner.task.totals import Totals

log = logging.getLogger("taskiter")

_BATCH_SECONDS = 0.02
_MOST_BEHIND = 5000
"""How many outcomes may wait for the recorder, or for their callbacks, before no more items are read."""
_MOST_HELD_BYTES = 8_000_000
"""With more than this in the outcomes that wait, whoever adds one records them all, and so can't run ahead."""
_FAILURE_BYTES = 250_000
"""What a failure counts for. An error may hold the whole document that it is about."""


class Recorder:
    """
    Any thread may `add`, `close` and `save`. It has three threads, so that none of their jobs delays another:
    one writes the ledger, one the checkpoints, and one lets the reporter work.

    :param check_trust: Raises if the outcomes so far must not be stored.
    :param listing: If the input is a source.
    """

    def __init__(
        self,
        parent: Parent,
        bookkeeper: Bookkeeper,
        checkpoint: Checkpoint,
        totals: Totals,
        reporter: Reporter,
        check_trust: Callable[[], None],
        listing: Listing | None = None,
    ) -> None:
        self.ledger = bookkeeper.ledger
        self.checkpoint = checkpoint
        self.totals = totals
        self.followups = Followups(parent, self._amend, self._settle_callback)
        self.bookkeeper = bookkeeper
        self._listing = listing
        self._reporter = reporter
        self._check_trust = check_trust
        self._outcomes: deque[Outcome] = deque()
        self._held_bytes = 0
        self._variables = contextvars.copy_context()
        self._writing = threading.Lock()
        self._is_sealed = False
        self._entered_up_to = 0
        self._is_amended = False
        self._closed = threading.Event()
        self._saving = threading.Lock()
        self._saved_at = time.monotonic()
        self._is_failing = False
        self._distrust: Exception | None = None
        # A worker process is in a group of its own.
        self._doubt = GroupSignalDoubt(parent.stop.was_signalled) if parent.policy.run_in == "thread" else None
        # The rest of the interval is for the batch and the request.
        self._interval = 0.7 * options.checkpoint_seconds()
        self._writer = parent.stop.thread("recorder", self._write_batches)
        parent.stop.thread("checkpoints", self._save_now_and_then)
        parent.stop.thread("reporter", self._tick)

    def add(self, outcome: Outcome) -> None:
        """Raises if the outcomes can't be recorded."""
        self._outcomes.append(outcome)
        if not outcome.kept:
            self._held_bytes += _FAILURE_BYTES if outcome.row is None else len(outcome.row)
            if self._held_bytes > _MOST_HELD_BYTES:
                self._variables.copy().run(self._write_batch)

    def is_behind(self) -> bool:
        return len(self._outcomes) > _MOST_BEHIND or self.followups.backlog > _MOST_BEHIND

    def close(self) -> None:
        """Record what has been added, and nothing after it."""
        self._closed.set()
        self._writer.join()

    def wait_for_followups(self) -> None:
        """After `close`. Which callbacks have run is stored as they go."""
        self.followups.finish(self._save_if_due)

    def finish_followups(self) -> None:
        """After `close` and a `save`, for a try that won't succeed: store what callbacks push, for the next one."""
        self.wait_for_followups()
        while self._is_amended:
            self._is_amended = False
            if not self.save() and self.followups.pushed_keys:
                log_undelivered("an item", self.followups.pushed_keys, "the checkpoint can't be written")
            self.followups.finish()  # The callbacks of rows that only this save has stored.

    def save(self) -> bool:
        """Store all that is in the ledger, and say whether that worked."""
        with self._saving:
            listed, up_to = self._enter_unfinished(), self.ledger.end
            if distrust := self._distrusted():
                self.checkpoint.discard()
                raise distrust
            try:
                self.checkpoint.save(up_to)
                if listed:
                    self.checkpoint.note_listing(listed[0], is_whole=listed[1])
            except Exception as error:
                if not self._is_failing:
                    log.warning("A checkpoint could not be stored; the next one will try again: %s", describe(error))
                self._is_failing = True
                if self._closed.is_set():
                    self.checkpoint.settle_write()
            else:
                self._is_failing = False
            self.followups.release(self.checkpoint.stored_up_to)
            return not self._is_failing

    def note_flush(self, flush: Flush) -> None:
        """Once the resources are closed, or there is no more time for that."""
        self.bookkeeper.flush = flush
        self.checkpoint.note_flush(flush)

    def end_unfinished(self) -> None:
        """After the last `save` of a try that leaves items to the next."""
        try:
            self.checkpoint.end(is_finished=False)
        except Exception as error:
            log.warning("The checkpoint can't note that this try has ended: %s", describe(error))

    def places(self) -> Places:
        """Return those of the rows that may be shown."""
        if self._distrusted():
            return Places(self.ledger.places.window)
        with self._writing:
            return self.bookkeeper.places(self.totals.extent.indexes)

    def _enter_unfinished(self) -> tuple[int, bool] | None:
        """Give a row to what a source may not give again. Return how far it has got, and whether that is its end."""
        if (listing := self._listing) is None:
            return None
        with self._writing:
            is_whole, count = listing.is_whole, listing.count  # First, as it goes on meanwhile.
            items = [*listing.unrecorded.copy().values()]
            if not self._is_sealed:  # Most will have an outcome in a moment, so only the last rows get their input.
                items = [item for item in items if item.index >= self._entered_up_to]
            self._entered_up_to = max(self._entered_up_to, max((item.index + 1 for item in items), default=0))
            self.bookkeeper.enter_unfinished(items, with_inputs=self._is_sealed)
            for item in items if self._is_sealed else ():
                del listing.unrecorded[item.index]
        return count, is_whole

    def _has_unfinished_to_enter(self) -> bool:
        listing = self._listing
        if listing is None or listing.count == 0:
            return False
        is_news = listing.is_whole and self.checkpoint.header.is_listing
        return is_news or (bool(listing.unrecorded) and listing.count > self.checkpoint.header.listed)

    def _distrusted(self) -> Exception | None:
        """It stays so if the cause goes, as when an item undoes its change."""
        try:
            self._check_trust()
        except Exception as error:
            self._distrust = self._distrust or error
        return self._distrust

    def _write_batches(self) -> None:
        while not self._closed.wait(_BATCH_SECONDS):
            self._write_batch()
        self._write_batch(is_last=True)

    def _write_batch(self, *, is_last: bool = False) -> None:
        with self._writing:
            if self._is_sealed:
                return
            self._is_sealed, self._held_bytes = is_last, 0
            batch = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
            if batch and self._doubt and self._doubt.applies():
                batch = [outcome for outcome in batch if outcome.kept]
            if batch := self.bookkeeper.without_doubtful(batch):
                if self._listing and (unrecorded := self._listing.unrecorded):
                    for outcome in batch:
                        unrecorded.pop(outcome.index, None)
                self._reporter.record(batch, self.bookkeeper.enter(batch))
                self.totals.add(batch)
                self.followups.add(batch, self.ledger.end)  # Last, as it lets go of what labels are made from.

    def _amend(self, outcome: Outcome, row: str) -> None:
        with self._writing:
            self.totals.add_keys(rows.extras_of(row))
            self.bookkeeper.amend(outcome, row)

    def _settle_callback(self, outcome: Outcome) -> None:
        with self._writing:
            self.bookkeeper.enter_callback(outcome)
            self._is_amended = True

    def _save_now_and_then(self) -> None:
        while not self._closed.wait(_BATCH_SECONDS):
            self._save_if_due()
            if self._is_failing and self.followups.backlog > _MOST_BEHIND:
                raise RuntimeError(
                    f"checkpoints can't be stored, and the callbacks of over {_MOST_BEHIND:,} items wait for one"
                )

    def _save_if_due(self) -> None:
        unsaved = self.ledger.end - self.checkpoint.stored_up_to
        is_pressing = unsaved > 0.75 * SLOT_BYTES or self.followups.backlog > _MOST_BEHIND // 2
        # Outcomes can join those that wait for a checkpoint just after it was stored.
        is_wanted = unsaved or self.followups.awaits_checkpoint or self._has_unfinished_to_enter()
        is_due = time.monotonic() - self._saved_at >= self._interval or (is_pressing and not self._is_failing)
        if is_wanted and is_due:
            self._saved_at = time.monotonic()
            self.save()

    def _tick(self) -> None:
        while not self._closed.wait(0.1):
            self._reporter.tick()
