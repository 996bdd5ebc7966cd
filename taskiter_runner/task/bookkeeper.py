"""Entering outcomes in the ledger: a new row and note for an item that ran, and its old row for one that is kept."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import islice, repeat

from airflow.sdk.exceptions import AirflowNotFoundException, AirflowRuntimeError

from taskiter_runner.core import fingerprint
from taskiter_runner.core.errors import with_causes
from taskiter_runner.core.item import Item
from taskiter_runner.core.outcome import Flush, Outcome, State
from taskiter_runner.items import inputs
from taskiter_runner.items.builder import Builder
from taskiter_runner.report import history
from taskiter_runner.report.text import plural
from taskiter_runner.sdk.faults import fault_of
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage import notes, rows
from taskiter_runner.storage.earlier import Earlier
from taskiter_runner.storage.ledger import CODES, Ledger, Places
from taskiter_runner.storage.masking import masked_rows
from taskiter_runner.storage.notes import Note
from taskiter_runner.storage.results.format import ResultUnavailable
from taskiter_runner.task.remainder import NoLongerGiven

_FINISHED: tuple[State, ...] = ("success", "skipped")
_OF_A_LOOKUP = (AirflowRuntimeError, AirflowNotFoundException, OSError, ResultUnavailable)


class Bookkeeper:
    """For one thread at a time."""

    def __init__(self, builder: Builder, ledger: Ledger, earlier: Earlier) -> None:
        self.ledger = ledger
        self.flush: Flush | None = None
        """Set once the resources are closed."""
        self.doubt: Exception | None = None
        """Why an item that has a stored success could not be compared with that."""
        self._builder = builder
        self._earlier = earlier
        self._try_number = builder.parent.ti.try_number
        self._keep_inputs = builder.parent.policy.keep_inputs
        self._has_own_labels = builder.labels.are_own
        self._own_rows_from = ledger.end
        self._unflushed = array("i")
        self._repeated = 0

    @property
    def awaits_flush(self) -> bool:
        return bool(self._unflushed)

    @property
    def not_kept(self) -> str | None:
        reason = "the input or the place of {} has changed, or that of an item in the same batch"
        return reason.format(plural(self._repeated, "item")) if self._repeated else None

    def without_doubtful(self, batch: list[Outcome]) -> list[Outcome]:
        """Leave out the failures that would replace a stored success through no fault of their items."""
        return [each for each in batch if each.error is None or not self._is_doubtful(each)] if self._earlier else batch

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
        pairs = zip(batch, entries, strict=True)
        settled = [(each.kept, self._earlier.settle(entry)) for each, entry in pairs if entry is not None]
        self._repeated += sum(not is_kept and index is not None for is_kept, index in settled)
        return [index for _, index in settled if index is not None]

    def enter_unfinished(self, items: Sequence[Item], *, with_inputs: bool) -> None:
        """Add rows that only say that these items were given. They get no place."""
        taken = [Note(self._try_number, key=item.key, label=item.label) for item in items]
        for item, note in zip(items, notes.encode(taken), strict=True):
            parts = [rows.write(item.index, self._of_arguments(item), rows.UNFINISHED, None), note]
            parts += [inputs.encoded_input(item.arguments)] if with_inputs and self._keep_inputs != "none" else []
            self.ledger.write(rows.SEPARATOR.join(parts) + "\n")

    def enter_callback(self, outcome: Outcome) -> None:
        """Add a row that says that the item's callback has run."""
        key = notes.decode(rows.note_in(self.ledger.row_at(self.ledger.places.offset_of(outcome.index)))).key
        row = rows.write(outcome.index, fingerprint.NONE, rows.CALLED_BACK, None)
        self.ledger.write(f"{rows.with_note(row, notes.encode([Note(key=key)])[0])}\n")

    def amend(self, outcome: Outcome, row: str) -> None:
        """Give an item another row, with the note and the input that it has."""
        before = self.ledger.row_at(self.ledger.places.offset_of(outcome.index))
        self.ledger.append([outcome.index], [outcome.state], [rows.with_ending_of(before, row)])

    def places(self, indexes: range) -> Places:
        """Return those of the rows that stand, as far as is known."""
        places = self._earlier.with_presumed(self.ledger.places, indexes)
        hidden: Sequence[int] = () if self.flush == "done" else self._unflushed
        if self.flush in ("failed", "emptied"):
            start = self._own_rows_from if self.flush == "failed" else 0
            finished = (places.select(state, indexes.start, indexes.stop, len(indexes)) for state in _FINISHED)
            hidden = [index for each in finished for index, at in zip(*each, strict=True) if at >= start]
        if hidden:
            (places := places.copy()).set(hidden, repeat(0), repeat(0))
        return places

    def failed_notes(self) -> str:
        """For any thread."""
        failed = islice(self.ledger.in_order("failed"), history.MOST_FAILURES)
        return "".join(f"{index} {rows.columns_of(masked_rows([row]), [index]).notes[0]}\n" for index, row in failed)

    def _of_arguments(self, item: Item) -> int:
        return fingerprint.joined(self._builder.fingerprints.of_arguments(item), fingerprint.NONE)

    def _is_doubtful(self, failure: Outcome) -> bool:
        """It has not run if it has no fingerprint. With the same arguments, the same templates have rendered before."""
        item, error = failure.task.item, failure.error
        if item.earlier is not None and item.error is not None and self._earlier.is_owed_through_no_fault(item.earlier):
            self.doubt = self.doubt or NoLongerGiven(
                f"{failure.task.name} had finished, and has to run again with the rest of its batch, or as a resource "
                "may have lost its work. But the source no longer gives it, and its record does not hold its whole "
                "input. Have the source give it again, or set a new ItemPolicy(revision=...) to go on without the "
                'items of earlier tries. ItemPolicy(keep_inputs="all") stores the inputs for such a case'
            )
            return True
        if error is None or fingerprint.parts_of(failure.task.fingerprint)[1] != fingerprint.NONE:
            return False
        if item.error is not None and not any(isinstance(each, _OF_A_LOOKUP) for each in with_causes(error)):
            return False
        if not self._earlier.may_be_done(item, self._builder.fingerprints.of_arguments(item)):
            return False
        if self.doubt is None:
            self.doubt = RuntimeError(
                f"{failure.task.name} has finished in an earlier try, and now its input can't be had to compare: "
                f"{describe(error)}. Its outcome stays for the next try; to drop it, set a new ItemPolicy(revision=...)"
            )
            self.doubt.__cause__ = error
        return True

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
        for note, outcome in zip(taken, ran, strict=True):
            if outcome.call or outcome.is_unflushed or outcome.task.has_followup:
                self._note_what_is_owed(note, outcome)
        bodies, endings = [outcome.row for outcome in ran], [""] * len(ran)
        has_siblings = any(outcome.has_failed_sibling for outcome in ran)
        may_repeat = has_siblings and self._builder.parent.recipe.inputs.source is not None
        if self._keep_inputs == "all" or may_repeat or states.count("success") < len(ran):
            for at, outcome in enumerate(ran):
                if outcome.error is not None:
                    outcome.fault = taken[at].fault = fault_of(outcome.error)
                    own = outcome.task.fingerprint or self._of_arguments(items[at])
                    bodies[at] = rows.write(outcome.index, own, rows.FAILED, None)
                is_needed = outcome.state != "success" or (may_repeat and outcome.has_failed_sibling)
                if self._keep_inputs == "all" or (self._keep_inputs == "failed" and is_needed):
                    endings[at] = rows.SEPARATOR + inputs.encoded_input(items[at].arguments)
        parts = zip(bodies, notes.encode(taken), endings, strict=True)
        whole = [f"{body}{rows.SEPARATOR}{note}{ending}" for body, note, ending in parts]
        self.ledger.append([outcome.index for outcome in ran], states, whole)

    def _note_what_is_owed(self, note: Note, outcome: Outcome) -> None:
        note.call = outcome.call
        if outcome.error is None:
            note.owes = ["callback"] * outcome.task.has_followup + ["flush"] * outcome.is_unflushed or None
            self._unflushed.extend([outcome.index] * outcome.is_unflushed)

    def _keep(self, kept: list[tuple[Outcome, int]]) -> None:
        earlier, in_place = self._earlier, []
        for outcome, entry in kept:
            if outcome.state == "failed":
                outcome.fault = (note := earlier.note_of(entry)).fault
                outcome.seconds, outcome.attempts = note.seconds or 0, note.attempts or 1
            elif earlier.has_extras(entry) or outcome.task.has_followup:
                outcome.row = earlier.row_of(entry)
            if earlier.has_key(entry, (item := outcome.task.item).key):
                in_place.append((outcome.index, CODES[outcome.state], earlier.offset_of(entry)))
            else:  # The same input in the same place, under another name.
                (note := earlier.note_of(entry)).key, note.label = item.key, outcome.label
                row = rows.with_note(earlier.row_of(entry), notes.encode([note])[0])
                self.ledger.append([outcome.index], [outcome.state], [row])
        if in_place:
            self.ledger.places.set(*zip(*in_place, strict=True))
