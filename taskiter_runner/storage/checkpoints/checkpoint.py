"""
The ledger's copy in the task state store: a header, and numbered slots that each hold a stretch of rows.

The rules:

- `trust` says whether a header's rows count. A slot counts only if it is of the header's generation.
- A rerun's choice is stored as rows and in the header before any item runs. From then on it is a checkpoint like any.
- Only those rows hide the chosen items' old outcomes. So the header counts them, and if one is lost, every item runs.
  And a slot that a rerun's try has not restored is deleted, as no row hides what it holds.
- The header counts a slot before that is written, so a slot that has landed is always found.
- What can't be read or trusted runs again. Only over a source, which may not give it again, does a failed read raise.
- Small slots at the top are merged like the digits of a binary counter, so that their number follows the bytes stored
  and not the time taken. A merge overwrites the lowest of them; the others stay behind, known by their lower serial.
- A stretch that is too large for one slot takes several in a row, and counts once all are there. So it is no merge,
  which would overwrite rows before their copy counts, and nothing is merged into it.
- Nothing is merged into a slot whose write may have been sent twice, as the first could land after the merge.
- A write that is refused for its size is made again in smaller pieces, and left out if the smallest are refused.
"""

from __future__ import annotations

import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.core.outcome import Flush
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage.basis import Basis
from taskiter_runner.storage.checkpoints import removal, trust
from taskiter_runner.storage.checkpoints import slots as stored_slots
from taskiter_runner.storage.checkpoints.rerun import Rerun
from taskiter_runner.storage.checkpoints.slots import (
    KEY,
    VERSION,
    Header,
    Slot,
    Storage,
    began_key,
    ended_key,
    read_header,
    read_slot,
    reference_in,
    write_header,
)
from taskiter_runner.storage.checkpoints.trust import Try
from taskiter_runner.storage.earlier import Earlier
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.masking import masked_rows
from taskiter_runner.storage.reruns import PENDING_KEY

log = logging.getLogger("taskiter")

SLOT_BYTES = 1024 * 1024
"""How much of the ledger one write takes, before it is packed."""

_RESENT_AFTER_SECONDS = 1.0
"""Airflow's client waits at least so long before it sends a request again."""

_INHERITED = ("generation", "code", "reruns", "withdrawals", "copies", "unflushed", "voided", "listed")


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
    may_land_again: bool = False

    @property
    def held(self) -> list[_Held]:
        return [_Held(self.span, reference_in(slot.stored)) for slot in self.slots]


