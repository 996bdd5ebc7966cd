"""
The ledger's copy in the task state store: a header, and numbered slots that each hold a stretch of rows.

The rules:

- Rows count only if the header's ``inputs`` are this try's, and a slot only if it is of the header's generation.
- A header that says ``finished`` counts for a retry, and never after a clear.
- The header counts a slot before that is written, so a slot that has landed is always found.
- Nothing that is read can fail the task. What can't be read or trusted runs again.
- Small slots at the top are merged like the digits of a binary counter, so that their number follows the bytes stored
  and not the time taken. A merge overwrites the lowest of them; the others stay behind, known by their lower serial.
"""

from __future__ import annotations

import logging
import secrets
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import msgspec

from taskiter_runner.indexed.labels import describe
from taskiter_runner.offload import in_background
from taskiter_runner.record.ledger import Ledger

log = logging.getLogger("taskiter")

T = TypeVar("T")

VERSION = 1
KEY = "taskiter.checkpoint"
SLOT_BYTES = 2 * 1024 * 1024


class Header(msgspec.Struct, frozen=True):
    version: int
    generation: str
    inputs: str
    code: str
    slots: int = 0
    finished: str | None = None
    """The round of tries in which every item finished. A clear starts another round."""


class Slot(msgspec.Struct):
    version: int
    generation: str
    serial: int
    crc: int
    stored: Any
    """What the XCom backend made of ``{"rows": text}``: that itself, or a reference to it."""
    replaces: list[Any] = []
    """The references of the slots that were merged into it. Its try may end before it has purged them."""


class Storage(Protocol):
    def get(self, key: str) -> Any: ...
    def set(self, key: str, value: Any) -> None: ...
    def delete(self, key: str) -> None: ...
    def store(self, name: str, value: Any) -> Any: ...
    def load(self, stored: Any) -> Any: ...
    def purge(self, stored: Any) -> None: ...

    @property
    def holds_data_elsewhere(self) -> bool: ...


@dataclass
class _Held:
    """What this try knows of a slot."""

    span: range
    """Where its rows are in the ledger."""
    reference: Any = None
    """None unless there is something to purge."""


