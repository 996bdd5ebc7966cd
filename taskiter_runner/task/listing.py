"""
The items of earlier tries that a source no longer gives, as an outbox leaves out what is sent. The rules:

- An item with a key comes again if its key or its arguments do, and one without if its arguments do.
- Those that don't, follow the source's own. A finished one is kept. Any other is owed: it runs from its stored input
  if that is whole, and else fails. A plain clear drops those that are owed.
- Without a key, a value that does not come again may have been changed or consumed. It counts as changed if the listing
  is no shorter, and some value that had finished by then stands where it stood. If not, and it had finished, the task
  fails. If nothing has finished, a listing that is no shorter is enough. A skip may consume nothing, so a skipped value
  that stands says nothing of one that has succeeded.
- After a try that was cut off while it read a source that drains, nobody knows what it had been given. The task fails.
- So it does if items are owed after a clear that may have been a plain one, which drops them, or a rerun's.
"""

from __future__ import annotations

import json
import logging
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from airflow.sdk import serde
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from taskiter_runner.core import fingerprint
from taskiter_runner.core.block import Block
from taskiter_runner.core.keys import concealed, is_policy_key
from taskiter_runner.core.outcome import Fault
from taskiter_runner.core.outcome_block import UNFINISHED, OutcomeBlock
from taskiter_runner.inputs.blocks import CutShort
from taskiter_runner.items import previews
from taskiter_runner.items.builder import Builder
from taskiter_runner.report.text import plural
from taskiter_runner.storage.checkpoints.header import Header
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.resuming.stored import StoredItem, StoredOutcomes

log = logging.getLogger("taskiter")


class NoLongerGiven(RuntimeError):
    """An item has to run, and neither its source nor its record has its input."""