class Checkpoint:
    """`resume` comes first. Then any thread may call any method."""

    def __init__(self, storage: Storage, ledger: Ledger, earlier: Earlier, this_try: Try) -> None:
        self.stored_up_to = 0
        """The ledger's rows before this offset would survive a hard kill, but for any that the server refuses."""
        self.not_kept: str | None = None
        """Why stored outcomes run again, if some do."""
        self._storage = storage
        self._ledger = ledger
        self._earlier = earlier
        self._try = this_try
        self._lock = threading.Lock()
        self._header = self._new_header()
        self._stored_header: Header | None = None
        self._slots: list[_Held] = []
        self._unrestored: list[int] = []
        self._serial = 0
        self._mergeable_from = 0
        self._most_bytes = packing.MOST_BYTES
        self._has_left_out = self._has_outdated_requests = self._has_ended = False
        self._unconfirmed: _Write | None = None
        """A write that raised. It may have landed, so it is repeated as it is."""

    @property
    def header(self) -> Header:
        return self._header

    def resume(self, check_stop: Callable[[], None], rerun: Rerun | None = None) -> None:
        """Fill `Earlier` from an earlier try's checkpoint, or from the copy that comes with a rerun."""
        stored = self._read_header(is_rerun=bool(rerun))
        check_stop()  # A read that the stop broke off may be why the inputs seem to differ.
        is_begun = rerun is not None and stored and not rerun.latest.keys().isdisjoint(stored.reruns)
        may_be_rerun = rerun is not None and rerun.is_unproven and self._try.has_source and not is_begun
        account = rerun.account if rerun is not None and (rerun or may_be_rerun) and not is_begun else None
        source = account if account and account.is_finished else stored
        judge = trust.objection_to_either if may_be_rerun else partial(trust.objection, is_rerun=bool(rerun))
        objection = judge(source, self._try) if source else None
        if objection:
            self.not_kept = objection.reason
            source = source if objection.remembers_items else None
        if stored and source is not stored:
            self._change(copies=stored.copies)
            if stored.slots or not stored.finished:
                removal.discard(self._storage, stored)
        if isinstance(source, Header):
            self._load(source, check_stop, is_rerun=bool(rerun))
        elif source and rerun is not None:
            self._load_copy(rerun, check_stop)
        if source and may_be_rerun:
            self._change(may_be_rerun=True)
        if source and objection:
            self._withdraw_all(objection.reason)
        elif self._earlier.has_pushes_of_unknown_calls():
            self._withdraw_all("the checkpoint does not say which items shared the calls that pushed XComs")
        self._change(unflushed=(*self._header.unflushed, self._try.number), is_listing=self._try.has_source)
        if rerun:
            self._take_over(rerun)
        if self._header.holds and self._header.holds[0] != self._try.round:
            self._change(holds=None)
        self._earlier.holds_failures_up_to = self._header.holds[1] if self._header.holds else 0
        if self._try.has_source and self._earlier:  # Should this try be cut off, the next must know that it had begun.
            self.save(self._ledger.end)
            self._write_header()

    def note_overtaken(self, rerun: Rerun) -> None:
        """After its items have been withdrawn. They must not find what they have left in the state store."""
        self._change_basis(began=self._try.number)
        self.save(self._ledger.end)
        self._write_header(reruns=tuple(rerun.latest) if rerun.is_unproven else self._header.reruns)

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

    def note_listing(self, count: int, *, is_whole: bool) -> None:
        """After a `save`: so many of the source's items have a stored row."""
        with self._lock:
            self._change(listed=max(count, 0 if is_whole else self._header.listed))
            if is_whole and self._header.is_listing and not self._has_ended:
                self._write_header(is_listing=False)

    def note_flush(self, flush: Flush) -> None:
        """Say what has become of the work that this try's resources held. `end` stores that."""
        with self._lock:
            header, number = self._header, self._try.number
            if flush == "done":
                self._change(unflushed=tuple(each for each in header.unflushed if each != number))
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
            is_saved = self.stored_up_to == self._ledger.end and not self._has_left_out
            self._change(has_ended=True, is_listing=self._header.is_listing and not is_saved)
            finished = self._try.round if is_finished else self._header.finished
            self._change(finished=finished, withdrawals=self._earlier.withdrawals)
            self._write_copy(ended_key(self._try.number))
            self._has_ended = True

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
            # For the sake of `end`: whatever lands late now belongs to no header.
            self._header = msgspec.structs.replace(self._new_header(), copies=self._header.copies)

    def _new_header(self) -> Header:
        this = self._try
        header = Header(VERSION, secrets.token_hex(8), this.inputs or secrets.token_hex(16), this.code)
        return msgspec.structs.replace(
            header, try_number=this.number, round=this.round, basis=this.basis, clear_number=this.clear_number
        )

    def _read_header(self, *, is_rerun: bool) -> Header | None:
        try:
            stored = read_header(self._storage, self._try.number)
        except Exception as error:
            self._refuse_to_go_without(error)
            log.warning("The checkpoint can't be read, so every item runs: %s", describe(error))
            self.not_kept = "the checkpoint can't be read"
            return None
        if stored is None and self._try.is_retry and not is_rerun:
            log.warning("No checkpoint of the last try was found, so every item runs")
        return stored

    def _refuse_to_go_without(self, error: Exception) -> None:
        if self._try.has_source and self._try.number > 1 and not isinstance(error, LookupError | ValueError):
            raise RuntimeError(
                f"the checkpoint can't be read, and the source may not give its items again: {describe(error)}"
            ) from error

    def _next_write(self, up_to: int) -> _Write:
        while True:
            number, start = self._merge_point(up_to)
            whole = self._ledger.read(start, min(SLOT_BYTES, up_to - start))
            text = "\n".join(masked_rows(whole.split("\n")))
            pieces = stored_slots.store_rows(self._storage, text, self._most_bytes)
            if len(pieces) == 1 or number == len(self._slots):
                break
            removal.purge(self._storage, map(reference_in, pieces))
            self._mergeable_from = number + 1
        self._serial += 1
        replaces = [held.reference for held in self._slots[number:] if held.reference is not None]
        common = VERSION, self._header.generation, self._serial, stored_slots.checksum(text)
        return _Write(number, range(start, start + len(whole)), [Slot(*common, piece, replaces) for piece in pieces])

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
        began, was_sent, write.may_land_again = time.monotonic(), write.may_land_again, True
        for slot in write.slots[write.landed :]:
            self._storage.set(f"{KEY}.{write.number + write.landed}", msgspec.to_builtins(slot))
            write.landed += 1
        write.may_land_again = was_sent or time.monotonic() - began >= _RESENT_AFTER_SECONDS

    def _confirm(self, write: _Write) -> None:
        replaced, self._slots[write.number :], self._unconfirmed = self._slots[write.number :], write.held, None
        self.stored_up_to = write.span.stop
        if len(write.slots) > 1 or write.may_land_again:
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

    def _change(self, **changes: Any) -> None:
        self._header = msgspec.structs.replace(self._header, **changes)

    def _change_basis(self, **changes: Any) -> None:
        self._change(basis=msgspec.structs.replace(self._header.basis or self._try.basis, **changes))

    def _write_header(self, **changes: Any) -> None:
        self._change(**changes)
        self._remove_outdated_requests()
        # How far a source has got is not worth a request of its own.
        if (header := msgspec.structs.replace(self._header, listed=0)) != self._stored_header:
            self._stored_header = None  # Unknown, should the reply be lost.
            write_header(self._storage, KEY, self._header)
            self._stored_header = header

    def _write_copy(self, key: str) -> None:
        self._remove_outdated_requests()
        write_header(self._storage, key, self._header)
        removal.delete_copies(self._storage, self._header)
        self._change(copies=(key,))

    def _remove_outdated_requests(self) -> None:
        if self._has_outdated_requests:
            self._storage.delete(PENDING_KEY)
            self._has_outdated_requests = False

    def _load(self, earlier: Header, check_stop: Callable[[], None], *, is_rerun: bool) -> None:
        self._earlier.distrust(unflushed=earlier.unflushed, voided=earlier.voided)
        count, problems = self._load_slots(earlier, check_stop)
        this, basis = self._try, earlier.basis or Basis(began=self._try.basis.began)
        is_plain_clear = trust.is_cleared(earlier, this) and not is_rerun
        has_gap = earlier.has_gap or earlier.is_listing or bool(problems)
        self._change(
            **{name: getattr(earlier, name) for name in _INHERITED},
            slots=count,
            holds=(this.round, this.number - 1) if earlier.finished == this.round else earlier.holds,
            has_gap=has_gap and this.has_source and not is_plain_clear,
            may_be_rerun=earlier.may_be_rerun and not is_plain_clear,
            basis=msgspec.structs.replace(
                this.basis,
                upstreams=basis.upstreams,
                began=basis.began,
                since=this.number if is_plain_clear else basis.since,
                renewed=basis.renewed,
            ),
        )
        self.stored_up_to = self._ledger.end
        if self._earlier.withdrawals < earlier.withdrawals:
            log.warning("The checkpoint no longer says which items a rerun chose, so every item runs")
            self._withdraw_all("the checkpoint no longer says which items a rerun chose")
        self._warn(problems, earlier.code)

    def _load_slots(self, earlier: Header, check_stop: Callable[[], None]) -> tuple[int, list[Exception]]:
        """Return how many there are, which is more than the header says if a later one has been overwritten."""
        problems: list[Exception] = []
        replaced: list[Any] = []
        pieces: list[Any] = []
        unrestored: list[int] = []
        for number in itertools.count():
            check_stop()
            start, reference = self._ledger.end, None
            try:
                slot = read_slot(self._storage, earlier, number)
                if slot.serial < self._serial:
                    unrestored.append(number)
                    continue
                self._serial, reference, replaced = slot.serial, reference_in(slot.stored), slot.replaces
                piece = packing.piece_in(value := self._storage.load(slot.stored))
                pieces = [*pieces, value] if piece and piece.number else [value]
                if piece and piece.pieces > 1:
                    self._mergeable_from = number + 1
                if not piece or piece.number == piece.pieces - 1:
                    problems += self._earlier.restore(stored_slots.rows_of(pieces, slot.crc))[:1]
            except Exception as error:
                self._refuse_to_go_without(error)
                if number >= earlier.slots:
                    break
                problems.append(error)
                unrestored.append(number)
            self._slots += [_Held(range(start, start)) for _ in range(number - len(self._slots))]
            self._slots.append(_Held(range(start, self._ledger.end), reference))
        self._serial += number + 1_000_000  # Clear of any slot that could not be read.
        removal.purge_again(self._storage, replaced)
        self._unrestored = unrestored if problems else []
        return number, problems

    def _load_copy(self, rerun: Rerun, check_stop: Callable[[], None]) -> None:
        problems: list[Exception] = []
        try:
            for text in rerun.copied_rows(check_stop):
                problems += self._earlier.restore(text)[:1]
        except Exception as error:
            if self._try.has_source:
                raise
            problems.append(error)
        account = rerun.account
        self._warn(problems, account.code)
        upstreams = account.basis and account.basis.upstreams
        basis = msgspec.structs.replace(self._try.basis, upstreams=upstreams, since=account.since)
        self._change(code=account.code, holds=(self._try.round, account.try_number), basis=basis)
        self._change(listed=account.stop if self._try.has_source else 0)

    def _withdraw_all(self, reason: str) -> None:
        self._delete_unrestored()
        self._earlier.withdraw_all(self._try.number)
        self._change(withdrawals=self._earlier.withdrawals, code=self._try.code)
        self._change_basis(upstreams=self._try.basis.upstreams, began=self._try.number, renewed=self._try.number)
        self.not_kept = reason

    def _delete_unrestored(self) -> None:
        while self._unrestored:
            self._storage.delete(f"{KEY}.{self._unrestored.pop()}")

    def _take_over(self, rerun: Rerun) -> None:
        new = [request for key, request in rerun.requests.items() if key not in self._header.reruns]
        held, all_failed = self._header.holds[1] if self._header.holds else 0, any(request.failed for request in new)
        if new:
            self._delete_unrestored()
            self._change_basis(began=self._try.number)  # A chosen item may have state, and no row to take back.
        self._earlier.withdraw(
            (index for request in new for first, count in request.indexes for index in range(first, first + count)),
            (key for request in new for key in request.keys),
            # One that the try before did not reach was unfinished to whoever chose the items.
            lambda number: all_failed or (number > held and number != rerun.account.try_number),
            self._try.number,
        )
        self.save(self._ledger.end)
        self._write_header(
            holds=(self._try.round, rerun.account.try_number),
            reruns=tuple(rerun.requests),
            withdrawals=self._earlier.withdrawals,
        )
        self._write_copy(began_key(self._try.number))

    def _warn(self, problems: list[Exception], code: str) -> None:
        if problems:
            log.warning("Part of the checkpoint can't be restored, so its items run again: %s", describe(problems[0]))
            self.not_kept = self.not_kept or "part of the checkpoint can't be restored"
        elif self._earlier.has_unflushed:
            self.not_kept = self.not_kept or (
                "a resource's teardown failed or was skipped, or its set-up emptied a file, and their work may be lost"
            )
        if code != self._try.code and self._earlier:
            log.warning(
                "The task's code has changed since the checkpoint was written, and its results are still kept. "
                "To run every item again, set a new ItemPolicy(revision=...)"
            )

    def _purge(self, slots: list[_Held]) -> None:
        removal.purge(self._storage, [held.reference for held in slots])
