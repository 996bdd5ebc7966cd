"""
One try's checkpoint in the task state store: a header, and a stream of segments for each try so far.

- The header names this try's stream before anything is in it. So does a copy, which no earlier try can overwrite.
- A try's last header is copied to a key of its own, and says how the try has ended.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from taskiter_runner.core.outcome import Flush
from taskiter_runner.core.packing import TooLarge
from taskiter_runner.storage.checkpoints import header as headers
from taskiter_runner.storage.checkpoints.header import Header, began_key, ended_key, first_key, write_header
from taskiter_runner.storage.checkpoints.stream import Storage, StreamWriter
from taskiter_runner.storage.keys import CHECKPOINT_KEY
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.reruns import PENDING_KEY

_SECONDS_BETWEEN_COUNTS = 5.0
"""The header's count of this try's chunks is renewed so often. It is how the loss of one shows after a hard kill."""


class Checkpoint:
    """
    Any thread may call any method.

    :param header: This try's first, with the streams of earlier tries.
    :param ledger: With the segments of those. What is added to it from now on is this try's stream.
    """

    def __init__(self, storage: Storage, ledger: Ledger, header: Header) -> None:
        self.header = header
        self._storage = storage
        self._ledger = ledger
        self._writer = StreamWriter(storage, ledger)
        self._lock = threading.Lock()
        self._stored_header: Header | None = None
        self._counted = 0, 0.0
        self._owes_first_copy = header.try_number > 1
        self._has_outdated_requests = self._has_ended = self._is_discarded = False

    @property
    def unsaved_bytes(self) -> int:
        return self._ledger.end - self._writer.stored_up_to

    def change(self, **changes: Any) -> None:
        """The next header that is written has these. Only for before the items, when there is one thread."""
        self.header = replace(self.header, **changes)

    def begin(self, **once_saved: Any) -> None:
        """Before the items: store the ledger, and then a header with some changes that must not come before it."""
        self.save(self._ledger.end)
        self._write_header(**once_saved)

    def note_rerun(self) -> None:
        """After `begin`, for a try that has taken a rerun over."""
        self._write_copy(began_key(self.header.try_number))

    def outdate_requests(self) -> None:
        """Have the requests for a rerun removed before the next write, or a later try would go back to their copy."""
        self._has_outdated_requests = True

    def save(self, up_to: int) -> None:
        """Store the ledger up to an offset. If this raises, the next call takes up where it failed."""
        with self._lock:
            if self._writer.stored_up_to < up_to:
                with suppress(TooLarge):  # The chunks are larger, and their refusal is reported.
                    self._write_header()
            self._writer.save(up_to)

    def note_listing(self, count: int, *, is_whole: bool) -> None:
        """After a `save`: so many of the source's items have a stored row."""
        with self._lock:
            self.change(listed=max(count, 0 if is_whole else self.header.listed))
            if is_whole and self.header.is_listing and not self._has_ended:
                self._write_header(is_listing=False)

    def note_flush(self, flush: Flush) -> None:
        """Say what has become of the work that this try's resources held. `end` stores that."""
        with self._lock:
            header, number = self.header, self.header.try_number
            if flush == "done":
                self.change(unflushed=tuple(each for each in header.unflushed if each != number))
            elif flush == "emptied":
                with suppress(Exception):
                    self._write_header(voided=tuple(range(number + 1)))
            elif flush == "failed" and number not in header.voided:
                with suppress(Exception):  # Also here, as its rows would count if `end` failed.
                    self._write_header(voided=(*header.voided, number))

    def end(self, *, is_finished: bool) -> None:
        """Store the try's last header, once. If every item has finished, a clear then runs them all again."""
        with self._lock:
            if self._has_ended:
                return
            is_saved = not (self.unsaved_bytes or self._writer.has_left_out)
            self.change(has_ended=True, is_listing=self.header.is_listing and not is_saved)
            self.change(finished=self.header.round if is_finished else self.header.finished)
            self._write_copy(ended_key(self.header.try_number))
            self._has_ended = True

    def settle_write(self) -> None:
        """After the last `save` has raised: find out whether its write landed, and purge what is then of no use."""
        with self._lock, suppress(Exception):  # An orphan costs less than a chunk that points at nothing.
            self._writer.settle()

    def discard(self) -> None:
        """Remove it all, as far as the stores allow."""
        self.settle_write()
        with self._lock:
            streams = (*self.header.streams, self._writer.closed)
            headers.discard(self._storage, replace(self.header, streams=streams))
            # For the sake of `end`: whatever lands late now belongs to no header.
            self._is_discarded = True
            self.change(streams=(), withdrawals=0, holds=None, listed=0)

    def _whole_header(self) -> Header:
        return (
            self.header
            if self._is_discarded
            else replace(self.header, streams=(*self.header.streams, self._writer.stream))
        )

    def _write_header(self, **changes: Any) -> None:
        self.change(**changes)
        self._remove_outdated_requests()
        if self._owes_first_copy:
            key = first_key(self.header.try_number)
            self.change(copies=tuple(dict.fromkeys([*self.header.copies, key])))
            write_header(self._storage, key, self._whole_header())
            self._owes_first_copy = False
        chunks, now = self._writer.stream.chunks, time.monotonic()
        is_count_due = chunks != self._counted[0] and now >= self._counted[1] + _SECONDS_BETWEEN_COUNTS
        # How far a source has got is not worth a request of its own.
        if (header := replace(self.header, listed=0)) != self._stored_header or is_count_due:
            self._stored_header = None  # Unknown, should the reply be lost.
            write_header(self._storage, CHECKPOINT_KEY, self._whole_header())
            self._stored_header, self._counted = header, (chunks, now)

    def _write_copy(self, key: str) -> None:
        self._remove_outdated_requests()
        write_header(self._storage, key, self._whole_header())
        headers.delete_copies(self._storage, self.header)
        self.change(copies=(key,))

    def _remove_outdated_requests(self) -> None:
        if self._has_outdated_requests:
            self._storage.delete(PENDING_KEY)
            self._has_outdated_requests = False
