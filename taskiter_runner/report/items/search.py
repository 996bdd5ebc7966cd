"""Which items someone is looking for."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from taskiter_runner.core.extent import MOST_ITEMS
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.report.causes import ids_of
from taskiter_runner.storage.results.entries import Entry, RecordState

LONGEST_TEXT = 500

_INDEX = re.compile(r"#?(\d{1,9}|\d{1,3}(?:,\d{3}){1,2})|\S*\[(\d{1,9})\]", re.ASCII)


@dataclass(frozen=True)
class Search:
    state: RecordState | None = None
    text: str = ""
    """Each of its words must be in an item's key, label or error; or, if it has no key or label, in its preview."""
    cause: str | None = None
    indexes: range = range(MOST_ITEMS + 1)
    is_only_text: bool = False
    """If not, a text may spell an index."""

    @cached_property
    def index(self) -> int | None:
        """The one that the text spells, as in ``17``, ``1,017`` or ``fetch[17]``."""
        found = None if self.is_only_text else _INDEX.fullmatch(self.text.strip())
        return int((found[1] or found[2]).replace(",", "")) if found else None

    @cached_property
    def words(self) -> list[str]:
        return self.text.lower().split()

    def may_match(self, block: OutcomeBlock) -> bool:
        """A quick test for many records. Most have nothing to do with the text."""
        texts = (map(str, filter(None, column)) for column in (block.keys, block.labels, block.previews, block.faults))
        text = " ".join(chain(*texts)).lower() + " 0"  # A key that is left out for being false.
        return all(word in text for word in self.words)

    def admits(self, entry: Entry, causes: Container[str]) -> bool:
        """Say whether it fits all but the text. ``causes`` are the ids of those that the report has."""
        fault = entry.fault
        is_of_cause = self.cause is None or (fault is not None and ids_of(fault).among(causes) == self.cause)
        return self.state in (None, entry.state) and entry.index in self.indexes and is_of_cause

    def has_words(self, entry: Entry) -> bool:
        names = [entry.preview] if entry.own_key is None and entry.label is None else [entry.own_key, entry.label]
        text = " ".join(str(part) for part in (*names, entry.fault) if part is not None).lower()
        return all(word in text for word in self.words)
