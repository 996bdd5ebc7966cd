"""
The ledger's copy in the task state store: a header, and numbered slots that each hold a stretch of rows.

The rules:

- Rows count only if the header's ``inputs`` are this try's, and a slot only if it is of the header's generation.
- A header that says ``finished`` counts for a retry, and never after a clear that is no rerun.
- A rerun's choice is stored as rows and in the header before any item runs. From then on it is a checkpoint like any.
- Only those rows hide the chosen items' old outcomes. So the header counts them, and if one is lost, every item runs.
  And a slot that a rerun's try has not restored is deleted, as no row hides what it holds.
- The header counts a slot before that is written, so a slot that has landed is always found.
- Nothing that is read can fail the task. What can't be read or trusted runs again.
- Small slots at the top are merged like the digits of a binary counter, so that their number follows the bytes stored
  and not the time taken. A merge overwrites the lowest of them; the others stay behind, known by their lower serial.
- A stretch that is too large for one slot takes several in a row, and counts once all are there. So it is no merge,
  which would overwrite rows before their copy counts, and nothing is merged into it.
- A write that is refused for its size is made again in smaller pieces, and left out if the smallest are refused.
"""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage.checkpoints import removal
from taskiter_runner.storage.checkpoints import slots as stored_slots
from taskiter_runner.storage.checkpoints.rerun import Rerun
from taskiter_runner.storage.checkpoints.slots import (
    KEY,
    VERSION,
    Header,
    Slot,
    Storage,
    read_header,
    read_slot,
    reference_in,
)
from taskiter_runner.storage.earlier import Earlier
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.reruns import PENDING_KEY

log = logging.getLogger("taskiter")

SLOT_BYTES = 1024 * 1024
"""How much of the ledger one write takes, before it is packed."""


@dataclass
class _Held:
    """What this try knows of a slot."""

    span: range
    """Where its rows are in the ledger."""
    reference: Any = None
    """None unless there is something to purge."""


@dataclass
class _Write:
    """A stretch of the ledger on its way into the slots from ``number`` on."""

    number: int
    span: range
    slots: list[Slot]
    landed: int = 0

    @property
    def held(self) -> list[_Held]:
        return [_Held(self.span, reference_in(slot.stored)) for slot in self.slots]


class Try(NamedTuple):
    number: int
    round: str
    """It changes with a clear, and not with a retry."""
    is_retry: bool
    inputs: str
    """A digest of what all items share."""
    code: str