class Checkpoint:
    """`resume` comes first. Then any thread may call any method."""

    def __init__(self, storage: Storage, ledger: Ledger, *, inputs: str, code: str, this_round: str) -> None:
        self.stored_up_to = 0
        """The ledger's rows before this offset would survive a hard kill."""
        self._storage = storage
        self._ledger = ledger
        self._round = this_round
        self._lock = threading.Lock()
        self._header = Header(VERSION, secrets.token_hex(8), inputs, code)
        self._stored_header: Header | None = None
        self._slots: list[_Held] = []
        self._serial = 0
        self._unconfirmed: tuple[int, Slot, _Held] | None = None
        """A write that raised. It may have landed, so it is repeated as it is."""

    def resume(self, check_stop: Callable[[], None], *, expected: bool) -> None:
        """Fill the ledger from an earlier try's checkpoint. ``expected`` says that this is a retry."""
        try:
            value = self._storage.get(KEY)
            earlier = None if value is None else _parsed(value, Header)
        except Exception as error:
            log.warning("The checkpoint can't be read, so every item runs: %s", describe(error))
            return
        check_stop()  # A read that the stop broke off may be why the inputs seem to differ.
        if earlier is None:
            if expected:
                log.warning("No checkpoint of the last try was found, so every item runs")
        elif earlier.finished not in (None, self._round):
            log.info("Every item had finished before this task was cleared, so every item runs again")
            self._discard_earlier(earlier)
        elif earlier.inputs != self._header.inputs:
            log.info("The partial arguments, params or revision have changed, so every item runs again")
            self._discard_earlier(earlier)
        else:
            self._load(earlier, check_stop)

    def save(self, up_to: int) -> None:
        """Store the ledger's rows before an offset. If this raises, the next call takes up where it failed."""
        with self._lock:
            while self._unconfirmed or self._written_up_to() < up_to:
                number, slot, _ = self._unconfirmed = self._unconfirmed or self._next_write(up_to)
                self._storage.set(f"{KEY}.{number}", msgspec.to_builtins(slot))
                self._confirm_write()

    def mark_finished(self) -> None:
        """See to it that a clear runs everything again, or raise."""
        with self._lock:
            try:
                self._write_header(finished=self._round)
            except Exception as error:
                log.warning("The checkpoint can't be marked as finished, so it is removed: %s", describe(error))
                self._storage.delete(KEY)

    def settle_write(self) -> None:
        """After the last `save` has raised: find out whether its write landed, and purge what is then of no use."""
        with self._lock:
            if self._unconfirmed is None:
                return
            number, slot, held = self._unconfirmed
            try:
                has_landed = self._read_slot(self._header, number).serial == slot.serial
            except LookupError:
                has_landed = False
            except Exception:  # An orphan costs less than a slot that points at nothing.
                return
            if has_landed:
                self._confirm_write()
            else:
                self._unconfirmed = None
                self._purge([held])

    def discard(self) -> None:
        """Remove it all, as far as the stores allow."""
        with self._lock:
            unconfirmed = [self._unconfirmed[2]] if self._unconfirmed else []
            self._remove(self._header.slots, [*self._slots, *unconfirmed])

    def _written_up_to(self) -> int:
        return self._slots[-1].span.stop if self._slots else 0

    def _next_write(self, up_to: int) -> tuple[int, Slot, _Held]:
        number, start = len(self._slots), self._written_up_to()
        while number:
            below = self._slots[number - 1].span
            if len(below) > 2 * (up_to - start) or up_to - below.start > SLOT_BYTES:
                break
            number, start = number - 1, below.start
        self._write_header(slots=max(self._header.slots, number + 1))
        text = self._ledger.read(start, min(SLOT_BYTES, up_to - start))
        self._serial += 1
        stored = self._storage.store(f"{KEY}.{secrets.token_hex(8)}", {"rows": text})
        replaces = [held.reference for held in self._slots[number:] if held.reference is not None]
        slot = Slot(VERSION, self._header.generation, self._serial, zlib.crc32(text.encode()), stored, replaces)
        return number, slot, _Held(range(start, start + len(text)), self._reference(slot))

    def _confirm_write(self) -> None:
        assert self._unconfirmed
        number, _, held = self._unconfirmed
        replaced, self._slots[number:], self._unconfirmed = self._slots[number:], [held], None
        self.stored_up_to = held.span.stop
        self._purge(replaced)

    def _write_header(self, **changes: Any) -> None:
        self._header = header = msgspec.structs.replace(self._header, **changes)
        if header != self._stored_header:
            self._stored_header = None  # Unknown, should the reply be lost.
            self._storage.set(KEY, msgspec.to_builtins(header))
            self._stored_header = header

    def _load(self, earlier: Header, check_stop: Callable[[], None]) -> None:
        problems: list[Exception] = []
        replaced: list[Any] = []
        for number in range(earlier.slots):
            check_stop()
            start, reference = self._ledger.end, None
            try:
                slot = self._read_slot(earlier, number)
                if slot.serial < self._serial:
                    continue
                self._serial, reference, replaced = slot.serial, self._reference(slot), slot.replaces
                problems += self._ledger.restore(self._rows_of(slot))[:1]
            except Exception as error:
                problems.append(error)
            self._slots += [_Held(range(start, start)) for _ in range(number - len(self._slots))]
            self._slots.append(_Held(range(start, self._ledger.end), reference))
        self._serial += earlier.slots + 1_000_000  # Clear of any slot that could not be read.
        self._purge_again(replaced)
        if problems:
            log.warning("Part of the checkpoint can't be restored, so its items run again: %s", describe(problems[0]))
        if earlier.code != self._header.code and self._ledger.restored:
            log.warning(
                "The task's code has changed since the checkpoint was written, and its results are still kept. "
                "To run every item again, set a new ItemPolicy(revision=...)"
            )
        self._header, self._stored_header = msgspec.structs.replace(earlier, finished=None), earlier
        self.stored_up_to = self._ledger.end

    def _read_slot(self, header: Header, number: int) -> Slot:
        value = self._storage.get(f"{KEY}.{number}")
        if value is None or (slot := _parsed(value, Slot)).generation != header.generation:
            raise LookupError(f"slot {number} is missing or has expired")
        return slot

    def _rows_of(self, slot: Slot) -> str:
        value = self._storage.load(slot.stored)
        text = value.get("rows") if isinstance(value, dict) else None
        if not isinstance(text, str) or zlib.crc32(text.encode()) != slot.crc:
            raise ValueError("its rows are missing or damaged")
        return text

    def _reference(self, slot: Slot) -> Any:
        is_inline = isinstance(slot.stored, dict) and "rows" in slot.stored
        return None if is_inline else slot.stored

    def _discard_earlier(self, earlier: Header) -> None:
        slots = []
        for number in range(earlier.slots if self._storage.holds_data_elsewhere else 0):
            try:
                slots.append(self._read_slot(earlier, number))
            except Exception as error:
                log.debug("An old checkpoint's slot can't be read: %s", describe(error))
        if slots:
            self._purge_again(max(slots, key=lambda slot: slot.serial).replaces)
        self._remove(earlier.slots, [_Held(range(0), self._reference(slot)) for slot in slots])

    def _remove(self, slots: int, held: list[_Held]) -> None:
        self._purge(held)
        for keys in ([KEY], [f"{KEY}.{number}" for number in range(slots)]):
            deletions = [in_background(self._storage.delete, key) for key in keys]
            if errors := [error for deletion in deletions if (error := deletion.exception())]:
                log.warning("A checkpoint could not be removed, and is left to expire: %s", describe(errors[0]))

    def _purge_again(self, references: list[Any]) -> None:
        for reference in references:
            with suppress(Exception):  # Most likely it has gone already.
                self._storage.purge(reference)

    def _purge(self, slots: list[_Held]) -> None:
        for held in slots:
            try:
                if held.reference is not None:
                    self._storage.purge(held.reference)
            except Exception as error:
                log.warning("The XCom backend could not delete part of a checkpoint: %s", describe(error))


def _parsed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, dict) or value.get("version") != VERSION:
        raise ValueError("it is damaged, or of a format version that this release does not know")
    return msgspec.convert(value, kind)
