"""Which items someone is looking for."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from taskiter_runner.core.extent import MOST_ITEMS
from taskiter_runner.core.keys import SUFFIX_LENGTH, Key, digest_of, identity_of, is_altered
from taskiter_runner.core.outcome import Fault
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.storage.results.entries import Entry, RecordState

LONGEST_TEXT = 2000

_INDEX = re.compile(r"#?(\d{1,9}|\d{1,3}(?:,\d{3}){1,2})|\S*\[(\d{1,9})\]", re.ASCII)


@dataclass(frozen=True)
class Search:
    state: RecordState | None = None
    text: str = ""
    """
    An item's whole key, or words that are all in its key, its label, its error or the reason for its skip. If it has
    no key or label, its preview counts too.
    """
    cause: str | None = None
    indexes: range = range(MOST_ITEMS + 1)
    step: str | None = None
    """The one at which it has failed."""
    has_run: bool | None = None
    """In an incremental task, whether it has ended in this Dag run, or is unchanged."""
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
        texts = (map(str, filter(None, each)) for each in (block.keys, block.labels, block.previews, block.reasons))
        errors = map(_in_words, filter(None, block.faults))
        text = " ".join(chain(*texts, errors)).lower() + " 0"  # A key that is left out for being false.
        return all(word in text for word in self.words) or f"~{self._digest}" in text

    def admits(self, entry: Entry, cause_of: Callable[[int, Fault], str]) -> bool:
        """Say whether it fits all but the text."""
        if self.has_run is not None and (entry.state == "unfinished" or self.has_run == bool(entry.run_id)):
            return False
        if self.cause or self.step:
            if entry.state != "failed" or (fault := entry.fault) is None:
                return False
            if self.step not in (None, fault.step) or (self.cause and cause_of(entry.index, fault) != self.cause):
                return False
        return self.state in (None, entry.state) and entry.index in self.indexes

    def is_key_of(self, entry: Entry) -> bool:
        """A key that was cut or masked is known by its digest."""
        if entry.own_key is None or not self.words:
            return False
        key = str(entry.own_key)
        return key == self.text.strip() or (is_altered(key) and identity_of(key) == self._digest)

    def has_words(self, entry: Entry) -> bool:
        names = (
            [entry.preview] if entry.own_key is None and entry.label is None else [_shown(entry.own_key), entry.label]
        )
        parts = *names, entry.fault and _in_words(entry.fault), entry.reason
        text = " ".join(str(part) for part in parts if part is not None).lower()
        return all(word in text for word in self.words) or self.is_key_of(entry)

    @cached_property
    def _digest(self) -> str:
        return digest_of(self.text.strip())


def _shown(key: Key | None) -> Key | None:
    """The digits of a digest are no match."""
    return key[:-SUFFIX_LENGTH] if isinstance(key, str) and is_altered(key) else key


def _in_words(fault: Fault) -> str:
    return f"{fault.type}: {fault.long_message}" if fault.long_message else str(fault)
