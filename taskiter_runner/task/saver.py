"""Deciding when the ledger goes to the checkpoint, and letting the callbacks run that have waited for that."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from taskiter_runner import options
from taskiter_runner.core import packing
from taskiter_runner.core.stop import Stop
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage.checkpoints.checkpoint import Checkpoint
from taskiter_runner.task.followups import Followup, log_undelivered
from taskiter_runner.task.listing import Listing
from taskiter_runner.task.recorder import Recorder

log = logging.getLogger("taskiter")

_LOOK_SECONDS = 0.02
_MOST_CALLBACKS_BEHIND = 5000
_MOST_BYTES_BEHIND = 16_000_000
"""Beyond these no more items start, so that they finish no faster than the API takes their results."""


class Saver:
    """
    Any thread may call any method. Until the recorder is closed, a thread of its own saves now and then.

    :param check_trust: Raises if the outcomes so far must not be stored.
    :param listing: If the input is a source.
    """

    def __init__(
        self,
        recorder: Recorder,
        checkpoint: Checkpoint,
        stop: Stop,
        check_trust: Callable[[], None],
        listing: Listing | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self._recorder = recorder
        self._followups = recorder.followups
        self._check_trust = check_trust
        self._listing = listing
        self._saving = threading.Lock()
        self._saved_at = time.monotonic()
        self._unreleased: list[Followup] = []
        self._is_failing = False
        self._distrust: Exception | None = None
        # The rest of the interval is for the recorder and the request.
        self._interval = 0.7 * options.checkpoint_seconds()
        recorder.is_behind = lambda: self.is_holding_up_items or self._callbacks_behind > _MOST_CALLBACKS_BEHIND
        stop.thread("checkpoints", self._save_now_and_then)

    @property
    def is_holding_up_items(self) -> bool:
        return self.checkpoint.unsaved_bytes > _MOST_BYTES_BEHIND and not self._is_failing

    @property
    def has_waiting_callbacks(self) -> bool:
        with self._saving:  # Or some may be on their way from the one list to the other.
            return bool(self._unreleased or self._followups.waiting)

    def save(self) -> bool:
        """Store all that has been recorded, and say whether that worked."""
        with self._saving:
            listing = self._listing
            listed = (listing.is_whole, listing.count) if listing else None  # First, as it goes on meanwhile.
            self._unreleased += self._recorder.cut()
            if self._store(listed):
                self._followups.release(self._unreleased)
                self._unreleased = []
            return not self._is_failing

    def wait_for_followups(self) -> None:
        """After the recorder is closed. Which callbacks have run is stored as they go."""
        self._followups.finish(self._save_if_due)

    def finish_followups(self) -> None:
        """The same after a `save`, for a try that won't succeed: store what callbacks push, for the next one."""
        self.wait_for_followups()
        is_due = bool(self.checkpoint.unsaved_bytes)
        while is_due or self._recorder.has_uncut_rows:
            is_due = False
            if not self.save() and self._followups.pushed_keys:
                log_undelivered("an item", self._followups.pushed_keys, "the checkpoint can't be written")
            self._followups.finish()  # The callbacks of rows that only this save has stored.

    def end_unfinished(self) -> None:
        """After the last `save` of a try that leaves items to the next."""
        try:
            self.checkpoint.end(is_finished=False)
        except Exception as error:
            log.warning("The checkpoint can't note that this try has ended: %s", describe(error))

    def distrust(self) -> Exception | None:
        """Say why the outcomes must not be stored or shown. It stays so if the cause goes, as when it is undone."""
        try:
            self._check_trust()
        except Exception as error:
            self._distrust = self._distrust or error
        return self._distrust

    @property
    def _callbacks_behind(self) -> int:
        return self._followups.backlog + len(self._unreleased)

    def _store(self, listed: tuple[bool, int] | None = None) -> bool:
        up_to = self._recorder.ledger.end
        if distrust := self.distrust():
            self.checkpoint.discard()
            raise distrust
        try:
            self.checkpoint.save(up_to)
            if listed:
                self.checkpoint.note_listing(listed[1], is_whole=listed[0])
        except Exception as error:
            if not self._is_failing:
                log.warning("A checkpoint could not be stored; the next one will try again: %s", describe(error))
            self._is_failing = True
            if self._recorder.closed.is_set():
                self.checkpoint.settle_write()
        else:
            self._is_failing = False
        return not self._is_failing

    def _save_now_and_then(self) -> None:
        while not self._recorder.closed.wait(_LOOK_SECONDS):
            self._save_if_due()
            if self._is_failing and self._callbacks_behind > _MOST_CALLBACKS_BEHIND:
                raise RuntimeError(
                    "checkpoints can't be stored, and the callbacks of over "
                    f"{_MOST_CALLBACKS_BEHIND:,} items wait for one"
                )

    def _save_if_due(self) -> None:
        unsaved = self.checkpoint.unsaved_bytes
        is_wanted = unsaved or self._recorder.has_uncut_rows or self.has_waiting_callbacks or self._has_listed_more()
        is_pressing = self._callbacks_behind > _MOST_CALLBACKS_BEHIND // 2 and not self._is_failing
        if is_wanted and (is_pressing or time.monotonic() - self._saved_at >= self._interval):
            self._saved_at = time.monotonic()
            self.save()
        elif unsaved > 4 * packing.MOST_BYTES and not self._is_failing:  # Only the segments that are full.
            with self._saving:
                self._store()

    def _has_listed_more(self) -> bool:
        listing, header = self._listing, self.checkpoint.header
        if listing is None or listing.count == 0:
            return False
        has_more = listing.has_unrecorded and (listing.owes_names or listing.count > header.listed)
        return has_more or (listing.is_whole and header.is_listing)