class Listing:
    """
    What a source has given in this try. The intake calls `note` and `next_of_remainder`, and the recorder the rest.

    :param header: The checkpoint's, as the try begins.
    """

    def __init__(self, builder: Builder, ledger: Ledger, stored: StoredOutcomes, header: Header) -> None:
        self.count = 0
        self.is_whole = False
        self.has_begun = False
        """Whether an item may have. Before that, none has had the chance to say that its key holds a secret."""
        self.owes_names = False
        self._unrecorded: dict[int, Block] = {}
        """By index, the items with a key that no stored row stands for."""
        self._marked_up_to = 0
        self._builder = builder
        self._ledger = ledger
        self._stored = stored
        self._header = header
        self._since = header.basis.since if header.basis else 1
        self._name = builder.parent.shown_name
        self._has_come = bytearray(len(stored))
        self._others = array("Q")
        """The fingerprints of the arguments of the items that no row stands for."""
        self._remainder_blocks: Iterator[Block] | None = None

    def note(self, block: Block) -> None:
        """It must have its keys, its fingerprints and its stored rows."""
        is_known = [self._comes_again(block, at) for at in range(len(block))] if self._stored else repeat(False)
        for index, key, has_row in zip(block.indexes, block.keys, is_known, strict=False):
            if type(key) is str and not has_row:
                self._unrecorded[index] = block
        self.count += len(block)

    def next_of_remainder(self, cut: CutShort | None) -> Block | None:
        """Once the source has ended, or was cut short. Raises `CutShort` if it was, or if the remainder is in doubt."""
        if self._remainder_blocks is None:
            # One that skips has nothing left to give, which need not mean that the task has nothing to show.
            if cut and (self.count or not isinstance(cut.__cause__, AirflowSkipException)):
                raise cut
            self.is_whole = True
            if not (remainder := self._remainder()) and cut:
                raise cut
            self._remainder_blocks = self._restored(remainder)
        return next(self._remainder_blocks, None)

    @property
    def has_unrecorded(self) -> bool:
        return bool(self._unrecorded)

    def note_recorded(self, indexes: list[int]) -> None:
        for index in indexes if self._unrecorded else ():
            self._unrecorded.pop(index, None)

    def unfinished_rows(self, *, is_last: bool) -> OutcomeBlock:
        """Return rows that only say that some items were given. Most end in a moment, so only the last get inputs."""
        parent = self._builder.parent
        items = [(i, block) for i, block in self._unrecorded.copy().items() if is_last or i >= self._marked_up_to]
        block = Block.joined([each.cut(at := index - each.indexes[0], at + 1) for index, each in items])
        rows = OutcomeBlock(block.indexes, [UNFINISHED] * len(block), [fingerprint.NONE] * len(block))
        rows.of_arguments, rows.keys, rows.labels = [*block.of_arguments], block.keys, block.labels
        rows.tries = [parent.ti.try_number] * len(block)
        self.owes_names = bool(items) and not (self.has_begun or is_last)
        if self.owes_names:
            rows.keys, rows.labels = [concealed(str(key)) for key in block.keys], []
        else:
            self._marked_up_to = max([self._marked_up_to, *(index + 1 for index, _ in items)])
        if is_last:
            self.note_recorded(block.indexes)
            rows.inputs = [*map(previews.encoded_input, block.arguments)] if parent.policy.keep_inputs != "none" else []
        return rows

    def _comes_again(self, block: Block, at: int) -> bool:
        """Say whether it has a row, by its key, that would keep it owed or done if the source did not give it again."""
        row, of_arguments = block.stored_rows[at], block.of_arguments[at]
        known = None if row is None else self._stored.item(row)
        if known and known.is_keyed:
            self._has_come[known.row] = True
            is_same = of_arguments in (known.of_arguments, fingerprint.NONE) or self._may_cover_templates(
                block, at, known
            )
            return is_same and not self._is_dropped(known)
        is_same = bool(known and known.of_arguments == of_arguments and (of_arguments or not known.has_finished))
        if known and (is_same or self._may_cover_templates(block, at, known)):
            self._has_come[known.row] = True
        self._others.append(of_arguments)
        return False

    def _is_dropped(self, known: StoredItem) -> bool:
        """Say whether a plain clear has ended its being owed."""
        return not known.is_done and known.try_number < self._since

    def _may_cover_templates(self, block: Block, at: int, known: StoredItem) -> bool:
        """Not every row keeps an item's arguments apart from its templates."""
        return known.is_plain and (self._builder.has_templates or self._builder.has_template(block.single(at)))

    def _remainder(self) -> list[StoredItem]:
        missing = self._missing()
        if self._header.may_be_rerun and (owed := sum(not each.is_done for each in missing)):
            raise CutShort from AirflowFailException(
                f"the source of {self._name} no longer gives {plural(owed, 'item')} that a rerun would keep or run, "
                "and a plain clear drop. A rerun was asked for, but the run has had other clears too, so nothing "
                "tells which of the two this is. Have the source give them again, or clear the task to drop them"
            )
        if dropped := sum(map(self._is_dropped, missing)):
            log.info(
                "The clear drops %s that had not succeeded and that the source no longer gives",
                plural(dropped, "item"),
            )
            missing = [each for each in missing if not self._is_dropped(each)]
        if any(not each.is_keyed for each in missing):
            missing = [each for each in missing if each.is_keyed] + self._not_changed(missing)
        if self._header.has_gap and missing:
            raise CutShort from AirflowFailException(
                f"an earlier try of {self._name} was cut off while it read its source, which no longer gives finished "
                "items. Those of that try's last moments have no record, so the result could lack them. "
                "Clear the task to go on with the items that are known"
            )
        if missing:
            log.info(
                "The source no longer gives %s of earlier tries; they follow its own", plural(len(missing), "item")
            )
        return sorted(missing, key=lambda each: (each.try_number, each.index))

    def _missing(self) -> list[StoredItem]:
        """An item without a key has a row for each index that it has had, so each try's are counted apart."""
        absent = [each for each in self._stored.items() if not self._has_come[each.row]]
        if self._builder.parent.policy.key and any(not each.is_keyed for each in absent):
            # A key has been added. An item that has a row under it still has the older one under its index.
            keyed = {each.of_arguments for each in self._stored.items() if each.is_keyed} - {fingerprint.NONE}
            absent = [each for each in absent if each.is_keyed or each.of_arguments not in keyed]
        wanted = {each.of_arguments for each in absent}
        given = Counter(each for each in self._others if each in wanted)
        taken = Counter(
            (each.try_number, each.of_arguments) for each in self._standing() if each.of_arguments in wanted
        )
        missing, latest = [], dict[int, int]()
        for each in absent:
            which = each.try_number, each.of_arguments
            taken[which] += 1
            is_recognisable = each.of_arguments != fingerprint.NONE or not (each.has_finished or each.is_keyed)
            if taken[which] > given[each.of_arguments] or not is_recognisable:
                missing.append(each)
                latest[each.of_arguments] = max(each.try_number, latest.get(each.of_arguments, 0))
        return [
            each
            for each in missing
            if each.is_keyed or each.has_finished or each.try_number == latest[each.of_arguments]
        ]

    def _standing(self) -> Iterator[StoredItem]:
        come = (self._stored.item(row) for row, has_come in enumerate(self._has_come) if has_come)
        return (each for each in come if not each.is_keyed)

    def _not_changed(self, missing: list[StoredItem]) -> list[StoredItem]:
        """Of those without a key, return the ones that are still owed."""
        unkeyed = [each for each in missing if not each.is_keyed]
        finished = [each for each in unkeyed if each.has_finished]
        is_shorter = self.count < max(self._header.listed, *(each.index + 1 for each in unkeyed))
        counts_skips = all(each.is_skipped for each in finished)
        standing = (each for each in self._standing() if each.has_finished and (counts_skips or not each.is_skipped))
        oldest = min((each.try_number for each in standing), default=math.inf)
        if finished and (is_shorter or oldest > min(each.try_number for each in finished)):
            raise CutShort from AirflowFailException(
                f"the source of {self._name} no longer gives {plural(len(finished), 'value')} that had finished, such "
                f"as the one at index {finished[0].index}, and without ItemPolicy(key=...) nothing tells whether they "
                "were changed or consumed. Give the items a key, and set a new revision to go on without those values"
            )
        known = self._stored.items()
        is_in_place = oldest < math.inf or not any(each.has_finished and not each.is_keyed for each in known)
        return [] if is_in_place and not is_shorter else unkeyed

    def _restored(self, remainder: list[StoredItem]) -> Iterator[Block]:
        first, literal_names = self.count, self._builder.parent.recipe.inputs.literal_names
        for rows, stored in self._ledger.in_blocks([each.row for each in remainder], ("records", "inputs")):
            block = Block(
                list(range(first, first := first + len(rows))), list(map(_arguments, stored.filled(stored.inputs)))
            )
            block.literals = [[name for name in literal_names if name in each] for each in block.arguments]
            block.keys, block.labels = [key if is_policy_key(key) else None for key in stored.keys], stored.labels
            block.stored_rows, block.is_restored = [*rows], [True] * len(rows)
            self._builder.fingerprints.take(block)
            for at, (row, fault) in enumerate(zip(rows, stored.filled(stored.faults), strict=True)):
                if not (
                    block.arguments[at] and block.of_arguments[at] == self._stored.of_arguments(row) != fingerprint.NONE
                ):
                    block.put("errors", at, _no_longer_given(fault))
                    block.put("previews", at, None)  # No fingerprint may follow from it.
                    block.of_arguments[at] = block.fingerprints[at] = fingerprint.NONE
            yield block


def _arguments(stored: str | None) -> dict[str, Any]:
    try:
        return {name: serde.deserialize(value) for name, value in json.loads(stored or "{}").items()}
    except Exception:
        return {}


def _no_longer_given(fault: Fault | None) -> NoLongerGiven:
    if fault and fault.type == NoLongerGiven.__name__:
        return NoLongerGiven(fault.message)
    return NoLongerGiven(
        "it has to run, but the source no longer gives it, and its record does not hold its whole input; "
        f"have the source give it again, or clear the task to drop it{f'. It had failed with {fault}' if fault else ''}"
    )
