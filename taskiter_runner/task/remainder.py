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
from contextlib import suppress

from airflow.sdk import serde
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from taskiter_runner.core import fingerprint
from taskiter_runner.core.item import Item, is_policy_key
from taskiter_runner.inputs.feed import CutShort
from taskiter_runner.items.builder import Builder
from taskiter_runner.report.text import plural
from taskiter_runner.storage import rows
from taskiter_runner.storage.checkpoints.slots import Header
from taskiter_runner.storage.earlier import Earlier, Known

log = logging.getLogger("taskiter")


class NoLongerGiven(RuntimeError):
    """An item has to run, and neither its source nor its record has its input."""


class Listing:
    """
    What a source has given in this try. The feed's thread calls `of`, and the recorder the rest.

    :param stored: The checkpoint's header as the try begins.
    """

    def __init__(self, builder: Builder, earlier: Earlier, stored: Header) -> None:
        self.count = 0
        self.is_whole = False
        self.unrecorded: dict[int, Item] = {}
        """By index, the items with a key that no stored row stands for. The recorder takes out those that get one."""
        self._builder = builder
        self._earlier = earlier
        self._stored = stored
        self._since = stored.basis.since if stored.basis else 1
        self._name = builder.parent.shown_name
        self._has_come = bytearray(len(earlier))
        self._others = array("Q")
        """The fingerprints of the arguments of the items that no entry stands for."""

    def of(self, items: Iterator[Item]) -> Iterator[Item]:
        """Pass the source's items on, and then the remainder. Raises `CutShort` if that is in doubt."""
        earlier, unrecorded = self._earlier, self.unrecorded
        has_earlier, skip = bool(earlier), None
        try:
            for item in items:
                if not (has_earlier and self._comes_again(item)) and type(item.key) is str:
                    unrecorded[item.index] = item
                self.count += 1
                yield item
        except CutShort as cut:
            if self.count or not isinstance(cut.__cause__, AirflowSkipException):
                raise
            skip = cut  # It has nothing left to give, which need not mean that the task has nothing to show.
        self.is_whole = True
        remainder = self._remainder()
        if skip and not remainder:
            raise skip
        for index, known in enumerate(remainder, self.count):
            yield self._item(index, known)

    def _comes_again(self, item: Item) -> bool:
        """Say whether it has a row, by its key, that would keep it owed or done if the source did not give it again."""
        entry = self._earlier.entry_of(item)
        known = None if entry is None else self._earlier.known(entry)
        if known and known.is_keyed:
            self._has_come[known.entry] = True
            return (known.is_done or known.try_number >= self._since) and not self._has_changed(item, known)
        of_arguments = self._builder.fingerprints.of_arguments(item)
        is_same = known and known.of_arguments == of_arguments and (of_arguments or not known.has_finished)
        if known and (is_same or self._may_cover_templates(item, known)):
            self._has_come[known.entry] = True
        self._others.append(of_arguments)
        return False

    def _has_changed(self, item: Item, known: Known) -> bool:
        of_arguments = self._builder.fingerprints.of_arguments(item)
        return of_arguments not in (known.of_arguments, fingerprint.NONE) and not self._may_cover_templates(item, known)

    def _may_cover_templates(self, item: Item, known: Known) -> bool:
        """Release 0.2.0 did not keep an item's arguments apart from its templates."""
        return known.is_plain and (self._builder.has_templates or self._builder.has_template(item))

    def _remainder(self) -> list[Known]:
        missing = self._missing()
        if self._stored.may_be_rerun and (owed := sum(not each.is_done for each in missing)):
            raise CutShort from AirflowFailException(
                f"the source of {self._name} no longer gives {plural(owed, 'item')} that a rerun would keep or run, "
                "and a plain clear drop. A rerun was asked for, but the run has had other clears too, so nothing "
                "tells which of the two this is. Have the source give them again, or clear the task to drop them"
            )
        if dropped := sum(not each.is_done and each.try_number < self._since for each in missing):
            log.info(
                "The clear drops %s that had not succeeded and that the source no longer gives",
                plural(dropped, "item"),
            )
            missing = [each for each in missing if each.is_done or each.try_number >= self._since]
        if any(not each.is_keyed for each in missing):
            missing = [each for each in missing if each.is_keyed] + self._not_changed(missing)
        if self._stored.has_gap and missing:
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

    def _missing(self) -> list[Known]:
        """An item without a key has an entry for each index that it has had, so each try's are counted apart."""
        absent = [self._earlier.known(entry) for entry, has_come in enumerate(self._has_come) if not has_come]
        if self._builder.parent.policy.key and any(not each.is_keyed for each in absent):
            # A key has been added. An item that has a row under it still has the older one under its index.
            known = map(self._earlier.known, range(len(self._has_come)))
            keyed = {each.of_arguments for each in known if each.is_keyed} - {fingerprint.NONE}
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

    def _standing(self) -> Iterator[Known]:
        come = (self._earlier.known(entry) for entry, has_come in enumerate(self._has_come) if has_come)
        return (each for each in come if not each.is_keyed)

    def _not_changed(self, missing: list[Known]) -> list[Known]:
        """Of those without a key, return the ones that are still owed."""
        unkeyed = [each for each in missing if not each.is_keyed]
        finished = [each for each in unkeyed if each.has_finished]
        is_shorter = self.count < max(self._stored.listed, *(each.index + 1 for each in unkeyed))
        counts_skips = all(each.is_skipped for each in finished)
        standing = (each for each in self._standing() if each.has_finished and (counts_skips or not each.is_skipped))
        oldest = min((each.try_number for each in standing), default=math.inf)
        if finished and (is_shorter or oldest > min(each.try_number for each in finished)):
            raise CutShort from AirflowFailException(
                f"the source of {self._name} no longer gives {plural(len(finished), 'value')} that had finished, such "
                f"as the one at index {finished[0].index}, and without ItemPolicy(key=...) nothing tells whether they "
                "were changed or consumed. Give the items a key, and set a new revision to go on without those values"
            )
        known = map(self._earlier.known, range(len(self._earlier)))
        is_in_place = oldest < math.inf or not any(each.has_finished and not each.is_keyed for each in known)
        return [] if is_in_place and not is_shorter else unkeyed

    def _item(self, index: int, known: Known) -> Item:
        note, inputs = self._earlier.note_of(known.entry), self._builder.parent.recipe.inputs
        key = note.key if is_policy_key(note.key) else None
        item = Item(index, {}, (), None, key, note.label, earlier=known.entry)
        with suppress(Exception):
            stored = json.loads(rows.input_in(self._earlier.row_of(known.entry)) or "{}")
            item.arguments = {name: serde.deserialize(value) for name, value in stored.items()}
            item.literals = [name for name in inputs.literal_names if name in stored]
        is_whole = bool(item.arguments) and self._builder.fingerprints.of_arguments(item) == known.of_arguments
        if not is_whole or known.of_arguments == fingerprint.NONE:
            was = f". It had failed with {note.fault}" if note.fault else ""
            item.error = NoLongerGiven(
                "it has to run, but the source no longer gives it, and its record does not hold its whole input; "
                f"have the source give it again, or clear the task to drop it{was}"
            )
            if note.fault and note.fault.type == NoLongerGiven.__name__:
                item.error = NoLongerGiven(note.fault.message)
        return item
