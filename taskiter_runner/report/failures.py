"""Groups failed items by cause, and keeps a bounded list of them and a bitmap of them all."""

from __future__ import annotations

import copy
from collections import Counter

import msgspec
from msgspec.structs import replace

from taskiter_runner.core.outcome import FailedItem, Fault
from taskiter_runner.report.causes import MOST_VARIANTS, OTHER, CauseIds, ids_of, shortened
from taskiter_runner.report.format import Cause, Failure
from taskiter_runner.sdk.masking import one_line

MAX_CAUSES = 20
MAX_SHAPES_PER_PLACE = 5
MAX_FURTHER_VARIANTS = 10
"""How many causes may be added to those by telling quoted words apart."""
MAX_LISTED = 1000
MAX_LISTED_BYTES = 150_000
ALWAYS_LISTED = 3
"""The first failures of a cause are listed even when the list is full, so that a late cause has examples."""


class Failures:
    """Not thread-safe. Holds no exception, and so none of an item's data."""

    def __init__(self, start: int) -> None:
        self.listed: list[Failure] = []
        self.bitmap = bytearray()
        self._start = start
        self._groups: dict[str, Cause] = {}
        self._variants: dict[str, dict[str, Cause]] = {}
        """For each group that is still told apart by its quoted words."""
        self._shapes: Counter[str] = Counter()
        self._other = Cause(OTHER, "Other causes", "", "", "")
        self._listed_bytes = 0

    @property
    def causes(self) -> list[Cause]:
        """Copies, the most frequent first."""
        found = (each for key, group in self._groups.items() for each in self._variants.get(key, {key: group}).values())
        ordered = sorted(found, key=lambda cause: -cause.count)
        return list(map(copy.copy, [*ordered, self._other] if self._other.count else ordered))

    @property
    def has_ungrouped(self) -> bool:
        return self._other.count > 0

    def add(self, item: FailedItem) -> tuple[Cause, Failure] | None:
        """Count a failure. Return it with its cause if it is among the first of that cause."""
        byte, bit = divmod(item.index - self._start, 8)
        self.bitmap += bytes(max(0, byte + 1 - len(self.bitmap)))
        self.bitmap[byte] |= 1 << bit

        fault = item.fault
        message, ids = shortened(fault.message), ids_of(fault)
        group = self._group(fault, ids)
        variant = self._variant(group, fault, ids)
        for each in filter(None, (group, variant)):
            each.count += 1
            each.varies |= each.id in ids[:2] and each.message != message
        cause = variant or group
        among_first = cause.count <= ALWAYS_LISTED
        if not among_first and (len(self.listed) >= MAX_LISTED or self._listed_bytes >= MAX_LISTED_BYTES):
            return None
        if cause is self._other:
            message = f"{fault.type}: {message}"
        seconds = round(item.seconds, 6)
        failure = Failure(item.index, one_line(item.label), seconds, item.attempts, cause.id, message)
        self.listed.append(failure)
        self._listed_bytes += len(msgspec.json.encode(failure))
        return (cause, failure) if among_first else None

    def _group(self, fault: Fault, ids: CauseIds) -> Cause:
        key, message = ids.shape, shortened(fault.message)
        if key not in self._groups and self._shapes[ids.place] >= MAX_SHAPES_PER_PLACE:
            key, message = ids.place, "(various other messages)"
        if key not in self._groups:
            if len(self._groups) >= MAX_CAUSES:
                return self._other
            self._shapes[ids.place] += 1
            self._groups[key] = Cause(key, fault.type, message, fault.where, fault.traceback)
            if key == ids.shape:
                self._variants[key] = {}
        return self._groups[key]

    def _variant(self, group: Cause, fault: Fault, ids: CauseIds) -> Cause | None:
        if (variants := self._variants.get(group.id)) is None:
            return None
        if ids.variant not in variants:
            further = sum(len(each) - 1 for each in self._variants.values() if each)
            if len(variants) >= MOST_VARIANTS or (variants and further >= MAX_FURTHER_VARIANTS):
                del self._variants[group.id]
                self.listed = [replace(one, cause=group.id) if one.cause in variants else one for one in self.listed]
                return None
            variants[ids.variant] = Cause(
                ids.variant, fault.type, shortened(fault.message), fault.where, fault.traceback, variant_of=group.id
            )
        return variants[ids.variant]
