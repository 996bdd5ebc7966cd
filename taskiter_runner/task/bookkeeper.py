"""Entering outcomes in the ledger: a new row and note for an item that ran, and its old row for one that is kept."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from taskiter_runner.core.item import is_policy_key
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.items import inputs
from taskiter_runner.items.keys import fit_to_store
from taskiter_runner.items.labels import Labels
from taskiter_runner.items.parent import Parent
from taskiter_runner.report import history
from taskiter_runner.sdk.faults import fault_of
from taskiter_runner.sdk.masking import holds_a_secret
from taskiter_runner.storage import codec, notes, rows
from taskiter_runner.storage.earlier import Earlier
from taskiter_runner.storage.ledger import CODES, Ledger, Places
from taskiter_runner.storage.notes import Note

_ESCAPES = re.compile(r'(?:\\u[0-9a-f]{4}|\\["\\bfnrt])+')


class Bookkeeper:
    """For one thread at a time."""

    def __init__(self, parent: Parent, labels: Labels, ledger: Ledger, earlier: Earlier) -> None:
        self.ledger = ledger
        self._earlier = earlier
        self._try_number = parent.ti.try_number
        self._keep_inputs = parent.policy.keep_inputs
        self._has_own_labels = labels.are_own

    def enter(self, batch: Sequence[Outcome]) -> list[int]:
        """Return the indexes at which these items were presumed to be kept until now."""
        if not self._earlier:
            self._append(batch)
            return []
        entries = [self._earlier.entry_of(outcome.task.item) for outcome in batch]
        self._append([outcome for outcome in batch if not outcome.kept])
        self._keep(
            [
                (outcome, entry)
                for outcome, entry in zip(batch, entries, strict=True)
                if outcome.kept and entry is not None
            ]
        )
        settled = (self._earlier.settle(entry) for entry in entries if entry is not None)
        return [index for index in settled if index is not None]

    def amend(self, outcome: Outcome, row: str) -> None:
        """Give an item another row, with the note and the input that it has."""
        before = self.ledger.row_at(self.ledger.places.offset_of(outcome.index))
        self.ledger.append([outcome.index], [outcome.state], [rows.with_ending_of(before, row)])

    def places(self, indexes: range) -> Places:
        """Return those of the rows that stand, as far as is known."""
        return self._earlier.with_presumed(self.ledger.places, indexes)

    def failed_notes(self) -> str:
        """For any thread."""
        failed = islice(self.ledger.in_order("failed"), history.MOST_FAILURES)
        return "".join(f"{index} {rows.columns_of([row], [index]).notes[0]}\n" for index, row in failed)

    def _append(self, ran: Sequence[Outcome]) -> None:
        items = [outcome.task.item for outcome in ran]
        shown = (
            [None] * len(ran) if self._keep_inputs == "none" else inputs.previews([item.arguments for item in items])
        )
        number, states = self._try_number, [outcome.state for outcome in ran]
        taken = [
            Note(number, outcome.attempts, int(outcome.seconds * 1e6), preview, item.key, item.label)
            for outcome, preview, item in zip(ran, shown, items, strict=True)
        ]
        if self._has_own_labels:
            for note, outcome in zip(taken, ran, strict=True):
                note.label = outcome.label
        _mask_keys(taken)
        bodies, endings = [outcome.row for outcome in ran], [""] * len(ran)
        if self._keep_inputs == "all" or states.count("success") < len(ran):
            for at, outcome in enumerate(ran):
                if outcome.error is not None:
                    outcome.fault = taken[at].fault = fault_of(outcome.error)
                    bodies[at] = rows.write(outcome.index, outcome.task.fingerprint, rows.FAILED, None)
                if self._keep_inputs == "all" or (self._keep_inputs == "failed" and outcome.state != "success"):
                    endings[at] = rows.SEPARATOR + inputs.encoded_input(items[at].arguments)
        _mark_secrets(taken, bodies, endings)
        parts = zip(bodies, notes.encode(taken), endings, strict=True)
        whole = [f"{body}{rows.SEPARATOR}{note}{ending}" for body, note, ending in parts]
        self.ledger.append([outcome.index for outcome in ran], states, whole)

    def _keep(self, kept: list[tuple[Outcome, int]]) -> None:
        earlier, in_place = self._earlier, []
        for outcome, entry in kept:
            if outcome.state == "failed":
                outcome.fault = (note := earlier.note_of(entry)).fault
                outcome.seconds, outcome.attempts = note.seconds or 0, note.attempts or 1
            elif earlier.has_extras(entry):
                outcome.row = earlier.row_of(entry)
            if earlier.has_key(entry, (item := outcome.task.item).key):
                in_place.append((outcome.index, CODES[outcome.state], earlier.offset_of(entry)))
            else:  # The same input in the same place, under another name.
                (note := earlier.note_of(entry)).key, note.label = item.key, outcome.label
                row = rows.with_note(earlier.row_of(entry), notes.encode([note])[0])
                self.ledger.append([outcome.index], [outcome.state], [row])
        if in_place:
            self.ledger.places.set(*zip(*in_place, strict=True))


def _mask_keys(taken: list[Note]) -> None:
    """An item may have come to know a secret since its key was made."""
    keyed = [note for note in taken if is_policy_key(note.key)]
    if keyed and holds_a_secret("\n".join([str(note.key) for note in keyed])):
        for note in keyed:
            note.key = fit_to_store(str(note.key))


def _mark_secrets(taken: list[Note], bodies: Sequence[Any], endings: Sequence[str]) -> None:
    most = notes.MOST_SHOWN_BYTES + 40  # A row begins with an index and a fingerprint.
    if not _shows_a_secret("\n".join([text[:most] for text in (*bodies, *filter(None, endings))])):
        return
    for note, body, ending in zip(taken, bodies, endings, strict=True):
        texts = {"value": rows.read(body)[2], "input": ending}
        note.secret_in = [name for name, text in texts.items() if _shows_a_secret(text[:most])] or None


def _shows_a_secret(json: str) -> bool:
    return holds_a_secret(_ESCAPES.sub(lambda match: codec.decode(f'"{match[0]}"'), json) if "\\" in json else json)