class Checkpoint:
    """`resume` comes first. Then any thread may call any method."""

    def __init__(self, storage: Storage, ledger: Ledger, earlier: Earlier, this_try: Try) -> None:
        self.stored_up_to = 0
        """The ledger's rows before this offset would survive a hard kill, but for any that the server refuses."""
        self._storage = storage
        self._ledger = ledger
        self._earlier = earlier
        self._try = this_try
        self._lock = threading.Lock()
        self._header = Header(VERSION, secrets.token_hex(8), this_try.inputs, this_try.code)
        self._stored_header: Header | None = None
        self._slots: list[_Held] = []
        self._unrestored: list[int] = []
        self._serial = 0
        self._mergeable_from = 0
        self._most_bytes = packing.MOST_BYTES
        self._has_left_out = self._has_outdated_requests = False
        self._unconfirmed: _Write | None = None
        """A write that raised. It may have landed, so it is repeated as it is."""

    def resume(self, check_stop: Callable[[], None], rerun: Rerun | None = None) -> None:
        """Fill `Earlier` from an earlier try's checkpoint, or from the copy that comes with a rerun."""
        try:
            stored = read_header(self._storage)
        except Exception as error:
            log.warning("The checkpoint can't be read, so every item runs: %s", describe(error))
            stored = None
        else:
            if stored is None and self._try.is_retry and not rerun:
                log.warning("No checkpoint of the last try was found, so every item runs")
        check_stop()  # A read that the stop broke off may be why the inputs seem to differ.
        is_begun = rerun and stored and not rerun.requests.keys().isdisjoint(stored.reruns)
        source = rerun.account if rerun and rerun.account.is_finished and not is_begun else stored
        if source is stored and stored and stored.finished not in (None, self._try.round) and not rerun:
            log.info("Every item had finished before this task was cleared, so every item runs again")
            source = None
        elif source and source.inputs != self._try.inputs:
            log.info("The partial arguments, params or revision have changed, so every item runs again")
            source = None
        if stored and source is not stored:
            removal.discard(self._storage, stored)
        if isinstance(source, Header):
            self._load(source, check_stop)
        elif source and rerun:
            self._load_copy(rerun, source.code, check_stop)
        if rerun:
            self._take_over(rerun)
        if self._header.holds and self._header.holds[0] != self._try.round:
            self._header = msgspec.structs.replace(self._header, holds=None)
        self._earlier.holds_failures_up_to = self._header.holds[1] if self._header.holds else 0

    def outdate_requests(self) -> None:
        """Have the requests for a rerun removed before the next write, or a later try would go back to their copy."""
        self._has_outdated_requests = True

    def save(self, up_to: int) -> None:
        """Store the ledger's rows before an offset. If this raises, the next call takes up where it failed."""
        with self._lock:
            while self._unconfirmed or self.stored_up_to < up_to:
                write = self._unconfirmed = self._unconfirmed or self._next_write(up_to)
                try:
                    self._send(write)
                except packing.TooLarge as error:
                    self._give_way(write, error)
                else:
                    self._confirm(write)

    def mark_finished(self) -> None:
        """See to it that a clear runs everything again, or raise."""
        with self._lock:
            try:
                self._write_header(finished=self._try.round)
            except Exception as error:
                log.warning("The checkpoint can't be marked as finished, so it is removed: %s", describe(error))
                try:
                    self._storage.delete(KEY)
                except Exception:  # It may have landed, and without a header no later try would find the slots.
                    self._write_header()

    def settle_write(self) -> None:
        """After the last `save` has raised: find out whether its write landed, and purge what is then of no use."""
        with self._lock:
            if self._unconfirmed:
                with suppress(Exception):  # An orphan costs less than a slot that points at nothing.
                    self._settle(self._unconfirmed)

    def discard(self) -> None:
        """Remove it all, as far as the stores allow."""
        with self._lock:
            self._purge([*self._slots, *(self._unconfirmed.held if self._unconfirmed else [])])
            removal.delete_keys(self._storage, self._header.slots)

    def _next_write(self, up_to: int) -> _Write:
        while True:
            number, start = self._merge_point(up_to)
            text = self._ledger.read(start, min(SLOT_BYTES, up_to - start))
            pieces = stored_slots.store_rows(self._storage, text, self._most_bytes)
            if len(pieces) == 1 or number == len(self._slots):
                break
            removal.purge(self._storage, map(reference_in, pieces))
            self._mergeable_from = number + 1
        self._serial += 1
        replaces = [held.reference for held in self._slots[number:] if held.reference is not None]
        common = VERSION, self._header.generation, self._serial, stored_slots.checksum(text)
        return _Write(number, range(start, start + len(text)), [Slot(*common, piece, replaces) for piece in pieces])

    def _merge_point(self, up_to: int) -> tuple[int, int]:
        """Return the number of the slot to write next, and where its rows start."""
        number, start = len(self._slots), self.stored_up_to
        while number > self._mergeable_from:
            below = self._slots[number - 1].span
            if len(below) > 2 * (up_to - start) or up_to - below.start > SLOT_BYTES:
                break
            number, start = number - 1, below.start
        return number, start

    def _send(self, write: _Write) -> None:
        self._write_header(slots=max(self._header.slots, write.number + len(write.slots)))
        for slot in write.slots[write.landed :]:
            self._storage.set(f"{KEY}.{write.number + write.landed}", msgspec.to_builtins(slot))
            write.landed += 1

    def _confirm(self, write: _Write) -> None:
        replaced, self._slots[write.number :], self._unconfirmed = self._slots[write.number :], write.held, None
        self.stored_up_to = write.span.stop
        if len(write.slots) > 1:
            self._mergeable_from = len(self._slots)
        self._purge(replaced)

    def _settle(self, write: _Write) -> bool:
        """Confirm a write that raised or drop it, and say whether it had landed. Raises if that can't be found out."""
        last = write.number + len(write.slots) - 1
        try:
            has_landed = read_slot(self._storage, self._header, last).serial == self._serial
        except (LookupError, ValueError):
            has_landed = False
        if has_landed:
            self._confirm(write)
        else:
            self._unconfirmed = None
            self._purge(write.held)
        return has_landed

    def _give_way(self, write: _Write, refusal: packing.TooLarge) -> None:
        if self._settle(write):  # An earlier attempt at it was taken.
            return
        if smaller := packing.smaller(self._most_bytes):
            self._most_bytes = smaller
            return
        if write.number == len(self._slots):
            self.stored_up_to = write.span.stop
            if not self._has_left_out:
                log.warning("Some finished items have no checkpoint, and a retry would run them again: %s", refusal)
            self._has_left_out = True
        self._mergeable_from = len(self._slots)

    def _write_header(self, **changes: Any) -> None:
        if self._has_outdated_requests:
            self._storage.delete(PENDING_KEY)
            self._has_outdated_requests = False
        self._header = header = msgspec.structs.replace(self._header, **changes)
        if header != self._stored_header:
            self._stored_header = None  # Unknown, should the reply be lost.
            self._storage.set(KEY, msgspec.json.decode(msgspec.json.encode(header)))  # A tuple is no JSON to Airflow.
            self._stored_header = header

    def _load(self, earlier: Header, check_stop: Callable[[], None]) -> None:
        problems: list[Exception] = []
        replaced: list[Any] = []
        pieces: list[Any] = []
        unrestored = set(range(earlier.slots))
        for number in range(earlier.slots):
            check_stop()
            start, reference = self._ledger.end, None
            try:
                slot = read_slot(self._storage, earlier, number)
                if slot.serial < self._serial:
                    continue
                self._serial, reference, replaced = slot.serial, reference_in(slot.stored), slot.replaces
                piece = packing.piece_in(value := self._storage.load(slot.stored))
                pieces = [*pieces, value] if piece and piece.number else [value]
                if piece and piece.pieces > 1:
                    self._mergeable_from = number + 1
                if not piece or piece.number == piece.pieces - 1:
                    problems += self._earlier.restore(stored_slots.rows_of(pieces, slot.crc))[:1]
                unrestored.remove(number)
            except Exception as error:
                problems.append(error)
            self._slots += [_Held(range(start, start)) for _ in range(number - len(self._slots))]
            self._slots.append(_Held(range(start, self._ledger.end), reference))
        self._serial += earlier.slots + 1_000_000  # Clear of any slot that could not be read.
        removal.purge_again(self._storage, replaced)
        self._unrestored = sorted(unrestored) if problems else []
        holds = (self._try.round, self._try.number - 1) if earlier.finished == self._try.round else earlier.holds
        self._header = msgspec.structs.replace(earlier, version=VERSION, finished=None, holds=holds)
        self._stored_header, self.stored_up_to = earlier, self._ledger.end
        if self._earlier.withdrawals < earlier.withdrawals:
            log.warning("The checkpoint no longer says which items a rerun chose, so every item runs")
            self._earlier.withdraw_all()
            self._header = msgspec.structs.replace(self._header, withdrawals=self._earlier.withdrawals)
        self._warn(problems, earlier.code)

    def _load_copy(self, rerun: Rerun, code: str, check_stop: Callable[[], None]) -> None:
        problems: list[Exception] = []
        try:
            for text in rerun.copied_rows(check_stop):
                problems += self._earlier.restore(text)[:1]
        except Exception as error:
            problems.append(error)
        self._warn(problems, code)
        self._header = msgspec.structs.replace(
            self._header, code=code, holds=(self._try.round, rerun.account.try_number)
        )

    def _take_over(self, rerun: Rerun) -> None:
        new = [request for key, request in rerun.requests.items() if key not in self._header.reruns]
        held, all_failed = self._header.holds[1] if self._header.holds else 0, any(request.failed for request in new)
        for number in self._unrestored if new else ():
            self._storage.delete(f"{KEY}.{number}")
        self._earlier.withdraw(
            (index for request in new for first, count in request.indexes for index in range(first, first + count)),
            (key for request in new for key in request.keys),
            # One that the try before did not reach was unfinished to whoever chose the items.
            lambda number: all_failed or (number > held and number != rerun.account.try_number),
        )
        self.save(self._ledger.end)
        self._write_header(
            holds=(self._try.round, rerun.account.try_number),
            reruns=tuple(rerun.requests),
            withdrawals=self._earlier.withdrawals,
        )

    def _warn(self, problems: list[Exception], code: str) -> None:
        if problems:
            log.warning("Part of the checkpoint can't be restored, so its items run again: %s", describe(problems[0]))
        if code != self._try.code and self._earlier:
            log.warning(
                "The task's code has changed since the checkpoint was written, and its results are still kept. "
                "To run every item again, set a new ItemPolicy(revision=...)"
            )

    def _purge(self, slots: list[_Held]) -> None:
        removal.purge(self._storage, [held.reference for held in slots])
