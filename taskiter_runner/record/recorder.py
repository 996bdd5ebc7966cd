"""Taking outcomes from the threads that run items, and passing them on in batches."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from taskiter_runner import options
from taskiter_runner.indexed.labels import describe
from taskiter_runner.job import Job
from taskiter_runner.record.checkpoint import SLOT_BYTES, Checkpoint
from taskiter_runner.record.followups import Followups
from taskiter_runner.record.ledger import Ledger
from taskiter_runner.record.outcome import Outcome
from taskiter_runner.record.tally import Tally
from taskiter_runner.report.reporter import Reporter
from taskiter_runner.run.children import GroupSignalDoubt

log = logging.getLogger("taskiter")

_BATCH_SECONDS = 0.05
_MOST_BEHIND = 5000
"""How many outcomes may wait for the recorder, or for their callbacks, before no more items are read."""


class Recorder:
    """
    Any thread may `add`, `close` and `save`. It has three threads, so that none of their jobs delays another:
    one writes the ledger, one the checkpoints, and one lets the reporter work.

    :param check_trust: Raises if the outcomes so far must not be stored.
    """

    def __init__(
        self,
        job: Job,
        ledger: Ledger,
        checkpoint: Checkpoint,
        tally: Tally,
        reporter: Reporter,
        check_trust: Callable[[], None],
    ) -> None:
        self.ledger = ledger
        self.checkpoint = checkpoint
        self.tally = tally
        self.followups = Followups(job)
        self._reporter = reporter
        self._check_trust = check_trust
        self._outcomes: deque[Outcome] = deque()
        self.add = self._outcomes.append
        self._closed = threading.Event()
        self._saving = threading.Lock()
        self._is_failing = False
        self._distrust: Exception | None = None
        # A worker process is in a group of its own.
        self._doubt = GroupSignalDoubt(job.stop.was_signalled) if job.policy.run_in == "thread" else None
        # The rest of the interval is for the batch and the request.
        self._interval = 0.7 * options.checkpoint_seconds()
        self._writer = job.stop.thread("recorder", self._write_batches)
        job.stop.thread("checkpoints", self._save_now_and_then)
        job.stop.thread("reporter", self._tick)

    def is_behind(self) -> bool:
        return len(self._outcomes) > 4 * _MOST_BEHIND or self.followups.backlog > _MOST_BEHIND

    def close(self) -> None:
        """Record what has been added, and nothing after it."""
        self._closed.set()
        self._writer.join()

    def save(self) -> bool:
        """Store all that is in the ledger, and say whether that worked."""
        with self._saving:
            if self._distrust:  # Also if the cause has gone, as when an item has undone its change.
                raise self._distrust
            up_to = self.ledger.end
            try:
                self._check_trust()
            except Exception as error:
                self._distrust = error
                self.checkpoint.discard()
                raise
            try:
                self.checkpoint.save(up_to)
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

    def _write_batches(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(_BATCH_SECONDS)
            if batch := self._take_batch():
                self.ledger.append((outcome.index, outcome.row) for outcome in batch if not outcome.kept)
                self.followups.add(batch, self.ledger.end)
                self._reporter.record(batch)
                self.tally.add(batch)

    def _take_batch(self) -> list[Outcome]:
        batch = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
        if batch and self._doubt and self._doubt.applies():
            return [outcome for outcome in batch if outcome.kept]
        return batch

    def _save_now_and_then(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(_BATCH_SECONDS):
            unsaved = self.ledger.end - self.checkpoint.stored_up_to
            is_pressing = unsaved > SLOT_BYTES // 2 or self.followups.backlog > _MOST_BEHIND // 2
            # Outcomes can join those that wait for a checkpoint just after it was stored.
            is_wanted = unsaved or self.followups.awaits_checkpoint
            if is_wanted and (time.monotonic() - last >= self._interval or (is_pressing and not self._is_failing)):
                last = time.monotonic()
                if not self.save() and self.followups.backlog > _MOST_BEHIND:
                    raise RuntimeError(
                        f"checkpoints can't be stored, and the callbacks of over {_MOST_BEHIND:,} items wait for one"
                    )

    def _tick(self) -> None:
        while not self._closed.wait(0.1):
            self._reporter.tick()
